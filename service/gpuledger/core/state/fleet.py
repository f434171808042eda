"""Queries on the nodes and what is held on them. The subclass `State` makes the changes."""

from collections.abc import Iterable
from typing import get_args

from gpuledger.api.codes import GpuCode, Reason
from gpuledger.core.model.claim import Claim, Hold
from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.node import Gpu, Node
from gpuledger.core.model.resources import Booked

_UNBOOKED = Booked()
_GPU_CODES: dict[str | None, GpuCode] = {code: code for code in get_args(GpuCode)}

NO_MINOR = Reason(
    "no minor number, as on WSL, so no device rule can name it; "
    "to hand it out unenforced, start the agent with --enforce none",
    "gpu_without_minor",
)


class Fleet:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.claims: dict[str, Claim] = {}
        self.holds: dict[str, dict[str, Hold]] = {}  # claim -> node: several can report one claim
        self.gpu_cordons: dict[str, str] = {}  # UUID -> reason

        # Indexes. The inner dicts are sets that keep their order.
        self.holders: dict[str, dict[str, int]] = {}  # UUID -> claim -> thousandths
        self.nodes_by_gpu: dict[str, dict[str, Gpu]] = {}  # UUID -> the nodes that report it
        self.on_node: dict[str, dict[str, None]] = {}
        self._booked: dict[str, Booked] = {}  # by node
        self._claims_on_slices: dict[str, dict[str, None]] = {}  # by the UUID of their card
        self._holds_on: dict[str, dict[tuple[str, str], Hold]] = {}  # by UUID
        self._holds_by_node: dict[str, dict[str, Hold]] = {}

    def hold(self, claim: str, node: str | None) -> Hold | None:
        return self.holds[claim].get(node or "") if claim in self.holds else None

    def holds_on(self, node: str | None) -> list[Hold]:
        """The holds on a node, or on all nodes."""
        if node:
            return list(self._holds_by_node.get(node, {}).values())
        return [hold for by_node in self.holds.values() for hold in by_node.values()]

    def claims_on(self, node: str) -> list[Claim]:
        return [self.claims[claim] for claim in self.on_node.get(node, ())]

    def booked_on(self, node: str) -> Booked:
        return self._booked.get(node, _UNBOOKED)

    def holders_of(self, uuid: str) -> list[Claim]:
        return [self.claims[claim] for claim in self.holders.get(uuid, ())]

    def unclaimed(self, uuid: str, users: Iterable[str | None]) -> tuple[str | None, ...]:
        """The users, among these, who hold no lease on the GPU."""
        # A pod's owner is whatever its maker wrote, so it excuses nobody's processes.
        leases = (claim for claim in self.holders_of(uuid) if not claim.supervisor)
        lessees = {claim.owner for claim in leases if claim.scheduler != "kubernetes"}
        return tuple(user for user in users if user not in lessees)

    def free_milli(self, uuid: str) -> int:
        holders = self.holders.get(uuid)
        return WHOLE - sum(holders.values()) if holders else WHOLE

    def offered_milli(self, gpu: Gpu) -> int:
        """What a new claim can have of it. A GPU that admits one process takes no second share."""
        return 0 if gpu.one_process and gpu.uuid in self.holders else self.free_milli(gpu.uuid)

    def why_no_second_share(self, gpu: Gpu) -> Reason | None:
        if not (gpu.one_process and 0 < self.free_milli(gpu.uuid) < WHOLE):
            return None
        text = (
            "its compute mode is Exclusive_Process, so it takes no second share; "
            "`nvidia-smi -c DEFAULT` changes that"
        )
        return Reason(text, "gpu_exclusive_process")

    def other_nodes_reporting(self, uuid: str, node: str) -> list[str]:
        """The other nodes that report this UUID, and are not silent."""
        homes = self.nodes_by_gpu.get(uuid, ())
        return sorted(n for n in homes if n != node and not self.nodes[n].silent_since)

    def is_run_by(self, node: str, scheduler: str) -> bool:
        return node in self.nodes and self.nodes[node].scheduler == scheduler

    def why_closed(self, node: Node) -> Reason | None:
        """Why a node takes no new claims, if it does not."""
        if node.silent_since:
            return Reason(f"node {node.name} is silent", "node_silent")
        if node.scheduler:
            return run_by_another_scheduler(node)
        if node.cordon:
            return Reason(f"node {node.name} is cordoned: {node.cordon}", "node_cordoned")
        return None

    def why_withheld(self, node: Node, gpu: Gpu) -> Reason | None:
        """Why a GPU is not offered, apart from its node being closed or its being taken."""
        if reason := self.why_unusable(node, gpu):
            return reason
        if node.outsiders and (users := self.unclaimed(gpu.uuid, node.users_outside(gpu.uuid))):
            names = ", ".join(user or "owner unknown" for user in users)
            return Reason(f"in use with no claim: {names}", "gpu_used_without_claim")
        return None

    def why_unusable(self, node: Node, gpu: Gpu) -> Reason | None:
        """Why nobody can have a GPU, not even by naming it."""
        uuid = gpu.uuid
        if uuid in self._holds_on:
            hold = next(iter(self._holds_on[uuid].values()))
            text = f"claim {hold.claim} may still be running: {hold.reason}"
            return Reason(text, "gpu_may_be_in_use")
        if gpu.problem:
            return Reason(gpu.problem, problem_code(gpu))
        if cordon := self.gpu_cordons.get(uuid) or self.gpu_cordons.get(gpu.parent or ""):
            return Reason(f"cordoned: {cordon}", "gpu_cordoned")
        if gpu.minor is None and node.enforcement != "none":
            return NO_MINOR
        if len(self.nodes_by_gpu[uuid]) > 1 and (
            others := self.other_nodes_reporting(uuid, node.name)
        ):
            text = f"duplicate UUID: also reported by {', '.join(others[:3])}"
            return Reason(text, "gpu_duplicated")
        if uuid in self.holders:
            holder = self.claims[next(iter(self.holders[uuid]))]
            if holder.node != node.name:
                text = f"still held by claim {holder.id} on {holder.node}"
                return Reason(text, "gpu_held_on_other_node")
        if gpu.parent and gpu.parent in self.holders:  # MIG was switched on under that claim
            text = f"its card is held whole by claim {next(iter(self.holders[gpu.parent]))}"
            return Reason(text, "gpu_mig_mode_changed")
        if uuid in self._claims_on_slices:  # MIG was switched off under that claim
            text = f"a slice of it is held by claim {next(iter(self._claims_on_slices[uuid]))}"
            return Reason(text, "gpu_mig_mode_changed")
        return None


def problem_code(gpu: Gpu) -> GpuCode:
    """An agent may give no code, or one that is newer than this service."""
    return _GPU_CODES.get(gpu.problem_code, "gpu_faulted")


def run_by_another_scheduler(node: Node) -> Reason:
    text = f"the GPUs of node {node.name} are handed out by {(node.scheduler or '').title()}"
    return Reason(text, "other_scheduler")
