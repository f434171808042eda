"""Work that is too long for one turn of the loop, and waiters that cannot be decided."""

import pytest

from gpuledger.core.scheduler import granting
from gpuledger.core.scheduler.attempt import GrantAttempt
from gpuledger.core.scheduler.service_state import NODES_IN_A_STEP
from gpuledger.server.leader import writer
from gpuledger.server.routes import claims
from tests.support.api import eventually


async def in_state(api, claim, state):
    async def is_so():
        reply = await api.call("GET", f"/v1/claims/{claim['id']}")
        return reply.status == 200 and reply.body["state"] == state and reply.body

    return await eventually(is_so)


async def test_a_search_of_many_steps_gives_the_same_answers_as_a_short_one(quick_api, monkeypatch):
    monkeypatch.setattr(claims, "STEPS_AT_ONCE", 1)
    api, key = quick_api, {"Idempotency-Key": "k"}
    for number in range(4):
        await api.node(f"n{number}", 1)
    gang = await api.ok("POST", "/v1/claims", {"gpus": 1, "nodes": 3}, headers=key)
    again = await api.ok("POST", "/v1/claims", {"gpus": 1, "nodes": 3}, headers=key)
    assert (gang["state"], again["id"]) == ("reserved", gang["id"])
    bodies = [{"nodes": 2}, {"nodes": 5}, {"nodes": 2, "wait": True}]
    replies = [await api.call("POST", "/v1/claims", {"gpus": 1, **body}) for body in bodies]
    assert [reply.status for reply in replies] == [409, 422, 202]


@pytest.mark.parametrize("fault", ["raises", "never ends", "is slow", "breaks a promise"])
async def test_a_waiter_that_cannot_be_decided_is_set_aside_alone(quick_api, monkeypatch, fault):
    api, search, grant, clock = quick_api, GrantAttempt.search, GrantAttempt.grant, [0]
    await api.node(gpus=1)
    holder = await api.claim()
    bad, behind = [await api.claim(wait=True) for _ in range(2)]

    def faulty_search(attempt, **how):
        if attempt.claimant.claim == bad["id"]:
            if fault == "raises":
                raise KeyError("a bug")
            clock[0] += 5 * (fault == "is slow")
            while fault in ("never ends", "is slow"):
                yield
        return (yield from search(attempt, **how))

    def faulty_grant(attempt, proposal):
        return grant(attempt, proposal) * (2 if attempt.claimant.claim == bad["id"] else 1)

    monkeypatch.setattr(granting, "MAX_STEPS", 1000 if fault == "never ends" else 10**9)
    monkeypatch.setattr(writer, "thread_time", lambda: clock[0])
    monkeypatch.setattr(GrantAttempt, "search", faulty_search)
    monkeypatch.setattr(GrantAttempt, "grant", faulty_grant)

    async def is_released():
        return (await api.call("POST", f"/v1/claims/{holder['id']}/release")).status == 200

    await eventually(is_released)
    await in_state(api, behind, "reserved")
    await api.restart()
    assert "set aside" in (await in_state(api, bad, "queued"))["warning"]
    assert "set aside" in (await api.get(f"/v1/claims/{bad['id']}/why"))["reason"]
    await api.act(behind, "release")
    assert (await api.claim(wait=True))["state"] == "reserved"
    assert (await api.act(bad, "release"))["release_reason"] == "cancelled"


async def test_nodes_are_indexed_before_the_first_claim_needs_them(quick_api):
    for number in range(3 * NODES_IN_A_STEP):
        await quick_api.report(f"n{number}")

    async def is_indexed():
        return len(quick_api.leader.term().writer.state._stale) <= NODES_IN_A_STEP

    await eventually(is_indexed)
