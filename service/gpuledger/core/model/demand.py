"""What a claim asks for. A queued claim's event holds one, so this is a stored format."""

from collections.abc import Hashable

from msgspec import Struct

from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.model_names import Model, has_memory, is_called, is_exactly, names_slice
from gpuledger.core.model.resources import Resource


class JobNodes(Struct, frozen=True, omit_defaults=True):
    """A job runs on trusted nodes that take jobs, or else only where it was submitted."""

    untrusted_origin: str | None = None
    avoid: tuple[str, ...] = ()  # the nodes that have lately failed to start it

    def allow(self, name: str, is_trusted: bool) -> bool:
        return name == self.untrusted_origin if self.untrusted_origin else is_trusted


class Demand(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    count: int  # of GPUs on each node
    share_milli: int = WHOLE
    gpu_memory_mib: int | None = None  # instead of a share, which then depends on the card
    models: tuple[str, ...] = ()
    mixed_models: bool = False
    uuids: tuple[str, ...] = ()  # the GPUs, if it names them
    node: str | None = None
    nodes: int = 1
    resources: tuple[Resource, ...] = ()
    attributes: tuple[tuple[str, str | int | float], ...] = ()
    project: str | None = None
    duration: float | None = None
    priority: int = 0
    preemptible: bool = False
    transient: bool = False
    by_admin: bool = False  # an admin may name a GPU that someone uses with no claim
    job_nodes: JobNodes | None = None  # set for a job
    exact_models: tuple[str, ...] = ()  # those of `models` that mean no longer model
    min_memory_mib: int | None = None

    @property
    def is_share(self) -> bool:
        """Whether it asks for a part of a GPU, by fraction or by size."""
        return self.share_milli < WHOLE or bool(self.gpu_memory_mib)

    @property
    def card_terms(self) -> Hashable:
        """All that `share_of` depends on besides `share_milli`, as a key for caches."""
        return self.models, self.exact_models, self.gpu_memory_mib, self.min_memory_mib

    def accepts(self, model: Model) -> bool:
        return not self.models or any(
            (is_exactly if name in self.exact_models else is_called)(model, name)
            for name in self.models
        )

    def takes_slice(self, model: Model) -> bool:
        """One process cannot use two MIG slices, so several must be asked for by name."""
        is_one = self.count == 1 and not self.min_memory_mib
        return is_one or bool(self.uuids) or any(names_slice(model, n) for n in self.models)

    def share_of(self, model: Model, memory_mib: int | None) -> int | None:
        """The thousandths that the demand takes of such a GPU. None if that GPU will not do."""
        if self.models and not self.accepts(model):
            return None
        if self.min_memory_mib and not has_memory(memory_mib, self.min_memory_mib):
            return None
        if self.gpu_memory_mib is None:
            return self.share_milli
        if not memory_mib or memory_mib < self.gpu_memory_mib:
            return None
        return -(-self.gpu_memory_mib * WHOLE // memory_mib)
