"""The units in deploy/, on a real systemd."""

import json
import subprocess

import pytest

from harness.waiting import until
from tests.support.machine import ALICE, Job
from tests.support.systemd_host import booted


@pytest.mark.needs("root", "v2", "systemd")
@pytest.mark.timeout(400)
def test_tasks_and_their_rules_survive_restarts_and_reloads(machine):
    with booted(machine) as host:

        def states():
            shown = host.run("gpuledger status --json", check=False)
            return shown and [gpu["state"] for gpu in json.loads(shown)["gpus"]]

        def log_in(*words):
            command = host.command(
                *words, "python3", "/opt/source/workload.py", user=ALICE, slice_="user.slice"
            )
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            return Job(subprocess.Popen(command, text=True, **pipes))

        host.run("systemctl start gpuledger user.slice")
        making = "gpuledger token create n1 --role agent --node n1"
        token = until(lambda: host.run(making, check=False), "the service", 120).strip()
        settings = f"GPULEDGER_TOKEN={token} GPULEDGER_NODE=n1"
        settings += " GPULEDGER_SIMULATE=4 GPULEDGER_FENCE=user.slice"
        host.run(f"mkdir /etc/gpuledger; printf '%s\\n' {settings} > /etc/gpuledger/agent.env")
        host.run("systemctl start gpuledger-agent")
        until(lambda: states() == ["free"] * 4, "the agent", 120)

        job, login = log_in("gpuledger", "run"), log_in()
        assert (job.open_minors(), login.open_minors()) == ([0], [])
        assert (
            host.run("systemctl show --value --property Delegate gpuledger-tasks.scope") == "yes\n"
        )
        assert job.claim in host.run(
            "ls /sys/fs/cgroup/gpuledger.slice/gpuledger-tasks.scope/claims"
        )

        for upset in (
            "restart gpuledger-agent gpuledger",
            "daemon-reload",
            "daemon-reexec",
            "kill --signal KILL gpuledger-agent",
            "stop gpuledger-agent",
            "start gpuledger-agent",
        ):
            until(lambda: host.run("echo up", check=False), "systemd")
            host.run(f"systemd-run --quiet --no-block sh -c 'systemctl {upset}; touch /run/done'")
            until(lambda: host.run("rm /run/done && echo done", check=False), upset, 60)
            assert (job.open_minors(), login.open_minors()) == ([0], []), upset

        until(lambda: states() == ["assigned", "free", "free", "free"], "the agent", 120)
        assert "incident" not in host.run(f"gpuledger show {job.claim}")
        assert "was denied 4 devices" in host.run("gpuledger doctor")
        assert (job.finish(7), login.finish()) == (7, 0)
        assert states() == ["free"] * 4
