"""Squaring the log with what witnesses know.

A restored backup or an empty database leaves the log behind the fleet. An agent's report says
what really runs, and what the log had lost is recorded again with its true times.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from gpuledger.core import commands as cmd
from gpuledger.core import events as ev
from gpuledger.core import grammar
from gpuledger.core.decisions import claims, nodes
from gpuledger.core.decisions.access import require_node
from gpuledger.core.errors import Conflict, Forbidden
from gpuledger.core.events import Fact
from gpuledger.core.fields import EPOCH, MAX_DURATION_SECONDS, WHOLE, thousandths
from gpuledger.core.records import Claim, Gpu
from gpuledger.core.requests import Checkpoint, ReleaseRequest, RunningClaim
from gpuledger.core.state import State


def start_leading(state: State, command: cmd.StartLeading, now: datetime) -> list[Fact]:
    started = ev.LeaderStarted(command.version, command.url)
    return [started, *(_broken(state, "the service", command.lost, now) if command.lost else [])]


def note_break(state: State, command: cmd.NoteBreak, now: datetime) -> list[Fact]:
    require_node(command.caller, command.node)
    return _broken(state, command.node, command.seen, now)


def mark_clock(state: State, command: cmd.MarkClock, now: datetime) -> list[Fact]:
    return [ev.ClockMarked()] if state.holders else []


def take_report(state: State, command: cmd.TakeReport, now: datetime) -> list[Fact]:
    name, report = command.node, command.report
    require_node(command.caller, name)
    supervisor = report.supervisor or command.caller.name
    facts = _about_the_node(state, command, now)

    reported = {running.id for running in report.claims}
    for hold in state.holds.values():
        if (hold.node, hold.supervisor) == (name, supervisor) and hold.claim not in reported:
            facts.append(claims.lifted(hold, "the agent reports that it is not running"))

    lost = []
    for running in report.claims:
        if claim := state.claims.get(running.id):
            if claim.node != name:
                raise Forbidden(f"claim {claim.id} is on node {claim.node}")
            facts += _catch_up(claim, running, supervisor, now)
        elif waiter := state.queue.waiting.get(running.id):  # its grant was lost with the log's end
            if waiter.demand.node not in (None, name):
                raise Forbidden(f"claim {running.id} waits for node {waiter.demand.node}")
            lost.append(running)
        elif running.id in state.holds:
            continue
        elif (
            running.id not in command.finished
            or not (over := command.finished[running.id]).is_granted
        ):
            lost.append(running)
        elif over.node != name:
            raise Forbidden(f"claim {over.id} was on node {over.node}")
        elif not running.ended_at:
            reason = "its agent reports it running after its release"
            forced = over.release_reason == "forced"
            facts.append(ev.HoldPlaced(name, over.id, over.uuids, supervisor, reason, forced))
    return facts + _recover(state, command, lost, supervisor, now)


def _about_the_node(state: State, command: cmd.TakeReport, now: datetime) -> list[Fact]:
    name, report = command.node, command.report
    node = state.nodes.get(name)
    facts = nodes.inventory_changes(state, name, report.inventory)
    if node is None or (node.enforcement, node.scheduler) != (report.enforcement, report.scheduler):
        facts.append(ev.NodeConnected(name, report.enforcement, report.scheduler))
    if node and node.silent_since:
        facts += nodes.returned(state, name, nodes.gpus_of(report.inventory))
    return facts + nodes.outside_use(state, name, report.outside)


def _broken(state: State, witness: str, seen: Checkpoint, now: datetime) -> list[Fact]:
    if any((known.witness, known.hash) == (witness, seen.hash) for known in state.breaks):
        return []
    written_at = seen.time and claims.clamp(seen.time, EPOCH, now)
    return [ev.LogBroken(witness, seen.position, seen.hash, written_at)]


def _catch_up(claim: Claim, running: RunningClaim, supervisor: str, now: datetime) -> list[Fact]:
    """Restore a lost assignment or extension: the stale end would otherwise kill the task."""
    if not claim.supervisor:
        return [_assigned(running, supervisor, claim.reserved_at, now)]
    end = _end(running, now)
    if claim.state == "assigned" and claim.expires_at and end and end > claim.expires_at:
        return [ev.ClaimExtended(claim.id, end)]
    return []


def _recover(
    state: State, command: cmd.TakeReport, lost: list[RunningClaim], supervisor: str, now: datetime
) -> list[Fact]:
    """Record lost claims again, oldest first, after ending the claims that they replaced."""
    inventory = {gpu.uuid: gpu for gpu in nodes.gpus_of(command.report.inventory)}
    reported = {running.id for running in command.report.claims}
    holders = {uuid: dict(state.holders.get(uuid, {})) for one in lost for uuid in one.gpus}
    vacancies = state.vacancies.copy() if lost else state.vacancies
    facts: list[Fact] = []
    for running in sorted(lost, key=lambda one: one.reserved_at):
        share = thousandths(running.share)
        for uuid in running.gpus:
            if uuid not in inventory and state.live_twins(uuid, command.node):
                raise Conflict(f"claim {running.id} names {uuid}, which is in another node")
            while sum(holders[uuid].values()) + share > WHOLE:
                stale = _replaced(state, command.node, supervisor, holders[uuid].keys() - reported)
                if stale is None:
                    raise Conflict(f"claim {running.id} runs on {uuid}, which another claim holds")
                ending = ReleaseRequest(cause="lost", occurred_at=running.reserved_at)
                facts.append(released := claims.emptied(state, stale, ending, now))
                vacancies.note(stale.uuids, stale.share_milli, released.occurred_at or now)
                for shares in holders.values():
                    shares.pop(stale.id, None)
        began = claims.clamp(running.reserved_at, vacancies.earliest(running.gpus, share), now)
        gpus = tuple(inventory.get(uuid, Gpu(uuid, -1)) for uuid in running.gpus)
        assigned = _assigned(running, supervisor, began, now)
        reserved = _reserved(running, command.node, gpus, began, now)
        facts += [replace(reserved, waited=running.id in state.queue.waiting), assigned]
        if running.container:
            facts.append(claims.container_seen(running.id, running.container))
        if running.ended_at:
            ended = claims.clamp(running.ended_at, assigned.occurred_at or began, now)
            facts.append(
                ev.ClaimReleased(
                    running.id,
                    "exited",
                    None,
                    running.exit_status,
                    running.summary,
                    occurred_at=ended,
                )
            )
            vacancies.note(running.gpus, share, ended)
        else:
            for uuid in running.gpus:
                holders[uuid][running.id] = share
    return facts


def _replaced(state: State, node: str, supervisor: str, candidates: set[str]) -> Claim | None:
    """Which of these claims must have ended: one that this agent would know of, a lease last."""
    here = [
        claim
        for claim in map(state.claims.__getitem__, sorted(candidates))
        if claim.node == node and claim.supervisor in (None, supervisor)
    ]
    return min(here, key=lambda c: (not c.supervisor, c.state != "reserved"), default=None)


def _reserved(
    running: RunningClaim, node: str, gpus: tuple[Gpu, ...], began: datetime, now: datetime
) -> ev.ClaimReserved:
    return ev.ClaimReserved(
        claim=running.id,
        task=running.task,
        owner=running.owner,
        node=node,
        gpus=gpus,
        expires_at=_end(running, now),
        deadline=_end(running, now),
        worker=running.worker,
        project=running.project,
        share_milli=thousandths(running.share),
        transient=running.transient,
        resources=grammar.from_wire(running.resources),
        recovered=True,
        priority=running.priority,
        preemptible=running.preemptible,
        borrowed=running.borrowed,
        gang=running.gang,
        gpu_memory_mib=running.gpu_memory_mib,
        occurred_at=began,
    )


def _assigned(
    running: RunningClaim, supervisor: str, earliest: datetime, now: datetime
) -> ev.ClaimAssigned:
    return ev.ClaimAssigned(
        running.id,
        running.enforcement,
        _end(running, now),
        supervisor,
        running.program,
        running.limits,
        occurred_at=claims.clamp(running.assigned_at, earliest, now),
    )


def _end(running: RunningClaim, now: datetime) -> datetime | None:
    latest = now + timedelta(seconds=MAX_DURATION_SECONDS)
    return running.expires_at and claims.clamp(running.expires_at, EPOCH, latest)
