"""`gpuledger jobs`."""

import sys
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import click

from gpuledger.api.forms.arrays import member_name
from gpuledger.api.forms.job_wording import show_detail, show_job
from gpuledger.api.forms.times import show_duration
from gpuledger.api.views.jobs import JobView, MemberView
from gpuledger.api.views.tokens import CallerView
from gpuledger.cli import completers, options
from gpuledger.cli.commands.researcher.jobs.control import job_flows
from gpuledger.cli.output.formatting import show_time
from gpuledger.cli.output.printing import JsonItems, print_table, say
from gpuledger.client import connect
from gpuledger.client.blocking import Client
from gpuledger.client.jobs.flows import KEPT_FOR
from gpuledger.client.jobs.home import JobsHome

RECENT = timedelta(days=7)


@click.command()
@click.argument("name", metavar="[TASK]", required=False, shell_complete=completers.claims)
@click.option(
    "--all", "-a", "older_too", is_flag=True, help="Also those that ended over a week ago."
)
@click.option("--owner", "--user", "owner", metavar="NAME", help="This user's, instead of yours.")
@click.option("--everyone", is_flag=True, help="Everyone's. The default for admins and auditors.")
@options.zone
@options.as_json
def jobs(
    name: str | None,
    older_too: bool,
    owner: str | None,
    everyone: bool,
    zone: ZoneInfo,
    as_json: bool,
) -> None:
    """List your jobs, or the members of one.

    An array is one line of counts. With --json, each member is listed.

    \b
    gpuledger jobs
    gpuledger jobs sweep
    """
    if sum(map(bool, (name, owner, everyone))) > 1:
        raise click.UsageError("give one of TASK, --owner and --everyone")
    client, now = connect.client(), datetime.now(UTC)
    if name is None:
        found = _listing(client, owner, everyone, None if older_too else RECENT)
    else:
        found = [client.run(job_flows.find(name))]

    if as_json:
        _print_json(client.run(job_flows.members(job)) for job in found)
    elif name and found[0].array:
        say(show_job(found[0]))
        members = client.run(job_flows.members(found[0]))
        rows = [_member_row(member, now) for member in members]
        print_table(("TASK", "STATE", "ATTEMPT", "NODE", "RAN", "NOTE"), rows)
    elif found:
        headers = "TASK", "ID", "OWNER", "STATE", "ATTEMPT", "NODE", f"SUBMITTED ({zone.key})"
        has_others = len({job.owner for job in found}) > 1 or everyone
        rows = [_job_row(job, has_others, now, zone) for job in found]
        print_table((*headers, "RAN", "NOTE"), rows, ("ID", headers[-1]))
    else:
        say("There are no jobs." if older_too else "No job is live, or has ended within a week.")


def _listing(
    client: Client, owner: str | None, everyone: bool, within: timedelta | None
) -> list[JobView]:
    """One's own jobs include those that the ledger has lost. Listing them clears old files."""
    caller = client.get("/v1/caller", CallerView)
    if everyone or (owner or caller.name) != caller.name or (caller.role != "user" and not owner):
        return client.run(job_flows.listing(owner, within.total_seconds() if within else None))

    on_disk = JobsHome().ids()  # first, so that a job which is submitted meanwhile is not "lost"
    found = client.run(job_flows.listing(caller.name, KEPT_FOR.total_seconds() if within else None))
    now = datetime.now(UTC)
    kept = {job.id for job in found if now - (job.ended_at or now) < KEPT_FOR}
    found += client.run(job_flows.tidy_up([id_ for id_ in on_disk if id_ not in kept]))
    shown = (job for job in found if not within or now - (job.ended_at or now) < within)
    return sorted(shown, key=lambda job: job.submitted_at)


def _print_json(jobs: Iterable[list[MemberView]]) -> None:
    sys.stdout.buffer.write(b'{"jobs":[')
    items = JsonItems(sys.stdout.buffer)
    for members in jobs:
        items.write(members)
    sys.stdout.buffer.write(b"\n]}\n")


def _job_row(job: JobView, with_owner: bool, now: datetime, zone: ZoneInfo) -> list[object]:
    member = job.member
    return [
        f"{job.task}.[{job.array}]" if job.array else job.task,
        job.id,
        job.owner if with_owner else None,
        job.state,
        member.attempt if member and member.attempt > 1 else None,
        member and member.node and member.node + f" +{job.nodes - 1}" * (job.nodes > 1),
        show_time(job.submitted_at, zone),
        _ran(member or job, now),
        show_detail(job),
    ]


def _member_row(member: MemberView, now: datetime) -> list[object]:
    name = member_name(member.task, member.index)
    return [name, member.state, member.attempt, member.node, _ran(member, now), member.reason]


def _ran(each: JobView | MemberView, now: datetime) -> str | None:
    if each.started_at is None:
        return None
    return show_duration(max(0, ((each.ended_at or now) - each.started_at).total_seconds()))
