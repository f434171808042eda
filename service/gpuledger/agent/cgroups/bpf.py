"""Device rules on cgroup v2: a small BPF program, loaded through the bpf system call."""

import ctypes
import errno
import os
import platform
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.discovery.cards import GPU_MINORS

PROGRAM_NAME = b"gpuledger"

# From the kernel's uapi/linux/bpf.h.
_SYSCALL = {"x86_64": 321, "aarch64": 280, "ppc64le": 361, "riscv64": 280}
_LOAD, _ATTACH, _FD_BY_ID, _INFO, _QUERY = 5, 8, 13, 15, 16
_DEVICE_PROGRAM, _DEVICE_HOOK = 15, 6
_ALLOW_MULTI, _REPLACE = 2, 4
_MAX_PROGRAMS = 64
_CHARACTER_DEVICE = 2
_READ_WORD, _AND, _SET, _EXIT = 0x61, 0x57, 0xB7, 0x95
_IF_EQUAL, _IF_NOT_EQUAL, _IF_ABOVE = 0x15, 0x55, 0x25
_RESULT, _CONTEXT, _TYPE, _MAJOR, _MINOR = range(5)  # registers

_libc = ctypes.CDLL(None, use_errno=True)


def enforce(cgroup: Path, rules: Rules) -> None:
    """Attach the rules, or swap them in for ours with no moment between the two.

    A plain attachment outlives this process, where a BPF link would fail open if we crashed.
    ALLOW_MULTI makes every program up the tree count, so nothing below can grant more.
    """
    with ExitStack() as stack:
        directory = _closing(stack, os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY))
        program = _closing(stack, _load(_assemble(rules)))
        ours = _ours(stack, directory)
        flags = _ALLOW_MULTI | (_REPLACE if ours else 0)
        _bpf(_ATTACH, "IIIII", directory, program, _DEVICE_HOOK, flags, ours[0] if ours else 0)


def _assemble(rules: Rules) -> bytes:
    allow = [_step(_SET, _RESULT, value=1), _step(_EXIT)]
    deny = [_step(_SET, _RESULT, value=0), _step(_EXIT)]

    def unless(test: int, register: int, value: int, steps: list[bytes]) -> list[bytes]:
        return [_step(test, register, offset=len(steps), value=value), *steps]

    judged = []
    for major in rules.majors:
        verdict = []
        for minor in sorted(minor for its_major, minor in rules.allowed if its_major == major):
            verdict += unless(_IF_NOT_EQUAL, _MINOR, minor, allow)
        judged += unless(_IF_NOT_EQUAL, _MAJOR, major, verdict + deny)
    return b"".join(
        [
            _step(_READ_WORD, _TYPE, _CONTEXT, offset=0),
            _step(_AND, _TYPE, value=0xFFFF),  # the upper half is the kind of access
            _step(_READ_WORD, _MAJOR, _CONTEXT, offset=4),
            _step(_READ_WORD, _MINOR, _CONTEXT, offset=8),
            *unless(_IF_EQUAL, _TYPE, _CHARACTER_DEVICE, allow),
            *unless(_IF_ABOVE, _MINOR, GPU_MINORS[-1], judged),
            *allow,
        ]
    )


def _step(code: int, target: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | target, offset, value)


def _load(program: bytes) -> int:
    code, licence = ctypes.create_string_buffer(program), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = map(ctypes.addressof, (code, licence))
    return _bpf(_LOAD, "IIQQ24x16s", _DEVICE_PROGRAM, len(program) // 8, *addresses, PROGRAM_NAME)


def _ours(stack: ExitStack, directory: int) -> list[int]:
    """Descriptors of the programs on this cgroup that bear our name."""
    ids = (ctypes.c_uint32 * _MAX_PROGRAMS)()
    # The kernel writes fields of its own after these, so the padding must be there.
    _bpf(_QUERY, "II8xQI36x", directory, _DEVICE_HOOK, ctypes.addressof(ids), len(ids))
    found = []
    for program_id in filter(None, ids):
        with suppress(FileNotFoundError):  # detached since the query
            program = _closing(stack, _bpf(_FD_BY_ID, "I", program_id))
            info = ctypes.create_string_buffer(80)  # struct bpf_prog_info, up to its name
            _bpf(_INFO, "IIQ", program, len(info), ctypes.addressof(info))
            if info.raw[64:].rstrip(b"\0") == PROGRAM_NAME:
                found.append(program)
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


def _closing(stack: ExitStack, descriptor: int) -> int:
    stack.callback(os.close, descriptor)
    return descriptor
