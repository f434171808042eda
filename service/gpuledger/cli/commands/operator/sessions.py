"""`gpuledger session`."""

import hashlib
from zoneinfo import ZoneInfo

import click

from gpuledger.api.errors import NotFound
from gpuledger.api.views.sessions import SessionList, SessionView
from gpuledger.cli import options
from gpuledger.cli.output.formatting import show_time
from gpuledger.cli.output.printing import count, print_json, print_table, say
from gpuledger.client import connect
from gpuledger.client.endpoint import route


@click.group()
def session() -> None:
    """List and revoke the sessions of people who signed in."""


@session.command("list")
@click.argument("name", required=False)
@options.zone
@options.as_json
def list_(name: str | None, zone: ZoneInfo, as_json: bool) -> None:
    """List live sessions: everyone's for an admin, or else your own.

    \b
    gpuledger session list alice
    """
    listing = connect.client(privileged=True).get(route("/v1/sessions", name=name), SessionList)
    if as_json:
        print_json(listing)
    elif not listing.sessions:
        say("There are no live sessions.")
    else:
        rows = [
            (s.id[:12], s.name, s.role, s.kind, _origin(s), show_time(s.expires_at, zone))
            for s in listing.sessions
        ]
        print_table(("ID", "NAME", "ROLE", "IN", "THROUGH", f"EXPIRES ({zone.key})"), rows)


@session.command()
@click.argument("name")
@click.option("--id", "prefix", metavar="ID", default="", help="Only the session with this id.")
def revoke(name: str, prefix: str) -> None:
    """End a person's sessions. Their claims are left as they are.

    They can sign in again, unless you also stop that at the identity provider.

    \b
    gpuledger session revoke alice
    """
    client = connect.client(privileged=True)
    listing = client.get(route("/v1/sessions", name=name), SessionList)
    chosen = [each.id for each in listing.sessions if each.id.startswith(prefix)]
    if not chosen:
        raise NotFound(f"{name} has no live session {prefix}".strip(), "no_such_session")
    own = client.endpoint.token and hashlib.sha256(client.endpoint.token.encode()).hexdigest()
    # The caller's own session goes last, since no call works after it.
    for id_ in sorted(chosen, key=lambda each: each == own):
        client.call("DELETE", route("/v1/sessions/{}", id_), SessionList)
    say(f"{count(len(chosen), 'session')} of {name} revoked")


@session.command()
@click.argument("name")
def forget(name: str) -> None:
    """Free a name for another person at the provider. Admins only.

    The name's sessions end. Whoever signs in under it next owns its claims and its history.

    \b
    gpuledger session forget alice
    """
    client = connect.client(privileged=True)
    ended = client.call("DELETE", route("/v1/identities/{}", name), SessionList).sessions
    say(f"the name {name} is free, and {count(len(ended), 'session')} revoked")


def _origin(session: SessionView) -> str:
    if session.identity:
        return "the provider"
    return f"node {session.node}" if session.node else "a token"
