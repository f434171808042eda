"""The routes for a task: all the claims that share its name."""

import asyncio
from collections import Counter

from gpuledger.api.errors import Conflict, NotFound
from gpuledger.api.requests.claims import ReleaseTaskRequest
from gpuledger.api.views.claims import TaskView
from gpuledger.core import commands as cmd
from gpuledger.core.decisions.claims import check_release_task
from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import Name, Position
from gpuledger.core.steps import chunks
from gpuledger.core.views import claim_view
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Limit, Query, Routes
from gpuledger.server.routes.claims import note_poll
from gpuledger.store.history.tables import claim_history

RELEASED_AT_ONCE = 128
MAX_LISTED = 1000

routes = Routes()


class TaskQuery(Query, frozen=True):
    after: Position = 0
    limit: Limit = 1000


@routes("GET", "/v1/tasks/{task}")
async def get_task(call: Call, task: Name, query: TaskQuery) -> TaskView:
    """List a task's claims, live and finished, oldest first."""
    await call.term.derived.wait_for_history()
    pace = call.pace
    found = await claim_history.of_task(
        call.term.database, task, query.after, query.limit + 1, pace
    )
    if not found and not query.after:
        raise NotFound(f"there is no task {task}", "no_such_task")
    shown = found[: query.limit]
    more = call.link(after=shown[-1].position) if len(found) > len(shown) else None
    # After a restore, a claim can be recorded twice. The later record is the true one.
    recorded, claims = {record.claim.id: record.claim for record in shown}, long_replies.JsonList()
    async for claim in pace(recorded.values()):
        if live := call.state.live(claim.id):
            note_poll(call, live)
        claims.add(claim_view(live or claim, call.state))
    return await long_replies.send(call, TaskView(task, [], more), claims=claims)


@routes("POST", "/v1/tasks/{task}/release")
async def release_task(call: Call, task: Name, body: ReleaseTaskRequest) -> TaskView:
    """Release all of a task's live claims. None of its queued claims is granted meanwhile.

    If the task is a job, the job is cancelled.

    The reply lists the claims as they now stand, and is empty if the task had already finished.
    Past 1,000 it lists the last 1,000, and `next` links to them all. More than 128 claims take
    several commits, so repeat the request after an error.
    """
    state, writer = call.state, call.term.writer
    ids = _claims_to_end(call, task)
    if len(ids) > RELEASED_AT_ONCE or not ids:
        await call.acquire_slot()
    if not ids:
        await get_task(call, task, TaskQuery(limit=1))  # raises NotFound for an unknown task
    for number, some in enumerate(chunks(ids, 16 * RELEASED_AT_ONCE)):
        if number:
            await asyncio.sleep(0)
        check_release_task(state, cmd.ReleaseTask(call.caller, some, body))

    # A large task takes several decisions. In between, the scheduler skips the task's waiters.
    waiters_first = sorted(ids, key=state.claims.__contains__)
    shown: dict[str, Claim] = {}
    ending = Counter({(claim.owner, task) for claim in filter(None, map(state.live, ids))})
    state.notes.ending_tasks += ending
    try:
        for number, some in enumerate(chunks(waiters_first, RELEASED_AT_ONCE)):
            if number:
                await writer.wait_for_commit()
            shown |= {claim.id: claim for claim in filter(None, map(state.live, some))}
            changed = writer.submit_for_claims(cmd.ReleaseTask(call.caller, some, body))
            shown |= {claim.id: claim for claim in changed}
    finally:
        state.notes.ending_tasks -= ending
    listed = [claim_view(shown[id_]) for id_ in ids[-MAX_LISTED:] if id_ in shown]
    more = call.request.rel_url.raw_path.removesuffix("/release") if len(ids) > MAX_LISTED else None
    return TaskView(task, listed, more)


def _claims_to_end(call: Call, task: str) -> list[str]:
    """The task's live claims. Where several owners have a task of that name, the caller's."""
    state, ids = call.state, list(call.state.in_task.get(task, ()))
    by_owner: dict[str, list[str]] = {}
    for claim in filter(None, map(state.live, ids)):
        by_owner.setdefault(claim.owner, []).append(claim.id)
    if len(by_owner) > 1 and call.caller.name not in by_owner:
        raise Conflict(
            f"{' and '.join(by_owner)} each have a task {task}; release its claims by id",
            "ambiguous_name",
        )
    return by_owner.get(call.caller.name, ids)
