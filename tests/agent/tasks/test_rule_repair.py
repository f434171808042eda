import asyncio
from unittest.mock import Mock

from gpuledger.agent.tasks import rule_repair
from gpuledger.concurrency import end
from tests.support.api import eventually


async def test_a_fence_that_cannot_be_raised_holds_up_no_other_and_is_tried_again(monkeypatch):
    monkeypatch.setattr(rule_repair, "RAISE_AGAIN_SECONDS", 0)
    before, failing, after, synced = Mock(), Mock(), Mock(), asyncio.Event()
    failing.enforce.side_effect = FileNotFoundError
    synced.set()
    fences = [before, failing, after]
    raising = asyncio.create_task(rule_repair.raise_fences(fences, Mock(), synced))

    async def has_tried_again():
        return failing.enforce.call_count > 2

    await eventually(has_tried_again)
    await end(raising)
    assert (before.cancel_lift.call_count, after.enforce.call_count) == (1, 1)
