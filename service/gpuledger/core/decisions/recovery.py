"""Reconciles the log's claims with the tasks that an agent reports.

A restored backup or an empty database leaves the log behind the fleet. What runs outranks what is
logged, so a task that the log lost is recorded again, with its true times. A task that cannot be
recorded gets a hold on its GPUs instead, and costs the report nothing else.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import TypeVar

from msgspec.structs import replace

from gpuledger.api.forms import resource_text
from gpuledger.api.requests.claims import ReleaseRequest
from gpuledger.api.requests.reports import RunningClaim, UnreadableClaim
from gpuledger.core import commands as cmd
from gpuledger.core.decisions import claims, nodes
from gpuledger.core.log import events as ev
from gpuledger.core.log.events import Fact
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.claim_spec import spec_fields
from gpuledger.core.model.demand import Demand
from gpuledger.core.model.fields import EPOCH, MAX_DURATION_SECONDS, WHOLE, thousandths
from gpuledger.core.model.node import Gpu
from gpuledger.core.scheduler.service_state import ServiceState
from gpuledger.core.steps import chunks

WORK_IN_A_PART = 64  # lines of a report, and the GPUs that they name

Line = TypeVar("Line", RunningClaim, UnreadableClaim)


def parts(state: ServiceState, command: cmd.TakeReport) -> list[cmd.ReportPart]:
    """Split a report into decisions of bounded size. In this order, they equal the whole."""
    lines, whole = command.report.claims, _whole(state, command)
    unreadable = list(_batches(command.unreadable))
    if len(whole.omitted) <= WORK_IN_A_PART and not unreadable and _work(lines) <= WORK_IN_A_PART:
        return [whole]
    live = [line for line in lines if line.id in state.claims]
    by_age = sorted(lines, key=lambda line: line.reserved_at)
    return [
        cmd.ReportPart(),
        *(cmd.ReportPart(tuple(some)) for some in chunks(whole.omitted, WORK_IN_A_PART)),
        *(cmd.ReportPart(claims=some) for some in _batches(live)),
        *(cmd.ReportPart(claims=some, recovers=True) for some in _batches(by_age)),
        *(cmd.ReportPart(unreadable=some) for some in unreadable),
    ]


def _whole(state: ServiceState, command: cmd.TakeReport) -> cmd.ReportPart:
    # Omission settles only holds, and claims that are held elsewhere.
    held_here = (hold.claim for hold in state.holds_on(command.node))
    held_elsewhere = filter(state.holds.__contains__, state.on_node.get(command.node, ()))
    reported = _reported(command)
    omitted = dict.fromkeys(id_ for id_ in (*held_here, *held_elsewhere) if id_ not in reported)
    return cmd.ReportPart(tuple(omitted), command.report.claims, True, command.unreadable)


def _reported(command: cmd.TakeReport) -> set[str]:
    return {line.id for line in command.report.claims} | {u.id for u in command.unreadable}


def _work(lines: Iterable[Line]) -> int:
    """The size of these lines. One with unreadable GPUs is checked against the whole report."""
    return sum(WORK_IN_A_PART if line.gpus is None else 1 + len(line.gpus) for line in lines)


def _batches(lines: Iterable[Line]) -> Iterator[tuple[Line, ...]]:
    some: list[Line] = []
    work = 0
    for line in lines:
        some.append(line)
        if (work := work + _work([line])) >= WORK_IN_A_PART:
            yield tuple(some)
            some, work = [], 0
    if some:
        yield tuple(some)


class Recovery:
    """Collects the facts of one decision.

    They are not applied yet, so their effect on each GPU's holders is tracked here.
    """

    def __init__(self, state: ServiceState, command: cmd.TakeReport, now: datetime) -> None:
        self._state, self._command, self._now = state, command, now
        self._node, report = command.node, command.report
        self._part = command.part or _whole(state, command)
        self._supervisor = report.supervisor or command.caller.name
        self._inventory = {gpu.uuid: gpu for gpu in nodes.gpus_of(report.inventory)}
        self._reported = _reported(command)
        self._facts: list[Fact] = []
        self._holders: dict[str, dict[str, int]] = {}  # UUID -> claim -> thousandths
        self._vacancies = state.vacancies.of(g for line in self._part.claims for g in line.gpus)

    def facts(self) -> list[Fact]:
        part = self._part
        self._settle_omitted()
        lost = [line for line in part.claims if self._is_lost(line)]
        for running in sorted(lost, key=lambda line: line.reserved_at) if part.recovers else ():
            self._recover(running)
        for line in part.unreadable:
            self._hold_unreadable(line)
        return self._facts

    def _settle_omitted(self) -> None:
        state, omitted = self._state, self._part.omitted
        for hold in filter(None, (state.hold(id_, self._node) for id_ in omitted)):
            if hold.supervisor == self._supervisor:
                self._facts.append(claims.lifted(hold, "the agent reports that it is not running"))
        for claim in filter(None, map(state.claims.get, omitted)):
            elsewhere = [node for node in state.holds.get(claim.id, ()) if node != self._node]
            if elsewhere and claim.node == self._node and self._omission_ends(claim):
                self._end_unused(claim, f"it runs on node {elsewhere[0]}")

    def _omission_ends(self, claim: Claim) -> bool:
        """Whether leaving a claim out of the report shows that it does not run here.

        Agents list no leases or reservations. But a restored queue can grant a waiter a second
        time.
        """
        if claim.supervisor:
            return claim.supervisor == self._supervisor
        return claim.state == "reserved" and bool(claim.queued_at or claim.gang)

    def _is_lost(self, running: RunningClaim) -> bool:
        """Whether the task must be recorded anew. If not, update its claim or place a hold."""
        state, finished_claim = self._state, self._command.finished.get(running.id)
        if claim := state.claims.get(running.id):
            if claim.node == self._node:
                return self._catch_up(claim, running)
            self._hold(running, f"the log has that claim on node {claim.node}")
        elif waiter := state.queue.waiting.get(running.id):
            if waiter.demand.node in (None, self._node) and self._may_run(waiter.demand):
                return True
            awaited = f"node {waiter.demand.node}" if waiter.demand.node else "a trusted node"
            self._hold(running, f"that claim waits for {awaited}")
        elif (hold := state.hold(running.id, self._node)) and hold.forced:
            pass
        elif finished_claim is None or self._was_closed_wrongly(finished_claim):
            return True
        elif finished_claim.node != self._node:
            self._hold(running, f"the log has that claim as finished on node {finished_claim.node}")
        elif not running.ended_at:
            reason = "its agent reports it running after its release"
            gpus = (
                *finished_claim.uuids,
                *(uuid for uuid in running.gpus if uuid in self._inventory),
            )
            self._place_hold(
                finished_claim.id, gpus, reason, forced=finished_claim.release_reason == "forced"
            )
        return False

    def _was_closed_wrongly(self, finished_claim: Claim) -> bool:
        """Whether the log ended the claim only because it had lost the start of the task."""
        if finished_claim.node != self._node or not finished_claim.is_granted:
            return not finished_claim.assigned_at or finished_claim.release_reason == "lost"
        return not finished_claim.assigned_at and finished_claim.release_reason in (
            "expired",
            "abandoned",
            "lost",
        )

    def _catch_up(self, claim: Claim, running: RunningClaim) -> bool:
        """Restore a lost assignment or extension. True if the log has a different grant."""
        if others := [uuid for uuid in running.gpus if uuid not in claim.uuids]:
            if claim.state == "reserved" and self._own(running.gpus) == running.gpus:
                self._end_unused(claim, "it runs on other GPUs")
                return True
            self._hold(replace(running, gpus=tuple(others)), "the log gave that claim other GPUs")
        end = self._end_of(running)
        if not claim.supervisor:
            self._facts.append(self._assigned(running, claim.reserved_at))
        elif claim.state == "assigned" and claim.expires_at and end:
            # The stale end would kill the task. But the agent may remember one from a wrong clock.
            is_later = end > max(claim.expires_at, claim.corrected_end or EPOCH)
            self._facts += [ev.ClaimExtended(claim.id, end)] if is_later else []
        return False

    def _recover(self, running: RunningClaim) -> None:
        """Record a lost claim again, after ending the claims that it replaced."""
        if foreign := set(running.gpus).difference(self._own(running.gpus)):
            self._hold(running, f"it names {min(foreign)}, which is in another node")
            return
        replaced = self._replaced_by(running)
        if replaced is None:
            self._hold(running, "another claim holds a GPU that it names")
            return
        for stale in replaced:
            self._end(stale, ReleaseRequest(cause="lost", occurred_at=running.reserved_at))

        now, share = self._now, thousandths(running.share)
        earliest = self._vacancies.earliest(running.gpus, share)
        reported_start = claims.plausible_time(running.reserved_at, now)
        began = claims.clamp(reported_start, earliest, now)
        if end := self._end_of(running):
            # A start that is recorded later than it was must not use up the task's time.
            delay = began - reported_start
            running = replace(running, expires_at=end + delay)
        assigned = self._assigned(running, began)
        self._facts += [self._reserved(running, began), assigned]
        if hold := self._state.hold(running.id, self._node):
            self._facts.append(claims.lifted(hold, "its claim is now recorded"))
        if running.container:
            self._facts.append(claims.container_seen(running.id, running.container))
        if running.ended_at:
            since = assigned.occurred_at or began
            ended = claims.clamp(running.ended_at, since, now)
            last_seen = running.last_seen_at and claims.clamp(running.last_seen_at, since, ended)
            outcome = running.exit_status, running.summary, last_seen
            how, reason = (running.signal, running.out_of_memory), running.stopped_for or "exited"
            self._facts.append(
                ev.ClaimReleased(running.id, reason, None, *outcome, *how, occurred_at=ended)
            )
            self._vacancies.note(running.gpus, share, ended)
        else:
            for uuid in running.gpus:
                self._holders_of(uuid)[running.id] = share

    def _replaced_by(self, running: RunningClaim) -> list[Claim] | None:
        """The claims that must have ended for this task to run. None if too few can have ended."""
        replaced: dict[str, Claim] = {}
        for uuid in running.gpus:
            staying = {c: milli for c, milli in self._holders_of(uuid).items() if c not in replaced}
            stale = self._may_have_ended(staying.keys() - self._reported, running.ended_at)
            while sum(staying.values()) + thousandths(running.share) > WHOLE:
                if not stale:
                    return None
                claim = stale.pop(0)
                replaced[claim.id] = claim
                del staying[claim.id]
        return list(replaced.values())

    def _may_have_ended(self, ids: set[str], before: datetime | None) -> list[Claim]:
        """The claims that may have ended unrecorded, likeliest first: leases come last."""
        here = [
            claim
            for claim in map(self._state.claims.__getitem__, sorted(ids))
            if claim.node == self._node
            and claim.supervisor in (None, self._supervisor)
            and (before is None or claim.reserved_at <= before)
        ]
        return sorted(here, key=lambda claim: (not claim.supervisor, claim.state != "reserved"))

    def _end_unused(self, claim: Claim, note: str) -> None:
        """End a claim as lost. If nothing ever ran in it, its owner is billed no time."""
        never_began = None if claim.assigned_at else claim.reserved_at
        self._end(claim, ReleaseRequest(note, cause="lost", occurred_at=never_began))

    def _end(self, claim: Claim, ending: ReleaseRequest) -> None:
        self._facts.append(
            released := claims.released_by_agent(self._state, claim, ending, self._now)
        )
        self._vacancies.note(claim.uuids, claim.share_milli, released.occurred_at or self._now)
        for uuid in claim.uuids:
            del self._holders_of(uuid)[claim.id]

    def _hold(self, running: RunningClaim, why: str) -> None:
        """Place a hold for a task that cannot be recorded.

        An ended task's hold withholds no GPU. It makes the task visible, and lets its agent drop
        it.
        """
        gpus = () if running.ended_at else self._own(running.gpus)
        task = f"task {running.task} of {running.owner}"
        self._place_hold(running.id, gpus, f"its agent reports {task}, but {why}")

    def _hold_unreadable(self, line: UnreadableClaim) -> None:
        claim = self._state.claims.get(line.id)
        granted = claim.uuids if claim and claim.node == self._node else None
        named = line.gpus
        if named is None:  # the task could be on any GPU that no other line names
            used = {uuid for each in self._command.report.claims for uuid in each.gpus}
            named = granted or tuple(uuid for uuid in self._inventory if uuid not in used)
        gpus = tuple(uuid for uuid in self._own(named) if uuid not in (granted or ()))
        if gpus or granted is None:
            self._place_hold(
                line.id, gpus, f"its agent's report of it is not valid: {line.problem}"
            )

    def _place_hold(
        self, claim: str, gpus: tuple[str, ...], reason: str, *, forced: bool = False
    ) -> None:
        if standing := self._state.hold(claim, self._node):
            if set(gpus) <= set(standing.gpus):
                return
            self._facts.append(claims.lifted(standing, "a wider hold takes its place"))
            gpus, forced = standing.gpus + gpus, forced or standing.forced
        distinct = tuple(dict.fromkeys(gpus))
        self._facts.append(
            ev.HoldPlaced(self._node, claim, distinct, self._supervisor, reason, forced)
        )

    def _own(self, uuids: tuple[str, ...]) -> tuple[str, ...]:
        """Which of these GPUs the node may report on: its own, and those of no other node."""
        homes = self._state.nodes_by_gpu
        return tuple(
            uuid
            for uuid in uuids
            if uuid in self._inventory or homes.get(uuid, {}).keys() <= {self._node}
        )

    def _may_run(self, demand: Demand) -> bool:
        """Whether the node's word counts for this claim. Not for a job that it could not run."""
        nodes = demand.job_nodes
        return nodes is None or nodes.allow(self._node, self._command.caller.trusted)

    def _holders_of(self, uuid: str) -> dict[str, int]:
        if uuid not in self._holders:
            self._holders[uuid] = dict(self._state.holders.get(uuid, {}))
        return self._holders[uuid]

    def _reserved(self, running: RunningClaim, began: datetime) -> ev.ClaimReserved:
        job = self._state.jobs.of_claim(running.attempt, running.owner)
        attempt = None if job and not self._may_run(job.spec.demand) else running.attempt
        if waiter := self._state.queue.waiting.get(running.id):
            attempt = waiter.claim.attempt
            running = replace(running, owner=waiter.claim.owner) if attempt else running
        return ev.ClaimReserved(
            **spec_fields(running, ev.ClaimReserved, attempt=attempt),
            claim=running.id,
            node=self._node,
            gpus=tuple(self._inventory.get(uuid, Gpu(uuid, -1)) for uuid in running.gpus),
            expires_at=self._end_of(running),
            deadline=self._end_of(running),
            share_milli=thousandths(running.share),
            resources=resource_text.from_wire(running.resources),
            recovered=True,
            borrowed=running.borrowed,
            gang=running.gang,
            waited=running.id in self._state.queue.waiting,
            occurred_at=began,
        )

    def _assigned(self, running: RunningClaim, earliest: datetime) -> ev.ClaimAssigned:
        return ev.ClaimAssigned(
            running.id,
            running.enforcement,
            self._end_of(running),
            self._supervisor,
            running.program,
            running.limits,
            occurred_at=claims.clamp(running.assigned_at, earliest, self._now),
        )

    def _end_of(self, running: RunningClaim) -> datetime | None:
        """The task's time limit. A limit from a clock that was never set is dropped."""
        end, now = running.expires_at, self._now
        if end is None or end < now - claims.MAX_REPORTED_AGE:
            return None
        return claims.clamp(end, end, now + timedelta(seconds=MAX_DURATION_SECONDS))
