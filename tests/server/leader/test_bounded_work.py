"""The leader's background work goes in bounded steps. Work is counted, and never timed."""

import asyncio
from datetime import timedelta

import pytest

from gpuledger.api.requests.admin import QuotaRequest
from gpuledger.core import commands as cmd
from gpuledger.core.decisions import claims, recovery
from gpuledger.core.live.readings import Readings
from gpuledger.core.log import events as ev
from gpuledger.core.log import replay as fold
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.model.readings import ClaimReading
from gpuledger.core.state import snapshot
from gpuledger.server.leader import long_polls, timers, writer
from gpuledger.server.routes import maintenance
from gpuledger.store import replay, schema, snapshots
from gpuledger.store.history.tables import claim_history, projection
from gpuledger.store.pacing import Pace
from harness.fleets import Fleet
from tests.store.test_replay import work_in_each_turn
from tests.support.api import Api, eventually
from tests.support.databases import load, opened
from tests.support.ledger import T0, agent_of, running

MANY = 200


@pytest.fixture
def decisions(monkeypatch):
    """The number of facts in each."""
    sizes, decide = [], writer.decide

    def counted(*arguments):
        facts = decide(*arguments)
        sizes.append(len(facts))
        return facts

    monkeypatch.setattr(writer, "decide", counted)
    return sizes


@pytest.fixture
async def large(tmp_path):
    """Nodes that each have a claim for an hour and a spare GPU."""
    fleet = Fleet(keeps_entries=True)
    fleet.now, fleet.url = T0 - timedelta(hours=1), f"sqlite:///{tmp_path}/ledger.db"
    for _ in range(MANY):
        fleet.hold(fleet.node(gpus=2), [0], hours=1)
    await load(fleet.url, fleet.entries)
    return fleet


def sharers(count):
    return [running(f"{n:016x}", [f"GPU-n1-{n % 4}"], T0, share=0.01) for n in range(count)]


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or function(*given))
    return calls


async def until(condition):
    await eventually(lambda: asyncio.sleep(0, condition()))


async def test_claims_expire_a_few_at_a_time_past_one_that_raises(large, decisions, monkeypatch):
    faulty, end = next(iter(large.state.claims)), claims.end
    monkeypatch.setattr(
        claims, "end", lambda s, c, why: 1 / 0 if c.id == faulty else end(s, c, why)
    )
    async with Api(large.url, node_timeout=0.01) as api:
        state = api.leader.term().writer.state
        assert state.expiries.near(api.now) == []
        api.tick(hours=2)
        await until(lambda: list(state.claims) == [faulty])
        assert api.leader.term().writer.state is state
    assert max(decisions) == timers.DECIDED_AT_ONCE


async def test_nodes_go_silent_a_few_at_a_time(large, decisions):
    async with Api(large.url, node_timeout=0.01) as api:
        state = (leading := api.leader.term().writer).state
        for name in list(state.nodes):
            leading.submit(cmd.Heartbeat(SYSTEM, name))
        await until(lambda: all(node.silent_since for node in state.nodes.values()))
    assert max(decisions) == timers.DECIDED_AT_ONCE


async def test_a_large_report_and_the_removal_of_its_node_go_in_steps(quick_api, decisions):
    api, term = quick_api, quick_api.leader.term()
    for _ in range(2):
        assert (await api.report(claims=sharers(MANY))).status == 200
        assert len(term.writer.state.claims) == MANY
    assert max(decisions) <= recovery.WORK_IN_A_PART
    waiter = await api.claim(wait=True)
    await api.node("n2", gpus=1, model="other")
    removed = await api.ok("DELETE", "/v1/nodes/n1?force=true")
    assert len(removed["claims"]) == MANY
    assert max(decisions) <= maintenance.ENDED_AT_ONCE + 2
    assert list(term.writer.state.claims) == [waiter["id"]]
    assert long_polls.of_node("n1") not in term.writer.long_polls._changed_at
    assert not term.timers._alive_at


