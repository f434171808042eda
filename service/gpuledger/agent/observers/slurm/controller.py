"""Asks slurmctld about jobs and nodes, with `squeue`, `scontrol` and `sacct`."""

import logging
import re
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct

from gpuledger.agent.observers.slurm import programs, spool
from gpuledger.agent.observers.slurm.programs import NoAnswer

ASK_SECONDS = 10  # Slurm's own default MessageTimeout

ENDINGS = {
    "COMPLETED": None,
    "FAILED": None,
    "CANCELLED": "cancelled in Slurm",
    "TIMEOUT": "reached its time limit in Slurm",
    "DEADLINE": "reached its deadline in Slurm",
    "PREEMPTED": "preempted by Slurm",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "ended by Slurm, because a node failed",
    "BOOT_FAIL": "ended by Slurm, because a node did not boot",
    "REQUEUED": "requeued by Slurm",
}
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT")

# No user chooses the text of these fields, so none can forge a row.
_FIELDS = ("JobID", "State", "StartTime", "EndTime", "exit_code", "RestartCnt", "UserName")
_SQUEUE = ("squeue", "--noheader", "--all", "--local")
_FORMAT = "--Format=" + ",".join(f"{field}:|" for field in (*_FIELDS, "NodeList"))
_ROW = re.compile(r"(\d+)\|(\w+)\|([^|]*)\|([^|]*)\|([^|]*)\|(\d+)\|([^|]+)\|([^|]*)\|")
_PAST_ROW = re.compile(r"^(\d+)\|([A-Z_]+)[^|]*\|(\d+)\|(\d+)\|([\d:]*)$", re.MULTILINE)

logger = logging.getLogger(__name__)


class JobStatus(Struct, frozen=True):
    """The status of a job's latest run. An unknown state counts as running."""

    job: int
    state: str
    start: datetime | None
    end: datetime | None
    exit_status: int | None
    restarts: int | None = None
    user: str = ""
    nodes: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDINGS

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_completing(self) -> bool:
        """Until the job's epilogs are over, Slurm shows this in place of how the job ended."""
        return self.state == "COMPLETING"

    @property
    def is_running(self) -> bool:
        return not (self.has_ended or self.is_waiting or self.is_completing)


class Allocation(Struct, frozen=True):
    """A job's GRES. Slurm 22.05 forgets `here` when the job ends, and keeps `in_all`."""

    here: str
    in_all: str
    nodes: int


