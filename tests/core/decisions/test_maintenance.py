import pytest

from gpuledger.api import errors
from gpuledger.api.requests.admin import CordonRequest
from gpuledger.core import commands as cmd
from gpuledger.core.state import snapshot
from gpuledger.core.state.state import State
from gpuledger.core.steps import finish
from tests.support.ledger import ADMIN, Ledger, cards


def cordon(ledger, target, reason="fan", on=True):
    return ledger.do(cmd.SetCordon(ADMIN, target, CordonRequest(reason), on))


@pytest.fixture
def ledger():
    ledger = Ledger()
    ledger.node("n1", cards("GPU-aa", "GPU-ab"))
    return ledger


def test_a_cordon_needs_a_reason_and_one_clear_target(ledger):
    for target, reason, refusal in (
        ("n1", " ", errors.Invalid),
        ("GPU-a", "x", errors.Invalid),
        ("n1:7", "x", errors.NotFound),
    ):
        with pytest.raises(refusal):
            cordon(ledger, target, reason)


def test_a_gpus_cordon_goes_with_the_card_and_is_in_the_snapshot(ledger):
    cordon(ledger, "ab")
    assert cordon(ledger, "n1:1") == []
    ledger.node("n1", cards("GPU-aa"))
    ledger.node("n2", cards("GPU-ab"))
    assert ledger.gpus("n2")[0].reason == "cordoned: fan"
    finish(snapshot.restore_in_steps(snapshot.take(ledger.state), restored := State()))
    assert restored.gpu_cordons == {"GPU-ab": "fan"}
    cordon(ledger, "n2:0", on=False)
    assert ledger.reserve(gpus=1, node="n2")


def test_a_removed_nodes_cards_are_free_for_the_node_they_move_to(ledger):
    ledger.enforce(ledger.reserve(gpus=2))
    ledger.do(cmd.RemoveNode(ADMIN, "n1", force=True))
    with pytest.raises(errors.Impossible):
        ledger.reserve(gpus=0)
    ledger.node("n2", cards("GPU-aa"))
    assert ledger.reserve(gpus=1).node == "n2"


def test_a_node_whose_agent_is_heard_is_not_removed_without_force(ledger):
    ledger.report("n1")
    with pytest.raises(errors.Conflict, match="not silent"):
        ledger.do(cmd.RemoveNode(ADMIN, "n1"))
    ledger.silence("n1")
    ledger.do(cmd.RemoveNode(ADMIN, "n1"))
    assert ledger.state.nodes == {}
