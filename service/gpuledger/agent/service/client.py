"""The calls that the agent makes to the service."""

import asyncio
import time
from contextlib import suppress
from typing import TypeVar, cast
from urllib.parse import quote

from gpuledger.agent.service import own_address
from gpuledger.api.errors import Conflict, NotFound
from gpuledger.api.protocol import CLOCK_HEADER, NODE_HEADER, POLL_REPLY_SECONDS, USER_HEADER
from gpuledger.api.requests.body import Body
from gpuledger.api.requests.claims import AssignRequest, ClaimRequest, ReleaseRequest, RunnerReport
from gpuledger.api.requests.jobs import JobRequest
from gpuledger.api.requests.reports import (
    CommandReport,
    ContainerReport,
    HeartbeatReport,
    IncidentReport,
    Inventory,
    ObservedJobs,
    Poll,
    RendezvousReport,
    Report,
)
from gpuledger.api.views.claims import ClaimView, TaskView
from gpuledger.api.views.fleet import Assignments, Polled, Pulse
from gpuledger.api.views.jobs import JobView
from gpuledger.client import flows
from gpuledger.client.asynchronous import AsyncClient
from gpuledger.client.endpoint import Endpoint, route
from gpuledger.client.errors import CallFailed, Refused, Unreachable
from gpuledger.client.flows import Call
from gpuledger.concurrency import within
from gpuledger.core.model.claim import Rendezvous

REPORT_REPLY_SECONDS = 30
REPORT_SECONDS = 8  # how long a retry waits for the agent to report to a new leader

T = TypeVar("T")

_REPORT_ROUTES: dict[type[Body], str] = {
    CommandReport: "commands",
    ContainerReport: "containers",
    IncidentReport: "incidents",
    RendezvousReport: "rendezvous",
}


