"""The service on clocks that the test moves: its own, the monotonic one and the agents'."""

import asyncio
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

import pytest

from gpuledger.core.log import export
from gpuledger.core.log.audit import Audit
from gpuledger.server.leader import clock_watch, election, timers
from gpuledger.server.leader.clock import LedgerClock, MachineClocks
from gpuledger.store.history.tables import compare
from tests.support.api import Api, eventually
from tests.support.databases import load, opened
from tests.support.ledger import T0, Ledger, cards, running

HOUR, DAY = 3600, 86400


class FakeMachine(MachineClocks):
    def __init__(self, boot="first", elapsed=0, wrong_by=0):
        self.boot_id, self.elapsed, self.wrong_by = boot, elapsed, wrong_by

    def true_time(self):
        return T0.timestamp() + self.elapsed

    def wall(self):
        return self.true_time() + self.wrong_by

    def uptime(self):
        return 1000 + self.elapsed

    def boot(self):
        return self.boot_id


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    for module in (timers, clock_watch):
        monkeypatch.setattr(module, "TICK_SECONDS", 0.01)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@asynccontextmanager
async def serving(url, machine):
    """With so short a node timeout, claims may expire from the start."""
    async with Api(url, node_timeout=0.01, clock=LedgerClock(machine)) as api:
        yield api


async def no_clock():
    return None


def since_t0(text):
    return round((datetime.fromisoformat(text) - T0).total_seconds())


async def ledger_time(api):
    return since_t0((await api.get("/v1/clock"))["time"])


async def events(api, type_):
    return [e["data"] for e in (await api.get("/v1/events"))["events"] if e["type"] == type_]


async def state_of(api, claim):
    """Once expiry has had its turn, as a claim that is due shows."""
    due = await api.claim(gpus=0, duration=0.000001)
    api.leader.term().writer.clock.machine.elapsed += 0.001

    async def has_expired():
        return (await api.get(f"/v1/claims/{due['id']}"))["state"] == "released"

    await eventually(has_expired)
    return (await api.get(f"/v1/claims/{claim['id']}"))["state"]


async def gpu_hours(api, **query):
    return round(sum(row["gpu_hours"] for row in (await api.get("/v1/usage", **query))["rows"]), 3)


@pytest.mark.parametrize("wrong_by", [DAY, -DAY])
async def test_a_jump_of_the_clock_ends_no_task_bills_nothing_and_is_recorded(url, wrong_by):
    machine = FakeMachine()
    async with serving(url, machine) as api:
        await api.node()
        claim = await api.claim(duration=8 * HOUR)
        machine.elapsed, machine.wrong_by = 36, wrong_by
        (dispute,) = await eventually(lambda: events(api, "clock.disputed"))
        assert dispute["offsets"] == {"the service's clock": wrong_by}
        assert "1d00h" in (await api.get("/v1/status"))["clock_warning"]
        assert (await state_of(api, claim), await gpu_hours(api)) == ("reserved", 0.01)
        machine.wrong_by, machine.elapsed = 0, 8 * HOUR
        assert (await state_of(api, claim), await gpu_hours(api)) == ("released", 8)
        assert (await api.get("/v1/status"))["clock_warning"] is None


async def test_a_restart_on_a_wrong_clock_goes_by_the_monotonic_one(url):
    async with serving(url, FakeMachine()) as api:
        await api.node()
        claim = await api.claim(duration=8 * HOUR)
    async with serving(url, FakeMachine(elapsed=HOUR, wrong_by=DAY)) as api:
        assert (await ledger_time(api), await state_of(api, claim)) == (HOUR, "reserved")


async def test_after_a_reboot_the_time_that_has_passed_counts(url):
    async with serving(url, FakeMachine()) as api:
        await api.node()
        claim = await api.claim(duration=8 * HOUR)
    async with serving(url, FakeMachine("second", DAY)) as api:
        assert (await ledger_time(api), await state_of(api, claim)) == (DAY, "released")


