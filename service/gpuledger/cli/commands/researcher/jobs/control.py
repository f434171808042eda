"""`wait`, `cancel` and `retry`."""

import sys
from math import inf
from time import monotonic

import click

from gpuledger.api.forms.job_wording import name_of, show_job
from gpuledger.api.requests.claims import ReleaseRequest
from gpuledger.api.views.jobs import JobView
from gpuledger.cli import completers, options
from gpuledger.cli.commands.researcher import claims
from gpuledger.cli.output.printing import count, print_json, say, say_stderr
from gpuledger.cli.requests import build_request
from gpuledger.client import connect
from gpuledger.client.errors import Refused
from gpuledger.client.jobs.flows import JobFlows, is_over

PATIENCE_SECONDS = 15  # enough for a takeover
TIMED_OUT = 124  # as timeout(1) exits

job_flows = JobFlows(PATIENCE_SECONDS)

job_name = click.argument("name", metavar="TASK[.INDEX]", shell_complete=completers.claims)
_job_names = click.argument(
    "names", metavar="TASK[.INDEX]...", nargs=-1, required=True, shell_complete=completers.claims
)


@click.command()
@_job_names
@click.option(
    "--timeout",
    metavar="DURATION",
    type=options.DURATION,
    help=f"Wait no longer than this, and then exit with {TIMED_OUT}.",
)
@options.as_json
def wait(names: tuple[str, ...], timeout: float | None, as_json: bool) -> None:
    """Wait until jobs are over, and exit with 0 only if all succeeded.

    Otherwise the exit status is that of the first job that did not, or 1 if it has none.

    \b
    gpuledger wait train && echo done
    """
    client, statuses = connect.client(), []
    deadline = inf if timeout is None else monotonic() + timeout
    # All are looked up first, since a name can come to mean a newer job.
    for found in [client.run(job_flows.find(name)) for name in names]:
        try:
            job = client.run(job_flows.wait(found, deadline - monotonic()))
        except TimeoutError as error:
            say_stderr(str(error))
            sys.exit(TIMED_OUT)
        print_json(job) if as_json else say_stderr(show_job(job))
        statuses.append(_exit_status(job))
    sys.exit(next(filter(None, statuses), 0))


@click.command()
@_job_names
@options.reason
@click.option("--wait", "waits", is_flag=True, help="Return only once it has ended.")
@click.option("--admin", is_flag=True, help="Act with the admin token, on anyone's job.")
@options.as_json
def cancel(
    names: tuple[str, ...], reason: str | None, waits: bool, admin: bool, as_json: bool
) -> None:
    """End a job, or one member of an array, whether it waits or runs.

    For a task that is no job, this is `release`.

    \b
    gpuledger cancel train
    gpuledger cancel sweep.7
    """
    build_request(ReleaseRequest, reason=reason)  # only to refuse a bad --reason at once
    client = connect.client(privileged=admin)
    for name in names:
        try:
            found = client.run(job_flows.find(name))
        except Refused as error:
            if error.code != "no_such_job":
                raise
            given = {"reason": reason, "wait": waits, "admin": admin, "as_json": as_json}
            click.get_current_context().invoke(claims.release, name=name, **given)
            continue
        job = client.run(job_flows.cancel(found, reason))
        if waits:
            job = client.run(job_flows.wait(job))
        if as_json:
            print_json(job)
        elif is_over(found) and not found.is_lost:
            say(f"{show_job(job)}; it was over already")
        else:
            say(show_job(job) if is_over(job) else f"job {name_of(job)} is being ended")


@click.command()
@job_name
@options.as_json
def retry(name: str, as_json: bool) -> None:
    """Run a failed job again, or the failed members of an array.

    The command, directory and environment are those that were submitted.

    \b
    gpuledger retry sweep
    """
    client = connect.client()
    job, members = client.run(job_flows.retry(client.run(job_flows.find(name))))
    which = f"{count(members, 'member')} of " if job.array else ""
    print_json(job) if as_json else say(f"{which}job {job.task} will run again")


def _exit_status(job: JobView) -> int:
    if (job.member or job).state == "succeeded":
        return 0
    return (job.member and job.member.exit_status) or 1
