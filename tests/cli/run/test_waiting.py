"""`run` and `reserve` in the queue."""

import json
import signal

import pytest

from harness.waiting import until
from tests.support.machine import WORKLOAD, Job, Machine


@pytest.fixture(scope="module")
def shared():
    with Machine() as shared:
        shared.up("--grace", "1s")
        yield shared


@pytest.fixture
def machine(shared):
    yield shared
    for claim in [*waiting(shared), *shared.holding()]:
        shared.admin.call("POST", f"/v1/claims/{claim['id']}/release", dict)
    until(lambda: shared.states() == ["free"] * 4)


def waiting(machine):
    return machine.admin.get("/v1/queue", dict)["claims"]


def test_run_waits_shows_its_place_and_starts_when_the_gpus_are_free(machine):
    first = machine.job("--gpus", "4")
    second = machine.spawn("run", "--task", "next", "--", *WORKLOAD)
    assert "is number 1 in the queue: there is no room now for 1 GPU" in second.stderr.readline()
    assert "next" in machine.cli("queue").stdout
    assert "is number 1 in the queue" in machine.cli("why", "next").stdout
    first.finish()
    assert Job(second).finish(7) == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_while_it_waits_leaves_the_queue(machine, number):
    machine.cli("reserve", "--gpus", "4", "--for", "1h")
    run = machine.spawn("run", "true", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    run.stderr.readline()
    run.send_signal(number)
    assert run.wait(30) == -number
    until(lambda: not waiting(machine))


@pytest.mark.parametrize(("words", "status"), [(["run", "true"], 125), (["reserve"], 1)])
def test_a_timeout_or_no_wait_says_what_was_in_the_way(machine, words, status):
    machine.cli("reserve", "--gpus", "4", "--for", "1h")
    for flags in (["--timeout", "1s"], ["--no-wait"]):
        assert "no room now" in machine.cli(words[0], *flags, *words[1:], status=status).stderr
        assert not waiting(machine)


def test_a_preempted_run_is_told_why_and_the_waiter_gets_its_gpus(machine):
    victim = machine.job("--gpus", "4", "--preemptible")
    victim.ask("catch SIGTERM")
    machine.cli("run", "--gpus", "2", "true")
    assert victim.wrapper.wait(30) == 137
    assert "was preempted (for claim" in victim.wrapper.stderr.read()
    assert machine.claim(victim.claim)["release_reason"] == "preempted"


def test_a_gang_is_one_task_that_run_joins_on_each_node(machine):
    card = {"uuid": "GPU-n2", "minor": 0, "model": machine.gpus()[0]["model"]}
    machine.admin.call("PUT", "/v1/nodes/n2", dict, {"gpus": [card]})
    me = json.loads(machine.cli("reserve", "--gpus", "0", "--json").stdout)["owner"]
    task = machine.as_admin("reserve", "--nodes", "2", "--owner", me).stdout.strip()
    job = machine.job("--claim", task)
    assert job.environment["GPULEDGER_TASK"] == task
    workers = machine.admin.get(f"/v1/tasks/{task}", dict)["claims"]
    assert {(w["node"], w["state"]) for w in workers} == {("n1", "assigned"), ("n2", "reserved")}
    machine.as_admin("release", task, "--wait")
    machine.as_admin("node", "remove", "n2")


def test_a_timeout_of_zero_gives_up_at_once(machine):
    machine.cli("reserve", "--gpus", "4", "--for", "1h")
    assert "gave up" in machine.cli("run", "--timeout", "0s", "true", status=125).stderr
    assert not waiting(machine)