async def test_after_a_reboot_on_a_wrong_clock_the_agents_clocks_are_read_first(url):
    async with Api(url, clock=LedgerClock(FakeMachine())) as api:
        token = await api.token("n1", "agent", node="n1")
        await api.report()
    machine = FakeMachine("second", HOUR, DAY)
    async with Api(url, wait=False, clock=LedgerClock(machine)) as api:

        async def is_heard():
            told = {"GPULedger-Clock": str(machine.true_time())}
            return (
                await api.call("POST", "/v1/nodes/n1/heartbeat", None, token, told)
            ).status == 200

        await eventually(is_heard)
        assert await ledger_time(api) == HOUR


async def test_a_start_on_a_wrong_clock_goes_by_the_database_clock(cluster):
    machine = MachineClocks()
    machine.wall = lambda: MachineClocks().wall() + DAY
    async with Api(cluster.create_database(), clock=LedgerClock(machine)) as api:
        clock = await api.get("/v1/clock")
        assert [round(offset / HOUR) for offset in clock["offsets"].values()] == [24, 0]
        assert clock["ahead_seconds"] == 0


@pytest.mark.parametrize(("agent_ahead", "is_believed"), [(DAY, True), (0, False)])
async def test_a_jump_that_lasts_is_believed_unless_the_agents_deny_it(
    url, agent_ahead, is_believed
):
    machine = FakeMachine()
    async with serving(url, machine) as api:
        await api.node()
        await api.node("quiet", 0)
        claim = await api.claim(duration=8 * HOUR)
        machine.wrong_by = DAY
        for machine.elapsed in range(0, 181, 20):
            told = {"GPULedger-Clock": str(machine.true_time() + agent_ahead)}
            await api.ok("POST", "/v1/nodes/quiet/heartbeat", headers=told)
            await asyncio.sleep(0.03)
        if is_believed:
            await eventually(lambda: events(api, "clock.stepped"))
        assert await ledger_time(api) == 180 + DAY * is_believed
        assert (await state_of(api, claim), await gpu_hours(api)) == ("reserved", 0.05)
        machine.elapsed = 8 * HOUR
        assert await state_of(api, claim) == "released"


@pytest.fixture
async def log_ahead(new_database):
    """As a release with no checks left it: the clock ran a day ahead an hour in, then came back."""
    ledger = Ledger()
    ledger.node("n1", cards("GPU-a", "GPU-b", "GPU-c", "GPU-d"))
    killed = ledger.reserve(gpus=1, duration=8 * HOUR)
    long = ledger.reserve(gpus=1, duration=26 * HOUR)
    ledger.wait(hours=25)
    late = ledger.enforce(ledger.reserve(gpus=1, duration=4 * HOUR))
    await load(url := new_database(), ledger.entries)
    return url, *({"id": claim.id} for claim in (killed, long, late))


