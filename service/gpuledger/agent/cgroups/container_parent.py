"""The parent cgroup of a claim's containers. Rules go here, where no runtime rewrites them."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuledger.agent.cgroups import files, limits, systemd
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.system import device_nodes
from gpuledger.core.model.resources import Resource


def start_permit(name: str) -> str | None:
    """The path for `ContainerParent.start_permit`. None without root, who alone can make it."""
    return None if os.geteuid() else str(device_nodes.OWN_DIRECTORY / name)


class ContainerParent(Struct, frozen=True, rename={"name": "parent", "start_permit": "ticket"}):
    """Stored in the journal.

    After the claim, a `docker start` or a restart policy would find the rules gone, and could open
    someone else's GPU. So each container is given the device `start_permit`, which is removed with
    the claim: the engine refuses to start a container whose device is missing.
    """

    cgroup: Cgroup
    name: str | None  # as an engine's --cgroup-parent takes it
    start_permit: str | None

    @property
    def slice(self) -> str | None:
        return self.name if self.name and self.name.endswith(".slice") else None

    async def create(self, resources: Collection[Resource]) -> None:
        if self.slice:
            await systemd.start_slice(self.slice, limits.as_properties(resources))
        self.allow_starts()

    def allow_starts(self) -> None:
        if self.start_permit:
            Path(self.start_permit).parent.mkdir(0o755, exist_ok=True)
            with suppress(FileExistsError):
                os.symlink(os.devnull, self.start_permit)

    def forbid_starts(self) -> None:
        if self.start_permit:
            Path(self.start_permit).unlink(missing_ok=True)

    def thaw(self) -> None:
        """Undoes a pause, in which a process takes no SIGTERM, and on v1 not even SIGKILL."""
        mounts = files.mounts()
        for kind, file, value in (
            ("freezer", "freezer.state", "THAWED"),
            ("v2", "cgroup.freeze", "0"),
        ):
            if self.name and kind in mounts:
                for cgroup in files.subtree(Path(mounts[kind] + self.name)):
                    with suppress(OSError):
                        files.write(cgroup / file, value)

    async def remove(self) -> None:
        self.forbid_starts()
        if self.slice:
            await systemd.stop_slice(self.slice)
        elif self.name:  # the runtime has made this cgroup in every hierarchy
            for mount in set(files.mounts().values()):
                Cgroup("none", mount + self.name).remove()
        self.cgroup.remove()
