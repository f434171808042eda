"""Plays the simulation: the past week at once, and from then on in real time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace

from gpuledger import __version__
from gpuledger.api.requests.admin import CordonRequest
from gpuledger.api.requests.reports import Inventory
from gpuledger.core import commands as cmd
from gpuledger.core.log.replay import Fold
from gpuledger.core.model.access import FIRST_ADMIN, SYSTEM
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.demo.fleet import PROFILES
from gpuledger.demo.simulation import Simulation, agent_of
from gpuledger.server.leader.election import Leader, Term
from gpuledger.server.leader.writer import Writer
from gpuledger.store.connect import database_at
from gpuledger.store.database import Unavailable
from gpuledger.store.migrate import migrate

WEEK = timedelta(days=7)
STEP = timedelta(seconds=283)  # not round, so that the times in the history are not either
UNCOMMITTED_EVENTS = 5000
TICK_SECONDS = 2


async def make_history(data_dir: Path, inventories: dict[str, Inventory]) -> Simulation:
    """Write the simulated past to a new SQLite file. Only its dates differ from run to run."""
    end = datetime.now(UTC)
    now = end - WEEK
    simulation, database = Simulation(inventories), database_at(None, data_dir)
    script = _incidents(inventories, end)
    try:
        async with database.lead() as appender:
            await migrate(database)
            writer = Writer(appender, Fold(ServiceState()), lambda: now)
            async with asyncio.TaskGroup() as group:
                writing = group.create_task(writer.run())
                writer.submit(cmd.StartLeading(SYSTEM, __version__))
                simulation.register_nodes(writer)
                while (now := now + STEP) < end:
                    while script and script[0][0] <= now:
                        writer.submit(script.pop(0)[1])
                    _run_scheduler(writer)
                    simulation.step(writer)
                    if writer.head.position - writer.committed.position > UNCOMMITTED_EVENTS:
                        await writer.wait_for_commit()
                now = end
                for profile in PROFILES[:3] * 3:  # large tasks, until there is a queue to look at
                    if len(writer.state.queue.waiting) < 2:
                        simulation.start(writer, profile)
                await writer.wait_for_commit()
                writing.cancel()
    finally:
        await database.close()
    return simulation


@asynccontextmanager
async def running_live(
    simulation: Simulation, leader: Leader
) -> AsyncIterator["asyncio.Task[None]"]:
    """Run the simulation in real time during the block. The yielded task ends only on an error."""

    async def keep_ticking() -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            with suppress(Unavailable):
                _tick(simulation, leader.term())

    _tick(simulation, leader.term())
    simulating = asyncio.create_task(keep_ticking())
    try:
        yield simulating
    finally:
        simulating.cancel()


def _tick(simulation: Simulation, term: Term) -> None:
    """Do directly what agents' heartbeats and waiting users' polls would do over REST."""
    state = term.writer.state
    for name in simulation.inventories.keys() & state.nodes.keys():
        term.timers.note_alive(name)
        if name in state.awaited:
            state.reported(name)
    simulation.step(term.writer)
    for name in simulation.inventories.keys() & state.nodes.keys():
        simulation.measure(term.writer, name)
    for claim in (*state.claims.values(), *(each.claim for each in state.queue.waiting.values())):
        term.scheduler.abandonment.note_poll(claim)


def _run_scheduler(writer: Writer) -> None:
    notes = writer.state.notes
    while notes.has_urgent_work:
        writer.step_scheduler()
    writer.step_scheduler(sweep=True)
    while notes.sweep or notes.has_urgent_work:
        writer.step_scheduler(sweep=not notes.has_urgent_work)


def _incidents(
    inventories: dict[str, Inventory], end: datetime
) -> list[tuple[datetime, cmd.Command]]:
    """A node is serviced, another drops off the network in the night, and a card fails."""
    first, *_, quiet, last = inventories
    *healthy, failing = inventories[last].gpus
    fault = replace(failing, problem="Xid 79: it has fallen off the bus (simulated)")
    broken = replace(inventories[last], gpus=(*healthy, fault))
    servicing = CordonRequest("driver upgrade (simulated)")
    silent_at = end - timedelta(hours=15)
    return [
        (end - timedelta(hours=100), cmd.SetCordon(FIRST_ADMIN, first, servicing, True)),
        (end - timedelta(hours=86), cmd.SetCordon(FIRST_ADMIN, first, CordonRequest(), False)),
        (silent_at, cmd.MarkSilent(SYSTEM, {quiet: silent_at})),
        (end - timedelta(hours=13.5), cmd.Heartbeat(agent_of(quiet), quiet)),
        (end - timedelta(hours=7), cmd.RegisterNode(agent_of(last), last, broken)),
    ]