async def test_a_log_that_is_ahead_keeps_time_until_an_admin_sets_it_back(log_ahead, monkeypatch):
    monkeypatch.setattr(LedgerClock, "read_database_clock", lambda *_: no_clock())
    (url, killed, long, late), machine = log_ahead, FakeMachine(elapsed=HOUR)
    async with serving(url, machine) as api:
        assert "clock set-back" in (await api.get("/v1/status"))["clock_warning"]
        short = await api.claim(duration=HOUR)
        machine.elapsed += 2 * HOUR
        assert [await state_of(api, claim) for claim in (long, short)] == ["reserved", "released"]

        wrong = await api.call("POST", "/v1/clock/set-back", {"reason": "r", "since": 3})
        assert (wrong.status, "position 3" in wrong.body["detail"]) == (422, True)
        before = await api.get("/v1/audit/export")
        clock = await api.ok("POST", "/v1/clock/set-back", {"reason": "NTP gave tomorrow"})
        assert (since_t0(clock["time"]), clock["warning"]) == (3 * HOUR, None)
        assert (await api.call("POST", "/v1/clock/set-back", {"reason": "again"})).status == 409

        ends = [(await api.get(f"/v1/claims/{c['id']}"))["expires_at"] for c in (long, late)]
        assert [since_t0(end) for end in ends] == [26 * HOUR, 5 * HOUR]
        holdings = (await api.get("/v1/history"))["holdings"]
        assert [
            (since_t0(h["reserved_at"]), h["released_at"] and since_t0(h["released_at"]))
            for h in holdings
        ] == [
            (0, HOUR),
            (0, None),
            (HOUR, None),
            (HOUR, 3 * HOUR),
        ]
        assert await gpu_hours(api) == 1 + 3 + 2 + 2
        at = (T0 + timedelta(hours=2)).isoformat()
        (holder,) = (await api.get("/v1/who", gpu=holdings[2]["gpu"], at=at))["holders"]
        assert (holder["id"], holder["state"], since_t0(holder["reserved_at"])) == (
            late["id"],
            "assigned",
            HOUR,
        )
        then = (await api.get("/v1/status", at=at))["claims"]
        assert {(c["id"], since_t0(c["reserved_at"])) for c in then} == {
            (long["id"], 0),
            (late["id"], HOUR),
            (short["id"], HOUR),
        }
        assert killed["id"] == holdings[0]["claim"]

        after = await api.get("/v1/audit/export")
        assert after.startswith(before)
        audit = Audit()
        audit.take(list(export.read(after.splitlines())))
        head = audit.finish()
    async with opened(url) as database:
        assert [each async for each in compare.differences(database, head.position)] == []
    async with serving(url, machine) as api:
        assert await ledger_time(api) == 3 * HOUR


async def test_setting_the_clock_back_corrects_the_times_of_jobs(log_ahead, monkeypatch):
    monkeypatch.setattr(LedgerClock, "read_database_clock", lambda *_: no_clock())
    async with Api(log_ahead[0], clock=LedgerClock(FakeMachine(elapsed=HOUR))) as api:
        await api.report("n2", takes_jobs=True)
        job = await api.job("alice", node="n2")
        attempt = next(claim for claim in await api.holding() if claim["attempt"])
        await api.act(attempt, "assign", {"supervisor": "s", "enforcement": "none"}, as_agent=True)
        await api.act(attempt, "release", {"cause": "exited", "exit_status": 0}, as_agent=True)
        await api.ok("POST", "/v1/clock/set-back", {"reason": "r"})
        job = await api.get(f"/v1/jobs/{job['id']}")
        (member,) = (await api.get(f"/v1/jobs/{job['id']}/members"))["members"]
    times = job["submitted_at"], job["ended_at"], member["started_at"], member["ended_at"]
    assert list(map(since_t0, times)) == [HOUR] * 4


async def test_an_agent_does_not_bring_back_an_end_from_the_wrong_clock(log_ahead, monkeypatch):
    monkeypatch.setattr(LedgerClock, "read_database_clock", lambda *_: no_clock())
    url, _, _, late = log_ahead
    async with Api(url, clock=LedgerClock(FakeMachine(elapsed=HOUR))) as api:
        claim = await api.get(f"/v1/claims/{late['id']}")
        gpus = [gpu["uuid"] for gpu in claim["gpus"]]
        line = running(claim["id"], gpus, claim["reserved_at"], expires_at=claim["expires_at"])
        await api.ok("POST", "/v1/clock/set-back", {"reason": "r"})
        await api.report(claims=[line], supervisor="supervisor")
        assert since_t0((await api.get(f"/v1/claims/{late['id']}"))["expires_at"]) == 5 * HOUR


