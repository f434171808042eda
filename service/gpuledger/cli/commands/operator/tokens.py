"""`gpuledger token`."""

from functools import partial
from typing import get_args
from zoneinfo import ZoneInfo

import click

from gpuledger.api.requests.admin import TokenRequest
from gpuledger.api.views.tokens import NewToken, TokenList
from gpuledger.cli import options
from gpuledger.cli.output.formatting import show_time
from gpuledger.cli.output.printing import print_json, print_table, say, say_stderr
from gpuledger.cli.requests import build_request
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.core.model.fields import Role


@click.group()
def token() -> None:
    """Make, list and revoke tokens. Admins only."""


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role)), default="user", show_default=True)
@click.option("--node", metavar="NAME", help="The one node that an agent's token is for.")
@options.trusted
@click.option("--for", "duration", metavar="DURATION", type=options.DURATION, help="Its lifetime.")
@options.as_json
def create(as_json: bool, **fields: object) -> None:
    """Make a token and print its secret.

    A token of the same name is replaced. Name a user's token after their login, because the
    token's name is the owner of their claims.

    \b
    gpuledger token create alice --for 90d
    gpuledger token create gpu-07 --role agent --node gpu-07
    """
    request = build_request(TokenRequest, **fields)
    made = connect.client(privileged=True).call("POST", "/v1/tokens", NewToken, request)
    if as_json:
        print_json(made)
        return
    say(made.token)
    replaced = " Its earlier secret no longer works." if made.replaced else ""
    say_stderr(f"The {made.role} token {made.name} is shown only this once.{replaced}")


@token.command("list")
@options.zone
@options.as_json
def list_(zone: ZoneInfo, as_json: bool) -> None:
    """List the tokens, without their secrets.

    \b
    gpuledger token list
    """
    listing = connect.client(privileged=True).get("/v1/tokens", TokenList)
    if as_json:
        print_json(listing)
    elif not listing.tokens:
        say("There are no tokens but the first admin token.")
    else:
        time = partial(show_time, zone=zone)
        rows = [
            (
                t.name,
                ("invitation" if t.invitation else t.role) + ", trusted" * t.trusted,
                t.node,
                time(t.issued_at),
                time(t.expires_at) or "never",
            )
            for t in listing.tokens
        ]
        print_table(("NAME", "ROLE", "NODE", f"ISSUED ({zone.key})", "EXPIRES"), rows)


@token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Revoke a token. Its owner's claims are left as they are.

    \b
    gpuledger token revoke alice
    """
    connect.client(privileged=True).call("DELETE", route("/v1/tokens/{}", name), TokenList)
    say(f"token {name} is revoked")
