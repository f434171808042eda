"""A task that ends unseen gets its true time where that can be proved, and else a marked period."""

import os
import shutil
import signal
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpuledger.agent.system.processes import Process
from gpuledger.agent.tasks.end_time import GAP_SECONDS
from gpuledger.agent.tasks.task_reports import LATE_SECONDS
from harness.clocks import DAY, fake_clock
from harness.waiting import until
from tests.support.machine import ALICE, BOB, as_user

pytestmark = pytest.mark.needs("root", "v2")

# Moves the wall clock of one process by the seconds in a file.
STEPPED_CLOCK = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    long step = 0;
    FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("STEP_FILE"), "r") : NULL;
    if (file) {
        if (fscanf(file, "%ld", &step) == 1) now->tv_sec += step;
        fclose(file);
    }
    return result;
}
"""


def now():
    return datetime.now(UTC)


def note_of(machine, job):
    return Path(f"{machine.socket}.exits", f"{job.claim}.{job.process.name}")


def kill(process):
    process.send(signal.SIGKILL)
    until(lambda: not process.is_alive())


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["killed", "frozen", "wiped"])
def test_runs_note_gives_the_true_time_and_exit_status(machine, outage):
    machine.serve()
    agent, job = machine.start_agent(), machine.job(user=ALICE)
    agent.process.send_signal(signal.SIGSTOP) if outage == "frozen" else agent.kill()
    before = now()
    assert job.finish(7) == 7
    after = now()
    if outage == "wiped":
        shutil.rmtree(machine.directory / "node")
    agent.process.send_signal(signal.SIGCONT) if outage == "frozen" else agent.start()

    ended, last_seen = machine.end_of(job.claim)
    assert before.timestamp() - 0.02 < ended.timestamp() < after.timestamp()  # ctime is coarse
    assert (last_seen, machine.claim(job.claim)["exit_status"]) == (None, 7)
    until(lambda: not note_of(machine, job).exists())


def test_runs_note_gives_the_signal_too(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job(user=ALICE)
    agent.kill()
    kill(job.process)
    until(lambda: note_of(machine, job).stat().st_atime < 256, "the note")
    agent.start()
    machine.end_of(job.claim)
    claim = machine.claim(job.claim)
    assert (claim["exit_status"], claim["signal"]) == (137, signal.SIGKILL)


def test_without_proof_the_period_is_marked_and_what_still_ran_is_billed(machine):
    machine.serve()
    agent = machine.start_agent()
    unwrapped, forging, lingering, lasting = (machine.job(user=ALICE) for _ in range(4))
    leftover = Process.find(lingering.ask("daemonize"))
    lasting.ask("daemonize")
    agent.kill()
    down = now()
    for job in (unwrapped, forging):
        job.wrapper.kill()
    counts = Path(machine.root.v2, f"claim-{forging.claim}", "cpu.stat").read_text()
    os.utime(note_of(machine, forging), ns=(0, int(counts.split()[1])))
    lingering.finish(), lasting.finish()
    for process in (unwrapped.process, forging.process, leftover):
        kill(process)
    before_return = now()
    agent.start()

    for job in (unwrapped, forging, lingering):
        ended, last_seen = machine.end_of(job.claim)
        assert last_seen < before_return < ended
    assert machine.end_of(unwrapped.claim)[1] < down
    ended, last_seen = machine.end_of(lasting.claim)
    assert (ended > before_return, last_seen) == (True, None)


@pytest.mark.slow
def test_a_frozen_agent_does_not_claim_to_have_seen_the_end(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job()
    agent.process.send_signal(signal.SIGSTOP)
    until(lambda: ") T " in Path(f"/proc/{agent.process.pid}/stat").read_text())
    frozen = now()
    job.wrapper.kill()
    kill(job.process)
    time.sleep(GAP_SECONDS)
    agent.process.send_signal(signal.SIGCONT)
    ended, last_seen = machine.end_of(job.claim)
    assert last_seen < frozen < ended


def test_a_note_is_its_owners_alone_and_holds_no_data(machine):
    machine.up()
    note = note_of(machine, machine.job(user=ALICE))

    def may(user, *command):
        return not subprocess.run([*as_user(user), *command], capture_output=True).returncode

    assert may(ALICE, "touch", note)
    assert not may(BOB, "touch", note)
    assert not may(ALICE, "touch", note.with_name("another"))
    assert not may(ALICE, "rm", note)
    assert note.is_fifo()


def test_a_claim_released_during_an_outage_ends_then_and_its_commands_status_is_kept(machine):
    machine.serve()
    agent = machine.start_agent()
    claim = machine.cli("reserve", "--for", "1h").stdout.strip()
    job = machine.job("--claim", claim)
    agent.kill()
    job.finish(6)
    machine.as_admin("release", claim)
    agent.start()
    released = machine.released(claim)
    assert released["last_seen_at"] == released["releasing_since"]
    assert [each["exit_status"] for each in machine.events("claim.command_ended")] == [6]


@pytest.mark.slow
@pytest.mark.needs("gcc")
def test_a_step_of_the_nodes_clock_ends_no_task_and_moves_no_end_out_of_its_marked_period(machine):
    library, step = machine.directory / "clock.so", machine.directory / "step"
    compiling = ["gcc", "-shared", "-fPIC", "-o", library, "-xc", "-"]
    subprocess.run(compiling, input=STEPPED_CLOCK, text=True, check=True)
    machine.serve()
    agent = machine.start_agent(LD_PRELOAD=str(library), STEP_FILE=str(step))
    job = machine.job("--for", "8h")
    for seconds in (86400, -86400, 0):
        step.write_text(str(seconds))
        machine.cli("run", "true")
        assert job.open_minors() == [0]
    job = machine.job()
    agent.stop()
    assert job.finish(2) == 2
    after = now()
    step.write_text("-86400")
    agent.start()
    ended, last_seen = machine.end_of(job.claim)
    assert last_seen < after < ended


@pytest.mark.slow
@pytest.mark.needs("faketime")
def test_a_late_release_is_not_dated_by_a_clock_that_was_wrong_when_the_task_ended(machine):
    service, agent = machine.serve(), machine.start_agent()
    agent.stop()
    with fake_clock(agent) as clock:
        agent.start()
        job = machine.job()
        service.stop()
        time.sleep(1)
        before = now()
        with clock.stepped(-DAY):
            job.finish()
            time.sleep(LATE_SECONDS)
        after = now()
        service.start()
        ended = datetime.fromisoformat(machine.released(job.claim)["released_at"])
    assert before < ended < after
