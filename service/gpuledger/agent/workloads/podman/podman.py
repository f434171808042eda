"""Containers that `gpuledger podman run` starts, and where their parent cgroup goes."""

from collections.abc import Callable
from pathlib import Path

from gpuledger.agent.cgroups import choice, limits
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.container_parent import ContainerParent, start_permit
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.task_record import PodmanRecord, TaskRecord
from gpuledger.agent.system.processes import Process
from gpuledger.agent.workloads.podman.containers import RunningContainers
from gpuledger.agent.workloads.workload import RunningWorkload, StartPlan
from gpuledger.api.agent_socket import ContainerSetup, Start
from gpuledger.api.errors import Conflict
from gpuledger.api.views.claims import ClaimView

MAX_UNNAMED = 100


class Podman:
    def __init__(self, agent_socket: Path, root: Cgroup, hardware: Hardware) -> None:
        self._agent_socket = agent_socket.absolute()
        self._root = root
        self._hardware = hardware

    async def plan(self, start: Start, claim: ClaimView) -> StartPlan | None:
        if not (start.container and start.program == "podman"):
            return None
        name, root = f"claim-{claim.id}.podman", self._root
        parent = ContainerParent(
            root.child(name, limits.resource_names(claim)),
            f"/{choice.name_of(root)}/{name}" if root.directories else None,
            start_permit(name),
        )
        events = f"{self._agent_socket}.{claim.id}.events"

        def add_to_record(record: TaskRecord, client: Process) -> None:
            if (uid := client.uid()) is None:
                raise Conflict(f"process {client.pid} is gone")
            podman = record.podman = record.podman or PodmanRecord(parent, events, uid)
            if (podman.parent, podman.events) != (parent, events):
                raise Conflict(f"the agent's cgroup or socket has changed under claim {claim.id}")
            podman.clients = [*(c for c in podman.clients if c in record.commands()), client]
            podman.unnamed = [*podman.unnamed, client.name][-MAX_UNNAMED:]

        setup = ContainerSetup("", parent.name, parent.start_permit, events)
        return StartPlan(root, add_to_record, setup)

    def attach(self, record: TaskRecord, save: Callable[[], None]) -> RunningWorkload | None:
        podman = record.podman
        return RunningContainers(record, podman, self._hardware, save) if podman else None
