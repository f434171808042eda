"""`gpuledger status --idle`."""

from zoneinfo import ZoneInfo

from gpuledger.api.forms.times import show_duration
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.fleet import Fleet
from gpuledger.cli.output.formatting import gap_warnings, gpu_name, show_readings, task_name
from gpuledger.cli.output.printing import Csv, count, print_json, print_table, print_warnings, say
from gpuledger.core.model.readings import FRESH_SECONDS

_COLUMNS = ("task", "owner", "project", "node", "share", "reserved_at", "warning")


def print_idle(fleet: Fleet, seconds: float, form: str, zone: ZoneInfo) -> None:
    idle = sorted((c for c in fleet.claims if _idle_for(c) >= seconds), key=_idle_for, reverse=True)
    unknown = [claim.id for claim in fleet.claims if claim.gpus and not _is_measured(claim)]
    if form == "json":
        print_json(
            {"at": fleet.at, "claims": idle, "unknown": unknown, "unconfirmed": fleet.unconfirmed}
        )
        return
    if form == "csv":
        Csv(["claim", "gpus", "idle_seconds", *_COLUMNS], zone).write(
            [c.id, len(c.gpus), _idle_for(c), *(getattr(c, name) for name in _COLUMNS)]
            for c in idle
        )
    else:
        say(f"{count(len(idle), 'claim')} idle for {show_duration(seconds)} or more.")
        print_table(
            ("CLAIM", "OWNER", "TASK", "GPUS", "IDLE", "MEMORY", "NOTE"), [*map(_row, idle)]
        )
    warnings = gap_warnings(fleet.unconfirmed, zone)
    if unknown:
        how_many = count(len(unknown), "claim")
        warnings.append(f"The utilisation of {how_many} is unknown, which does not count as idle.")
    print_warnings(warnings, form)


def _row(claim: ClaimView) -> list[str | None]:
    return [
        claim.id,
        claim.owner,
        task_name(claim) if claim.task != claim.id else None,
        gpu_name(claim.node, *(gpu.index for gpu in claim.gpus)),
        show_duration(_idle_for(claim)),
        show_readings(claim.usage.gpus if claim.usage else ())[1],
        claim.warning,
    ]


def _idle_for(claim: ClaimView) -> float:
    return (claim.usage and claim.usage.idle_for) or 0


def _is_measured(claim: ClaimView) -> bool:
    gpus = claim.usage.gpus if claim.usage else ()
    known = (gpu.utilisation is not None and gpu.age_seconds <= FRESH_SECONDS for gpu in gpus)
    return bool(gpus) and all(known)
