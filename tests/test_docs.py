"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_python_examples_claim_and_give_back(machine):
    machine.up()
    for example in examples("python.md", "python"):
        printed = subprocess.check_output([sys.executable, "-c", example], env=machine.environment)
        assert b"GPU-" in printed
    assert (len(machine.events("claim.released")), machine.holding()) == (3, [])


@pytest.mark.needs("curl", "jq")
def test_an_agent_can_be_written_in_curl(machine):
    service = machine.serve()
    (script,) = [example for example in examples("agent.md", "sh") if "call()" in example]
    given = {"URL": service.url, "TOKEN": service.issue("gpu-07", "agent", node="gpu-07")}
    subprocess.run(["sh", "-ec", script], env=machine.environment | given, check=True)
    (held,) = machine.admin.get("/v1/history", dict)["holdings"]
    assert [held[key] for key in ("owner", "enforcement", "release_reason")] == [
        "alice",
        "cgroup-v2",
        "exited",
    ]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
