"""What `run` needs of `socket`, `signal`, `json` and `contextlib`, without importing them.

They bring in `re`, `enum` and `collections`, which take as long as starting Python does. The C
modules behind them take no time. The code before `run`'s fork imports only from here.
"""

import _json
import _socket as socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal

__all__ = ["dumps", "loads", "signal", "socket", "suppress"]


class _Decoding:
    """The attributes of a JSONDecoder that its scanner reads."""

    strict, parse_int, parse_float, parse_constant = True, int, float, float

    def __getattr__(self, hook: str) -> None:
        """No hooks. Which ones the scanner asks for depends on the version of Python."""


def loads(data: bytes) -> "Any":
    decoding: Any = _Decoding()
    try:
        return _json.make_scanner(decoding)(data.decode(), 0)[0]
    except (StopIteration, SystemError):  # what the scanner raises until `json` is imported
        raise ValueError("not JSON") from None


def dumps(value: object) -> bytes:
    text = _json.encode_basestring_ascii
    encode = _json.make_encoder(None, float, text, None, ":", ",", False, False, False)
    return "".join(encode(value, 0)).encode()


class suppress:
    def __init__(self, *errors: type[BaseException]) -> None:
        self._errors = errors

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, self._errors)
