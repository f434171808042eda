import asyncio
from contextlib import AsyncExitStack

import pytest

from gpuledger.server import admission, writer
from tests.support.api import eventually
from tests.support.gate import Gate


@pytest.fixture
async def api(quick_api):
    await quick_api.node()
    quick_api.greedy, quick_api.other = [await quick_api.token(name, "auditor") for name in "ab"]
    return quick_api


def is_busy(reply):
    return (reply.status, reply.headers.get("Retry-After")) == (429, "1")


async def under_way(api, calls):
    async def reached():
        return api.leader.term().admission._calls == calls

    await eventually(reached)


async def test_one_tokens_long_polls_are_limited_and_cost_the_others_nothing(api, monkeypatch):
    monkeypatch.setattr(admission, "MAX_CALLS", 20)
    path = f"/v1/assignments?after={await api.position()}&wait=60"
    polls = asyncio.gather(*(api.call("GET", path, token=api.greedy) for _ in range(20)))
    await under_way(api, 20)
    assert is_busy(await api.call("GET", "/v1/gpus", token=api.greedy))
    await api.ok("GET", "/v1/gpus", token=api.other)
    await api.claim()
    assert {reply.status for reply in await polls} == {200}
    await under_way(api, 0)


async def test_one_tokens_costly_questions_wait_in_a_short_line_of_their_own(api, monkeypatch):
    monkeypatch.setattr(admission, "MAX_IN_LINE", 5)
    gate = Gate(api)
    write = asyncio.create_task(api.claim())
    await gate.reached.wait()
    asked = [
        asyncio.create_task(api.call("GET", "/v1/status", token=api.greedy)) for _ in range(30)
    ]
    await under_way(api, 1 + admission.TURNS + 5)
    await eventually(lambda: asyncio.sleep(0, sum(each.done() for each in asked) == 21))
    other = asyncio.create_task(api.call("GET", "/v1/status", token=api.other))
    gate.open.set()
    replies = await asyncio.gather(*asked)
    assert sum(map(is_busy, replies)) == 30 - admission.TURNS - 5
    assert (await other).status == 200
    await write


async def test_streams_are_limited(api):
    live = {"Accept": "text/event-stream"}
    async with AsyncExitStack() as stack:
        for _ in range(admission.MAX_STREAMS):
            opening = api.request("GET", "/v1/events", token=api.greedy, headers=live)
            assert (await stack.enter_async_context(opening)).status == 200
        assert is_busy(await api.call("GET", "/v1/events", token=api.greedy, headers=live))
        await api.ok("GET", "/v1/events", token=api.greedy)


async def test_a_full_service_still_hears_its_agents(api, monkeypatch):
    agent = await api.token("n1", "agent", node="n1")
    monkeypatch.setattr(admission, "MAX_IN_ALL", 0)
    refused = await api.call("GET", "/v1/gpus")
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    await api.ok("POST", "/v1/nodes/n1/heartbeat", token=agent)


async def test_what_the_database_cannot_keep_up_with_is_refused_at_once(api, monkeypatch):
    monkeypatch.setattr(writer, "MAX_PENDING", 2)
    gate = Gate(api)
    first = asyncio.create_task(api.claim())
    await gate.reached.wait()
    more = [asyncio.create_task(api.call("POST", "/v1/claims", {"gpus": 0})) for _ in range(3)]
    (refused,), _ = await asyncio.wait(more, timeout=30, return_when=asyncio.FIRST_COMPLETED)
    assert refused.result().status == 503
    gate.open.set()
    await asyncio.gather(first, *more)