class Controller:
    """After a call that got no answer, other calls fail at once until `in_use` gets one."""

    def __init__(self) -> None:
        self.trouble: str | None = None

    async def in_use(self, node: str) -> str | None:
        """The node's GRES that are taken. None if Slurm has no such node."""
        shown = await self._call("scontrol", "--details", "show", "node", node, absent="not found")
        found = re.search(r"GresUsed=(\S*)", shown)
        return found[1] if found else None

    async def status(self, job: int) -> JobStatus | None:
        """None if Slurm has forgotten the job, as it does MinJobAge after the job's end."""
        return next((row for row in await self._members(job) if row.job == job), None)

    async def running_on(self, node: str) -> list[JobStatus]:
        """This is costly: slurmctld sends every job that it has."""
        return self._read(await self._ask(*_SQUEUE, _FORMAT, f"--nodelist={node}", "--states=R,S"))

    async def account(self, job: int) -> str | None:
        shown = await self._squeue_job(job, "--format=%A|%a")
        found = re.search(rf"^{job}\|(.*)", shown, re.MULTILINE)
        account = programs.one_line(found[1])[:200] if found else ""
        return account if account not in ("", "(null)") else None

    async def allocation(self, job: int, node: str) -> Allocation | None:
        shown = await self._ask("scontrol", "--details", "show", "job", str(job))
        # A job's name or comment can imitate Slurm's own lines. If it might, trust none of them.
        records = re.split(r"^JobId=", shown, flags=re.MULTILINE)[1:]
        if len(records) > 1 and len(records) != len(await self._members(job)):
            return None
        record = "".join(each for each in records if each.startswith(f"{job} "))
        blocks = re.findall(r"^ +JOB_GRES=(.*)\n((?: {5}.*\n)*)", record, re.MULTILINE)
        if len(blocks) != 1:
            return None
        (in_all, lines), here, count = blocks[0], None, 0
        for nodes, gres in re.findall(r"Nodes=(\S+) .* GRES=(\S*)", lines):
            names = await self.names(nodes)
            count += len(names)
            here = gres if node in names else here
        return None if here is None else Allocation(here, in_all, count)

    async def names(self, nodes: str) -> list[str]:
        """Expands a list of nodes, such as gpu[01-04],big."""
        if "[" not in nodes:
            return nodes.split(",") if nodes else []
        return (await self._ask("scontrol", "show", "hostnames", nodes)).split()

    async def own_name(self) -> str | None:
        """The NodeName that slurm.conf gives this hostname, if it gives just one."""
        with suppress(NoAnswer):
            output = await programs.run("scontrol", "show", "aliases", seconds=ASK_SECONDS)
            if not output.status and len(names := output.out.split()) == 1:
                return names[0]
        return None

    async def past_runs(self, job: int) -> list[JobStatus]:
        """The job's ended runs, if the site keeps accounts and they can be read."""
        flags = ["--noheader", "--parsable2", "--allocations", "--duplicates", f"--jobs={job}"]
        try:
            output = await programs.run(
                "sacct", *flags, "--format=JobIDRaw,State,Start,End,ExitCode", seconds=ASK_SECONDS
            )
        except NoAnswer:
            return []
        return [
            JobStatus(job, state, _time(start), _time(end), spool.exit_status(code))
            for id_, state, start, end, code in _PAST_ROW.findall(output.out)
            if int(id_) == job and state in ENDINGS
        ]

    async def _members(self, job: int) -> list[JobStatus]:
        """The rows for this id: that of an array's last member also stands for the whole array."""
        return self._read(await self._squeue_job(job, _FORMAT))

    async def _squeue_job(self, job: int, format_: str) -> str:
        return await self._ask(*_SQUEUE, format_, "--states=all", f"--jobs={job}")

    async def _ask(self, *words: str) -> str:
        if self.trouble:
            raise NoAnswer(self.trouble)
        return await self._call(*words, absent="Invalid job id")

    async def _call(self, *words: str, absent: str) -> str:
        try:
            output = await programs.run(*words, seconds=ASK_SECONDS)
            if output.status and absent not in output.err + output.out:
                raise NoAnswer(f"`{words[0]}` says: {output.error_text}")
        except NoAnswer as error:
            self._note_trouble(error)
            raise
        if self.trouble:
            logger.info("Slurm answers again")
        self.trouble = None
        return "" if output.status else output.out

    def _note_trouble(self, error: NoAnswer) -> None:
        if not self.trouble:
            logger.warning("jobs cannot be checked with Slurm", extra={"reason": error})
        self.trouble = str(error)

    def _read(self, shown: str) -> list[JobStatus]:
        try:
            return _rows(shown)
        except NoAnswer as error:
            self._note_trouble(error)
            raise


def _rows(shown: str) -> list[JobStatus]:
    rows = []
    for line in filter(None, map(str.strip, shown.splitlines())):
        if not (row := _ROW.fullmatch(line)):  # skipping the row would end a running job
            raise NoAnswer(f"cannot read this from `squeue`: {programs.one_line(line)[:200]}")
        job, state, start, end, code, restarts, user, nodes = row.groups()
        if code.isdecimal():  # a raw wait status, where later versions give STATUS:SIGNAL
            code = f"{int(code) >> 8}:{int(code) & 127}"
        times, status = (_time(start), _time(end)), spool.exit_status(code)
        rows.append(JobStatus(int(job), state, *times, status, int(restarts), user, nodes))
    return rows


def _time(text: str) -> datetime | None:
    is_time = text.isdecimal() and 0 < int(text) < 2**33
    return datetime.fromtimestamp(int(text), UTC) if is_time else None
