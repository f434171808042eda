import asyncio
from datetime import timedelta

import aiohttp
import msgspec
import pytest

from gpuledger.agent import sync
from gpuledger.api.protocol import POLL_REPLY_SECONDS
from gpuledger.api.views.fleet import Pulse
from gpuledger.server.routes import agents
from tests.support.api import eventually
from tests.support.ledger import T0, cards, running

LOST, BAD = "f" * 16, "e" * 16
HOUR = timedelta(hours=1)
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


async def states(api, node="n1"):
    return [gpu["state"] for gpu in (await api.get(f"/v1/nodes/{node}"))["gpus"]]


@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        (running(BAD, ["GPU-n1-1", "GPU-n2-0"], T0), "withheld free free"),
        (running(BAD, ["GPU-n1-0", "GPU-n1-1"], T0 + HOUR), "withheld free free"),
        (running(BAD, ["GPU-n1-1", "GPU-n1-1"], T0), "withheld free free"),
        (running(BAD, ["GPU-n1-1"], "last Tuesday"), "withheld free free"),
        (running(BAD, ["GPU-n1-1"], T0, resources={"cpus": "many"}), "withheld free free"),
        (running("no id", ["GPU-n1-1"], T0), "withheld free free"),
        (running(LOST, ["GPU-n1-1"], T0), "withheld free free"),
        (running(BAD, 7, T0), "withheld withheld withheld"),
        ("nonsense", "withheld withheld withheld"),
        (running(BAD, ["GPU-n1-1"], T0, task="a\nb", share=7, novel=1), "assigned free free"),
        (running(BAD, ["GPU-n1-1"], "0001-01-01T00:00:00+05:00"), "assigned free free"),
    ],
)
async def test_a_bad_line_costs_only_the_gpus_in_doubt(quick_api, bad, expected):
    api, good = quick_api, running(LOST, ["GPU-n1-0"], T0)
    await api.node("n2")
    api.tick(hours=2)
    assert (await api.report(claims=[good, bad], seen=GONE)).status == 200
    assert await states(api) == ["assigned", *expected.split()]
    assert await states(api, "n2") == ["free"] * 4
    position = await api.position()
    assert not (await api.report(claims=[good, bad], seen=GONE)).body["report_needed"]
    assert await api.position() == position
    await api.report(claims=[good])
    assert "withheld" not in await states(api)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ({"uuid": "GPU-c", "minor": 2, "memory_mib": -1}, "free free withheld"),
        ({"uuid": "GPU-c", "minor": 1}, "free withheld withheld"),
        ({"uuid": "GPU-c", "minor": 2, "index": 1}, "free withheld withheld"),
        ({"uuid": "GPU-b", "minor": 2}, "free withheld"),
        ({"uuid": "", "minor": 2}, "free free"),
    ],
)
async def test_a_bad_line_of_the_inventory_costs_only_that_gpu(quick_api, gpu, expected):
    inventory = {"gpus": [*cards("GPU-a", "GPU-b"), gpu], "resources": {"cpus": 8, "x": 0.0001}}
    assert (await quick_api.report(inventory=inventory)).status == 200
    assert await states(quick_api) == expected.split()
    node = await quick_api.get("/v1/nodes/n1")
    assert (node["resources"], "too small" in node["warnings"][-1]) == ({"cpus": 8}, True)


async def test_a_user_whose_name_is_not_valid_still_withholds_the_gpu(quick_api):
    await quick_api.report(gpus=2, outside={"GPU-n1-1": ["a\0"]})
    assert await states(quick_api) == ["free", "withheld"]


async def test_a_report_whose_frame_is_bad_is_refused_by_name(quick_api):
    refused = await quick_api.report(enforcement="strict")
    assert (refused.status, "enforcement" in refused.body["detail"]) == (422, True)


async def test_a_bad_job_costs_no_other_and_is_not_closed_as_lost(quick_api):
    async def tell(*jobs):
        await quick_api.ok("PUT", "/v1/nodes/n1/jobs", {"jobs": jobs})

    await quick_api.report(scheduler="slurm")
    job = {"id": LOST, "task": "1", "owner": "bob", "gpus": ["GPU-n1-0"], "began_at": T0}
    await tell(job)
    await tell(job | {"began_at": "?"}, job | {"id": BAD, "gpus": ["GPU-n1-1"], "owner": "b\tb"})
    assert await states(quick_api) == ["assigned", "assigned", "withheld", "withheld"]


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


async def test_a_bad_reading_or_user_costs_a_heartbeat_nothing_else(quick_api):
    await quick_api.report(gpus=2)
    readings = [{"uuid": "GPU-n1-0", "age_seconds": 0, "utilisation": 40}, {"uuid": "GPU-n1-1"}]
    body = {"gpus": readings, "outside": {"GPU-n1-1": ["a\0"]}}
    await quick_api.ok("POST", "/v1/nodes/n1/heartbeat", body)
    gpus = (await quick_api.get("/v1/nodes/n1"))["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["free", "withheld"]
    assert (gpus[0]["usage"]["utilisation"], gpus[1]["usage"]) == (40, None)


async def test_a_bad_hash_among_the_revoked_costs_the_report_nothing(quick_api):
    assert (await quick_api.report(gpus=1, revoked=["not a hash"])).status == 200
    assert await states(quick_api) == ["free"]


async def test_of_many_reports_at_once_only_one_from_another_log_is_a_break(api):
    seen = {}
    for number in range(8):
        pulse = (await api.report(f"n{number}")).body
        seen[f"n{number}"] = {"position": pulse["position"], "hash": pulse["hash"]}
    seen["n5"]["hash"] = "a" * 64
    await api.restart()
    await asyncio.gather(*(api.report(node, seen=each) for node, each in seen.items()))
    assert [each["witness"] for each in (await api.get("/v1/status"))["breaks"]] == ["n5"]


async def test_a_large_fleets_heartbeats_are_spaced_within_the_node_timeout(quick_api, monkeypatch):
    quick_api.node_timeout, pulses = 30, []
    await quick_api.restart()
    for per_second in (1000, 0.125, 0.001):
        monkeypatch.setattr(agents, "HEARTBEATS_PER_SECOND", per_second)
        pulses.append(msgspec.convert((await quick_api.report()).body, Pulse))
    monkeypatch.setattr(sync.random, "uniform", max)
    assert list(map(sync.heartbeat_pause, pulses)) == [5, 8, 10.5]
    assert 2 * pulses[-1].spacing + POLL_REPLY_SECONDS < 30  # so one poll may get lost
