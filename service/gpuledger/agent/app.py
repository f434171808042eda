"""Joins the agent's parts, and runs its background loops and its socket."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from gpuledger.agent.cgroups import choice
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.fence import Fence
from gpuledger.agent.errors import CannotStart
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.jobs.launcher import JobLauncher
from gpuledger.agent.jobs.runners import Runners
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.local_socket import diagnosis, limits, routes
from gpuledger.agent.monitoring.monitor import Monitor
from gpuledger.agent.observers.observer import Observer
from gpuledger.agent.service.client import Service
from gpuledger.agent.service.fence_reports import FenceReporter
from gpuledger.agent.sync import ServiceSync
from gpuledger.agent.system.locks import exclusive
from gpuledger.agent.tasks.exit_notes import ExitNotes
from gpuledger.agent.tasks.rule_repair import keep_repairing_rules, raise_fences
from gpuledger.agent.tasks.supervisor import Supervisor
from gpuledger.agent.tasks.task import TaskContext
from gpuledger.agent.workloads.workload import Workload
from gpuledger.client.endpoint import Endpoint
from gpuledger.concurrency import first_to_end
from gpuledger.connections.listening import listening, open_files_limit

DRAIN_SECONDS = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """All that an agent needs to run: it holds the locks, has found the GPUs, and can enforce."""

    name: str
    socket: Path
    journal: Journal
    hardware: Hardware
    root: Cgroup
    fences: list[Fence]
    grace: float
    interval: float
    workloads: list[Workload]
    observer: Observer | None  # on a node that another scheduler runs
    takes_jobs: bool = False
    address: str | None = None  # at which other nodes reach it, if the operator has said


class Running(NamedTuple):
    synced: asyncio.Event
    failure: "asyncio.Task[None]"  # ends only with a fatal error


@asynccontextmanager
async def running(node: Node, endpoint: Endpoint) -> AsyncIterator[Running]:
    """Serves until the block ends. Tasks, their rules and the fences outlive the agent."""
    async with AsyncExitStack() as stack:
        stack.callback(choice.tidy, node.root)
        service = Service(endpoint, node.name, node.address)
        stack.push_async_callback(service.close)
        journal, hardware, observer = node.journal, node.hardware, node.observer
        notes = ExitNotes(Path(f"{node.socket}.exits"))
        context = TaskContext(journal, service, hardware, node.grace, node.workloads, notes)
        fences = FenceReporter(node.fences, node.root, journal, hardware)
        scheduler = observer.scheduler if observer else None
        supervisor = Supervisor(context, node.root, scheduler, fences, node.takes_jobs)
        stack.push_async_callback(supervisor.close)
        runners = Runners(node.root) if node.takes_jobs else None
        jobs = JobLauncher(service, supervisor.tasks, runners, node.socket)
        stack.push_async_callback(jobs.close)
        monitor = Monitor(hardware, supervisor, service, node.interval, observer)
        supervisor.recover(monitor.before_release)
        await monitor.start()

        sync = ServiceSync(service, journal, supervisor, monitor, observer, jobs)
        loops: list[Callable[[], Awaitable[None]]] = [
            monitor.run,
            *([observer.run] if observer else []),
            partial(raise_fences, node.fences, hardware, sync.synced),
            partial(fences.watch, monitor.has_urgent_work.set),
            partial(hardware.keep_running_hooks, node.interval),
            partial(keep_repairing_rules, supervisor, hardware, node.fences, node.interval),
        ]
        work = asyncio.create_task(first_to_end(sync.run(), *map(_restarting, loops)))
        stack.push_async_callback(asyncio.wait, [work])
        stack.callback(work.cancel)

        listener = stack.enter_context(_bind(node.socket))
        app = routes.application(service, supervisor, sync)
        diagnosis.add_route(app, hardware)
        await stack.enter_async_context(
            listening(
                web.AppRunner(app, shutdown_timeout=DRAIN_SECONDS, handler_cancellation=True),
                [(listener, None)],
                limits.LoginPools(open_files_limit()).share_of,
                limits.TIMEOUTS,
                max_headers=limits.MAX_HEADERS,
                auto_decompress=False,  # limits count the bytes as sent; the service inflates them
            )
        )
        stack.callback(node.socket.unlink, missing_ok=True)
        node.socket.chmod(0o666)
        yield Running(sync.synced, work)


def _bind(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():  # left by a dead agent, since we hold the lock
            path.unlink()
        listener.bind(str(path))
    except OSError as error:
        listener.close()
        raise CannotStart(f"cannot listen on {path}: {error}") from None
    return listener


async def _restarting(loop: Callable[[], Awaitable[None]]) -> None:
    """Restarts a loop that fails: an agent that gave up would leave its tasks unwatched."""
    while True:
        try:
            await loop()
        except Exception:
            logger.exception("a background loop of the agent failed, and starts again")
            await asyncio.sleep(1)


def lock_node(stack: AsyncExitStack, node: str, data_dir: Path, socket: Path) -> Journal:
    """Takes the locks that make this the only agent for the node and for the socket."""
    directory = data_dir / "agent" / node
    directory.mkdir(0o700, parents=True, exist_ok=True)
    taken = f"another agent already runs for node {node}"
    stack.enter_context(exclusive(directory / "lock", taken))

    for parent in reversed(socket.parents):
        if not parent.exists():
            parent.mkdir()
            parent.chmod(0o755)  # whatever the umask, every user has to get through
    taken = f"another agent already listens on {socket}; give this one its own --socket"
    stack.enter_context(exclusive(Path(f"{socket}.lock"), taken))
    return Journal(directory, node)