async def test_no_waiter_is_given_a_node_that_is_being_removed(quick_api):
    lines = [running(f"{n:016x}", [f"GPU-n1-{n}"], T0) for n in range(MANY)]
    await quick_api.report(gpus=MANY, claims=lines)
    waiter = await quick_api.claim(wait=True)
    await quick_api.ok("DELETE", "/v1/nodes/n1?force=true")
    steps = await quick_api.every("/v1/events", "events")
    assert not [e for e in steps if e["type"] == ev.ClaimReserved.type and waiter["id"] in str(e)]


async def test_a_claim_that_ends_between_the_parts_of_a_report_stays_ended(quick_api, monkeypatch):
    api, lines = quick_api, sharers(MANY)
    await api.report(claims=lines)
    leading, parts = api.leader.term().writer, recovery.parts

    def ending_the_last(*arguments):
        first, *rest = parts(*arguments)
        yield first
        leading.submit(cmd.Release(agent_of("n1"), lines[-1]["id"]))
        yield from rest

    monkeypatch.setattr(recovery, "parts", ending_the_last)
    assert (await api.report(claims=lines)).status == 200
    assert lines[-1]["id"] not in leading.state.claims


async def test_a_busy_workers_heartbeat_does_not_check_its_whole_gang(large, monkeypatch):
    async with Api(large.url) as api:
        leading = api.leader.term().writer
        leading.submit(cmd.SetQuota(SYSTEM, ("user", "*"), QuotaRequest(idle=60)))
        gang = await api.claim(nodes=MANY)
        asked = calls_of(monkeypatch, Readings, "idle_seconds")
        path = f"/v1/nodes/{gang['node']}/heartbeat"
        await api.ok("POST", path, {"claims": [ClaimReading(gang["id"], 0)]})
        assert len(asked) == 2
        for claim in leading.state.gang_of(leading.state.claims[gang["id"]]):
            reading = ClaimReading(claim.id, 0, idle_seconds=61)
            leading.state.readings.take(claim.node, [], [reading])
        await api.ok("POST", path, {"claims": [ClaimReading(gang["id"], 0, idle_seconds=61)]})
        assert leading.state.claims[gang["id"]].found_idle_at


async def test_a_snapshot_is_saved_in_small_steps_and_rows(large, monkeypatch):
    monkeypatch.setattr(snapshots, "FRAME_BYTES", 2000)
    monkeypatch.setattr(snapshots, "ROW_BYTES", 2000)
    head, taken = large.fold.head, snapshot.take(large.state)
    encoded, parts = calls_of(monkeypatch, snapshots, "encode"), schema.snapshot_parts
    async with opened(large.url) as database:
        saving = snapshots.save(database, head, taken, Pace(-1))
        assert max(await work_in_each_turn(saving, encoded.__len__)) < MANY / 10
        assert max(len(row.body) for row in await database.fetch(parts.select())) < 4000
        assert await snapshots.newest(database, head.position) == (head, taken)
        async with database.transaction() as connection:
            await connection.execute(parts.delete().where(parts.c.number == 2))
        assert await snapshots.newest(database, head.position) is None


async def test_history_and_a_follower_take_a_few_events_in_a_turn(large, monkeypatch):
    monkeypatch.setattr(replay, "CATCH_UP_SLICE_SECONDS", -1)
    rows_made = calls_of(monkeypatch, claim_history, "claim_row")
    applied = calls_of(monkeypatch, fold, "apply")
    async with opened(large.url) as database:
        async with database.transaction() as connection:
            await projection.clear(connection)
        advancing = projection.advance(database, 2 * MANY, Pace(-1))
        assert await work_in_each_turn(advancing, rows_made.__len__) == [1] * MANY
        work = await work_in_each_turn(replay.catch_up(database, None), applied.__len__)
        assert (sum(work), max(work)) == (2 * MANY, replay.EVENTS_AT_ONCE)
