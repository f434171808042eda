"""The routes for jobs. The service learns where a job's file is, and never what it holds."""

from collections import Counter
from datetime import timedelta
from time import monotonic

from msgspec.structs import replace

from gpuledger.api.errors import Conflict, NotFound
from gpuledger.api.forms.arrays import split_member_name
from gpuledger.api.requests.jobs import CancelRequest, JobRequest, RetryRequest
from gpuledger.api.views.jobs import JobPage, JobView, MemberPage
from gpuledger.core import commands as cmd
from gpuledger.core.decisions import accounts
from gpuledger.core.decisions import jobs as decisions
from gpuledger.core.decisions.access import require_job_control
from gpuledger.core.decisions.reserve import owner_of
from gpuledger.core.model.fields import Name, Note, Number, Position, Seconds
from gpuledger.core.model.job import Dependency, JobState
from gpuledger.core.state.jobs import Job
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Limit, Query, Routes, Wait
from gpuledger.server.leader import long_polls
from gpuledger.store.history import jobs as history
from gpuledger.store.history.tables.job_history import JobHistory

MAX_JOB_PAGE = 500
MAX_MEMBER_PAGE = 2000

routes = Routes()


class JobsQuery(Query, frozen=True):
    owner: Name | None = None
    within: Seconds | None = None
    after: Position = 0
    limit: Limit = MAX_JOB_PAGE


class JobQuery(Query, frozen=True):
    wait: Wait = 0


class MembersQuery(Query, frozen=True):
    state: JobState | None = None
    start: Number = 0
    limit: Limit = MAX_MEMBER_PAGE


@routes("POST", "/v1/jobs", statuses=(201, 200))
async def submit_job(call: Call, body: JobRequest) -> JobView:
    """Submit a job whose file is written. `gpuledger submit` and the Python client do both.

    Repeating the request is harmless, and gives 200. 422 means that no node could ever run the job.
    """
    decisions.require_submitter(call.caller, body)
    await call.acquire_slot()
    owner, now = owner_of(call.caller, body.claim), call.term.writer.now()
    remarks = accounts.remarks(call.state, owner, body.claim.project, now)
    if body.notify and not call.term.notifier.destinations:
        remarks += ("no notice will come: the service has no --notify destination",)
    return replace(await _submit(call, body), remarks=remarks)


async def _submit(call: Call, body: JobRequest) -> JobView:
    command = cmd.Submit(call.caller, body)
    if not (known := await _by_id(call, body.id)):
        check = decisions.check(call.state, command, call.term.writer.now())
        await call.term.scheduler.search_pace.finish(check)
        command = replace(command, after=await _dependency(call, body.after))
        call.check_token()
        if body.id not in call.state.jobs.live:  # a repeat may have overtaken this request
            call.submit(command)
            if job := call.state.jobs.live.get(body.id):
                new = JobHistory(job.id, 0, job.spec, call.state.time)
                return with_live_detail(history.job_view(new, Counter()), job)
            return await _view(call, await _require(call, body.id))
        known = await _require(call, body.id)

    if (known.spec.owner, known.spec.file.digest) != (
        owner_of(call.caller, body.claim),
        body.digest,
    ):
        raise Conflict(f"another job has the id {body.id}")
    call.status = 200
    return await _view(call, known)


@routes("GET", "/v1/jobs")
async def list_jobs(call: Call, query: JobsQuery) -> JobPage:
    """List jobs, oldest first. `within` leaves out those that ended more seconds ago than that.

    A page holds 500 at most, whatever the `limit`. Follow `next` for more.
    """
    await call.term.derived.wait_for_history()
    database, size = call.term.database, min(query.limit, MAX_JOB_PAGE)
    since = call.term.writer.now() - timedelta(seconds=query.within) if query.within else None
    found = await history.page(database, query.owner, since, query.after, size + 1)
    views = await history.views(database, found[:size], call.pace)
    shown = [with_live_detail(view, call.state.jobs.live.get(view.id)) for view in views]
    return JobPage(shown, call.link(after=found[size - 1].position) if found[size:] else None)


@routes("GET", "/v1/jobs/{name}")
async def get_job(call: Call, name: Note, query: JobQuery) -> JobView:
    """Get a job by its id or its task's name, or an array's member as TASK.INDEX or ID.INDEX.

    A name means the caller's own newest job of that name, or else the only live one. With `wait`,
    the reply comes when the job or the member has its outcome, or after that many seconds.
    """
    job, index = await _find(call, name)
    until, polls = monotonic() + query.wait, call.term.writer.long_polls
    while _is_pending(call, job.id, index) and not polls.closed and monotonic() < until:
        await call.wait(long_polls.of_job(job.id), until - monotonic())
    return await _view(call, await _require(call, job.id) if query.wait else job, index)


