"""The flows behind the Python client: reserving GPUs, and renewing and releasing a lease."""

import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, TypedDict, cast

import msgspec
from msgspec.structs import asdict

from gpuledger.api.protocol import Problem
from gpuledger.api.requests.batches import Batch, BatchClaim, BatchReply
from gpuledger.api.requests.claims import (
    AssignRequest,
    ClaimRequest,
    ExtendRequest,
    ReleaseRequest,
    ReleaseTaskRequest,
)
from gpuledger.api.views.claims import ClaimView, TaskView, cuda_visible_devices
from gpuledger.client import flows
from gpuledger.client.endpoint import route
from gpuledger.client.errors import CallFailed, ClaimEnded, Refused
from gpuledger.client.flows import Call, Flow, backoff, change_claim, end_reason, retry
from gpuledger.core.model.fields import explain
from gpuledger.core.model.node import Gpu
from gpuledger.core.steps import chunks

BATCH_SIZE = 250  # so that even the largest claims fit in one body

logger = logging.getLogger("gpuledger")


class Terms(TypedDict, total=False):
    """As in `POST /v1/claims`, but by default one GPU and a wait, of `timeout` seconds at most."""

    gpus: int
    gpu_ids: Sequence[str | int]
    share: float
    gpu_memory_mib: int
    models: Sequence[str]
    min_memory_mib: int
    mixed_models: bool
    resources: Mapping[str, str | float]
    attributes: Mapping[str, str | float]
    node: str
    task: str
    worker: str | int
    project: str
    duration: float
    priority: int
    preemptible: bool
    warn: Mapping[str, str | float]
    wait: bool
    timeout: float


class Claim:
    """A lease that the client keeps renewing. `view` is the claim as the service last showed it."""

    def __init__(self, view: ClaimView) -> None:
        self.view = view
        self.ended: str | None = None  # the reason, once the claim is over or has been told to end

    @property
    def id(self) -> str:
        return self.view.id

    @property
    def node(self) -> str:
        return self.view.node or ""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.view.gpus

    @property
    def cuda_visible_devices(self) -> str:
        return cuda_visible_devices(self.view)

    def check(self) -> None:
        """Raise ClaimEnded if the GPUs are no longer yours. This does not call the service."""
        if self.ended:
            raise ClaimEnded(f"claim {self.id} has ended ({self.ended})")

    def __repr__(self) -> str:
        return f"<Claim {self.id}: {len(self.gpus)} GPUs on {self.node}, {self.view.state}>"


