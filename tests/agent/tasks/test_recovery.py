"""Our failures never stop a task, and never leak a GPU."""

import json
import shutil
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from harness import ROOT
from harness.waiting import until
from tests.support.machine import ALICE, VERSIONS

pytestmark = pytest.mark.needs("root")

CRASHING = [sys.executable, ROOT / "tests" / "support" / "crashing.py"]
STALE_REPORT = [sys.executable, ROOT / "tests" / "support" / "stale_report.py"]


def in_step(machine, states):
    until(lambda: machine.states() == states, f"the GPUs to be {states}")


def copy_ledger(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


@pytest.mark.parametrize("version", VERSIONS)
def test_tasks_and_their_rules_outlive_the_agent_and_the_service(machine, version):
    service, agent = machine.serve(), machine.start_agent("--enforce", version)
    stays, ends = machine.job(user=ALICE), machine.job(user=ALICE)
    agent.kill()
    service.kill()
    assert stays.open_minors() == [0]
    assert ends.finish(3) == 3
    assert "the agent is down" in ends.stderr

    service.start()
    assert machine.states() == ["assigned", "assigned", "withheld", "withheld"]
    agent.start()
    in_step(machine, ["assigned", "free", "free", "free"])
    agent.stop()
    agent.start()
    assert stays.open_minors() == [0]
    assert stays.finish(4) == 4
    assert machine.claim(stays.claim)["exit_status"] == 4
    assert machine.claim_cgroups() == []


@pytest.mark.slow
@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
def test_with_the_service_down_run_returns_and_the_agent_releases_later(machine, outage):
    service = machine.serve()
    machine.start_agent()
    job = machine.job()
    service.process.send_signal(outage)
    assert job.finish(5) == 5
    assert "the service is down" in job.stderr
    service.kill()
    assert "cannot reach" in machine.cli("run", "true", status=125).stderr
    service.start()
    assert machine.released(job.claim)["exit_status"] == 5
    assert "occurred_at" in machine.events("claim.released")[0]


def test_killing_only_the_wrapper_frees_nothing_until_the_workload_ends(machine):
    machine.up()
    job = machine.job()
    job.wrapper.kill()
    job.wrapper.wait()
    machine.cli("run", "true")
    assert job.open_minors() == [0]
    assert machine.states()[0] == "assigned"
    job.process.send(signal.SIGKILL)
    assert machine.released(job.claim)["exit_status"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        "service.client:Service.reserve",
        "journal.journal:Journal.save",
        "cgroups.cgroup:Cgroup.create",
        "cgroups.cgroup:Cgroup.admit",
        "service.client:Service.assign",
        "cgroups.cgroup:Cgroup.kill",
        "tasks.task:Task._empty",
        "service.client:Service.release",
    ],
)
def test_a_crash_after_any_step_leaks_no_gpu_and_no_cgroup(machine, step):
    machine.serve(None, "--node-timeout", "4s")
    crashing = machine.start_agent(program=[*CRASHING, step])
    leaves_one_to_kill = "sleep 60 >/dev/null 2>&1 &"
    machine.spawn("run", "--for", "5s", "--", "sh", "-c", leaves_one_to_kill).communicate(
        timeout=60
    )
    assert crashing.process.wait(30) == 9
    machine.start_agent()
    in_step(machine, ["free"] * 4)
    until(lambda: not list(machine.directory.glob("node/**/claim-*")), "an empty journal")
    assert machine.claim_cgroups() == []


def test_a_claim_bound_by_an_agent_that_then_crashed_does_not_last_for_ever(machine):
    machine.serve()
    crashing = machine.start_agent(program=[*CRASHING, "service.client:Service.assign"])
    claim = machine.cli("reserve").stdout.strip()
    machine.cli("run", "--claim", claim, "true", status=125)
    crashing.process.wait(30)
    machine.start_agent()
    machine.released(claim)


