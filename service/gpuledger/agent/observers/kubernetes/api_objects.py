"""The parts that we read of the API server's Pod and ResourceSlice objects."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from msgspec import Struct, field

from gpuledger.agent.observers.job_claims import Ending
from gpuledger.agent.observers.kubernetes.look import Pod, PodName
from gpuledger.agent.system.text import printable
from gpuledger.core.model.fields import EPOCH

# A static pod's object is only a mirror, and the kubelet knows the pod by this uid.
_STATIC_UID = "kubernetes.io/config.mirror"

T = TypeVar("T")


class _Object(Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Object, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: datetime | None = None  # when its grace period ends
    deletion_grace_period_seconds: int = 0
    next_page: str = field(default="", name="continue")


class Page(_Object, Generic[T], frozen=True):
    metadata: Metadata
    items: list[T] | None = None


class Terminated(_Object, frozen=True):
    exit_code: int = 0
    reason: str = ""
    finished_at: datetime | None = None


class State(_Object, frozen=True):
    running: dict[str, object] | None = None
    terminated: Terminated | None = None


class ContainerStatus(_Object, frozen=True):
    state: State = State()


class PodStatus(_Object, frozen=True):
    phase: str = ""
    reason: str = ""
    start_time: datetime | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class PodSpec(_Object, frozen=True):
    service_account_name: str = "default"
    restart_policy: str = "Always"


class PodObject(_Object, frozen=True):
    metadata: Metadata = Metadata()
    spec: PodSpec = PodSpec()
    status: PodStatus | str = PodStatus()  # a watch's error has text here
    code: int | None = None  # of that error


class PodEvent(_Object, frozen=True):
    type: str
    object: PodObject


class Attribute(_Object, frozen=True):
    string: str | None = None


class SliceDevice(_Object, frozen=True):
    name: str
    attributes: dict[str, Attribute] = {}


class Pool(_Object, frozen=True):
    name: str
    generation: int = 0


class SliceSpec(_Object, frozen=True):
    driver: str
    pool: Pool
    devices: tuple[SliceDevice, ...] = ()


class ResourceSlice(_Object, frozen=True):
    spec: SliceSpec


def pod_of(found: PodObject, owner_key: str | None) -> Pod | None:
    """None until the kubelet has admitted it, which is when it gets its start time."""
    about, status = found.metadata, found.status
    if isinstance(status, str) or status.start_time is None:
        return None
    key = owner_key or ""
    named = printable(about.labels.get(key) or about.annotations.get(key) or "").strip()[:200]
    owner = named or f"{about.namespace}:{found.spec.service_account_name}"[:200]
    uid = printable(about.annotations.get(_STATIC_UID) or about.uid)[:64]
    name = PodName(about.namespace, about.name)
    ending, is_starting = _ending(found, status), status.phase == "Pending"
    return Pod(uid, name, owner, status.start_time, ending, is_starting=is_starting)


def _ending(pod: PodObject, status: PodStatus) -> Ending | None:
    if status.phase not in ("Succeeded", "Failed"):
        return None
    note = f"ended by Kubernetes: {printable(status.reason)[:200]}" if status.reason else None
    restarts = pod.spec.restart_policy != "Never"
    if not (ends := _seen_ends(status, restarts=restarts)):
        return Ending(EPOCH, note=note, is_exact=False)
    at = max(end.finished_at or EPOCH for end in ends)
    if status.phase == "Succeeded":  # although a sidecar may have been killed
        return Ending(at, 0, note)
    if restarts:  # it kept its cards while it waited to restart
        at = max(at, _deleted_at(pod.metadata))
    failures = [end for end in ends if end.exit_code]
    if not failures:
        return Ending(at, None, note)
    failed = next((end for end in failures if end.reason == "OOMKilled"), failures[0])
    code = failed.exit_code if 0 < failed.exit_code < 256 else None
    return Ending(at, code, note, out_of_memory=failed.reason == "OOMKilled")


def _seen_ends(status: PodStatus, *, restarts: bool) -> list[Terminated]:
    """Empty unless the kubelet saw every container end, as any other may have been the last.

    The control plane can fail a pod that runs on, and an eviction can remove a container unread.
    """
    inits = [each.state for each in status.init_container_statuses]
    states = [*(each.state for each in status.container_statuses), *inits]
    if not restarts and any(state.terminated and state.terminated.exit_code for state in inits):
        states = [s for s in states if s.terminated or s.running is not None]  # the rest never ran
    ends = [s.terminated for s in states if s.terminated]
    seen = [end for end in ends if end.finished_at and end.finished_at > EPOCH]
    return seen if len(seen) == len(states) else []


def _deleted_at(about: Metadata) -> datetime:
    """EPOCH if it was not, or if its maker gave it a grace period that no date can hold."""
    if about.deletion_timestamp:
        with suppress(OverflowError):
            return about.deletion_timestamp - timedelta(seconds=about.deletion_grace_period_seconds)
    return EPOCH
