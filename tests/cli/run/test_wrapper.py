"""`run` is as good as not being there."""

import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from harness.daemons import GPULEDGER
from harness.waiting import until
from tests.support.machine import WORKLOAD, Machine


@pytest.fixture(scope="module")
def machine():
    with Machine() as shared:
        shared.up()
        yield shared


def test_directory_environment_and_streams_pass_through(machine, tmp_path):
    script = 'pwd; echo "$ODD"; echo "${LC_CTYPE-unset}"; cat; echo oops >&2; exit 42'
    settings = {"ODD": "a=b c", "LANG": "C", "LC_ALL": ""}
    done = machine.cli(
        "run", "sh", "-c", script, cwd=tmp_path, env=settings, input="in\n", status=42
    )
    assert done.stdout == f"{tmp_path}\na=b c\n{os.environ.get('LC_CTYPE', 'unset')}\nin\n"
    assert done.stderr.endswith("oops\n")
    assert machine.states() == ["free"] * 4


def test_no_signal_is_left_blocked_or_ignored(machine):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert machine.cli("run", *command).stdout == subprocess.check_output(command, text=True)


def test_the_programs_name_and_exit_status_are_stored_and_its_arguments_are_not(machine):
    machine.cli("run", "--task", "named", "/bin/sh", "-c", "exit 3", "--password=hunter2", status=3)
    (claim,) = machine.admin.get("/v1/tasks/named", dict)["claims"]
    assert (claim["program"], claim["exit_status"]) == ("sh", 3)
    files = [path for path in machine.directory.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("words", "status", "reason"),
    [
        (["no-such-program"], 127, "not found"),
        ([""], 127, "not found"),
        (["/etc/passwd"], 126, "denied"),
        (["--gpus", "5", "true"], 125, "can never fit"),
        (["--claim", "0" * 16, "true"], 125, "no claim"),
        (["--claim", "x", "--gpus", "1", "true"], 2, "no other option"),
        (["--for", "4", "true"], 2, "a number and a unit"),
    ],
)
def test_a_command_that_cannot_start_says_why_and_holds_nothing(machine, words, status, reason):
    done = machine.cli("run", *words, status=status)
    assert (done.stdout, reason in done.stderr) == ("", True)
    assert machine.states() == ["free"] * 4


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(machine, send):
    job, names = machine.job(), ["SIGINT", "SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP"]
    for name in [*names, "SIGRTMAX"]:
        job.ask(f"catch {name}")
    for sent, name in enumerate(names, 1):
        send(job.wrapper.pid, signal.Signals[name])
        job.wrapper.send_signal(signal.SIGRTMAX)  # taken after it, so a double would show by then
        until(lambda sent=sent: job.ask("caught").count("SIGRTMAX") == sent)
    assert [name for name in job.ask("caught") if name != "SIGRTMAX"] == names
    assert job.finish() == 0


def test_death_by_a_signal_gives_128_plus_its_number(machine):
    job = machine.job()
    job.wrapper.terminate()
    assert job.wrapper.wait(30) == 143
    assert machine.claim(job.claim)["exit_status"] == 143


def test_the_terminal_passes_through_and_so_does_ctrl_c(machine):
    ours, theirs = pty.openpty()
    command = [*GPULEDGER, "run", "sh", "-c", 'test -t 0 -a -t 1 && exec "$@"', "sh", *WORKLOAD]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(
        ["setsid", "--ctty", "env", "--default-signal=INT", *command],
        env=machine.environment,
        **streams,
    ) as wrapper:
        os.close(theirs)
        seen = b""
        while b'"}}' not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, b"\x03")
        with suppress(OSError):  # the terminal closes with its last user
            while os.read(ours, 4096):
                pass
    os.close(ours)
    assert wrapper.returncode == -signal.SIGINT
    assert machine.states() == ["free"] * 4
