"""Prepares an agent from its settings: finds the GPUs, and chooses how to enforce."""

import logging
import os
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from gpuledger.agent import app
from gpuledger.agent.cgroups import choice
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.fence import Fence
from gpuledger.agent.errors import CannotEnforce, CannotStart, NoGpus
from gpuledger.agent.inventory.hardware import Hardware, HardwareSettings
from gpuledger.agent.inventory.offered import Overrides
from gpuledger.agent.journal.journal import Journal
from gpuledger.agent.system import pidfds
from gpuledger.agent.vendors.saved import topology
from gpuledger.agent.vendors.simulated import Simulated
from gpuledger.agent.vendors.vendor import Vendor
from gpuledger.client import connect, paths
from gpuledger.client.endpoint import Endpoint
from gpuledger.daemon import implementations
from gpuledger.daemon.settings import AgentSettings

DEFAULT_SIMULATED_GPUS = 8

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    node: app.Node
    why_simulated: str | None
    why_unenforced: str | None


async def prepare(stack: AsyncExitStack, settings: AgentSettings, *, lenient: bool) -> Prepared:
    """With `lenient`, as for `up`, it goes on without a GPU or without root, and notes why."""
    name = settings.node
    if not settings.scheduler:  # another scheduler watches and ends its own tasks
        pidfds.require()
    journal = app.lock_node(stack, name, settings.data_dir, settings.socket)
    hardware, why_simulated = await _discover(stack, settings, journal, lenient)
    root, why_unenforced = _enforcement(settings, hardware, lenient)
    facts = {"node": name, "gpus": len(hardware.inventory.gpus), "simulated": bool(why_simulated)}
    logger.info("found the GPUs", extra={**facts, "enforcement": root.enforcement})
    if why_unenforced:
        logger.warning("nothing is enforced", extra={"reason": why_unenforced})

    fences = [Fence.for_agent(cgroup, root) for cgroup in settings.fence]
    workloads = implementations.workloads(settings, root, hardware)
    observer = implementations.observer(settings, journal, hardware)
    node = app.Node(
        name=name,
        socket=settings.socket,
        journal=journal,
        hardware=hardware,
        root=root,
        fences=fences,
        grace=settings.grace,
        interval=settings.interval,
        workloads=workloads,
        observer=observer,
        takes_jobs=settings.jobs and not observer,
        address=settings.address,
    )
    return Prepared(node, why_simulated, why_unenforced)


def endpoint(settings: AgentSettings) -> Endpoint:
    file, ca_file = settings.token_file, settings.ca_file
    token = paths.read_token(file) if file else os.environ.get("GPULEDGER_TOKEN", "").strip()
    found = connect.service(
        settings.url, token, str(ca_file) if ca_file else None, settings.data_dir
    )
    return replace(found, token_file=file)


async def _discover(
    stack: AsyncExitStack, settings: AgentSettings, journal: Journal, lenient: bool
) -> tuple[Hardware, str | None]:
    links = topology.read(settings.topology) if settings.topology else None
    overrides = Overrides(
        settings.resources or (),
        settings.attributes or {},
        settings.gpu_ids,
        links,
        is_observed=bool(settings.scheduler),
    )
    hooks, quiet = (settings.hook, settings.hook_timeout), timedelta(seconds=settings.xid_quiet)
    discovery = HardwareSettings(
        settings.node, settings.data_dir, overrides, *hooks, quiet, settings.visible_devices
    )

    async def start(vendor: Vendor) -> Hardware:
        hardware = Hardware(vendor, discovery, journal)
        stack.push_async_callback(hardware.close)
        await hardware.start([record.claim for record in journal.records(Cgroup("none"))])
        return hardware

    if simulated := implementations.simulated_vendor(settings):
        return await start(simulated[0]), simulated[1]
    try:
        return await start(implementations.real_vendor(settings.node)), None
    except NoGpus as error:
        if not lenient:
            advice = "to go on without, give --simulate N, which may be 0"
            raise CannotStart(f"{error}; {advice}") from None
    simulator = Simulated(settings.node, DEFAULT_SIMULATED_GPUS)
    return await start(simulator), "this machine has no NVIDIA or AMD GPU"


def _enforcement(
    settings: AgentSettings, hardware: Hardware, lenient: bool
) -> tuple[Cgroup, str | None]:
    if settings.scheduler:
        return Cgroup("none"), f"{settings.scheduler.title()} runs this node; its jobs are recorded"
    wanted, name = settings.enforce, settings.cgroup or choice.DEFAULT_NAME
    try:
        name = choice.root_name(settings.cgroup)
        root = choice.choose(wanted, name, hardware.rules(), hardware.inventory.gpus)
    except CannotEnforce as error:
        if wanted != "none" and not (lenient and wanted == "auto"):
            way_out = "to keep the ledger without enforcing it, give --enforce none"
            raise CannotStart(f"cannot enforce: {error}; {way_out}") from None
        return choice.choose("none", name, hardware.rules(), ()), str(error)
    return root, "you gave --enforce none" if wanted == "none" else None
