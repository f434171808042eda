"""Device rules on cgroup v2: a small BPF program, loaded through the bpf system call."""

import ctypes
import errno
import os
import platform
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuledger.agent.cgroups.rules import GPU_MINORS, Rules

PROGRAM_NAME = b"gpuledger"

# From the kernel's uapi/linux/bpf.h.
_SYSCALL = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_LOAD, _ATTACH, _DETACH, _FD_BY_ID, _INFO, _QUERY = 5, 8, 9, 13, 15, 16
_DEVICE_PROGRAM, _DEVICE_HOOK = 15, 6
_ALLOW_MULTI, _REPLACE = 2, 4
_MAX_PROGRAMS = 64
_CHARACTER_DEVICE, _MKNOD = 2, 1
_READ_WORD, _AND, _SET, _EXIT = 0x61, 0x57, 0xB7, 0x95
_IF_EQUAL, _IF_NOT_EQUAL, _IF_ABOVE = 0x15, 0x55, 0x25
_RESULT, _CONTEXT, _TYPE, _MAJOR, _MINOR = range(5)  # registers

_libc = ctypes.CDLL(None, use_errno=True)


def enforce(cgroup: Path, rules: Rules, name: bytes = PROGRAM_NAME) -> list[int]:
    """Attaches the rules, or replaces our earlier ones atomically. Returns our programs' ids.

    A plain attachment outlives this process, where a BPF link would fail open if we crashed.
    ALLOW_MULTI makes every program up the tree count, so nothing below can grant more.
    """
    with ExitStack() as stack:
        directory = _opened(stack, cgroup)
        program = _closing(stack, _load(_assemble(rules), name))
        old = list(_programs_named(stack, directory, name).values())
        flags = _ALLOW_MULTI | (_REPLACE if old else 0)
        _bpf(_ATTACH, "IIIII", directory, program, _DEVICE_HOOK, flags, old[0] if old else 0)
        for extra in old[1:]:
            _bpf(_DETACH, "III", directory, extra, _DEVICE_HOOK)
        return list(_programs_named(stack, directory, name))


def attached(cgroup: Path, name: bytes = PROGRAM_NAME) -> list[int]:
    """The ids of our programs on this cgroup. A program cannot change, so its id is proof."""
    with ExitStack() as stack:
        directory = _opened(stack, cgroup)
        return list(_programs_named(stack, directory, name))


def detach(cgroup: Path, name: bytes = PROGRAM_NAME) -> None:
    with ExitStack() as stack:
        directory = _opened(stack, cgroup)
        for program in _programs_named(stack, directory, name).values():
            _bpf(_DETACH, "III", directory, program, _DEVICE_HOOK)


def _assemble(rules: Rules) -> bytes:
    allow = [_insn(_SET, _RESULT, value=1), _insn(_EXIT)]
    deny = [_insn(_SET, _RESULT, value=0), _insn(_EXIT)]

    def unless(test: int, register: int, value: int, body: list[bytes]) -> list[bytes]:
        return [_insn(test, register, offset=len(body), value=value), *body]

    def on(device: tuple[int, int], verdict: list[bytes]) -> list[bytes]:
        return unless(
            _IF_NOT_EQUAL, _MAJOR, device[0], unless(_IF_NOT_EQUAL, _MINOR, device[1], verdict)
        )

    listed = [op for device in sorted(rules.allowed) for op in on(device, allow)]
    listed += [op for device in sorted(rules.guarded - rules.allowed) for op in on(device, deny)]
    by_major = [op for major in rules.majors for op in unless(_IF_NOT_EQUAL, _MAJOR, major, deny)]
    return b"".join(
        [
            _insn(_READ_WORD, _TYPE, _CONTEXT, offset=0),
            # mknod opens nothing, and crun needs it for a privileged container's nodes.
            *unless(_IF_NOT_EQUAL, _TYPE, _MKNOD << 16 | _CHARACTER_DEVICE, allow),
            _insn(_AND, _TYPE, value=0xFFFF),  # the upper half is the kind of access
            _insn(_READ_WORD, _MAJOR, _CONTEXT, offset=4),
            _insn(_READ_WORD, _MINOR, _CONTEXT, offset=8),
            *unless(_IF_EQUAL, _TYPE, _CHARACTER_DEVICE, allow),
            *listed,
            *unless(_IF_ABOVE, _MINOR, GPU_MINORS[-1], by_major),
            *allow,
        ]
    )


def _insn(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | target, offset, value)


def _load(program: bytes, name: bytes) -> int:
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = map(ctypes.addressof, (code, licence))
    return _bpf(_LOAD, "IIQQ24x16s", _DEVICE_PROGRAM, len(program) // 8, *addresses, name)


def _programs_named(stack: ExitStack, directory: int, name: bytes) -> dict[int, int]:
    """Maps the id of each program with this name on the cgroup to a descriptor for it."""
    ids = (ctypes.c_uint32 * _MAX_PROGRAMS)()
    # The kernel writes fields of its own after these, so the padding must be there.
    _bpf(_QUERY, "II8xQI36x", directory, _DEVICE_HOOK, ctypes.addressof(ids), len(ids))
    found = {}
    for program_id in filter(None, ids):
        with suppress(FileNotFoundError):  # detached since the query
            program = _closing(stack, _bpf(_FD_BY_ID, "I", program_id))
            info = ctypes.create_string_buffer(80)  # struct bpf_prog_info, up to its name
            _bpf(_INFO, "IIQ", program, len(info), ctypes.addressof(info))
            if info.raw[64:].rstrip(b"\0") == name:
                found[program_id] = program
    return found


def _bpf(command: int, layout: str, *fields: int | bytes) -> int:
    number = _SYSCALL.get(platform.machine())
    if number is None:
        raise OSError(errno.ENOSYS, f"no bpf system call is known for {platform.machine()}")
    packed = struct.pack(f"={layout}", *fields)
    attributes = ctypes.create_string_buffer(packed, len(packed))
    result: int = _libc.syscall(number, command, attributes, len(packed))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"bpf: {os.strerror(ctypes.get_errno())}")
    return result


def _opened(stack: ExitStack, cgroup: Path) -> int:
    return _closing(stack, os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY))


def _closing(stack: ExitStack, descriptor: int) -> int:
    stack.callback(os.close, descriptor)
    return descriptor
