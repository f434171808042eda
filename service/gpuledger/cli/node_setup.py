"""From an agent's settings to its GPUs and its way of enforcing."""

import logging
import os
from typing import Any, NamedTuple

import click

from gpuledger.agent.app import Settings
from gpuledger.agent.cgroups import choice
from gpuledger.agent.discovery import cards, nvml, simulated, smi_xml
from gpuledger.agent.errors import CannotEnforce, CannotStart, NoGpus
from gpuledger.cli import connect, places
from gpuledger.client.endpoint import Endpoint
from gpuledger.core.requests import Inventory

STAND_INS = 8

logger = logging.getLogger(__name__)


class Node(NamedTuple):
    settings: Settings
    why_simulated: str | None
    why_unenforced: str | None


def prepare(settings: dict[str, Any], *, lenient: bool) -> Node:
    """`up` is lenient: it goes on without a GPU or without root, and says so."""
    inventory, why_simulated = _discover(settings, lenient)
    inventory = cards.with_device_nodes(inventory)
    wanted, name = settings["enforce"], settings["cgroup"]
    why_unenforced = "you gave --enforce none" if wanted == "none" else None
    try:
        root = choice.choose(wanted, name, inventory)
    except CannotEnforce as error:
        if not (lenient and wanted == "auto"):
            way_out = "to keep the ledger without enforcing it, give --enforce none"
            raise CannotStart(f"cannot enforce: {error}; {way_out}") from None
        root, why_unenforced = choice.choose("none", name, inventory), str(error)

    node = settings["node"]
    facts = {"node": node, "gpus": len(inventory.gpus), "simulated": bool(why_simulated)}
    logger.info("found the GPUs", extra={**facts, "enforcement": root.enforcement})
    if why_unenforced:
        logger.warning("nothing is enforced", extra={"reason": why_unenforced})
    prepared = Settings(
        node, settings["data_dir"], settings["socket"], inventory, root, settings["grace"]
    )
    return Node(prepared, why_simulated, why_unenforced)


def endpoint(settings: dict[str, Any]) -> Endpoint:
    file, ca_file = settings["token_file"], settings["ca_file"]
    token = places.read_token(file) if file else os.environ.get("GPULEDGER_TOKEN", "").strip()
    return connect.service(settings["url"], token, ca_file and str(ca_file), settings["data_dir"])


def _discover(settings: dict[str, Any], lenient: bool) -> tuple[Inventory, str | None]:
    count, file = settings["simulate"], settings["inventory"]
    if count is not None and file:
        raise click.UsageError("give --simulate or --inventory, not both")
    if file:
        return smi_xml.inventory(file), f"from {file.name}"
    if count is not None:
        return simulated.inventory(settings["node"], count), "as you asked"
    try:
        return nvml.inventory(), None
    except NoGpus:
        if not lenient:
            raise
        return simulated.inventory(settings["node"], STAND_INS), "this machine has no NVIDIA GPU"
