"""The agent's parts put together, and the life of the process that runs them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from gpuledger.agent import local
from gpuledger.agent.cgroups import choice
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.errors import CannotStart
from gpuledger.agent.journal import Journal
from gpuledger.agent.link import Link
from gpuledger.agent.locks import exclusive
from gpuledger.agent.service import Service
from gpuledger.agent.supervisor import Supervisor
from gpuledger.client.endpoint import Endpoint
from gpuledger.core.requests import Inventory

DRAIN_SECONDS = 0.5


@dataclass(frozen=True)
class Settings:
    node: str
    data_dir: Path
    socket: Path
    inventory: Inventory
    root: Cgroup
    grace: float


class Running(NamedTuple):
    in_step: asyncio.Event
    failure: "asyncio.Task[None]"  # ends only with an error that is fatal


@asynccontextmanager
async def running(
    settings: Settings, journal: Journal, endpoint: Endpoint
) -> AsyncIterator[Running]:
    """Serve until the block ends. Tasks, and their rules, outlive it."""
    async with AsyncExitStack() as stack:
        stack.callback(choice.tidy, settings.root)
        service = Service(endpoint, settings.node)
        stack.push_async_callback(service.client.close)
        supervisor = Supervisor(service, journal, settings.root, settings.inventory, settings.grace)
        stack.push_async_callback(supervisor.close)
        supervisor.recover()

        link = Link(service, journal, supervisor)
        linking = asyncio.create_task(link.run())
        stack.push_async_callback(asyncio.wait, [linking])
        stack.callback(linking.cancel)

        app = local.application(service, supervisor, link)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=DRAIN_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.UnixSite(runner, settings.socket, backlog=1024).start()
        except OSError as error:
            raise CannotStart(f"cannot listen on {settings.socket}: {error}") from None
        stack.callback(settings.socket.unlink, missing_ok=True)
        settings.socket.chmod(0o666)
        yield Running(link.in_step, linking)


def take_over(stack: AsyncExitStack, settings: Settings) -> Journal:
    """Become the one agent for this node and this socket."""
    directory = settings.data_dir / "agent" / settings.node
    directory.mkdir(0o700, parents=True, exist_ok=True)
    taken = f"another agent already runs for node {settings.node}"
    stack.enter_context(exclusive(directory / "lock", taken))

    for parent in reversed(settings.socket.parents):
        if not parent.exists():
            parent.mkdir()
            parent.chmod(0o755)  # whatever the umask, every user has to get through
    taken = f"another agent already listens on {settings.socket}; give this one its own --socket"
    stack.enter_context(exclusive(Path(f"{settings.socket}.lock"), taken))
    return Journal(directory, settings.node)