@routes("GET", "/v1/jobs/{id}/members")
async def list_members(call: Call, id: Name, query: MembersQuery) -> MemberPage:
    """List a job's members by index, from `start`. A page covers 2,000 at most.

    With `state`, a page can be empty and still have a `next`.
    """
    job, size = await _require(call, id), min(query.limit, MAX_MEMBER_PAGE)
    pace = call.pace
    found = await history.members(call.term.database, job, query.start, size + 1, pace)
    shown = [member for member in found[:size] if query.state in (None, member.state)]
    return MemberPage(shown, call.link(start=found[size].index or 0) if found[size:] else None)


@routes("POST", "/v1/jobs/{id}/cancel")
async def cancel_job(call: Call, id: Name, body: CancelRequest) -> JobView:
    """Cancel a job, or one member, and end what runs. Repeating it is harmless.

    For the job's owner and admins. A member that runs is `cancelled` once its agent has ended it.
    """
    if id in call.state.jobs.live:
        call.submit(cmd.Cancel(call.caller, id, body))
    await call.acquire_slot()
    job = await _require(call, id)
    require_job_control(call.caller, job.spec)
    return await _view(call, job, body.index)


@routes("POST", "/v1/jobs/{id}/retry")
async def retry_job(call: Call, id: Name, body: RetryRequest) -> JobView:
    """Give failed members another attempt. Those that have not failed are left as they are.

    A runner starts the attempt only if the job's owner has marked the job file for it, as
    `gpuledger retry` does.
    """
    await call.acquire_slot()
    while True:
        job = await _require(call, id)
        failed = await history.failed_among(call.term.database, job, dict(body.members))
        is_live = id in call.state.jobs.live
        if is_live != bool(job.ended_at):  # else it has ended or reopened meanwhile
            break
    call.check_token()
    call.submit(cmd.Retry(call.caller, id, job.spec, job.tally, failed))
    return await _view(call, await _require(call, id))


async def _dependency(call: Call, id_: str | None) -> Dependency | None:
    """The job to wait for, unless it has succeeded. The answer holds until the next await."""
    while id_:
        if live := call.state.jobs.live.get(id_):
            return Dependency(id_, live.spec.task)
        job = await _require(call, id_)
        if job.ended_at:
            return None if job.tally.outcome == "succeeded" else Dependency(id_, job.spec.task)
    return None


async def _find(call: Call, name: str) -> tuple[JobHistory, int | None]:
    """The job that a name means, and the member's index if it means a member."""
    if job := await _by_id(call, name):
        return job, None
    state, database, caller = call.state, call.term.database, call.caller.name
    namesakes = filter(None, map(state.live, state.in_task.get(name, ())))
    member = split_member_name(name)
    readings: list[tuple[str, int | None]] = [(name, None), member] if member else [(name, None)]
    if any(claim.owner == caller and not claim.attempt for claim in namesakes):
        readings = []  # the name means the caller's own task, which is no job

    async def lookup(task: str, index: int | None, owner: str) -> JobHistory | None:
        job = await history.newest_named(database, task, owner)
        if index is not None:
            job = job or await _by_id(call, task)
            return job if job and job.spec.array and index in job.spec.array else None
        return job

    for task, index in readings:
        if job := await lookup(task, index, caller):
            return job, index
    for task, index in readings:
        owners = list(state.jobs.by_name.get(task, ())) or await history.owners_of(database, task)
        if len(owners) > 1:
            raise Conflict(
                f"{' and '.join(owners[:3])} each have a job {task}; give the job's id instead",
                "ambiguous_name",
            )
        if owners and (job := await lookup(task, index, owners[0])):
            return job, index
    if member and await lookup(member[0], None, caller):
        raise NotFound(f"job {member[0]} has no member {member[1]}", "no_such_job")
    raise NotFound(f"there is no job {name}", "no_such_job")


async def _by_id(call: Call, id_: str) -> JobHistory | None:
    await call.term.derived.wait_for_history()
    return (await history.by_ids(call.term.database, [id_])).get(id_)


async def _require(call: Call, id_: str) -> JobHistory:
    if job := await _by_id(call, id_):
        return job
    raise NotFound(f"there is no job {id_}", "no_such_job")


def _is_pending(call: Call, id_: str, index: int | None) -> bool:
    if (job := call.state.jobs.live.get(id_)) is None:
        return False
    return index is None or index in job.attempts or index in job.again or job.is_untaken(index)


async def _view(call: Call, job: JobHistory, index: int | None = None) -> JobView:
    database, pace = call.term.database, call.pace
    (view,) = await history.views(database, [job], pace)
    if index is not None and index in job.spec.indexes:
        view = replace(view, member=(await history.members(database, job, index, 1, pace))[0])
    return with_live_detail(view, call.state.jobs.live.get(job.id))


def with_live_detail(view: JobView, job: Job | None) -> JobView:
    if job is None or view.ended_at:
        return view
    reason = view.reason
    if job.after and job.spec.after:
        reason = f"it waits for job {job.spec.after.task} to succeed"
    elif job.not_before:
        reason = "no node could start it, so it tries again within a minute"
    elif job.spec.array and len(job.attempts) >= job.spec.at_once and job.next_member():
        reason = f"it runs {job.spec.at_once:,} at once at most"
    return replace(view, reason=reason, queued_claim=job.queued_claim)
