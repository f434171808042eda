"""The address of each view. Times in them are UTC, so a link means the same to everyone."""

from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from yarl import URL


def page(path: str, /, **query: object) -> str:
    """A name that ends in _ is given without it, for the sake of `from`."""
    given = {name.rstrip("_"): _text(value) for name, value in query.items() if value}
    return f"{path}?{urlencode(given, safe=':')}" if given else path


def changed(url: URL, /, **changes: object) -> str:
    """The same view with other parameters. None takes one away."""
    changes = {name.rstrip("_"): value for name, value in changes.items()}
    return page(url.raw_path, **{**url.query, **changes})


def in_zone(url: URL, path: str, /, **query: object) -> str:
    """Another view of a moment or a period, in the zone that this one was asked for in."""
    return page(path, **query, tz=url.query.get("tz"))


def node(name: str) -> str:
    return f"/nodes/{name}"


def gpu(uuid: str) -> str:
    return f"/gpus/{quote(uuid, safe='')}"


def task(name: str) -> str:
    # Not in the path, from which a browser would drop a task named "..".
    return f"/task?name={quote(name, safe='')}"


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    return str(value)
