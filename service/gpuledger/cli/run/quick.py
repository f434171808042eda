"""Starts a usual `run` without click and our API types, which would take most of its time.

The flags go to the agent as they were typed, and the other imports overlap with the claim's commit.
Whatever is unusual or mistaken is left to click.
"""

import os

from gpuledger.api.agent_paths import RESERVE_BY_FLAGS
from gpuledger.cli.run.agent_calls import Failed, NoAnswer, Request, find_agent

_SWITCHES = ("--mixed-models", "--preemptible", "--no-wait")
_NOT_UNDERSTOOD = 404  # from an older agent, and for flags that the agent leaves to click


def run_or_return(words: list[str]) -> None:
    """Returns only if nothing has been claimed, and click should read the line."""
    if not (line := split(words)):
        return
    flags, command = line
    values = dict(flag.partition("=")[::2] for flag in flags)
    visible_devices, name = values.pop("--visible-devices", None), values.pop("--claim", None)
    is_bad_claim = name is not None and (values or not name.strip())
    if visible_devices not in (None, "uuid", "index") or is_bad_claim:
        return

    request = None
    if name is None:
        sent = [flag for flag in flags if not flag.startswith("--visible-devices=")]
        try:
            body = os.fsencode("".join(f"{flag}\0" for flag in sent))
            request = Request(find_agent(), RESERVE_BY_FLAGS, body)
        except NoAnswer:
            return
    from gpuledger.cli.run import wrapper

    try:
        if request and request.status() == _NOT_UNDERSTOOD:
            return
        claim = wrapper.Reserved(request.reply()) if request else name or ""
    except Failed as error:
        os._exit(wrapper.fail(error))
    program, timeout = wrapper.program_of(command), values.get("--timeout")
    os._exit(
        wrapper.run(program, lambda _: command, claim, timeout, visible_devices=visible_devices)
    )


def split(words: list[str]) -> tuple[list[str], list[str]] | None:
    """The flags, each a switch or FLAG=VALUE, and the command. None if it is not that simple."""
    flags, rest = [], list(words)
    while rest and rest[0].startswith("--"):
        if (flag := rest.pop(0)) == "--":
            break
        if flag not in _SWITCHES and "=" not in flag:
            if not rest:
                return None
            flag += f"={rest.pop(0)}"
        flags.append(flag)
    return (flags, rest) if rest and not rest[0].startswith("-") else None
