import pytest

from gpuledger.core import commands as cmd
from gpuledger.core.model.access import SYSTEM
from gpuledger.core.model.readings import ClaimReading
from tests.support.ledger import Ledger

HOUR = 3600


@pytest.fixture
def ledger():
    ledger = Ledger()
    ledger.node("n1")
    ledger.claim = ledger.enforce(ledger.reserve(gpus=1))
    return ledger


def hear(ledger, after, idle, age=0):
    ledger.wait(seconds=after)
    ledger.state.readings.take("n1", [], [ClaimReading(ledger.claim.id, age, idle_seconds=idle)])
    checks = [cmd.CheckIdle(SYSTEM, claim.id) for claim in ledger.state.claims_on("n1")]
    return [type(fact).__name__ for each in checks for fact in ledger.do(each)]


def test_nothing_is_taken_back_unless_a_quota_says_so(ledger):
    ledger.quota("bob", idle=HOUR)
    assert hear(ledger, 9 * HOUR, 9 * HOUR) == []


def test_an_idle_claim_is_warned_and_then_ended(ledger):
    ledger.quota("*", idle=HOUR)
    assert hear(ledger, HOUR - 1, HOUR - 1) == []
    assert hear(ledger, 1, HOUR) == ["ClaimIdle"]
    assert hear(ledger, 599, HOUR + 599) == []
    assert hear(ledger, 1, HOUR + 600) == ["ClaimReleasing"]
    assert ledger.now_of(ledger.claim).release_reason == "idle"


def test_use_after_a_warning_earns_a_new_one(ledger):
    ledger.quota("*", idle=HOUR)
    assert hear(ledger, HOUR, HOUR) == ["ClaimIdle"]
    assert hear(ledger, 2 * HOUR, HOUR) == ["ClaimIdle"]


@pytest.mark.parametrize(("idle", "age"), [(None, 0), (9 * HOUR, 61)])
def test_an_unknown_or_stale_reading_is_not_idle(ledger, idle, age):
    ledger.quota("*", idle=HOUR)
    assert hear(ledger, 9 * HOUR, idle, age) == []
