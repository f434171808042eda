"""How the commands write GPUs, times, readings and unconfirmed periods as text."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from gpuledger.api.forms.arrays import member_name
from gpuledger.api.forms.times import show_duration
from gpuledger.api.views.claims import ClaimView
from gpuledger.core.model.log_gaps import Gap
from gpuledger.core.model.readings import Reading


def gpu_name(node: str | None, *indexes: int | None) -> str:
    """NODE:INDEX, the name that `who`, `history` and `cordon` accept. Several make NODE:0,1."""
    return f"{node}:{','.join(map(str, indexes))}"


def task_name(claim: ClaimView) -> str:
    """TASK.INDEX for a member of an array."""
    return member_name(claim.task, claim.attempt.index if claim.attempt else None)


def is_owned_by_account(claim: ClaimView) -> bool:
    """Whether it is a pod that named no owner, and so has NAMESPACE:ACCOUNT."""
    return claim.run_by == "kubernetes" and claim.owner.startswith(f"{claim.project}:")


def short_uuid(uuid: str) -> str:
    """The start of an NVIDIA GPU's UUID, which commands accept as its name. Others stay whole."""
    return uuid[:12] if uuid.startswith("GPU-") else uuid


def show_model(model: str | None, simulated: bool) -> str:
    marked = not simulated or "simulated" in (model or "").lower()
    return (model or "unknown model") + ("" if marked else " (simulated)")


def show_hours(hours: float | None) -> str:
    if hours and abs(hours) < 0.005:
        return "<0.01" if hours > 0 else ">-0.01"
    return "-" if hours is None else f"{hours:,.2f}"


def show_time(time: datetime | None, zone: ZoneInfo) -> str:
    """Local time. The offset is added only in the hour that repeats when summer time ends."""
    if time is None:
        return ""
    local = time.astimezone(zone)
    is_ambiguous = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
    return local.isoformat(" ", "seconds") if is_ambiguous else f"{local:%Y-%m-%d %H:%M:%S}"


def show_zoned_time(time: datetime, zone: ZoneInfo) -> str:
    return f"{show_time(time, zone)} {zone.key}"


def show_gap(gap: Gap, zone: ZoneInfo) -> str:
    until = f"to {show_time(gap.end, zone)}" if gap.end else "until now"
    return f"{gap.reason} from {show_time(gap.start, zone)} {until}"


def gap_warnings(gaps: Iterable[Gap], zone: ZoneInfo) -> list[str]:
    return [f"Unconfirmed: {show_gap(gap, zone)}." for gap in gaps]


def show_readings(gpus: Sequence[Reading]) -> list[str]:
    """Utilisation, memory, power, temperature and age, over several GPUs. Unknown is blank."""

    def combined(name: str, combine: Callable[[list[float]], float], template: str) -> str:
        known = [value for gpu in gpus if (value := getattr(gpu, name)) is not None]
        return template.format(combine(known)) if known else ""

    figures = [
        combined("utilisation", lambda values: sum(values) / len(values), "{:.0f}%"),
        combined("memory_used_mib", sum, "{:,.0f} MiB"),
        combined("power_watts", sum, "{:.0f} W"),
        combined("temperature_c", max, "{:.0f} C"),
    ]
    return [*figures, show_duration(max(gpu.age_seconds for gpu in gpus)) if any(figures) else ""]
