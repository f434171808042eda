import hashlib
import json
import sys
from pathlib import Path

import pytest

from gpuledger.core import export
from harness.faults import checker, run
from harness.faults.callers import Told
from harness.faults.site import running_site
from tests.support.ledger import Ledger

real = pytest.mark.needs("root", "postgres")


@real
def test_a_short_run_with_every_brief_fault_finds_nothing():
    brief = [name for name, (_, seconds, _) in run.EVERY.items() if seconds < 5]
    with running_site() as site:
        outcome = run.run(site, 1, brief + [name for name in brief if name in run.ON_SERVICES])
    assert outcome.violations == []
    assert min(map(len, (outcome.told.claims, outcome.told.reads, outcome.told.tasks))) >= 2


@real
def test_a_service_that_answers_before_it_commits_is_caught(monkeypatch):
    monkeypatch.setattr(run, "LAST_RELEASE_SECONDS", 0)
    with running_site([sys.executable, Path(__file__).parent / "support" / "hasty.py"]) as site:
        outcome = run.run(site, 1, ["leader killed"] * 2)
    assert any(violation.startswith("lost: claim") for violation in outcome.violations)


def test_the_checker_sees_a_double_grant_a_stale_read_and_a_killed_task():
    ledger = Ledger()
    ledger.node("n1", 1)
    claim = ledger.reserve(gpus=1)
    lines = export.write(ledger.entries).splitlines()
    again = (
        ledger.entries[-1].body.replace(claim.id, "f" * 16).replace('"position":2', '"position":3')
    )
    digest = hashlib.sha256(ledger.fold.head.hash + again.encode()).hexdigest()
    lines.append(json.dumps({"hash": digest, "event": again}))
    task = {"claim": claim.id, "gpu": "GPU-n1-0", "began": 1, "ended": 2, "status": 137}
    told = Told(reads=[(3, {"position": 2, "hash": ledger.fold.head.hash.hex()})], tasks=[task])
    kinds = {violation.partition(":")[0] for violation in checker.violations(lines, told)}
    assert kinds == {"twice", "leaked", "stale", "killed", "unheld"}


@pytest.mark.parametrize(("ran_for", "violations"), [(59, 0), (61, 1)])
def test_the_checker_sees_a_release_under_a_task_that_still_runs(ran_for, violations):
    ledger = Ledger()
    ledger.node("n1", 1)
    claim, began = ledger.reserve(gpus=1, duration=600), ledger.now.timestamp()
    ledger.wait(seconds=60)
    ledger.release(claim)
    task = {"claim": claim.id, "gpu": "GPU-n1-0", "began": began, "ended": began + ran_for}
    told = Told(tasks=[task | {"status": 7}])
    assert len(checker.violations(export.write(ledger.entries).splitlines(), told)) == violations
