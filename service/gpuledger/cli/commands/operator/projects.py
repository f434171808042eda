"""`gpuledger project`."""

import click

from gpuledger.api.requests.admin import MembersRequest
from gpuledger.api.requests.billing import DefaultProjectRequest, ProjectRuleRequest
from gpuledger.api.views.sharing import ProjectList, ProjectView
from gpuledger.cli import options
from gpuledger.cli.output.printing import print_json, print_table, say, say_stderr
from gpuledger.cli.requests import build_request
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.core.model.quota import ProjectRule

_RULES: dict[ProjectRule, str] = {
    "optional": "A claim need not name a project.",
    "required": "A claim must name a project, unless its owner has a default one.",
    "known": "A claim must have a project that has members or a quota, or is someone's default.",
}


@click.group()
def project() -> None:
    """Manage the members of projects, and require a project."""


@project.command()
@click.argument("name")
@click.argument("users", nargs=-1, required=True)
@options.as_json
def add(name: str, users: tuple[str, ...], as_json: bool) -> None:
    """Add members to a project. Admins only.

    Once a project has members, only they may claim for it.

    \b
    gpuledger project add vision alice bob
    """
    _change_members(name, build_request(MembersRequest, add=_split_names(users)), as_json)


@project.command()
@click.argument("name")
@click.argument("users", nargs=-1, required=True)
@options.as_json
def remove(name: str, users: tuple[str, ...], as_json: bool) -> None:
    """Remove members. Their running claims carry on. Admins only.

    \b
    gpuledger project remove vision bob
    """
    request = build_request(MembersRequest, remove=_split_names(users))
    if not _change_members(name, request, as_json).members:
        say_stderr("Nobody may claim for it now; `gpuledger project open` opens it to all.")


@project.command("open")
@click.argument("name")
def open_(name: str) -> None:
    """Let anyone claim for a project, and drop its members. Admins only.

    \b
    gpuledger project open vision
    """
    path = route("/v1/projects/{}/members", name)
    connect.client(privileged=True).call("DELETE", path, ProjectList)
    say(f"project {name} is open to all")


@project.command("list")
@options.as_json
def list_projects(as_json: bool) -> None:
    """List the projects that have members. Any other is open to all.

    \b
    gpuledger project list
    """
    listing = connect.client().get("/v1/projects", ProjectList)
    if as_json:
        print_json(listing)
        return
    if listing.projects:
        print_table(("PROJECT", "MEMBERS"), [(p.name, _members(p)) for p in listing.projects])
    else:
        say("No project has a list of members, so all are open to all.")
    if listing.defaults:
        print_table(("USER", "DEFAULT PROJECT"), sorted(listing.defaults.items()))
    if listing.rule != "optional":
        say(_RULES[listing.rule])


@project.command()
@click.option("--known", is_flag=True, help="And it must be one that an admin has named.")
@click.option("--off", is_flag=True, help="Require none.")
def require(known: bool, off: bool) -> None:
    """Refuse new claims that have no project. Admins only.

    \b
    gpuledger project require --known
    """
    if known and off:
        raise click.UsageError("give --known or --off, not both")
    request = ProjectRuleRequest("optional" if off else "known" if known else "required")
    listing = connect.client(privileged=True).call("PUT", "/v1/projects", ProjectList, request)
    say(_RULES[listing.rule])


@project.command()
@click.argument("user")
@click.argument("name", required=False)
@click.option("--none", is_flag=True, help="Take the default away.")
def default(user: str, name: str | None, none: bool) -> None:
    """Set the project of a user's claims that name none. Admins only.

    The user '*' is everyone who has no default of their own.

    \b
    gpuledger project default alice vision
    """
    if none == (name is not None):
        raise click.UsageError("give either a project's name or --none")
    if name == "none":  # which lifts a limit in `quota set`
        raise click.UsageError("that would bill a project called none; --none takes a default away")
    request = None if name is None else build_request(DefaultProjectRequest, project=name)
    path = route("/v1/users/{}/project", user)
    connect.client(privileged=True).call("PUT", path, ProjectList, request or {"project": None})
    say(f"the default project of {user} is {name}" if name else f"{user} has no default project")


def _change_members(name: str, request: MembersRequest, as_json: bool) -> ProjectView:
    path = route("/v1/projects/{}/members", name)
    changed = connect.client(privileged=True).call("POST", path, ProjectView, request)
    print_json(changed) if as_json else say(f"project {name}: {_members(changed)}")
    return changed


def _split_names(users: tuple[str, ...]) -> list[str]:
    return [user.strip() for each in users for user in each.split(",") if user.strip()]


def _members(view: ProjectView) -> str:
    return ", ".join(view.members) or "nobody"
