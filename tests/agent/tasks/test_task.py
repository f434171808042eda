"""How a claim that is running comes to an end."""

import resource
import signal

import pytest

from harness.waiting import until

pytestmark = pytest.mark.needs("root")


def test_a_time_limit_warns_then_sends_sigterm_and_kills_after_the_grace(machine):
    machine.up("--node-timeout", "4s", "--grace", "5s")
    job = machine.job("--for", "6s")
    job.ask("catch SIGTERM")
    assert "time limit" in job.wrapper.stderr.readline()
    assert until(lambda: job.ask("caught")) == ["SIGTERM"]
    assert machine.states()[0] == "releasing"
    assert job.wrapper.wait(30) == 128 + signal.SIGKILL
    assert machine.released(job.claim)["release_reason"] == "expired"


def test_a_forced_release_withholds_the_gpu_until_the_agent_is_back_and_has_emptied_it(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job()
    agent.kill()
    machine.as_admin("release", job.claim, "--force", "--reason", "maintenance")
    assert machine.states()[0] == "withheld"
    agent.start()
    assert job.wrapper.wait(30) == 128 + signal.SIGTERM
    assert "maintenance" in job.wrapper.stderr.read()
    until(lambda: machine.states()[0] == "free")


@pytest.mark.slow
def test_the_agents_own_failure_to_watch_a_task_is_not_its_end(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job()
    claim = machine.cli("reserve", "--for", "1h").stdout.strip()
    guest = machine.job("--claim", claim)
    limits = resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    job.process.send(signal.SIGKILL)
    until(lambda: "Too many open files" in agent.log.read_text())
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, limits)
    machine.released(job.claim)
    assert guest.open_minors() == [1]


def test_a_warning_that_comes_as_the_command_starts_is_printed(machine):
    machine.up()
    done = machine.cli("run", "--for", "1h", "--warn", "3599.99s", "sleep", "2")
    assert done.stderr.count("its time limit is in") == 1
