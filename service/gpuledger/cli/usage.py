"""`gpuledger usage`."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from zoneinfo import ZoneInfo

import click
import msgspec

from gpuledger.cli import options
from gpuledger.cli.output import Csv, JsonItems, Table, clock, doubt, say
from gpuledger.cli.progress import progress
from gpuledger.client import connect
from gpuledger.client.endpoint import route
from gpuledger.core.answers import Usage, UsageRow


@click.command()
@options.period
@click.option(
    "--by",
    metavar="KEYS",
    default=["owner"],
    multiple=True,
    help="Any of owner, project, node, model, day and month, with commas.  [default: owner]",
)
@click.option(
    "--as-of", type=click.IntRange(0), metavar="POSITION", help="Give an earlier report again."
)
@options.zone
@options.as_json_or_csv
def usage(
    start: str | None,
    end: str | None,
    by: tuple[str, ...],
    as_of: int | None,
    zone: ZoneInfo,
    as_json: bool,
    as_csv: bool,
) -> None:
    """GPU-hours held, with the assigned and the busy part.

    \b
    gpuledger usage --from 2026-11-01 --to 2026-12-01 --by project,day --csv
    """
    form = options.output_format(as_json, as_csv)
    path = route("/v1/usage", from_=start, to=end, by=",".join(by), as_of=as_of, tz=zone.key)
    pages = connect.client().pages(path, Usage)
    with progress("Adding up", None):
        report = next(pages)
    batches = _with_progress(chain([report], pages))
    if form == "json":
        _print_json(report, batches)
    elif form == "csv":
        columns = [*report.by, "gpu_hours", "assigned_gpu_hours", "busy_gpu_hours"]
        table = Csv([*columns, "from", "to", "tz", "position"], zone)
        about = (report.start, report.end, report.tz, report.position)
        for rows in batches:
            table.write([*(getattr(row, column) for column in columns), *about] for row in rows)
    else:
        _print_table(report, batches, zone)


def _with_progress(pages: Iterable[Usage]) -> Iterator[list[UsageRow]]:
    with progress("Adding up", None, prints=True):
        yield from (page.rows for page in pages)


def _print_json(report: Usage, batches: Iterable[list[UsageRow]]) -> None:
    heading = {k: v for k, v in msgspec.to_builtins(report).items() if k not in ("rows", "next")}
    out = sys.stdout.buffer
    out.write(msgspec.json.encode(heading).removesuffix(b"}") + b',"rows":[')
    JsonItems(out).write(chain.from_iterable(batches))
    out.write(b"\n]}\n")


def _print_table(report: Usage, batches: Iterable[list[UsageRow]], zone: ZoneInfo) -> None:
    say(f"From {clock(report.start, zone)} to {clock(report.end, zone)} ({zone.key})")
    table = Table(*(key.upper() for key in report.by), "GPU-HOURS", "ASSIGNED", "BUSY", numbers=3)
    held = assigned = 0.0
    for rows in batches:
        table.print(
            [
                *(getattr(row, key) or "-" for key in report.by),
                *_hours(row.gpu_hours, row.assigned_gpu_hours, row.busy_gpu_hours),
            ]
            for row in rows
        )
        held += sum(row.gpu_hours for row in rows)
        assigned += sum(row.assigned_gpu_hours for row in rows)
    say("In all {} GPU-hours held, {} of them assigned.".format(*_hours(held, assigned)))
    for gap in report.unconfirmed:
        say(f"Unconfirmed: {doubt(gap, zone)}.")
    # Spelled out, because "yesterday" will not mean the same next week.
    start, end = (time.astimezone(zone).isoformat() for time in (report.start, report.end))
    window = f"--from {start} --to {end} " if start != end else ""
    say(f"As of log position {report.position}. To get this report again:")
    say(f"  {window}--tz {zone.key} --by {','.join(report.by) or ','} --as-of {report.position}")


def _hours(*amounts: float | None) -> list[str]:
    return ["-" if a is None else "<0.01" if 0 < a < 0.005 else f"{a:,.2f}" for a in amounts]
