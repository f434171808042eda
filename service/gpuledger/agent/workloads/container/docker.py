"""Containers that `gpuledger docker run` starts, and where their parent cgroup goes."""

from collections.abc import Callable

from gpuledger.agent.cgroups import choice, files, limits, systemd
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.container_parent import ContainerParent, start_permit
from gpuledger.agent.errors import CannotEnforce
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.task_record import TaskRecord
from gpuledger.agent.system.processes import Process
from gpuledger.agent.workloads.container.containers import RunningContainers
from gpuledger.agent.workloads.container.engine import Engine, EngineInfo, NoAnswer
from gpuledger.agent.workloads.workload import RunningWorkload, StartPlan
from gpuledger.api.agent_socket import ContainerSetup, Start
from gpuledger.api.errors import Conflict
from gpuledger.api.views.claims import ClaimView

# Cgroup drivers and versions. On v1, systemd rewrites the device rules of its slices.
_SUPPORTED = {("cgroupfs", "1"), ("cgroupfs", "2"), ("systemd", "2")}


class Docker:
    def __init__(self, socket: str, root: Cgroup, hardware: Hardware) -> None:
        self._engine = Engine(socket)
        self._root = root
        self._hardware = hardware
        self._proven_roots = {root.enforcement: root}  # the kernel has denied an open under each

    async def plan(self, start: Start, claim: ClaimView) -> StartPlan | None:
        if not start.container:
            return None
        try:
            info = await self._engine.info()
            root = self._root_for(info)
        except (NoAnswer, CannotEnforce) as error:
            raise Conflict(str(error)) from None
        parent = _parent_cgroup(info, root, claim)

        def add_to_record(record: TaskRecord, client: Process) -> None:
            if record.container_parent not in (None, parent):
                raise Conflict(f"Docker's cgroup driver has changed under claim {claim.id}")
            earlier = [each for each in record.container_clients if each in record.commands()]
            record.container_parent, record.container_clients = parent, [*earlier, client]

        setup = ContainerSetup(self._engine.socket, parent.name, parent.start_permit)
        return StartPlan(root, add_to_record, setup)

    def attach(self, record: TaskRecord, save: Callable[[], None]) -> RunningWorkload | None:
        parent = record.container_parent
        return RunningContainers(record, parent, self._engine, save) if parent else None

    def _root_for(self, info: EngineInfo) -> Cgroup:
        """The agent's root cgroup, in the cgroup version that Docker puts containers in."""
        if self._root.enforcement == "none":
            return self._root
        if "name=rootless" in (info.security_options or ()):
            raise CannotEnforce("a rootless Docker keeps its containers outside our cgroups")
        if (info.cgroup_driver, info.cgroup_version) not in _SUPPORTED:
            raise CannotEnforce(
                f"Docker's cgroup driver {info.cgroup_driver!r} on cgroup "
                f"v{info.cgroup_version} cannot be confined; use cgroupfs, or systemd on v2"
            )
        version = f"v{info.cgroup_version}"
        for enforcement, root in self._proven_roots.items():
            if enforcement == f"cgroup-{version}":
                return root
        hardware, name = self._hardware, choice.name_of(self._root)
        root = choice.choose(version, name, hardware.rules(), hardware.inventory.gpus)
        return self._proven_roots.setdefault(root.enforcement, root)


def _parent_cgroup(info: EngineInfo, root: Cgroup, claim: ClaimView) -> ContainerParent:
    """The parent cgroup's path under each of Docker's cgroup drivers."""
    permit = start_permit(f"claim-{claim.id}")
    if root.enforcement == "none":
        return ContainerParent(Cgroup("none"), None, permit)
    if info.cgroup_driver == "systemd":
        unit = systemd.slice_of(claim.id)
        path = f"{files.mounts()['v2']}/{systemd.SLICE}/{unit}"
        return ContainerParent(Cgroup("cgroup-v2", v2=path), unit, permit)
    name = f"claim-{claim.id}.docker"
    cgroup = root.child(name, limits.resource_names(claim))
    return ContainerParent(cgroup, f"/{choice.name_of(root)}/{name}", permit)
