"""The tutorial of two nodes, typed as written into two machines that each run a real systemd.

Its blocks are read as in test_tutorials.py. Each mark starts with the machine, or with `on both`:

    keeps running   it has a terminal of its own, where it must print only its lines
    ends it         that terminal's command runs until this block, and no longer
    fails           exactly one of its commands must fail

`gpl_…` stands for the secret in the line that `node invite` printed.
"""

import re
from contextlib import ExitStack

import pytest

from harness import release
from tests.support import fresh_hosts as fresh
from tests.support.systemd_host import CHECKOUT
from tests.support.tutorials import COUNT_FAILURES, DOCS, check_step, shows, steps_of, type_into

pytestmark = [pytest.mark.needs("root", "v2", "systemd", "ip"), pytest.mark.timeout(900)]

STEPS = steps_of((DOCS / "tutorials/two-nodes.md").read_text())
INSTALL = STEPS[0][1]
UPGRADE = next(commands for _, commands, _ in STEPS if "install --upgrade " in commands)


@pytest.fixture
def hosts():
    with fresh.fresh_hosts(*fresh.ADDRESSES) as made:
        yield dict(zip(fresh.ADDRESSES, made, strict=True))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return fresh.build_wheel(CHECKOUT, tmp_path_factory.mktemp("wheel"))


def follow(hosts, steps):
    with ExitStack() as stack:
        shells = {name: stack.enter_context(fresh.started(hosts[name], "bash")) for name in hosts}
        for shell in shells.values():
            type_into(shell, f"cd; {COUNT_FAILURES}")
        printed = ""
        for mark, commands, expected in steps:
            where, _, how = mark.removeprefix("on ").partition(", ")
            assert how in ("", "keeps running", "ends it", "fails")
            if "gpl_…" in commands:
                line = re.search(r"^echo (gpl_\S+).*", printed, re.M)
                commands = commands.replace("gpl_…", line[1])
                assert commands.startswith(line[0])
            if how == "keeps running":
                script, lines = f"exec 2>&1; {commands}", expected
                terminal = stack.enter_context(fresh.started(hosts[where], "sh", "-c", script))
                assert any(shows(line, lines) for line in terminal.stdout)
                continue
            if how == "ends it":
                assert terminal.poll() is None
            for name in hosts if where == "both" else [where]:
                printed = check_step(shells[name], commands, expected, fails=how == "fails")
            if how == "ends it":
                tries = [line for line in terminal.stdout if "nvidia" in line]
                assert {shows(line, lines) for line in tries} == {True}


def test_the_tutorial_works_as_written_once_the_program_is_there(hosts):
    without_pip = [(m, re.sub(r".*/pip .*\n", "", commands), e) for m, commands, e in STEPS[1:]]
    follow(hosts, without_pip)


@pytest.mark.slow
def test_the_tutorial_leads_from_a_wheel_to_an_enforced_task_on_the_second_node(hosts, wheel):
    for host in hosts.values():
        fresh.with_only_a_wheel(host, wheel)
    follow(hosts, STEPS)


def set_up_as_the_release_said(service, node, deploy):
    for host, unit in ((service, "gpuledger.service"), (node, "gpuledger-agent.service")):
        fresh.as_alice(host, INSTALL)
        host.run(f"mkdir /etc/gpuledger; cat > /etc/systemd/system/{unit}", input=deploy(unit))
    service.run("echo GPULEDGER_LISTEN=0.0.0.0:7420 > /etc/gpuledger/service.env")
    service.run("systemctl enable --now gpuledger")
    making = "gpuledger token create gpu-02 --role agent --node gpu-02"
    token = service.run(f"until {making}; do sleep 0.2; done").strip()
    settings = f"GPULEDGER_TOKEN={token}\nGPULEDGER_URL=http://gpu-01:7420\nGPULEDGER_SIMULATE=4\n"
    node.run("umask 077; cat > /etc/gpuledger/agent.env", input=settings)
    node.run("systemctl enable --now gpuledger-agent")
    node.run("until gpuledger status | grep -q '4 free'; do sleep 0.2; done")


@pytest.mark.slow
def test_its_upgrade_takes_over_from_the_release_while_a_task_runs(hosts, wheel, tmp_path):
    if reason := release.why_absent():
        pytest.skip(reason)
    release.unpack(tmp_path)
    released = fresh.build_wheel(tmp_path, tmp_path / "dist")
    service, node = hosts.values()
    for host in hosts.values():
        fresh.with_only_a_wheel(host, released)
    set_up_as_the_release_said(service, node, lambda unit: (tmp_path / "deploy" / unit).read_text())
    assert "invite" not in node.run("gpuledger node --help")

    with fresh.task_on(node) as task:
        task.ask("hammer /dev/gpuledger/nvidia0 /dev/gpuledger/nvidia3")
        log_before = service.run("gpuledger audit export")
        for host in hosts.values():
            (host.root / "home/alice" / released.name).unlink()
            (host.root / "home/alice" / wheel.name).write_bytes(wheel.read_bytes())
            assert "is running" in fresh.as_alice(host, UPGRADE)

        assert list(task.ask("hammered").values()) == [["ENXIO"], ["EPERM"]]
        assert task.open_minors() == [0]
        assert fresh.read(node, "status")["gpus"][0]["state"] == "assigned"
        assert task.finish(5) == 5

    assert service.run("gpuledger audit export").startswith(log_before)
    assert "exit status 5" in service.run(f"gpuledger show {task.claim}")
    assert "GPULEDGER" not in node.run("cat /etc/gpuledger/agent.env")
    checks = {each["check"]: each for each in fresh.read(node, "doctor")["checks"]}
    assert checks["isolation"]["result"] == "ok"
    assert "in the clear: they are sent to http://gpu-01:7420" in checks["tokens"]["detail"]
    assert "in the clear" in node.run("journalctl -u gpuledger-agent")

    # The release had no jobs, so a job gets an upgrade of its own, which replaces every file.
    fresh.as_alice(node, "sudo gpuledger install agent --jobs")
    fresh.submit_gated(node, "exit 3")
    fresh.as_alice(node, UPGRADE.replace("--upgrade", "--force-reinstall --no-deps"))
    assert fresh.finish_gated(node) == (1, 3)
