"""An agent's poll: a heartbeat that waits for a change on its node."""

import asyncio

import pytest

from gpuledger.api.protocol import NODE_HEADER, USER_HEADER
from gpuledger.core import commands as cmd
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.model.attempt import AttemptId
from gpuledger.server.leader import long_polls
from gpuledger.server.routes import agents
from tests.support.api import eventually
from tests.support.ledger import T0, job_request, running

LONG = 300  # past the test's own timeout


def poll(api, node="n1", **body):
    return api.ok("POST", f"/v1/nodes/{node}/poll", body)


async def waiting_poll(api, **body):
    after = (await poll(api))["position"]
    waiting = asyncio.create_task(poll(api, after=after, wait=LONG, **body))
    polls = api.leader.term().writer.long_polls

    async def is_waiting():
        return long_polls.of_node("n1") in polls._polls

    await eventually(is_waiting)
    return waiting


async def test_a_poll_waits_for_a_change_on_its_own_node(quick_api):
    for node in ("n1", "n2"):
        await quick_api.report(node)
    waiting = await waiting_poll(quick_api)
    await quick_api.claim(node="n2")
    assert not waiting.done()
    claim = await quick_api.claim(node="n1")
    polled = await waiting
    assert (polled["changed"], [each["id"] for each in polled["claims"]]) == (True, [claim["id"]])


async def test_claims_are_sent_again_only_if_they_have_changed(quick_api):
    await quick_api.report()
    claim = await quick_api.claim()
    first = await poll(quick_api, wait=LONG)
    assert (first["changed"], len(first["claims"])) == (True, 1)
    same = await poll(quick_api, after=first["position"], wait=0.01)
    assert (same["changed"], same["claims"]) == (False, [])
    await quick_api.act(claim, "release")
    emptied = await poll(quick_api, after=same["position"], wait=LONG)
    assert (emptied["changed"], emptied["claims"]) == (True, [])


async def test_a_polls_readings_count_while_it_waits_and_a_bad_one_is_dropped(quick_api):
    await quick_api.report(gpus=2)
    good, bad = (gpu["uuid"] for gpu in (await quick_api.get("/v1/gpus"))["gpus"])
    readings = [
        {"uuid": good, "age_seconds": 0, "utilisation": 40},
        {"uuid": bad, "age_seconds": 0, "utilisation": 400},
    ]
    waiting = await waiting_poll(quick_api, gpus=readings)
    usages = [gpu["usage"] for gpu in (await quick_api.get("/v1/gpus"))["gpus"]]
    assert [usage and usage["utilisation"] for usage in usages] == [40, None]
    await quick_api.claim()
    await waiting


@pytest.mark.parametrize("ahead", [0, 1000])
async def test_a_poll_does_not_wait_for_a_service_that_needs_a_report(quick_api, ahead):
    await quick_api.report()
    await quick_api.restart()
    after = await quick_api.position() + ahead
    assert (await poll(quick_api, after=after, wait=LONG))["report_needed"]


async def test_a_step_of_the_clock_changes_every_nodes_claims(quick_api):
    await quick_api.report()
    await quick_api.claim(duration=3600)
    before = await poll(quick_api)
    quick_api.leader.term().writer.submit(cmd.StepClock(SYSTEM, 600))
    after = await poll(quick_api, after=before["position"], wait=LONG)
    assert after["claims"][0]["expires_at"] > before["claims"][0]["expires_at"]


async def test_a_node_with_many_claims_gets_them_all(quick_api, monkeypatch):
    monkeypatch.setattr(agents, "CLAIMS_AT_ONCE", 2)
    await quick_api.report()
    batch = {"reserve": [{"gpus": 0, "node": "n1"}] * 100}
    made = (await quick_api.ok("POST", "/v1/claims/batch", batch))["reserve"]
    assert [c["id"] for c in (await poll(quick_api))["claims"]] == [c["id"] for c in made]


async def test_a_second_agent_is_refused_while_the_first_one_polls(quick_api):
    await quick_api.report()
    waiting = await waiting_poll(quick_api, supervisor="first")
    second = await quick_api.call("POST", "/v1/nodes/n1/poll", {"supervisor": "second"})
    assert (second.status, second.body["code"]) == (409, "node_taken")
    await quick_api.claim()
    await waiting


async def test_a_poll_without_readings_does_not_end_a_claim_that_was_idle_before(quick_api):
    await quick_api.report()
    await quick_api.ok("PUT", "/v1/quotas/user/alice", {"idle": 600})
    claim = await quick_api.claim(await quick_api.token("alice"), duration=99999)

    async def state_after(seconds, idle_seconds=None):
        quick_api.tick(seconds=seconds)
        reading = {"claim": claim["id"], "age_seconds": 0, "idle_seconds": idle_seconds}
        await poll(quick_api, claims=[reading] if idle_seconds else [])
        return (await quick_api.get(f"/v1/claims/{claim['id']}"))["state"]

    assert await state_after(0, 601) == await state_after(570, 1171) == "reserved"
    assert await state_after(45) == "reserved"
    assert await state_after(0, 1216) == "released"


async def test_a_lost_job_that_is_submitted_again_changes_its_running_claim(quick_api):
    job, attempt = job_request("a" * 16, task="lost"), AttemptId("a" * 16, None, 1)
    lost = running("f" * 16, ["GPU-n1-0"], T0, attempt=attempt, transient=True)
    await quick_api.report(takes_jobs=True, claims=[lost])
    before = await poll(quick_api)
    as_owner = {NODE_HEADER: "n1", USER_HEADER: lost["owner"]}
    await quick_api.ok("POST", "/v1/jobs", job, headers=as_owner)
    after = await poll(quick_api, after=before["position"])
    assert [bool(each["claims"][0]["job_file"]) for each in (before, after)] == [False, True]
