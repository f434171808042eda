import asyncio

import aiohttp

from tests.support.api import eventually
from tests.support.ledger import T0, running

LOST = "f" * 16
GONE = {"position": 99, "hash": "a" * 64}


async def test_after_a_restart_a_node_is_offered_only_once_its_agent_has_reported(quick_api):
    await quick_api.report()
    await quick_api.restart()
    assert (await quick_api.ok("POST", "/v1/nodes/n1/heartbeat"))["report_needed"]
    assert (await quick_api.call("POST", "/v1/claims", {"gpus": 1})).status == 409
    await quick_api.report()
    assert (await quick_api.claim())["node"] == "n1"


async def test_a_witness_of_another_log_has_the_break_and_its_tasks_recorded(api):
    api.tick(hours=2)
    tasks = [running(LOST, ["GPU-n1-0"], T0)]
    for _ in range(2):
        await api.report(claims=tasks, seen=GONE)
    fleet = await api.get("/v1/status")
    assert [(b["witness"], b["position"]) for b in fleet["breaks"]] == [("n1", 99)]
    assert [gpu["state"] for gpu in fleet["nodes"][0]["gpus"]] == [
        "assigned",
        "free",
        "free",
        "free",
    ]


async def test_a_checkpoint_that_the_log_holds_is_no_break(quick_api):
    await quick_api.report(seen=await quick_api.get("/v1/audit/checkpoint"))
    assert (await quick_api.get("/v1/status"))["breaks"] == []


async def test_a_refused_report_closes_the_node_and_still_records_the_break(quick_api):
    await quick_api.report()
    await quick_api.node("n2")
    refused = await quick_api.report(claims=[running(LOST, ["GPU-n2-0"], T0)], seen=GONE)
    fleet = await quick_api.get("/v1/status", node="n1")
    assert (refused.status, len(fleet["breaks"])) == (409, 1)
    assert {gpu["state"] for gpu in fleet["nodes"][0]["gpus"]} == {"withheld"}


async def test_a_report_sent_twice_at_once_records_a_lost_claim_once(api):
    tasks = [running(LOST, ["GPU-n1-0"], T0, ended_at=api.tick(hours=1))]
    await asyncio.gather(*(api.report(claims=tasks) for _ in range(3)))
    assert len((await api.get("/v1/history"))["holdings"]) == 1


async def test_a_second_agent_is_refused_while_the_first_is_connected(quick_api):
    api, first = quick_api, quick_api.session
    assert (await api.report(supervisor="first")).status == 200
    async with aiohttp.ClientSession() as api.session:
        assert (await api.report(supervisor="second")).body["type"].endswith("node-taken")
        await first.close()

        async def let_in():
            return (await api.report(supervisor="second")).status == 200

        await eventually(let_in)
