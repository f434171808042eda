from datetime import timedelta

import pytest

from gpuledger.api.errors import Conflict
from gpuledger.core import commands as cmd
from gpuledger.core.log import events as ev
from gpuledger.core.log.errors import BadLog
from tests.support.ledger import ALICE, T0, Ledger, agent_of, cards, running

LOST = "f" * 16
HOUR = timedelta(hours=1)


@pytest.fixture
def ledger():
    ledger = Ledger()
    ledger.node("n1", cards("GPU-a"))
    ledger.report("n1")
    return ledger


def test_a_claim_that_the_log_lost_is_recorded_again_with_its_true_time(ledger):
    ledger.wait(hours=3)
    ledger.report("n1", [running(LOST, ["GPU-a"], T0 + HOUR)])
    claim = ledger.state.claims[LOST]
    assert (claim.owner, claim.state, claim.reserved_at) == ("bob", "assigned", T0 + HOUR)
    assert ledger.report("n1", [running(LOST, ["GPU-a"], T0 + HOUR)]) == []


def test_a_stale_holder_ends_when_its_successor_began(ledger):
    stale = ledger.enforce(ledger.reserve(gpus=1))
    ledger.wait(hours=3)
    released = ledger.report("n1", [running(LOST, ["GPU-a"], T0 + HOUR)])[0]
    assert (released.claim, released.reason, released.occurred_at) == (stale.id, "lost", T0 + HOUR)


def test_a_lease_outlasts_a_stale_claim_that_the_agent_would_know_of(ledger):
    lease = ledger.reserve(share=0.5, duration=9999)
    ledger.do(cmd.Assign(ALICE, lease.id))
    ledger.enforce(ledger.reserve(share=0.5))
    ledger.report("n1", [running(LOST, ["GPU-a"], T0, share=0.5)])
    assert set(ledger.state.claims) == {lease.id, LOST}


def test_a_recovered_claim_is_never_dated_into_an_earlier_holding(ledger):
    earlier = ledger.enforce(ledger.reserve(gpus=1))
    ledger.wait(hours=2)
    ledger.release(earlier, agent_of("n1"))
    ledger.wait(hours=1)
    backdated = ev.ClaimReserved(LOST, "t", "bob", "n1", earlier.gpus, None, occurred_at=T0 + HOUR)
    with pytest.raises(BadLog, match="two holders"):
        ledger.write(backdated)
    ledger.report("n1", [running(LOST, ["GPU-a"], T0 + HOUR)])
    assert ledger.state.claims[LOST].reserved_at == T0 + 2 * HOUR


def test_a_lost_extension_is_restored_before_the_stale_end_can_kill(ledger):
    claim = ledger.enforce(ledger.reserve(gpus=1, duration=60))
    ledger.report("n1", [running(claim.id, ["GPU-a"], T0, expires_at=T0 + HOUR)])
    assert ledger.wait(minutes=59) == []


def test_a_released_claim_that_still_runs_withholds_its_gpus_and_is_not_killed(ledger):
    claim = ledger.reserve(gpus=1)
    ledger.release(claim)
    (hold,) = ledger.report("n1", [running(claim.id, ["GPU-elsewhere"], T0)], finished=[claim])
    assert (hold.gpus, hold.forced) == (("GPU-a",), False)
    assert ledger.states("n1") == ["withheld"]


def test_a_line_about_another_nodes_gpu_or_claim_changes_nothing_there(ledger):
    ledger.node("n2", cards("GPU-b"))
    (hold,) = ledger.report("n1", [running(LOST, ["GPU-b"], T0)])
    assert (hold.gpus, "in another node" in hold.reason) == ((), True)
    claim = ledger.reserve(node="n2", gpus=1)
    ledger.report("n1", [running(claim.id, ["GPU-b"], T0)])
    ledger.report("n2")
    assert (ledger.now_of(claim), ledger.states("n1")) == (claim, ["free"])


@pytest.mark.parametrize("waits", [False, True])
def test_a_release_that_overtakes_the_report_does_not_lose_the_task(ledger, waits):
    first = ledger.reserve(gpus=1)
    claim = ledger.join(gpus=1, node="n1") if waits else first
    ledger.state.await_reports()
    with pytest.raises(Conflict, match="report"):
        ledger.release(claim, agent_of("n1"), cause="exited")
    facts = ledger.report("n1", [running(claim.id, ["GPU-a"], T0, ended_at=T0)])
    assert claim.id in [fact.claim for fact in facts if isinstance(fact, ev.ClaimAssigned)]


@pytest.mark.parametrize("waits", [False, True])
def test_a_release_after_a_report_that_predates_the_task_does_not_lose_it(ledger, waits):
    first = ledger.reserve(gpus=1, node="n1", transient=True)
    claim = ledger.join(gpus=1, node="n1", transient=True) if waits else first
    ledger.report("n1")
    with pytest.raises(Conflict, match="report"):
        ledger.release(claim, agent_of("n1"), cause="exited")


def test_a_reservation_that_a_reboot_caught_before_its_start_can_be_released(ledger):
    claim = ledger.reserve(gpus=1, node="n1", transient=True)
    ledger.release(claim, agent_of("n1"), cause="reboot")
    assert ledger.states("n1") == ["free"]


def test_a_task_whose_start_is_recorded_late_keeps_the_time_that_it_asked_for(ledger):
    """As when the backup was taken while the ledger's time was a day ahead."""
    earlier = ledger.enforce(ledger.reserve(gpus=1))
    ledger.wait(hours=24)
    ledger.release(earlier, agent_of("n1"))
    ledger.report("n1", [running(LOST, ["GPU-a"], T0 + HOUR, expires_at=T0 + 9 * HOUR)])
    assert ledger.wait(hours=7) == []
    assert ledger.state.claims[LOST].expires_at == T0 + 32 * HOUR
