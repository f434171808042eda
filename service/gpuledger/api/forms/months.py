"""Calendar months, named like 2026-11, and when they begin and end in a zone."""

from contextlib import suppress
from datetime import date, datetime, timedelta, tzinfo

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.times import YEARS, start_of_day

_FORMS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y")


def parse_month(text: str) -> str:
    for form in _FORMS:
        with suppress(ValueError):
            day = datetime.strptime(" ".join(text.split()), form)  # noqa: DTZ007
            if day.year in YEARS:
                return f"{day:%Y-%m}"
    raise Invalid(f"{text!r} is not a month; write it like 2026-11")


def month_of(time: datetime, zone: tzinfo) -> str:
    return f"{time.astimezone(zone):%Y-%m}"


def month_after(month: str) -> str:
    return f"{_first_day(month) + timedelta(days=31):%Y-%m}"


def start_of_month(month: str, zone: tzinfo) -> datetime:
    return start_of_day(_first_day(month), zone)


def end_of_month(month: str, zone: tzinfo) -> datetime:
    return start_of_month(month_after(month), zone)


def _first_day(month: str) -> date:
    return date.fromisoformat(f"{month}-01")
