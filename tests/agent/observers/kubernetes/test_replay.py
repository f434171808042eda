"""The recorded story gives the holdings that its pods saw, however the agent's looks fall."""

from datetime import timedelta

import msgspec
import pytest

from gpuledger.agent.observers.kubernetes import kubelet
from gpuledger.agent.observers.kubernetes.api_objects import PodEvent
from gpuledger.agent.observers.kubernetes.api_watch import KnownPods
from gpuledger.core.log import events as ev
from harness.kubernetes import story
from harness.kubernetes.gpu_node import OWNER_KEY
from tests.agent.observers.kubernetes.node import Node
from tests.agent.observers.kubernetes.recording import ALLOCATABLE, FRAMES, TRUTHS


def replay(directory, step, *, has_api=True, restarts=False, reports=True):
    node, pods = Node(directory, FRAMES[0].at), KnownPods(OWNER_KEY)
    allocatable = kubelet.MESSAGES["GetAllocatableResources"].FromString(ALLOCATABLE)
    node.finder.note_allocatable(kubelet.plugin_devices_of(allocatable))
    ahead, end = list(FRAMES), FRAMES[-1].at + timedelta(seconds=10)
    while node.now < end:
        while ahead and ahead[0].at <= node.now:
            frame = ahead.pop(0)
            for event in msgspec.convert(frame.events, list[PodEvent]):
                pods.take(event.object, is_deleted=event.type == "DELETED")
        listing = None
        if frame.reply is not None:
            listing = kubelet.listing_of(
                frame.kubelet, kubelet.MESSAGES["List"].FromString(frame.reply)
            )
        api = {
            "by_name": pods.by_name(),
            "by_uid": pods.by_uid,
            "expects_api": True,
            "is_api_current": True,
        }
        is_last = node.now + timedelta(seconds=step) >= end
        node.look(listing, frame.running, reports=reports or is_last, **(api if has_api else {}))
        if restarts:
            node.records.save(now=True)  # as a stopping agent does
            node.start_agent()
        node.now += timedelta(seconds=step)
    return node


@pytest.mark.parametrize(
    ("step", "options"),
    [(0.3, {}), (2, {}), (1, {"restarts": True}), (1, {"reports": False})],
    ids=["often", "by default", "with a restart after each look", "with the service down"],
)
def test_every_holding_is_as_its_pod_saw_it(tmp_path, step, options):
    node = replay(tmp_path, step, **options)
    story.check_devices(TRUTHS, node.claims())
    story.check_details(TRUTHS, node.claims())
    assert [fact.source for fact in node.facts(ev.NodeSilent)] == ["kubelet"]
    forced = next(claim["id"] for claim in node.claims() if claim["exit_status"] is None)
    assert all(list(fact.holders) == [forced] for fact in node.facts(ev.GpuConflict))


def test_the_kubelet_alone_gives_the_cards_and_claims_no_more(tmp_path):
    claims = replay(tmp_path, 1, has_api=False).claims()
    found = [(c["task"].split("@")[0], [g["uuid"] for g in c["gpus"]], c["share"]) for c in claims]
    assert sorted(found) == sorted((t["name"], t["cards"], t["share"]) for t in TRUTHS)
    assert len({claim["task"] for claim in claims}) == len(TRUTHS)
    assert {(c["owner"], c["exit_status"], c["pod_uid"]) for c in claims} == {
        ("(unknown)", None, None)
    }
    assert all(claim["last_seen_at"] <= claim["released_at"] for claim in claims)