@pytest.mark.parametrize("date", ["1969-12-31T00:00:00Z", "1970-01-02T00:00:00Z"])
async def test_a_task_dated_by_a_clock_that_was_never_set_is_neither_billed_for_it_nor_ended(
    quick_api, date
):
    await quick_api.report(claims=[running("f" * 16, ["GPU-n1-0"], date, expires_at=date)])
    quick_api.tick(hours=2)
    (claim,) = (await quick_api.get("/v1/assignments"))["claims"]
    assert (claim["expires_at"], await gpu_hours(quick_api, by="day")) == (None, 2)


async def test_a_step_that_was_believed_wrongly_can_be_taken_back(url):
    machine = FakeMachine()
    async with serving(url, machine) as api:
        await api.node()
        claim = await api.claim(duration=8 * HOUR)
        token = await api.token("alice", duration=8 * HOUR)
        machine.wrong_by = DAY

        async def has_stepped():
            machine.elapsed += 20
            return await events(api, "clock.stepped")

        await eventually(has_stepped)
        assert (await api.call("GET", "/v1/clock", token=token)).status == 200
        machine.wrong_by, machine.elapsed = 0, 2 * HOUR
        await api.claim(gpus=0)
        await api.ok("POST", "/v1/clock/set-back", {"reason": "the clock was wrong after all"})
        assert since_t0((await api.get(f"/v1/claims/{claim['id']}"))["expires_at"]) == 8 * HOUR
        usage = await api.get("/v1/usage")
        assert (await gpu_hours(api), usage["unconfirmed"]) == (2, [])
        position = await api.position()
    async with opened(url) as database:
        assert [each async for each in compare.differences(database, position)] == []


async def test_an_agents_clock_that_is_heard_only_after_the_start_still_saves_the_task(
    url, monkeypatch
):
    monkeypatch.setattr(election, "LISTEN_SECONDS", 0)
    async with serving(url, FakeMachine()) as api:
        await api.node()
        await api.node("quiet", 0)
        claim = await api.claim(duration=8 * HOUR)
    machine = FakeMachine("second", HOUR, DAY)
    async with Api(url, clock=LedgerClock(machine)) as api:
        told = {"GPULedger-Clock": str(machine.true_time())}
        await api.ok("POST", "/v1/nodes/quiet/heartbeat", headers=told)
        api.leader.term().timers._node_timeout = 0
        assert await state_of(api, claim) == "reserved"
        await api.ok("POST", "/v1/clock/set-back", {"reason": "the agents are right"})
        assert await gpu_hours(api) == 1


async def test_a_jump_that_could_be_one_of_several_gaps_is_for_the_admin_to_name(url):
    ledger = Ledger()
    ledger.node("n1")
    for hours in (3, 2):  # a quiet spell, and then the jump
        ledger.wait(hours=hours)
        ledger.reserve(gpus=1, duration=DAY)
    await load(url, ledger.entries)
    async with serving(url, FakeMachine(elapsed=4 * HOUR)) as api:
        refused = await api.call("POST", "/v1/clock/set-back", {"reason": "r"})
        assert (refused.status, "3 (at" in refused.body["detail"]) == (409, True)
        await api.ok("POST", "/v1/clock/set-back", {"reason": "r", "since": 3})
        holdings = (await api.get("/v1/history"))["holdings"]
        assert [since_t0(h["reserved_at"]) for h in holdings] == [3 * HOUR, 4 * HOUR]


async def test_a_late_release_is_billed_truly_while_the_ledger_is_ahead(log_ahead, monkeypatch):
    monkeypatch.setattr(LedgerClock, "read_database_clock", lambda *_: no_clock())
    (url, _, _, late), machine = log_ahead, FakeMachine(elapsed=HOUR)
    async with Api(url, clock=LedgerClock(machine)) as api:
        machine.elapsed = 4 * HOUR
        ending = {"cause": "exited", "occurred_at": T0 + timedelta(hours=3)}
        ended = await api.act(late | {"node": "n1"}, "release", ending, as_agent=True)
        assert since_t0(ended["released_at"]) - since_t0(ended["reserved_at"]) == 2 * HOUR