class LeaseFlows:
    """Every call here is safe to repeat, and is retried for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience = patience

    def get(self, claim: str) -> Flow[ClaimView]:
        return self._send(Call("GET", route("/v1/claims/{}", claim)))

    def extend(self, claim: str, duration: float) -> Flow[ClaimView]:
        return self._send(change_claim(claim, "extend", ExtendRequest(duration)))

    def release(self, claim: str) -> Flow[ClaimView]:
        return self._send(change_claim(claim, "release", ReleaseRequest()))

    def release_task(self, task: str) -> Flow[list[ClaimView]]:
        path = route("/v1/tasks/{}/release", task)
        call = Call("POST", path, TaskView, ReleaseTaskRequest())
        ended: TaskView = yield from self._send(call)
        return ended.claims

    def reserve_many(self, many: Iterable[Terms]) -> Flow[list[ClaimView | Refused]]:
        items = list(map(_batch_claim, many))
        valid = (item for item in items if isinstance(item, BatchClaim))
        batches = [Batch(reserve=tuple(some)) for some in chunks(valid, BATCH_SIZE)]
        answers = iter((yield from self._in_batches(batches)))
        return [item if isinstance(item, Refused) else next(answers) for item in items]

    def release_many(self, claims: Iterable[str]) -> Flow[list[ClaimView | Refused]]:
        return self._in_batches([Batch(release=tuple(some)) for some in chunks(claims, BATCH_SIZE)])

    def _in_batches(self, batches: list[Batch]) -> Flow[list[ClaimView | Refused]]:
        results: list[ClaimView | Refused] = []
        for batch in batches:
            reply = yield from self._send(Call("POST", "/v1/claims/batch", BatchReply, batch))
            results += map(_claim_or_refusal, (*reply.release, *reply.reserve))
        return results

    def reserve(self, terms: Terms, lease: float | None = None) -> Flow[ClaimView]:
        """Wait for a claim, and with `lease` assign it too. Any failure releases the claim."""
        create = flows.create_claim(request_of(terms))
        deadline = monotonic() + terms.get("timeout", inf)
        claim = None
        try:
            claim = yield from self._send(create, deadline)
            for remark in claim.remarks:
                logger.warning("claim %s: %s", claim.id, remark)
            claim = yield from flows.wait_in_queue(claim, deadline)
            if claim.state == "queued":
                raise TimeoutError(f"claim {claim.id} was number {claim.place} in the queue")
            if claim.state != "reserved":
                reason = end_reason(claim) or claim.state
                raise ClaimEnded(f"claim {claim.id} ended while it waited ({reason})")
            if lease:
                assign = change_claim(claim.id, "assign", AssignRequest(duration=lease))
                claim = yield from self._send(assign)
            return cast(ClaimView, claim)
        except GeneratorExit:
            raise
        except BaseException as error:
            if claim is None and not isinstance(error, CallFailed):
                with suppress(CallFailed):
                    claim = yield create  # interrupted before the reply: the key finds the claim
            if claim is not None:
                yield from flows.stop_waiting(claim.id)
            raise

    def join(self, enclosing: str, terms: Terms) -> Flow[ClaimView]:
        """Use the claim of the enclosing `gpuledger run`: the kernel allows no other GPUs."""
        claim, wanted = (yield from self.get(enclosing)), request_of(terms).count
        if wanted > len(claim.gpus):
            raise ValueError(
                f"this runs in claim {claim.id}, which has too few GPUs: {len(claim.gpus)}"
            )
        return claim

    def keep_alive(self, held: Claim, lease: float | None) -> Flow[None]:
        """Watch the claim until it ends. With `lease`, renew it whenever half of that has gone."""
        renew_at = monotonic() + lease / 2 if lease else inf
        while not held.ended:
            is_due = monotonic() >= renew_at
            call = flows.poll_claim(held.view, min(renew_at - monotonic(), flows.POLL_SECONDS))
            if lease and is_due:
                call = change_claim(held.id, "extend", ExtendRequest(lease))
                renew_at = monotonic() + lease / 2
            try:
                held.view = yield from retry(call, backoff(inf))
            except Refused as error:
                if error.status >= 500 or error.status == 429:
                    renew_at = 0 if is_due else renew_at
                    yield 1.0
                elif not is_due:
                    held.ended = str(error)
                else:
                    renew_at = inf
                    logger.warning("claim %s is not renewed: %s", held.id, error)
            if held.view.state != "assigned":
                held.ended = held.ended or end_reason(held.view) or held.view.state

    def end_lease(self, held: Claim) -> Flow[None]:
        """Release the claim. A failure is only logged, so that an outage fails no finished work."""
        if held.ended:
            logger.warning("claim %s ended before its block did (%s)", held.id, held.ended)
        held.ended = held.ended or "requested"
        try:
            held.view = yield from self.release(held.id)
        except CallFailed as error:
            logger.warning("claim %s was not released, and will expire: %s", held.id, error)

    def _send(self, call: Call, deadline: float = inf) -> Flow[Any]:
        return retry(call, backoff(min(deadline, monotonic() + self._patience)))


def _batch_claim(terms: Terms) -> BatchClaim | Refused:
    """An invalid item fails alone, as it would at the service."""
    try:
        request = request_of({"wait": False, **terms})
    except (TypeError, ValueError) as error:
        return Refused(Problem.of(422, "invalid", str(error)))
    return BatchClaim(**asdict(request), idempotency_key=secrets.token_hex(16))


def request_of(terms: Terms) -> ClaimRequest:
    if unknown := terms.keys() - Terms.__optional_keys__:
        raise TypeError(f"a claim takes no argument {min(unknown)!r}")
    for name in terms.keys() & {"duration", "timeout"}:
        if not isinstance(terms.get(name), int | float):
            raise TypeError(f"{name} is a number of seconds")
    if isinstance(terms.get("models"), str):
        raise TypeError("models is a list of names")
    given = {name: value for name, value in terms.items() if name != "timeout"}
    try:
        defaults = {"wait": True} | ({} if "gpu_ids" in given else {"gpus": 1})
        return msgspec.convert(defaults | given, ClaimRequest)
    except msgspec.ValidationError as error:
        raise ValueError(explain(error)) from None


def _claim_or_refusal(item: msgspec.Raw) -> ClaimView | Refused:
    try:
        return Refused(msgspec.json.decode(item, type=Problem))
    except msgspec.ValidationError:
        return msgspec.json.decode(item, type=ClaimView)
