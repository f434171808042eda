"""Builds the node's inventory from a survey and the operator's flags."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gpuledger.agent.errors import DiscoveryFailed
from gpuledger.agent.vendors.survey import Survey
from gpuledger.agent.vendors.vendor import Vendor
from gpuledger.api.errors import Invalid
from gpuledger.api.forms import resource_text
from gpuledger.api.forms.gpu_names import ALL, completed
from gpuledger.api.requests.reports import GpuReport, Inventory
from gpuledger.core.model.fields import WHOLE, explain
from gpuledger.core.model.resources import Resource, amount_of, in_order


@dataclass(frozen=True)
class Overrides:
    resources: tuple[Resource, ...] = ()
    attributes: dict[str, resource_text.Value] = field(default_factory=dict)
    gpu_ids: tuple[str, ...] | None = None
    topology: dict[int, dict[int, str]] | None = None
    is_observed: bool = False  # another scheduler gives out the devices, so we need no nodes

    @property
    def stated_gpus(self) -> list[Resource]:
        """The `gpus:N` of --resources."""
        return [resource for resource in self.resources if resource.name == "gpus"]


def reports(survey: Survey, vendor: Vendor, *, is_observed: bool) -> list[GpuReport]:
    """A report for every card and slice, whether the agent manages it or not."""
    found = []
    for card in survey.cards:
        nodes = vendor.device_nodes(card)
        needed = "capability nodes" if card.parent else "render node" if card.rocm_id else None
        unconfinable = needed and not (nodes or survey.simulated or is_observed)
        found.append(
            GpuReport(
                uuid=card.uuid,
                minor=card.minor,
                model=card.model,
                memory_mib=card.memory_mib,
                index=card.index,
                device=nodes[0] if nodes else None,
                simulated=survey.simulated,
                problem=f"its {needed} cannot be found in /dev" if unconfinable else None,
                parent=card.parent,
                other_devices=tuple(nodes[1:]) if nodes else (),
                card_milli=card.card_milli,
                one_process=bool(card.one_process),
                rocm_id=card.rocm_id,
            )
        )
    return found


def host_resources(data_dir: Path) -> tuple[Resource, ...]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        Resource("cpus", milli=len(os.sched_getaffinity(0)) * WHOLE),
        Resource("mem", milli=memory // 2**20 * WHOLE),
        Resource("disk", milli=shutil.disk_usage(data_dir).total // 2**20 * WHOLE),
    )


def managed(survey: Survey, overrides: Overrides) -> tuple[set[str], str | None]:
    """The UUIDs that --gpu-ids and `gpus:N` select, and how those flags contradict the node."""
    cards, mismatch = [card for card in survey.cards if not card.parent], None
    if overrides.gpu_ids not in (None, (ALL,)):
        known = {name: card for card in survey.cards for name in (card.uuid, str(card.index))}
        uuids, cards = [card.uuid for card in survey.cards], []
        for name in overrides.gpu_ids or ():
            try:
                cards.append(known[name if name in known else completed(name, uuids) or name])
            except KeyError:
                mismatch = f"--gpu-ids names {name}, which is no index or UUID of this node"
            except Invalid as error:
                mismatch = f"in --gpu-ids, {error}"
        cards = list(dict.fromkeys(cards))
    stated = overrides.stated_gpus
    count = sum(map(resource_text.whole_gpus, stated)) if stated else len(cards)
    if count > len(cards) or (overrides.gpu_ids is not None and count != len(cards)):
        there = "--gpu-ids names" if overrides.gpu_ids is not None else "this node has"
        mismatch = mismatch or f"--resources gives {count} gpus in all, but {there} {len(cards)}"
    return {card.uuid for card in cards[:count]}, mismatch


def compose(
    survey: Survey, gpus: list[GpuReport], host: tuple[Resource, ...], overrides: Overrides
) -> Inventory:
    """An override replaces every discovered resource of the same name."""
    whole = Resource("gpus", milli=sum(not gpu.parent for gpu in gpus) * WHOLE)
    stated = {resource.name for resource in overrides.resources}
    resources = [*overrides.resources, *(r for r in (*host, whole) if r.name not in stated)]
    offered = [r for r in in_order(resources) if r.size or not amount_of(resources, r.name)]

    links = survey.links
    if overrides.topology is not None:
        at = {card.index: card.uuid for card in survey.cards if not card.parent}
        links = links | {
            at[index]: {at[other]: link for other, link in row.items() if other in at}
            for index, row in overrides.topology.items()
            if index in at
        }
    ours = {gpu.uuid for gpu in gpus}
    links = {
        a: {b: k for b, k in row.items() if b in ours} for a, row in links.items() if a in ours
    }
    found = {"gpus": gpus, "resources": resource_text.to_wire(offered), "driver": survey.driver}
    return checked(found | {"attributes": overrides.attributes, "links": links})


def checked(fields: dict[str, Any]) -> Inventory:
    """Validates as the service would, so that one bad value cannot fail the node's report."""
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=Inventory)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DiscoveryFailed(f"the inventory is not valid: {explain(error)}") from None
