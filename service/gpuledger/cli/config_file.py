"""The TOML file of `--config`. Its keys are the daemons' flags, so a new flag needs no edit here.

A key at the top is for every daemon that has that flag. One in [up], [serve] or [agent] is for that
daemon alone, and beats the top.
"""

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from gpuledger.cli.options import FILE, MAX_FILE_CHARACTERS, Command, setting

Daemons = Mapping[str, click.Command]
Value = str | bool | list[str]  # as it would be typed after the flag

_MARKER = "gpuledger_marker"
_MAX_SEARCHES = 100  # of a key's line. Each parses the file


class BadValue(Exception):
    pass


def option(daemons: Callable[[], Daemons]) -> Callable[[Command], Command]:
    def load(context: click.Context, _: click.Parameter, path: Path | None) -> None:
        if path and not context.resilient_parsing:
            name = context.command.name or ""
            settings = settings_of(context.command)
            values = ConfigFile.read(path, daemons()).values_for(name)
            context.default_map = {settings[key].name or key: values[key] for key in values}

    return setting(
        "--config",
        type=FILE,
        is_eager=True,
        expose_value=False,
        callback=load,
        help="A TOML file whose keys are these flags. Flags and variables beat it.",
    )


def settings_of(daemon: click.Command) -> dict[str, click.Option]:
    """Its options by their keys: `node-timeout` for --node-timeout."""
    return {
        max(each.opts, key=len).removeprefix("--"): each
        for each in daemon.params
        if isinstance(each, click.Option) and each.expose_value
    }


def key_of(written: str) -> str:
    return written.replace("_", "-")


