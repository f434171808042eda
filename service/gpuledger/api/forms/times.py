"""Durations and times as people type them. Ambiguous input is refused."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpuledger.api.errors import Invalid

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_TERM = r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?([a-z]+) ?"
_SLURM_DURATION = re.compile(
    r"(?:([0-9]{1,9})-)?([0-9]{1,9})(?::([0-5]?[0-9]))?(?::([0-5]?[0-9]))?"
)
_CLOCK = re.compile(
    r"(?:^|[ t]|, )(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    # A plus sign left unescaped in a URL arrives as a space.
    r" ?(?P<half>am|pm)?(?P<zone> ?(?:z|utc|gmt)|(?: ?[+-]| )\d\d(?::?\d\d)?)?$"
)
_DATE_FORMS = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_EXAMPLES = "2026-11-03 02:14, 2026-11-03T02:14:00Z, 2026-11-03, yesterday 9am or 2h ago"
YEARS = range(1970, 9000)


def parse_duration(text: str) -> float:
    """Seconds, from the likes of `90s`, `1d12h` or `2 hours`, or Slurm's `1-12:00:00`."""
    cleaned = " ".join(text.lower().split())
    if slurms := _SLURM_DURATION.fullmatch(cleaned):
        return _slurm_seconds(text, slurms)
    terms = re.findall(_TERM, cleaned)
    if not re.fullmatch(f"(?:{_TERM})+", cleaned) or any(unit not in _UNITS for _, unit in terms):
        raise Invalid(
            f"{text!r} is not a duration: give a number and a unit, as in 90s, 4h or 1d12h"
        )
    return sum(float(number) * _UNITS[unit] for number, unit in terms)


def _slurm_seconds(text: str, found: re.Match[str]) -> float:
    """After days come hours. Without days, only all three of HH:MM:SS leave no doubt."""
    days, first, second, third = found.groups()
    if days is None and second is None:
        raise Invalid(
            f"{text!r} could be minutes, as in Slurm, or seconds; "
            f"give a number and a unit, as in {int(first)}m, {int(first)}s or {int(first)}h"
        )
    if days is None and third is None:
        a, b = int(first), int(second)
        raise Invalid(
            f"{text!r} could be {a} minute{'s' * (a != 1)}{f' {b} s' * bool(b)}, as in Slurm, or "
            f"{a} hour{'s' * (a != 1)}{f' {b} min' * bool(b)}; write {a}m{b:02}s or {a}h{b:02}m"
        )
    parts = (int(part or 0) for part in found.groups())
    return sum(part * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True))


def show_duration(seconds: float) -> str:
    """The two largest units, such as `3h05m`."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo("UTC" if name.upper() in ("UTC", "ETC/UTC", "Z") else name)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise Invalid(f"there is no time zone {name}; name one like Europe/Berlin or UTC") from None


def parse_time(text: str, now: datetime, zone: tzinfo) -> datetime:
    """A moment in UTC. A time without an offset is read in `zone`; a bare date is its start."""
    try:
        moment = _moment(" ".join(text.lower().split()), text, now, zone).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise Invalid(f"{text!r} is not a time: {error}") from None
    if moment.year not in YEARS:
        raise Invalid(f"{text!r} is outside the years {YEARS[0]} to {YEARS[-1]}")
    return moment


def start_of_day(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)


def _moment(cleaned: str, text: str, now: datetime, zone: tzinfo) -> datetime:
    if cleaned == "now":
        return now
    if ago := re.fullmatch(r"now ?- ?(.+)|(.+) ago", cleaned):
        return now.astimezone(UTC) - timedelta(seconds=parse_duration(ago[1] or ago[2]))

    today = now.astimezone(zone).date()
    cleaned = _with_plain_clock(cleaned)
    clock = _CLOCK.search(cleaned)
    if clock is None:
        return start_of_day(_day(cleaned, text, today), zone)
    day = _day(cleaned[: clock.start()].removesuffix(" at") or "today", text, today)
    wall = datetime.combine(day, _time_of_day(clock))
    if clock["zone"]:
        offset = clock["zone"].strip()
        offset = "Z" if offset.isalpha() else offset if offset[0] in "+-" else f"+{offset}"
        return datetime.fromisoformat(wall.isoformat() + offset)

    first, second = wall.replace(tzinfo=zone), wall.replace(tzinfo=zone, fold=1)
    if first.utcoffset() == second.utcoffset():
        return first
    if first.astimezone(UTC) > second.astimezone(UTC):
        raise Invalid(f"{text!r} never happened in {zone}: the clocks went forward over it")
    raise Invalid(
        f"{text!r} is ambiguous: it came twice in {zone} when the clocks went back; "
        f"write {first.isoformat()} or {second.isoformat()}"
    )


def _with_plain_clock(words: str) -> str:
    """Rewrites `noon`, `9am` and `9am yesterday` in the one form that _CLOCK reads."""
    words = re.sub(r"\b(?:12 )?(?:noon|midday)\b", "12:00", words)
    words = re.sub(r"\b(?:12 )?midnight\b", "00:00", words)
    words = re.sub(r"(?<![^ ])(\d{1,2}) ?([ap]m)\b", r"\1:00\2", words)
    return re.sub(r"^(.*:.*) (today|yesterday)$", r"\2 \1", words)


def _time_of_day(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(f"the hour before {clock['half']} must be 1 to 12")
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    microsecond = int((clock["part"] or "").ljust(6, "0")[:6])
    return time(hour, int(clock["minute"]), int(clock["second"] or 0), microsecond)


def _day(words: str, text: str, today: date) -> date:
    if words in ("today", "yesterday"):
        return today - timedelta(days=words == "yesterday")
    if re.match(r"\d\d?[/.-]\d\d?([/.-]\d{2,4})?\b", words):
        raise Invalid(
            f"{text!r} is ambiguous: some put the day first and some the month; "
            "write the year first, as in 2026-04-03"
        )
    for form in _DATE_FORMS:
        try:
            return datetime.strptime(words.replace(",", ""), form).date()  # noqa: DTZ007
        except ValueError:
            continue
    if re.fullmatch(r"\d{4}[-/]\d\d?[-/]\d\d?", words):
        raise ValueError("there is no such date")
    raise ValueError(f"write it like {_EXAMPLES}")
