"""`gpuledger who`."""

from zoneinfo import ZoneInfo

import click

from gpuledger.cli import options
from gpuledger.cli.output import Csv, doubt, moment, print_json, print_steps, say
from gpuledger.cli.show import print_claim
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.core.answers import Holder, Who

_COLUMNS = ("gpu", "node", "index", "at", "hold")
_HOLDER_COLUMNS = ("task", "owner", "project", "state", "share", "enforcement", "reserved_at")


@click.command()
@click.argument("gpu")
@click.option(
    "--at", metavar="TIME", help="Such as '2026-11-03 02:14' or '2h ago'.  [default: now]"
)
@options.zone
@options.as_json_or_csv
def who(gpu: str, at: str | None, zone: ZoneInfo, as_json: bool, as_csv: bool) -> None:
    """Who held a GPU, who acted and why, and how it was enforced.

    GPU is a UUID, the start of one, or NODE:INDEX as it was at that time.

    \b
    gpuledger who gpu-07:3 --at "yesterday 02:14"
    """
    form = options.output_format(as_json, as_csv)
    answer = connect.client().get(route("/v1/who", gpu=gpu, at=at, tz=zone.key), Who)
    doubts = [doubt(gap, zone) for gap in answer.unconfirmed]
    if form == "json":
        print_json(answer)
    elif form == "csv":
        holders: list[Holder | None] = [*answer.holders]
        Csv([*_COLUMNS, "claim", *_HOLDER_COLUMNS, "unconfirmed"], zone).write(
            [
                *(getattr(answer, name) for name in _COLUMNS),
                *(getattr(holder, name, None) for name in ("id", *_HOLDER_COLUMNS)),
                "; ".join(doubts),
            ]
            for holder in holders or [None]
        )
    else:
        _print(answer, doubts, zone)


def _print(answer: Who, doubts: list[str], zone: ZoneInfo) -> None:
    owners = " and ".join(dict.fromkeys(holder.owner for holder in answer.holders))
    place = f"{answer.node}:{answer.index}" if answer.node else "in no node then"
    say(f"{owners or 'Nobody'} held {answer.gpu} ({place}) at {moment(answer.at, zone)}.")
    for words in doubts:
        say(f"Unconfirmed: {words}.")
    if answer.hold:
        say(f"It was withheld: {answer.hold}.")
    for holder in answer.holders:
        say()
        print_claim(holder, zone)
        say()
        print_steps(holder.steps, zone)
