"""The routes for quotas, budgets and projects. Every role may read them."""

from zoneinfo import ZoneInfo

from gpuledger.api.forms.months import month_of
from gpuledger.api.requests.admin import MembersRequest, QuotaRequest
from gpuledger.api.requests.billing import DefaultProjectRequest, ProjectRuleRequest
from gpuledger.api.views.billing import Standing
from gpuledger.api.views.sharing import ProjectList, ProjectView, QuotaList, QuotaView
from gpuledger.core import commands as cmd
from gpuledger.core.model.fields import Name
from gpuledger.core.model.quota import Scope
from gpuledger.core.views import quota_view, standing
from gpuledger.server.http import long_replies
from gpuledger.server.http.call import Call
from gpuledger.server.http.routing import Query, Routes
from gpuledger.store.history import usage
from gpuledger.store.history.gaps import FleetWide

MAX_PROJECTS_SHOWN = 200

routes = Routes()


class StandingQuery(Query, frozen=True):
    owner: Name | None = None


@routes("GET", "/v1/quotas")
async def list_quotas(call: Call) -> QuotaList:
    """List every quota, with the GPUs that count against it now."""
    state, pace = call.state, call.pace
    accounts, now = await pace.sort(state.quotas.given, tuple), call.term.writer.now()
    quotas = (quota_view(state, each, now) for each in accounts if each in state.quotas.given)
    return await long_replies.send(
        call, QuotaList([]), quotas=await long_replies.encode_list(pace, quotas)
    )


@routes("PUT", "/v1/quotas/{scope}/{name}")
async def set_quota(call: Call, scope: Scope, name: Name, body: QuotaRequest) -> QuotaView:
    """Replace the whole quota of a `user` or a `project`. `*` names the default. Admins only."""
    call.submit(cmd.SetQuota(call.caller, (scope, name), body))
    return quota_view(call.state, (scope, name), call.term.writer.now())


@routes("DELETE", "/v1/quotas/{scope}/{name}")
async def remove_quota(call: Call, scope: Scope, name: Name) -> QuotaList:
    """Remove a quota, and list the remaining quotas. Admins only."""
    call.submit(cmd.SetQuota(call.caller, (scope, name), None))
    return await list_quotas(call)


@routes("GET", "/v1/standing")
async def get_standing(call: Call, query: StandingQuery) -> Standing:
    """What the caller, or an `owner`, has used and has left of each quota and budget.

    Their projects are their default one, those of which they are a member, and those for which they
    have held GPUs this month.
    """
    state, owner, now = call.state, query.owner or call.caller.name, call.term.writer.now()
    month = state.billing.month(month_of(now, ZoneInfo(state.billing.zone)))
    as_of, pace = await call.term.derived.wait_for_history(), call.pace
    fleet, only = FleetWide([], []), {"owner": owner}
    report = usage.ReportSettings(call.term.database, ["project"], as_of, fleet, pace, only=only)
    used = usage.totals_of(report, usage.Period(month.start, month.end, {}))
    projects = {project async for (project,), _ in used} | {state.projects.default_for(owner)}
    projects |= {name for name, members in state.quotas.members.items() if owner in members}
    return standing(state, owner, sorted(filter(None, projects))[:MAX_PROJECTS_SHOWN], now)


@routes("GET", "/v1/projects")
async def list_projects(call: Call) -> ProjectList:
    """List the projects that have members. Every other project is open to anyone."""
    members, pace = call.state.quotas.members, call.pace
    names = await pace.sort(members, str)
    projects = (ProjectView(name, sorted(members[name])) for name in names if name in members)
    heading = ProjectList([], call.state.projects.rule, dict(call.state.projects.defaults))
    return await long_replies.send(
        call, heading, projects=await long_replies.encode_list(pace, projects)
    )


@routes("PUT", "/v1/projects")
async def set_project_rule(call: Call, body: ProjectRuleRequest) -> ProjectList:
    """Say which project a new claim must name. Admins only."""
    call.submit(cmd.SetProjectRule(call.caller, body.rule))
    return await list_projects(call)


@routes("PUT", "/v1/users/{name}/project")
async def set_default_project(call: Call, name: Name, body: DefaultProjectRequest) -> ProjectList:
    """Set the project of a user's claims that name none. `*` is every user. Admins only."""
    call.submit(cmd.SetDefaultProject(call.caller, name, body.project))
    return await list_projects(call)


@routes("POST", "/v1/projects/{name}/members")
async def change_members(call: Call, name: Name, body: MembersRequest) -> ProjectView:
    """Add or remove members. A project with a member list is closed to all others. Admins only."""
    call.submit(cmd.ChangeMembers(call.caller, name, body))
    return ProjectView(name, sorted(call.state.quotas.members[name]))


@routes("DELETE", "/v1/projects/{name}/members")
async def open_project(call: Call, name: Name) -> ProjectList:
    """Delete a project's member list, so that anyone may claim for it again. Admins only."""
    call.submit(cmd.ChangeMembers(call.caller, name, None))
    return await list_projects(call)