def checked(option: click.Option, value: object, directory: Path) -> Value:
    """Raises BadValue unless the flag would take it. Relative paths start at `directory`."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise BadValue("it must be true or false, without quotes")
        return value
    if option.multiple:
        items = value if isinstance(value, list | tuple) else [value]
        return [_checked_text(option, item, directory) for item in items]
    if isinstance(value, list) and option.metavar == "LIST":
        value = ",".join(map(str, value))
    return _checked_text(option, value, directory)


def _checked_text(option: click.Option, value: object, directory: Path) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadValue("it must be one number, or one text in quotes")
    text = str(value)
    if "\0" in text:
        raise BadValue("it holds a NUL character")
    if isinstance(option.type, click.Path):
        if not text:
            raise BadValue("the path is empty")
        text = os.path.abspath(directory / text)
    elif text.startswith("file://"):
        text = "file://" + os.path.abspath(directory / text.removeprefix("file://"))
    try:
        option.type(text, option)
    except click.BadParameter as error:
        raise BadValue(error.message) from None
    _check_as_the_service_would(option.name, text)
    return text


def _check_as_the_service_would(name: str | None, text: str) -> None:
    """These flags take any text. The service checks them later, when the line is not known."""
    if name == "database":
        from gpuledger.store.connect import database_at
        from gpuledger.store.database import Misconfigured

        try:
            database_at(text, Path())
        except Misconfigured as error:
            raise BadValue(str(error)) from None
    elif name == "notify":
        from gpuledger.server.notices.destinations import Destination

        try:
            Destination(text)
        except ValueError as error:
            raise BadValue(str(error)) from None


class ConfigFile:
    def __init__(self, path: Path, text: str, daemons: Daemons) -> None:
        """Checks every key. Values are checked only for the daemon that asks for them."""
        self.path, self.text = path, text
        self._settings = {name: settings_of(command) for name, command in daemons.items()}
        try:
            self._parsed = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise click.UsageError(f"{path} is not TOML: {_with_its_line(error, text)}") from None
        self._check_keys(None, {key for each in self._settings.values() for key in each})
        for name in self.tables:
            self._check_keys(name, set(self._settings[name]))

    @classmethod
    def read(cls, path: Path, daemons: Daemons) -> "ConfigFile":
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_FILE_CHARACTERS + 1)
        except UnicodeError:
            raise click.UsageError(f"{path} is not UTF-8, which TOML must be; save it so") from None
        if len(text) > MAX_FILE_CHARACTERS:
            raise click.UsageError(f"{path} has over {MAX_FILE_CHARACTERS:,} characters")
        return cls(path, text, daemons)

    @property
    def tables(self) -> list[str]:
        return [name for name in self._settings if isinstance(self._parsed.get(name), dict)]

    def values_for(self, daemon: str) -> dict[str, Value]:
        return self._values(daemon, self._settings[daemon])

    def value_for(self, daemon: str, key: str) -> Value | None:
        """Checks no other value."""
        return self._values(daemon, {key: self._settings[daemon][key]}).get(key)

    def _values(self, daemon: str, settings: Mapping[str, click.Option]) -> dict[str, Value]:
        values = {}
        for table in (None, daemon):
            for written, value in self._entries(table).items():
                if option := settings.get(key := key_of(written)):
                    try:
                        values[key] = checked(option, value, self.path.parent)
                    except BadValue as error:
                        raise self._refusal(table, written, str(error)) from None
        return values

    def _entries(self, table: str | None) -> dict[str, Any]:
        if table:
            return dict(self._parsed.get(table, {}))
        tables = self.tables
        return {key: value for key, value in self._parsed.items() if key not in tables}

    def _check_keys(self, table: str | None, known: set[str]) -> None:
        seen = set()
        for written, value in self._entries(table).items():
            if (key := key_of(written)) in seen:
                raise self._refusal(table, written, "it is set twice")
            if key not in known:
                raise self._refusal(table, written, self._why_unknown(key, value, known))
            seen.add(key)

    def _why_unknown(self, key: str, value: object, known: set[str]) -> str:
        if isinstance(value, dict):
            return "the only tables are " + ", ".join(f"[{name}]" for name in self._settings)
        if owners := [f"[{name}]" for name, keys in self._settings.items() if key in keys]:
            return f"it belongs in {' or '.join(owners)}, or above the first table"
        if key in ("token", "admin-token"):
            return f"the file holds no token; set GPULEDGER_{key.upper().replace('-', '_')}"
        meant = get_close_matches(key.lower(), sorted(known), 1)
        return "there is no such setting" + (f"; did you mean {meant[0]}?" if meant else "")

    def _refusal(self, table: str | None, written: str, why: str) -> click.UsageError:
        line = self._line_of(table, written)
        return click.UsageError(f"{self.path}{f', line {line}' if line else ''}: {written}: {why}")

    def _line_of(self, table: str | None, written: str) -> int | None:
        """tomllib keeps no positions. So rename each mention, and see which renames the key."""
        pattern = rf"(?<![\w-]){re.escape(written)}(?=[\"']?[ \t]*[=.\]])"
        for found in list(re.finditer(pattern, self.text))[:_MAX_SEARCHES]:
            before = self.text[: found.start()]
            with suppress(tomllib.TOMLDecodeError):
                renamed = tomllib.loads(before + _MARKER + self.text[found.end() :])
                if _MARKER in (renamed.get(table, {}) if table else renamed):
                    return before.count("\n") + 1
        return None


def _with_its_line(error: Exception, text: str) -> str:
    """Adds the line's key. Its value is left out, as it may hold a password."""
    lines = text.rstrip("\n").split("\n")
    message = str(error).replace("end of document", f"line {len(lines)}")
    found = re.search(r"at line (\d+)", message)
    line = lines[min(int(found[1]), len(lines)) - 1] if found else ""
    if odd := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line):  # from a web page
        return f"{message}. Retype that line, which has a {unicodedata.name(odd[0])}"
    key = re.match(r"\s*([\w-]+)\s*[=:]", line)
    return f'{message}, at {key[1]}. A line reads like: listen = "[::]:7420"' if key else message
