"""Granting a new claim: all or nothing."""

from collections.abc import Callable
from datetime import datetime, timedelta
from hashlib import sha256

import msgspec

from gpuledger.core import commands as cmd
from gpuledger.core.decisions.access import require_writer
from gpuledger.core.decisions.needs import Needs
from gpuledger.core.errors import Conflict, Forbidden, Impossible, Invalid, NoRoom, Refusal, TooMany
from gpuledger.core.events import ClaimReserved, Fact
from gpuledger.core.fields import MAX_CLAIMS_PER_OWNER, WHOLE
from gpuledger.core.placement import Demand, Placement, place
from gpuledger.core.records import Gpu, Node
from gpuledger.core.requests import ClaimRequest
from gpuledger.core.state import State
from gpuledger.core.stock import sizes

UNASSIGNED_LIFE = timedelta(seconds=60)


def reserve(state: State, command: cmd.Reserve, now: datetime) -> list[Fact]:
    caller, request = command.caller, command.request
    require_writer(caller, request.node)
    owner = _owner(command)
    if earlier_claim(state, command, now):
        return []
    task = request.task or command.claim
    worker = None if request.worker is None else str(request.worker)
    _check_task(state, task, worker, owner)
    if state.claim_counts[owner] >= MAX_CLAIMS_PER_OWNER:
        raise TooMany(f"{owner} has {MAX_CLAIMS_PER_OWNER} live claims, which is the limit")

    node = request.node or caller.node
    demand = Demand(request.count, request.share_milli, request.models, node, request.project)
    if node and node not in state.nodes:
        raise Impossible(f"there is no node {node}")
    needs = Needs(state, request)
    if request.gpu_ids:
        # A GPU in use with no claim can be had only as a lease, by its user or by an admin.
        def is_excused(users: tuple[str | None, ...]) -> bool:
            return not request.transient and (caller.role == "admin" or set(users) == {owner})

        placement = _named(state, demand, request.gpu_ids, is_excused)
        if not needs.are_met_on(placement.node):
            raise needs.refusal([state.nodes[placement.node]])
    elif found := place(state.stock(), demand, needs.are_met_on):
        placement = found
    else:
        raise _why_not(state, demand, needs)

    deadline = now + timedelta(seconds=request.duration) if request.duration else None
    expires_at = deadline or now + UNASSIGNED_LIFE
    if request.transient:
        # If the agent dies before it assigns, nobody is left to release this claim.
        expires_at = min(expires_at, now + UNASSIGNED_LIFE)
    return [
        ClaimReserved(
            claim=command.claim,
            task=task,
            owner=owner,
            node=placement.node,
            gpus=placement.gpus,
            expires_at=expires_at,
            deadline=deadline,
            worker=worker,
            project=request.project,
            share_milli=demand.share_milli,
            transient=request.transient,
            resources=needs.granted,
            key=command.key,
            fingerprint=_fingerprint(request) if command.key else None,
        )
    ]


def earlier_claim(state: State, command: cmd.Reserve, now: datetime) -> str | None:
    """The claim that this command's idempotency key has already made."""
    known = state.keys.find(_owner(command), command.key, now) if command.key else None
    if known and known.fingerprint != _fingerprint(command.request):
        raise Invalid(f"this Idempotency-Key made claim {known.claim} from a different request")
    return known.claim if known else None


def _fingerprint(request: ClaimRequest) -> str:
    return sha256(msgspec.json.encode(request)).hexdigest()[:16]


def _owner(command: cmd.Reserve) -> str:
    caller, owner = command.caller, command.request.owner
    if owner and owner != caller.name and caller.role == "user":
        raise Forbidden("only an admin, or an agent on its own node, may claim for someone else")
    return owner or caller.name


def _check_task(state: State, task: str, worker: str | None, owner: str) -> None:
    members = state.in_task.get(task)
    if not members:
        return
    task_owner = state.claims[next(iter(members))].owner
    if task_owner != owner:
        raise Conflict(f"task {task} is live and belongs to {task_owner}; choose another id")
    if worker is not None and worker in members.values():
        raise Conflict(f"task {task} already has a worker {worker}")


