"""The ledger beside a real Slurm."""

import json
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpuledger.agent.discovery import devices
from harness.slurm import running_slurm
from harness.waiting import until
from tests.support.machine import ALICE, BOB, Machine, as_user

pytestmark = pytest.mark.needs("root", "slurmctld", "slurmd", "munged")

RECORD = Path(__file__).parents[3] / "deploy" / "slurm-record"
MINORS = [2, 3, 0, 1]  # in Slurm's order, which need not be ours


@pytest.fixture(scope="module")
def machine():
    with Machine() as machine:
        spool, machine.hook = machine.directory / "notes", machine.directory / "hook"
        machine.hook.write_text(f"#!/bin/sh\nGPULEDGER_SPOOL={spool} exec {RECORD}\n")
        machine.hook.chmod(0o755)
        files = [
            devices.make(Path(f"/dev/gpuledger/nvidia{minor}"), (120, minor), 0o666)
            for minor in MINORS
        ]
        hooks = {"Prolog": machine.hook, "Epilog": machine.hook, "PrologFlags": "Alloc"}
        with running_slurm(machine.directory / "slurm", files, **hooks) as machine.slurm:
            machine.serve()
            conf = machine.slurm.environment["SLURM_CONF"]
            machine.start_agent("--scheduler", "slurm", "--spool", spool, SLURM_CONF=conf)
            yield machine


def submit(machine, user, *flags):
    words = ["sbatch", "--parsable", "--output=/dev/null", *flags, "--wrap=sleep 600"]
    return machine.slurm.run(*words, prefix=as_user(user)).strip()


def slurms_word(machine, job):
    """Its user, its account and its GPUs' minors, once it runs."""
    shown = until(
        lambda: "IDX:" in (s := machine.slurm.run("scontrol", "show", "job", "-d", job)) and s
    )
    spans = [span.split("-") for span in re.search(r"IDX:([\d,-]+)", shown)[1].split(",")]
    indexes = [i for span in spans for i in range(int(span[0]), int(span[-1]) + 1)]
    account = re.search(r"Account=(\S+)", shown)[1].replace("(null)", "") or None
    return re.search(r"UserId=(\w+)", shown)[1], account, [MINORS[i] for i in indexes]


def claims(machine, job, *states):
    """Once they are in these states."""

    def found():
        listed = machine.admin.get(f"/v1/history?task=slurm-{job}", dict)["holdings"]
        now = [machine.claim(claim) for claim in dict.fromkeys(h["claim"] for h in listed)]
        return [claim["state"] for claim in now] == [*states] and now

    return until(found, f"job {job} to be {states}", 60)


def our_word(claim):
    return claim["owner"], claim["project"], [gpu["minor"] for gpu in claim["gpus"]]


def test_the_ledger_agrees_with_slurm_through_a_requeue_and_a_cancel(machine):
    first = submit(machine, ALICE, "--gres=gpu:1", "--account=vision")
    (running,) = claims(machine, first, "assigned")
    assert our_word(running) == slurms_word(machine, first) == (ALICE, "vision", [2])
    assert (running["enforcement"], running["scheduler"]) == ("none", "slurm")
    assert "change it there" in machine.cli("release", running["id"], user=ALICE, status=1).stderr

    machine.slurm.run("scontrol", "requeuehold", first)
    claims(machine, first, "released")
    second = submit(machine, BOB, "--gres=gpu:3")
    assert our_word(claims(machine, second, "assigned")[0]) == slurms_word(machine, second)
    machine.slurm.run("scontrol", "release", first)
    _, again = claims(machine, first, "released", "assigned")
    assert our_word(again) == slurms_word(machine, first) == (ALICE, "vision", [1])

    never_ran = submit(machine, BOB, "--gres=gpu:4")
    machine.slurm.run("scancel", never_ran, first, second)
    until(lambda: not machine.holding())
    assert machine.admin.get(f"/v1/history?task=slurm-{never_ran}", dict)["holdings"] == []
    then = running["assigned_at"]
    assert machine.cli("who", "n1:2", "--at", then).stdout.startswith(f"{ALICE} held")
    assert [c["id"] for c in machine.admin.get(f"/v1/status?at={then}", dict)["claims"]] == [
        running["id"]
    ]
    rows = json.loads(machine.cli("usage", "--by", "project", "--json").stdout)["rows"]
    assert {row["project"] for row in rows if row["gpu_hours"]} == {"vision", None}
    assert machine.events("gpu.conflict") == []


def test_nobody_else_is_offered_its_gpus(machine):
    assert "handed out by Slurm" in machine.cli("run", "true", status=125).stderr
    assert "handed out by Slurm" in machine.as_admin("reserve", status=1).stderr
    machine.cli("doctor")


def test_with_the_service_and_the_agent_down_a_job_runs_and_keeps_its_true_times(machine):
    machine.service.kill()
    machine.agent.kill()
    before = datetime.now(UTC)
    script = "echo $SLURM_JOB_ID; exit 3"
    job = machine.slurm.run("srun", "--gres=gpu:2", "sh", "-c", script, check=False).strip()
    until(lambda: not machine.slurm.run("squeue", "--noheader"))
    after = datetime.now(UTC)
    machine.service.start()
    machine.agent.start()
    (claim,) = claims(machine, job, "released")
    began, ended = (datetime.fromisoformat(claim[key]) for key in ("reserved_at", "released_at"))
    assert before < began < ended < after
    assert claim["exit_status"] == 3


def test_an_overlap_is_recorded_as_a_conflict_and_the_audit_says_so(machine):
    def note(context, job, user):
        given = {"SCRIPT_CONTEXT": context, "JOB_ID": job, "JOB_USER": user, "JOB_GPUS": "2"}
        subprocess.run(machine.hook, env={f"SLURM_{k}": v for k, v in given.items()}, check=True)

    note("prolog_slurmd", "9001", ALICE)
    note("prolog_slurmd", "9002", BOB)
    (later,) = claims(machine, 9002, "assigned")
    assert machine.cli("who", "n1:0").stdout.startswith(f"{ALICE} and {BOB} held")
    (conflict,) = machine.events("gpu.conflict")
    assert (conflict["claim"], [*conflict["holders"].values()]) == (later["id"], [ALICE])
    assert "but for 1 overlap that Slurm made" in machine.as_admin("audit", "verify").stdout
    for job, user in (("9001", ALICE), ("9002", BOB)):
        note("epilog_slurmd", job, user)
    until(lambda: not machine.holding())