def test_a_reboot_ends_tasks_with_that_reason(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job()
    agent.kill()
    job.finish()
    until(machine.root.remove)
    (file,) = machine.directory.glob("node/**/claim-*.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "boot_id": "an earlier boot"}))
    before_return = datetime.now(UTC)
    agent.start()
    assert machine.released(job.claim)["release_reason"] == "reboot"
    assert machine.end_of(job.claim)[1] < before_return


def test_a_reinstalled_and_rebooted_node_releases_what_it_had(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job()
    agent.kill()
    job.finish()
    until(machine.root.remove)
    shutil.rmtree(machine.directory / "node")
    agent.start()
    claim = machine.released(job.claim)
    assert (claim["release_reason"], claim["last_seen_at"]) == ("lost", claim["assigned_at"])


def test_a_task_is_still_known_when_the_ledger_and_the_journal_are_both_wiped(machine):
    up, job = machine.up(), machine.job(user=ALICE)
    up.kill()
    shutil.rmtree(up.directory)
    machine.up()
    assert machine.states() == ["assigned", "free", "free", "free"]
    assert (machine.claim(job.claim)["owner"], job.open_minors()) == (ALICE, [0])


def test_a_restored_backup_kills_nothing_and_the_break_shows(machine):
    service = machine.serve(None, "--node-timeout", "4s")
    agent, ledger, backup = (
        machine.start_agent(),
        service.directory / "ledger.db",
        machine.directory / "backup",
    )
    stale, extended = machine.job(), machine.job("--for", "8s")
    copy_ledger(ledger, backup)
    machine.admin.call("POST", f"/v1/claims/{extended.claim}/extend", dict, {"duration": 3600})
    stale.finish()
    unknown = machine.job(user=ALICE)

    agent.process.send_signal(signal.SIGSTOP)
    service.kill()
    copy_ledger(backup, ledger)
    service.start()
    machine.admin.get(f"/v1/claims/{extended.claim}?wait=8", dict)  # its stale end passes
    agent.process.send_signal(signal.SIGCONT)

    assert machine.released(stale.claim)["release_reason"] == "lost"
    assert machine.claim(unknown.claim)["owner"] == ALICE
    assert machine.states() == ["assigned", "assigned", "free", "free"]
    assert (unknown.open_minors(), extended.open_minors()) == ([0], [1])
    assert "BREAK IN THE LOG" in machine.cli("status").stdout
    assert "no GPU ever had two holders" in machine.as_admin("audit", "verify").stdout


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_task_is_recovered_though_the_first_report_after_a_restore_predates_it(
    machine, has_ended
):
    service, trigger = machine.serve(), machine.directory / "trigger"
    ledger, backup = service.directory / "ledger.db", machine.directory / "backup"
    agent = machine.start_agent(program=[*STALE_REPORT, trigger])
    lease = machine.cli("reserve", "--gpus", "4", "--for", "1h").stdout.strip()
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(machine.job, "--timeout", "1m")
        until(lambda: machine.events("claim.queued"), "a claim to wait")
        copy_ledger(ledger, backup)
        machine.cli("release", lease)
    job = waiter.result()

    service.kill()
    if has_ended:
        job.finish(3)
    with agent.frozen():
        copy_ledger(backup, ledger)
        trigger.touch()
        service.start()
        machine.admin.call("POST", f"/v1/claims/{lease}/release", dict, {})

    until(lambda: machine.claim(job.claim)["assigned_at"], "its start to be recorded again")
    if not has_ended:
        job.finish(3)
    assert machine.released(job.claim)["exit_status"] == 3


@pytest.mark.slow
def test_an_empty_database_that_knows_no_token_kills_nothing(machine):
    service = machine.serve()
    agent, job = machine.start_agent(), machine.job()
    service.kill()
    for file in service.directory.glob("ledger.db*"):
        file.unlink()
    service.start()
    until(lambda: "token is unknown" in agent.log.read_text())
    assert job.open_minors() == [0]
    agent.stop()
    machine.start_agent()
    assert machine.states() == ["assigned", "free", "free", "free"]
    assert len(machine.events("log.broken")) == 1


def test_a_second_agent_for_one_node_refuses_to_start(machine):
    service, agent = machine.serve(), machine.start_agent()
    job, other = machine.job(), machine.directory / "other"
    for flags in ([], ["--data-dir", other, "--socket", other / "socket"]):
        words = [*agent.command[3:], *flags]
        settings = {"GPULEDGER_URL": service.url, "GPULEDGER_TOKEN": service.token}
        assert "another agent" in machine.cli(*words, env=settings, status=1).stderr
    assert job.finish() == 0


@pytest.mark.slow
def test_a_card_missing_at_a_restart_is_not_taken_from_its_task(machine):
    machine.serve()
    agent, job = machine.start_agent(), machine.job("--gpu-ids", "3")
    agent.stop()
    machine.start_agent("--simulate", "3")
    assert job.open_minors() == [3]
