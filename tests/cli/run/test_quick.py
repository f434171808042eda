import shlex
import subprocess
import sys

import pytest

from gpuledger.api.forms.claim_options import request_from_flags
from gpuledger.cli.commands.researcher.run import run
from gpuledger.cli.requests import claim_request
from gpuledger.cli.run.quick import split

LINES = [
    "x",
    "-- x --gpus 2",
    "--gpus 0 x -- y",
    "--gpus=a100:2 --model 'rtx 3060' --model h100 --mixed-models --min-memory 40G -- x",
    "--for 02:00:00 --for 1h --warn 10m:usr2 --project a=b --task --t --worker 3 x",
    "--priority -2 --preemptible --no-wait --gpu-ids 0-1 x",
    "--share .5 --timeout 1m --cpus 2.5 --mem 1g --resources ports:2 x",
    "--gpu-memory 10G --attribute rack=r4 --attributes cuda:12 x",
]


@pytest.mark.parametrize("line", LINES)
def test_a_line_is_read_as_click_reads_it(line):
    flags, command = split(shlex.split(line))
    with run.make_context("run", shlex.split(line)) as context:
        options = dict(context.params)
        assert tuple(command) == options.pop("command")
        del options["claim"], options["visible_devices"]
        assert request_from_flags(flags) == claim_request(options)


def test_those_lines_have_every_flag_that_the_agent_must_read():
    flags = {flag for option in run.params for flag in option.opts if flag.startswith("--")}
    typed = {word.partition("=")[0] for line in LINES for word in line.split()}
    assert flags - typed == {"--claim", "--visible-devices"}


@pytest.mark.parametrize(
    "line",
    [
        *("-h", "--help", "--help x y", "--gpus", "--gpus 1", "--gpus -1 x", "--gpus all x"),
        *("--for 30 x", "--share lots x", "--preemptible=1 x", "--no-wait --timeout 1s x"),
    ],
)
def test_what_is_unusual_or_mistaken_is_left_to_click(line):
    parts = split(line.split())
    assert parts is None or request_from_flags(parts[0]) is None


def test_a_run_with_usual_flags_loads_none_of_the_slow_modules(machine):
    machine.up()
    claim = machine.cli("reserve", "--for", "1h").stdout.strip()
    usual = "--gpus 2 --for 1h --project p --timeout 1m --visible-devices index"
    for flags in (usual, f"--claim {claim}"):
        done = machine.cli("run", *flags.split(), "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
        names = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "gpuledger.cli.run.wrapper" in names
        assert names.isdisjoint({"click", "msgspec", "http.client", "subprocess"})
    assert "could be minutes" in machine.cli("run", "--for", "30", "true", status=2).stderr
    assert len(machine.events("claim.reserved")) == 2


def test_nothing_before_the_fork_loads_the_slow_parts_of_the_standard_library():
    code = """if True:
        import sys
        before = set(sys.modules)
        import gpuledger.cli.entry, gpuledger.cli.run.quick, gpuledger.cli.run.wrapper
        print(*set(sys.modules) - before)
    """
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpuledger.cli.run.wrapper" in names
    assert {"re", "enum", "collections", "typing"}.isdisjoint(names)
