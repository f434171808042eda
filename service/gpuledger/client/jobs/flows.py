"""What an owner does with jobs, for the command line and the Python client alike.

Each call is safe to repeat, and is retried for `patience` seconds.
"""

import os
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec.structs import replace

from gpuledger.api.errors import Conflict, Forbidden, Invalid
from gpuledger.api.forms.arrays import split_member_name
from gpuledger.api.requests.jobs import MAX_RETRIED_AT_ONCE, CancelRequest, RetryRequest
from gpuledger.api.views.jobs import JobPage, JobView, MemberPage, MemberView
from gpuledger.client.endpoint import route
from gpuledger.client.errors import CallFailed, Refused, Unreachable
from gpuledger.client.flows import POLL_SECONDS, REPLY_SECONDS, Call, Flow, backoff, retry
from gpuledger.client.jobs import job_file, submission
from gpuledger.client.jobs.directory import JobDirectory, Mark
from gpuledger.client.jobs.home import JobsHome
from gpuledger.client.jobs.lost import LostJob
from gpuledger.client.jobs.submission import Submission
from gpuledger.core.steps import chunks

KEPT_FOR = timedelta(days=30)  # a job's files, after its end
CLEARED_AT_ONCE = 500
RECOVERY_SECONDS = 60  # after a restore, within which agents submit their running jobs again


class JobFlows:
    def __init__(self, patience: float, token: str | None = None) -> None:
        self._patience, self._token = patience, token

    def submit(self, given: Submission, after: str | None = None) -> Flow[JobView]:
        """`after` names the job that must succeed first."""
        home = JobsHome()
        if after is not None:
            awaited = yield from self.find(after)
            if awaited.array and awaited.member:
                raise Invalid(f"a job can wait for all of {awaited.task}, but not for one member")
            given = given._replace(terms={**given.terms, "after": awaited.id})
        content = submission.prepare(given, home, self._token)
        data, directory = job_file.encode(content), home.directory(content.request.id)
        try:
            home.make()
            directory.create(data)
        except OSError as error:
            directory.remove()
            raise Invalid(
                f"cannot write the job file in {home.path}: {error.strerror}; "
                "GPULEDGER_JOBS_DIR names another directory"
            ) from None

        request = replace(content.request, digest=job_file.digest_of(data))
        try:
            job: JobView = yield from self._send(Call("POST", "/v1/jobs", JobView, request))
        except CallFailed as error:
            if not error.is_passing:
                directory.remove()
                raise
            # The request may have arrived. The mark makes sure that the job does not run unawares.
            directory.add_mark(Mark(cancel_all=True))
            raise Unreachable(f"{error}; the job is cancelled, in case it arrived") from None
        with suppress(OSError, CallFailed):  # the job is in, whatever becomes of the rest
            directory.add_mark(Mark(accepted=True))
            home.note_name(job.task, job.id)
            if home.is_due_clearing():
                yield from self.tidy_up([id_ for id_ in home.ids() if _is_old(home.directory(id_))])
        return job

    def find(self, name: str) -> Flow[JobView]:
        """By a job's id or name, or a member's name. A job that the ledger has lost counts too."""
        found, refusal = None, None
        try:
            found = yield from self._get(name)
        except Refused as error:
            if error.status != 404 and error.code != "ambiguous_name":
                raise
            refusal = error

        # The owner's files may have a job of that name which a restore took from the ledger.
        home, member = JobsHome(), split_member_name(name)
        is_member = member and (found is None or found.task != name)
        for task, index in [(name, None), *([member] if member and is_member else [])]:
            newest = home.newest_named(task) or (task if task in home.ids() and not found else None)
            is_another = newest and not (found and (found.id == newest or not found.ended_at))
            if newest and is_another and (lost := (yield from self._lost(home.directory(newest)))):
                is_newer = not found or lost.content.submitted_at > found.submitted_at.timestamp()
                if is_newer and (index is None or index in lost.content.indexes):
                    return lost.view(index)
        if found is None:
            raise refusal or AssertionError
        return found

    def listing(self, owner: str | None, within: float | None) -> Flow[list[JobView]]:
        jobs: list[JobView] = []
        path: str | None = route("/v1/jobs", owner=owner, within=within)
        while path:
            page: JobPage = yield from self._send(Call("GET", path, JobPage))
            jobs, path = jobs + page.jobs, page.next
        return jobs

    def members(self, job: JobView, state: str | None = None) -> Flow[list[MemberView]]:
        if job.member or job.is_lost:
            every = [job.member] if job.member else LostJob(directory_of(job)).members()
            return [member for member in every if state in (None, member.state)]
        members: list[MemberView] = []
        path: str | None = route("/v1/jobs/{}/members", job.id, state=state)
        while path:
            page: MemberPage = yield from self._send(Call("GET", path, MemberPage))
            members += page.members
            path = page.next
        return members

    def tidy_up(self, ids: list[str]) -> Flow[list[JobView]]:
        """Remove those of these jobs' files that are past keeping. Returns the lost jobs."""
        home, lost_jobs, now = JobsHome(), list[JobView](), datetime.now(UTC)
        for id_ in ids[:CLEARED_AT_ONCE]:
            directory = home.directory(id_)
            if job := (yield from self._get_if_known(id_)):
                if job.ended_at and now - job.ended_at > KEPT_FOR:
                    directory.remove()
            elif _is_old(directory):
                directory.remove()
            elif (lost := _read_lost(directory)) and lost.was_accepted:
                lost_jobs.append(lost.view())
        if ids:
            home.forget_names_of_removed_jobs()
        return lost_jobs

    def wait(self, job: JobView, timeout: float = inf) -> Flow[JobView]:
        """Until the job, or the member that was named, has its outcome. An outage ends no wait."""
        deadline, lost_since = monotonic() + timeout, inf
        while not is_over(job) or (job.is_lost and _may_be_running(job)):
            if job.is_lost:
                if monotonic() - (lost_since := min(lost_since, monotonic())) > RECOVERY_SECONDS:
                    break
                yield 0.5
            if (left := deadline - monotonic()) <= 0:
                raise TimeoutError(f"job {job.task} is still {job.state}")
            seconds = min(left, POLL_SECONDS)
            path = route("/v1/jobs/{}", exact_name(job), wait=f"{seconds:.3f}")
            call = Call("GET", path, JobView, timeout=seconds + REPLY_SECONDS)
            try:
                job = yield from retry(call, backoff(deadline))
            except Refused as error:
                if error.status != 404 or not (lost := _read_lost(directory_of(job))):
                    raise
                job = lost.view(job.member.index if job.member else None)
        return job

    def cancel(self, job: JobView, reason: str | None = None) -> Flow[JobView]:
        index = job.member.index if job.member else None
        if not job.is_lost:
            body = CancelRequest(index, reason)
            call = Call("POST", route("/v1/jobs/{}/cancel", job.id), JobView, body)
            cancelled: JobView = yield from self._send(call)
        # The mark holds even if a restore takes the cancellation from the ledger.
        with suppress(OSError, Forbidden):
            if job.is_lost or not is_over(job):
                own_directory(job).add_mark(Mark(cancel_all=index is None, cancel=index))
        return LostJob(directory_of(job)).view(index) if job.is_lost else cancelled

    def retry(self, job: JobView) -> Flow[tuple[JobView, int]]:
        """Returns the job, and how many of its members get another attempt."""
        directory = own_directory(job)
        if job.is_lost:
            lost = LostJob(directory)
            ended = (m for m in lost.members() if m.state == "failed" and m.ended_at)
            if again := {member.index or 0: member.attempt + 1 for member in ended}:
                directory.add_mark(Mark(retry=again))
            after = None if lost.last_attempts else lost.content.request.after
            request = replace(lost.content.request, digest=lost.digest, after=after)
            call = Call("POST", "/v1/jobs", JobView, request)
            return (yield from self._send(call)), job.counts.failed

        failed = yield from self.members(job, "failed")
        if not failed:
            raise Conflict(f"job {job.task} has no failed member to retry: it is {job.state}")
        for some in chunks(failed, MAX_RETRIED_AT_ONCE):
            last = {member.index or 0: member.attempt for member in some}
            directory.add_mark(Mark(retry={index: number + 1 for index, number in last.items()}))
            body = RetryRequest(tuple(last.items()))
            job = yield from self._send(
                Call("POST", route("/v1/jobs/{}/retry", job.id), JobView, body)
            )
        return job, len(failed)

    def _lost(self, directory: JobDirectory) -> Flow[LostJob | None]:
        known = yield from self._get_if_known(directory.path.name)
        return None if known else _read_lost(directory)

    def _get_if_known(self, id_: str) -> Flow[JobView | None]:
        try:
            return (yield from self._get(id_))
        except Refused as error:
            if error.code != "no_such_job":
                raise
        return None

    def _get(self, name: str) -> Flow[JobView]:
        return self._send(Call("GET", route("/v1/jobs/{}", name), JobView))

    def _send(self, call: Call) -> Flow[Any]:
        return retry(call, backoff(monotonic() + self._patience))