def _named(
    state: State,
    demand: Demand,
    gpu_ids: tuple[str | int, ...],
    is_excused: Callable[[tuple[str | None, ...]], bool],
) -> Placement:
    node = state.nodes[demand.node] if demand.node else _home_of(state, gpu_ids[0])
    gpus = tuple(_find(node, gpu_id) for gpu_id in gpu_ids)
    if len(set(gpus)) != len(gpus):
        raise Invalid("`gpu_ids` names one GPU twice")
    for gpu in gpus:
        if not demand.accepts(gpu.model):
            raise Impossible(f"GPU {gpu.uuid} is a {gpu.model or 'card of unknown model'}")
        if not demand.may_have(gpu):
            raise Impossible(f"GPU {gpu.uuid} is set aside for project {gpu.project}")
    for gpu in gpus:
        excused = is_excused(node.users_outside(gpu.uuid))
        why_not = state.why_unfit if excused else state.why_withheld
        if reason := state.why_closed(node) or why_not(node, gpu):
            raise NoRoom(f"GPU {node.name}:{gpu.index} is withheld: {reason}")
        if state.free_milli(gpu.uuid) < demand.share_milli:
            holder = state.claims[next(iter(state.holders[gpu.uuid]))]
            raise NoRoom(f"GPU {node.name}:{gpu.index} is held by {holder.owner} ({holder.id})")
    return Placement(node.name, gpus)


def _home_of(state: State, gpu_id: str | int) -> Node:
    homes = [state.nodes[name] for name in state.homes.get(str(gpu_id), ())]
    if homes:
        return min(homes, key=lambda node: node.silent_since is not None)
    if str(gpu_id).isdigit():
        raise Invalid(f"GPU index {gpu_id} means nothing without a `node`")
    raise Impossible(f"no node has a GPU {gpu_id}")


def _find(node: Node, gpu_id: str | int) -> Gpu:
    known = {str(gpu.index): gpu for gpu in node.gpus} | {gpu.uuid: gpu for gpu in node.gpus}
    if str(gpu_id) not in known:
        raise Impossible(f"node {node.name} has no GPU {gpu_id}; a claim's GPUs are on one node")
    return known[str(gpu_id)]


def _why_not(state: State, demand: Demand, needs: Needs) -> Refusal:
    if not state.nodes:
        return Impossible("no node is registered yet")
    node = state.nodes[demand.node] if demand.node else None
    where = f"node {node.name}" if node else "any one node"
    kind = f" of model {' or '.join(demand.models)}" if demand.models else ""
    if demand.share_milli < WHOLE:
        wanted = f"{demand.share_milli / WHOLE:g} of a GPU{kind}"
    else:
        wanted = f"{demand.count} GPU{'' if demand.count == 1 else 's'}{kind}"

    capacity = sizes(node.gpus) if node else list(state.node_sizes)
    most = max((count for model, count in capacity if demand.accepts(model)), default=0)
    if most < demand.count:
        models = sorted({model or "unknown" for model, _ in capacity})[:10]
        if models and not most:
            has = f"node {node.name} has" if node else "the fleet has"
            return Impossible(f"{has} no GPU{kind}; the models are {', '.join(models)}")
        return Impossible(f"{wanted} can never fit: {where} has at most {most} of one model")
    nodes = [node] if node else state.nodes.values()
    able = (each for each in nodes if _could_hold(each, demand))
    if (first := next(able, None)) is None:
        return Impossible(f"{wanted} can never fit: too many are set aside for other projects")
    if needs.are_any and isinstance(unmet := needs.refusal([first, *able]), Impossible):
        return unmet
    if needs.are_any and place(state.stock(), demand, lambda _: True):
        return NoRoom(f"no room now for {wanted} with {needs} on {where}")
    if node and (closed := state.why_closed(node)):
        return NoRoom(closed)
    if not state.stock().offers:
        return NoRoom("every node is silent or cordoned, or has yet to report")
    reasons = (state.why_withheld(node, gpu) for gpu in node.gpus) if node else ()
    withheld = next((f"; a GPU is withheld: {reason}" for reason in reasons if reason), "")
    return NoRoom(f"no room now for {wanted} on {where}{withheld}")


def _could_hold(node: Node, demand: Demand) -> bool:
    usable = sizes(tuple(filter(demand.may_have, node.gpus)))
    return not demand.count or any(n >= demand.count and demand.accepts(m) for m, n in usable)