class Service:
    def __init__(self, endpoint: Endpoint, node: str, address: str | None = None) -> None:
        self.node = node
        self._address = address
        # With this header, even an admin's token has only the rights of this node's agent.
        self.client = AsyncClient(endpoint, {NODE_HEADER: node})
        # Polls would keep all of a pool's connections alive in turn, so they have their own pool.
        # Reports use it too, since a second agent is refused only while their connection is open.
        self._polling_client = AsyncClient(endpoint, {NODE_HEADER: node})
        self._can_fail_over = endpoint.leader.has_several
        self.report_wanted = asyncio.Event()  # asks the sync loop to report: the leader may be new
        self._has_reported = asyncio.Event()

    async def close(self) -> None:
        await self.client.close()
        await self._polling_client.close()

    async def report(self, report: Report) -> Pulse:
        path = route("/v1/nodes/{}/report", self.node)
        pulse = await self._polling_client.call(
            "POST", path, Pulse, report, headers=_clock_header(), timeout=REPORT_REPLY_SECONDS
        )
        self.report_wanted.clear()
        self._has_reported.set()
        return pulse

    async def register(self, inventory: Inventory) -> None:
        await self.client.call("PUT", route("/v1/nodes/{}", self.node), dict, inventory)

    async def heartbeat(self, report: HeartbeatReport) -> Pulse:
        path = route("/v1/nodes/{}/heartbeat", self.node)
        return await self.client.call("POST", path, Pulse, report, headers=_clock_header())

    async def poll(self, poll: Poll) -> Polled:
        path, timeout = route("/v1/nodes/{}/poll", self.node), poll.wait + POLL_REPLY_SECONDS
        try:
            return await self._polling_client.call(
                "POST", path, Polled, poll, headers=_clock_header(), timeout=timeout
            )
        except Refused as error:
            if error.status == 404 and error.problem.code != "no_such_node":
                raise Unreachable("the service is older than this agent; upgrade it") from None
            raise

    async def reserve(self, request: ClaimRequest, login: str) -> ClaimView:
        call = flows.create_claim(request, repeatable=self._can_fail_over)
        return await self._retry(call, ClaimView, login)

    async def find_local_claim(self, name: str, login: str) -> ClaimView:
        """The claim with this id, or else this task's one live claim on this node."""

        async def get(path: str, reply: type[T]) -> T:
            return await self._retry(Call("GET", path), reply, login)  # under the user's limits

        try:
            return await get(route("/v1/claims/{}", name), ClaimView)
        except Refused as error:
            if error.status != 404:
                raise
        here = await get(route("/v1/assignments", node=self.node), Assignments)
        named = [claim for claim in here.claims if claim.task == name]
        match [claim for claim in named if claim.owner == login] or named:
            case [claim]:
                return claim
            case []:  # the claim is queued, over or on another node: the caller says which
                with suppress(Refused):
                    return (await get(route("/v1/tasks/{}", name), TaskView)).claims[-1]
                raise NotFound(
                    f"there is no claim or task {name} on node {self.node}", "no_such_claim"
                )
        raise Conflict(
            f"task {name} has several claims on node {self.node}; give a claim's id",
            "ambiguous_name",
        )

    async def assign(self, claim: str, request: AssignRequest) -> ClaimView:
        return await self._retry(flows.change_claim(claim, "assign", request), ClaimView)

    async def submit(self, request: JobRequest, login: str) -> JobView:
        return await self._retry(Call("POST", "/v1/jobs", body=request), JobView, login)

    async def rendezvous_of(self, gang: str) -> Rendezvous:
        """Waits until the first worker's agent has chosen it."""
        first = await self.client.call("GET", route("/v1/claims/{}", gang), ClaimView)
        while not first.rendezvous:
            if first.state == "released":
                raise TimeoutError
            first = await self.client.send(flows.poll_claim(first, flows.POLL_SECONDS))
        return first.rendezvous

    async def own_address(self) -> str:
        url = self.client.endpoint.url.split(",")[0].strip()
        return self._address or await asyncio.to_thread(own_address.towards, url)

    async def report_on_claim(self, claim: str, report: Body) -> ClaimView:
        return await self._change(claim, _REPORT_ROUTES[type(report)], report)

    async def report_jobs(self, jobs: ObservedJobs) -> Pulse:
        path = route("/v1/nodes/{}/jobs", self.node)
        return await self.client.call("PUT", path, Pulse, jobs, timeout=REPORT_REPLY_SECONDS)

    async def release(self, claim: str, request: ReleaseRequest) -> ClaimView:
        return await self._change(claim, "release", request)

    async def give_back(self, claim: str, report: RunnerReport | None = None) -> bool:
        """Releases a claim that never started. False if it is worth trying again."""
        try:
            await self.release(claim, ReleaseRequest(cause="not_started", runner_report=report))
        except CallFailed as error:
            return not error.is_passing
        return True

    async def _change(self, claim: str, action: str, body: Body) -> ClaimView:
        return cast(ClaimView, await self.client.send(flows.change_claim(claim, action, body)))

    async def _retry(self, call: Call, reply: type[T], login: str | None = None) -> T:
        """Make a call that a user is waiting for, and retry it once after a failover."""
        if login is not None:
            call = call._replace(headers={**(call.headers or {}), **acting_as(login)})
        pauses = [REPORT_SECONDS] if self._can_fail_over else []
        flow = flows.retry(call._replace(reply=reply), pauses, retry_busy=False)
        return cast(T, await self.client.run(flow, sleep=self._wait_for_report))

    async def _wait_for_report(self, seconds: float) -> None:
        """A new leader grants nothing on this node until the agent has reported to it."""
        self._has_reported.clear()
        self.report_wanted.set()
        with suppress(TimeoutError):
            await within(seconds, self._has_reported.wait())


def _clock_header() -> dict[str, str]:
    return {CLOCK_HEADER: f"{time.time():.3f}"}


def acting_as(login: str) -> dict[str, str]:
    """The header that makes a request on behalf of a local user."""
    return {USER_HEADER: quote(login, safe="")}
