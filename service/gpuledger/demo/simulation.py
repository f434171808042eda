"""Simulated users who ask for GPUs, and agents that run their tasks, against a real writer."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from gpuledger.api.errors import Refusal
from gpuledger.api.requests.claims import AssignRequest, ClaimRequest, ReleaseRequest
from gpuledger.api.requests.reports import Inventory, Report
from gpuledger.core import commands as cmd
from gpuledger.core.model.access import Caller
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import WHOLE
from gpuledger.core.model.node import Gpu
from gpuledger.core.model.readings import ClaimReading, Reading, Summary
from gpuledger.demo.fleet import PROFILES, TaskProfile
from gpuledger.server.leader.writer import Writer

SEED = 7
REFERENCE_GPUS = 27  # the fleet size that arrival rates are for; lower makes the demo busier
IDLE_WATTS, BUSY_WATTS = 60, 520


@dataclass
class SimulatedTask:
    profile: TaskProfile
    length: timedelta
    utilisation: float
    ends_at: datetime | None = None  # once it runs


def agent_of(node: str) -> Caller:
    return Caller(f"agent@{node}", "agent", node)


class Simulation:
    def __init__(self, inventories: dict[str, Inventory]) -> None:
        self.inventories = inventories
        self._random = random.Random(SEED)
        self._tasks: dict[str, SimulatedTask] = {}  # by name
        self._started = 0
        gpus = sum(len(inventory.gpus) for inventory in inventories.values())
        self._per_day = sum(profile.per_day for profile in PROFILES) * gpus / REFERENCE_GPUS
        self._next_arrival: datetime | None = None

    def register_nodes(self, writer: Writer) -> None:
        for name, inventory in self.inventories.items():
            report = Report(inventory, "cgroup-v2")
            writer.submit(cmd.TakeReport(agent_of(name), name, report))

    def step(self, writer: Writer) -> None:
        """Start and end the tasks that are due."""
        now, state = writer.now(), writer.state
        self._next_arrival = self._next_arrival or now
        while self._next_arrival <= now:
            self._next_arrival += timedelta(days=self._random.expovariate(self._per_day))
            (profile,) = self._random.choices(PROFILES, [profile.per_day for profile in PROFILES])
            self.start(writer, profile)
        for name, task in list(self._tasks.items()):
            if name not in state.in_task:
                del self._tasks[name]
            for claim in filter(None, map(state.claims.get, list(state.in_task.get(name, ())))):
                if not state.nodes[claim.node].silent_since:
                    self._supervise(writer, task, claim)

    def start(self, writer: Writer, profile: TaskProfile) -> None:
        rng = self._random
        self._started += 1
        name, gpus = f"{profile.task}-{self._started}", rng.choice(profile.gpus)
        length = timedelta(hours=rng.uniform(*profile.hours))
        self._tasks[name] = SimulatedTask(
            profile, length, min(99, profile.utilisation * rng.uniform(0.9, 1.1))
        )
        request = ClaimRequest(
            gpus=gpus,
            share=profile.share,
            nodes=profile.nodes,
            task=name,
            project=profile.project,
            resources={"cpus": gpus, "mem": 4096 * gpus},
            duration=round(length.total_seconds() * 1.3),
            wait=True,
        )
        with suppress(Refusal):  # someone trying the demo may have set a quota
            claim = f"{rng.getrandbits(64):016x}"
            writer.submit(cmd.Reserve(Caller(profile.owner, "user"), claim, request))

    def measure(self, writer: Writer, node: str) -> None:
        state = writer.state
        gpus = [self._reading(gpu, state.holders_of(gpu.uuid)) for gpu in state.nodes[node].gpus]
        claims = [
            ClaimReading(
                claim.id,
                0,
                tuple(self._reading(gpu, [claim]) for gpu in claim.gpus),
                so_far=self._summary(claim, writer.now()),
            )
            for claim in state.claims_on(node)
            if claim.task in self._tasks
        ]
        state.readings.take(node, gpus, claims)

    def _supervise(self, writer: Writer, task: SimulatedTask, claim: Claim) -> None:
        agent, now = agent_of(claim.node), writer.now()
        task.ends_at = task.ends_at or now + task.length
        if claim.state == "reserved":
            assignment = AssignRequest("cgroup-v2", program="python")
            writer.submit(cmd.Assign(agent, claim.id, assignment))
        elif claim.state == "releasing" or task.ends_at <= now:
            status = int(self._random.random() < 0.06)
            summary = self._summary(claim, now)
            ending = ReleaseRequest(cause="exited", exit_status=status, summary=summary)
            writer.submit(cmd.Release(agent, claim.id, ending))

    def _summary(self, claim: Claim, now: datetime) -> Summary:
        busy = self._tasks[claim.task].utilisation / 100
        gpu_seconds = (now - claim.reserved_at).total_seconds() * claim.gpu_milli / WHOLE
        memory = sum(_memory_mib(gpu, busy) or 0 for gpu in claim.gpus) * claim.share_milli / WHOLE
        return Summary(
            round(100 * busy, 1),
            round(memory) or None,
            round(gpu_seconds * _watts(busy)),
            round(gpu_seconds * busy),
        )

    def _reading(self, gpu: Gpu, holders: list[Claim]) -> Reading:
        if gpu.problem:
            return Reading(gpu.uuid, 0)
        percent = sum(self._loads(holders)) * self._random.uniform(0.94, 1.04)
        busy = min(1, percent / 100)
        memory = _memory_mib(gpu, busy) if holders else 0
        return Reading(gpu.uuid, 0, round(100 * busy), memory, _watts(busy), round(31 + 43 * busy))

    def _loads(self, holders: list[Claim]) -> Iterator[float]:
        for claim in holders:
            if task := self._tasks.get(claim.task):
                yield task.utilisation * claim.share_milli / WHOLE


def _watts(busy: float) -> int:
    return round(IDLE_WATTS + (BUSY_WATTS - IDLE_WATTS) * busy)


def _memory_mib(gpu: Gpu, busy: float) -> int | None:
    return gpu.memory_mib and round(gpu.memory_mib * (0.2 + 0.7 * busy))
