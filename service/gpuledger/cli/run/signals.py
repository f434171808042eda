"""Waits for a command and forwards signals, so that each reaches the command exactly once."""

import os

from gpuledger.cli.run.lean import signal, suppress

FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
AWAITED = {*FORWARDED, signal.SIGCHLD}  # the caller blocks these before it forks

_SI_KERNEL = 0x80  # the si_code of a signal that the terminal sent


def wait_for(child: int) -> tuple[int, bool]:
    """Return the child's exit code (negative for a signal), and whether Ctrl-C was pressed."""
    interrupted, group_signals = False, _GroupSignals()
    while True:
        info = signal.sigwaitinfo(AWAITED)
        if info.si_signo != signal.SIGCHLD:
            interrupted |= (info.si_signo, info.si_code) == (signal.SIGINT, _SI_KERNEL)
            if not (group_signals.received(info.si_signo) and os.getpgid(child) == os.getpgrp()):
                with suppress(PermissionError):  # the child has become root, through sudo
                    os.kill(child, info.si_signo)
            continue
        pid, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            _stop_with(child)
        elif pid:
            group_signals.close()
            return os.waitstatus_to_exitcode(status), interrupted


class _GroupSignals:
    """Detects signals that were sent to our whole process group, which must not be forwarded.

    The command already has such a signal, and many programs take a second one as an order to quit
    without saving. A signal does not say how it was addressed. So we keep an idle `cat` in the
    group, with the same signals blocked: a signal that is pending there went to the whole group.
    """

    def __init__(self) -> None:
        self._pid = self._write_end = 0
        self._collected = 0
        self._spawn()

    def received(self, number: int) -> bool:
        if self._pid:
            with open(f"/proc/{self._pid}/status") as file:
                status = file.read()
            if pending := int(status.partition("ShdPnd:")[2].split()[0], 16):
                self._collected |= pending
                self._spawn()  # only a new process has no signal pending
        bit = 1 << number - 1
        got = self._collected & bit
        self._collected &= ~bit
        return bool(got)

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            os.close(self._write_end)
            self._pid = 0

    def _spawn(self) -> None:
        """Start `cat` on a pipe that only we can write to, so that it ends if we are killed."""
        self.close()
        read_end, self._write_end = os.pipe()
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        with suppress(OSError):  # without `cat`, a signal to the group merely arrives twice
            streams = [(os.POSIX_SPAWN_DUP2, read_end, 0), *quiet]
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams)
        os.close(read_end)


def _stop_with(child: int) -> None:
    """Stop when an inner shell suspends itself, or the outer shell never regains the terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        group = os.getpgid(child)
        if os.tcgetpgrp(terminal.fileno()) == group != os.getpgrp():
            signal.raise_signal(signal.SIGTSTP)
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                os.tcsetpgrp(terminal.fileno(), group)
            os.killpg(group, signal.SIGCONT)
