"""Applies a task's device rules and limits to one cgroup, and repairs them when they drift."""

import os
from collections.abc import Callable

from gpuledger.agent.cgroups import bpf, limits, v1
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.cgroups.rules import Rules
from gpuledger.agent.inventory.hardware import Hardware
from gpuledger.agent.journal.task_record import TaskRecord
from gpuledger.agent.system.processes import Process
from gpuledger.api.forms import resource_text
from gpuledger.core.model.fields import Limited


class Confinement:
    def __init__(
        self,
        record: TaskRecord,
        cgroup: Cgroup,
        main_processes: Callable[[], list[Process]],
        hardware: Hardware,
        on_drift: Callable[[str], None],
    ) -> None:
        self._cgroup = cgroup
        self._main_processes = main_processes  # these have to be in the cgroup
        self._record = record
        self._hardware = hardware
        self._on_drift = on_drift
        self._rules: Rules | None = None  # as last applied
        self._bpf_programs: list[int] = []
        self._last_drift: str | None = None
        self._inventory: object = None
        hardware.guard(record.devices)

    def admit(self, process: Process, uid: int) -> tuple[Limited, ...]:
        """Applies the rules, and then moves the process in. Returns the limits in force."""
        in_force = self.apply()
        self._cgroup.admit(process, uid)
        return in_force

    def reconcile(self) -> None:
        record, cgroup = self._record, self._cgroup
        alive = list(filter(Process.is_alive, self._main_processes()))
        if cgroup.enforcement == "none" or record.claim.ended_at or not (alive or cgroup.exists()):
            return
        drift = self._find_drift()
        if drift or self._rules != self._wanted_rules():
            self.apply()
        for process in filter(cgroup.has_escaped, alive):
            drift = drift or f"process {process.pid} had left the cgroup"
            if (uid := process.uid()) is not None:
                cgroup.admit(process, uid)
        if drift and drift != self._last_drift:  # drift that stays is recorded only once
            self._on_drift(drift)
        self._last_drift = drift

    def apply(self) -> tuple[Limited, ...]:
        rules, cgroup = self._wanted_rules(), self._cgroup
        self._bpf_programs = cgroup.create(rules)
        self._rules = rules
        if cgroup.enforcement == "none":
            return ()
        return limits.apply(cgroup, resource_text.from_wire(self._record.claim.resources))

    def _wanted_rules(self) -> Rules:
        record, hardware = self._record, self._hardware
        # Follow a card that is renumbered, but leave the task a card that is no longer reported.
        if self._inventory is not hardware.inventory:
            self._inventory = hardware.inventory
            record.devices = hardware.device_numbers(record.claim.gpus) or record.devices
        return hardware.rules(record.devices)

    def _find_drift(self) -> str | None:
        cgroup = self._cgroup
        if not all(map(os.path.isdir, cgroup.directories)):
            return "its cgroup had been removed"
        if cgroup.enforcement == "cgroup-v1":
            return v1.drift(
                cgroup.enforcing, self._rules or self._hardware.rules(self._record.devices)
            )
        attached = bpf.attached(cgroup.enforcing)
        if not attached:
            return "its BPF program was gone"
        is_replaced = self._rules and attached != self._bpf_programs
        return "its BPF program had been replaced" if is_replaced else None
