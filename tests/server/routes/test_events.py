import asyncio
import json

STREAM = {"Accept": "text/event-stream"}


async def read(response, count):
    found = []
    while len(found) < count:
        lines = (await response.content.readuntil(b"\n\n")).decode().splitlines()
        fields = dict(line.split(": ", 1) for line in lines if ": " in line)
        if "id" in fields:
            assert json.loads(fields["data"])["position"] == int(fields["id"])
            found.append(int(fields["id"]))
    return found


async def test_pages_hold_each_event_once(api):
    await api.node()
    for _ in range(5):
        await api.claim(gpus=0)
    events = await api.every("/v1/events", "events", after=1, limit=2)
    assert [event["position"] for event in events] == [2, 3, 4, 5, 6, 7]
    assert set(events[0]) >= {"position", "time", "type", "actor", "data", "hash"}


async def test_a_stream_resumes_with_nothing_missed_or_doubled(api):
    await api.node()

    async def write():
        for _ in range(20):
            await asyncio.gather(*(api.claim(gpus=0) for _ in range(5)))

    writing, seen = asyncio.create_task(write()), [0]
    while seen[-1] < 102:
        headers = {**STREAM, "Last-Event-ID": str(seen[-1])}
        async with api.request("GET", "/v1/events", headers=headers) as response:
            seen += await read(response, 17)
    await writing
    assert seen == list(range(103))


async def test_resuming_from_an_event_that_the_log_no_longer_holds_is_refused(quick_api):
    headers = {**STREAM, "Last-Event-ID": f"1:{'a' * 64}"}
    assert (await quick_api.call("GET", "/v1/events", headers=headers)).status == 409


async def test_a_reader_that_has_stopped_reading_does_not_hold_up_the_writer(quick_api):
    api = quick_api
    async with api.request("GET", "/v1/events", headers=STREAM) as stalled:
        for number in range(250):  # some 15 MB, which no socket buffer holds
            attributes = {f"a{n}": f"{number:x<999}" for n in range(60)}
            await api.ok("PUT", "/v1/nodes/n1", {"gpus": [], "attributes": attributes})
        assert await read(stalled, 251) == list(range(1, 252))


async def test_a_stream_ends_when_its_token_is_revoked(quick_api):
    token = await quick_api.token("eve", "auditor")
    async with quick_api.request("GET", "/v1/events", token=token, headers=STREAM) as response:
        assert await read(response, 2) == [1, 2]
        await quick_api.ok("DELETE", "/v1/tokens/eve")
        (rest,) = await asyncio.gather(response.read(), return_exceptions=True)
    assert not isinstance(rest, bytes) or b"token.revoked" not in rest