def is_over(job: JobView) -> bool:
    if job.array and job.member:
        return job.member.state not in ("waiting", "running")
    return job.ended_at is not None


def exact_name(job: JobView) -> str:
    """A name that goes on meaning this job, or the member of it that was named."""
    return f"{job.id}.{job.member.index}" if job.array and job.member else job.id


def directory_of(job: JobView) -> JobDirectory:
    return JobDirectory(Path(job.path).parent)


def own_directory(job: JobView) -> JobDirectory:
    directory = directory_of(job)
    with suppress(OSError):
        # Whoever can submit in the owner's name can give the path of another of their jobs.
        if directory.path.name == job.id and directory.file.stat().st_uid == os.getuid():
            return directory
    raise Forbidden(
        f"that takes the files of job {job.task}, which only {job.owner} can read, where "
        f"{directory.path} is mounted, and until {KEPT_FOR.days} days after the job's end",
        "not_owner",
    )


def _read_lost(directory: JobDirectory) -> LostJob | None:
    with suppress(OSError, ValueError):
        return LostJob(directory)
    return None


def _may_be_running(job: JobView) -> bool:
    members = LostJob(directory_of(job)).members()
    return any(member.code == "outcome_unknown" for member in members)


def _is_old(directory: JobDirectory) -> bool:
    with suppress(OSError):
        return time.time() - directory.path.stat().st_mtime > KEPT_FOR.total_seconds()
    return False
