"""A service, agents and users as real processes, with a directory and a cgroup of their own."""

import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pytest

from gpuledger.agent.cgroups import choice, files
from gpuledger.agent.cgroups.cgroup import Cgroup
from gpuledger.agent.system.processes import Process
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from harness.accounts import as_user
from harness.daemons import GPULEDGER, Daemon, Service, clean_environment
from harness.waiting import until

ALICE, BOB = "daemon", "nobody"  # accounts that every Linux has
VERSIONS = [pytest.param(v, marks=pytest.mark.needs("root", v)) for v in ("v1", "v2")]
WORKLOAD = [sys.executable, "-S", str(Path(__file__).with_name("workload.py"))]


class Job:
    """`gpuledger run` around workload.py, which does as it is told on standard input."""

    def __init__(self, wrapper):
        self.wrapper = wrapper
        hello = json.loads(wrapper.stdout.readline() or pytest.fail(wrapper.stderr.read()))
        self.process = Process.find(hello["pid"])
        self.environment = hello["environment"]
        self.claim = self.environment.get("GPULEDGER_CLAIM")

    def ask(self, line):
        print(line, file=self.wrapper.stdin, flush=True)
        return json.loads(self.wrapper.stdout.readline())

    def open_minors(self, among=range(4)):
        """Those that the kernel lets it open. All the others must give EPERM."""
        results = {minor: self.ask(f"open /dev/gpuledger/nvidia{minor}") for minor in among}
        assert set(results.values()) <= {"ENXIO", "EPERM"}
        return [minor for minor, result in results.items() if result == "ENXIO"]

    def finish(self, status=0):
        _, self.stderr = self.wrapper.communicate(f"exit {status}\n", timeout=30)
        return self.wrapper.returncode


class Machine:
    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="gpuledger-"))  # short enough for a socket
        self.directory.chmod(0o755)
        self.socket = self.directory / "agent.sock"
        self.cgroup = f"gpuledger-test-{secrets.token_hex(4)}"
        self.root = choice.every_hierarchy(self.cgroup)
        self.environment = clean_environment(
            GPULEDGER_SOCKET=self.socket, GPULEDGER_DATA_DIR=self.directory / "service", TZ="UTC"
        )
        self.daemons, self._children, self._jobs = [], [], []
        return self

    def __exit__(self, *_):
        for daemon in self.daemons:
            daemon.kill()
        for job in self._jobs:
            job.process.send(signal.SIGKILL)
        for child in self._children:
            with child, suppress(BrokenPipeError):
                child.kill()
        until(self._remove_cgroups, "our cgroups to go")
        for daemon in self.daemons:
            logging.getLogger(__name__).warning(daemon.log.read_text())  # shown if a test fails
        shutil.rmtree(self.directory)

    def serve(self, database=None, *flags, verb="serve", **options):
        self.service = Service(self.directory / "service", database, *flags, verb=verb, **options)
        self.admin = self.service.admin
        self.daemons.append(self.service)
        return self.service.start()

    def up(self, *flags, database=None, **options):
        self.serve(database, *self.node_flags(*flags), verb="up", **options)
        until(lambda: "history\n" in self.service.log.read_text(), "the welcome")
        return self.service

    def start_agent(self, *flags, token=None, program=GPULEDGER, **environment):
        def in_step():
            Client(Endpoint(socket=str(self.socket))).get("/v1/nodes", dict)
            return "in step" in self.agent.log.read_text().rpartition("found the GPUs")[2]

        token = token or self.service.issue("agent-n1", "agent", node="n1")
        self.agent = Daemon(
            [*program, "agent", "--data-dir", self.directory / "node", *self.node_flags(*flags)],
            clean_environment(GPULEDGER_URL=self.service.url, GPULEDGER_TOKEN=token) | environment,
            self.directory / "agent.log",
            in_step,
        )
        self.daemons.append(self.agent)
        return self.agent.start()

    def node_flags(self, *flags):
        chosen = {"--inventory", "--simulate", "--sysfs"} & set(flags)
        gpus = [] if chosen or "real" in flags else ["--simulate", "4"]
        flags = [flag for flag in flags if flag != "real"]
        if "--docker-socket" not in flags:  # never this machine's own engine
            flags += ["--docker-socket", self.directory / "no-docker.sock"]
        return ["--node", "n1", "--socket", self.socket, "--cgroup", self.cgroup, *gpus, *flags]

    def spawn(self, *words, user=None, env=None, program=GPULEDGER, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        child = subprocess.Popen(
            [*as_user(user), *program, *map(str, words)],
            env=self.environment | (env or {}),
            **{"cwd": "/", "text": True, "start_new_session": True, **pipes, **options},
        )
        self._children.append(child)
        return child

    def cli(self, *words, status=0, input=None, **options):
        child = self.spawn(*words, **options)
        stdout, stderr = child.communicate(input, timeout=90)
        assert child.returncode == status, (stdout, stderr)
        assert "Traceback" not in str(stderr)
        return subprocess.CompletedProcess(words, status, stdout, stderr)

    def as_admin(self, *words, **options):
        settings = {"GPULEDGER_URL": self.service.url, "GPULEDGER_TOKEN": self.service.token}
        return self.cli(*words, env=settings, **options)

    def job(self, *flags, **options):
        self._jobs.append(Job(self.spawn("run", *flags, "--", *WORKLOAD, **options)))
        return self._jobs[-1]

    def claim(self, claim):
        return self.admin.get(f"/v1/claims/{claim}", dict)

    def released(self, claim):
        return until(
            lambda: (now := self.claim(claim))["state"] == "released" and now, "the release"
        )

    def end_of(self, claim):
        """When it is recorded to have ended, and if nobody saw that, when it last was seen."""
        found = self.released(claim)
        times = found["released_at"], found["last_seen_at"]
        return [time and datetime.fromisoformat(time) for time in times]

    def holding(self):
        return self.admin.get("/v1/assignments", dict)["claims"]

    def gpus(self):
        return self.admin.get("/v1/gpus", dict)["gpus"]

    def states(self):
        return [gpu["state"] for gpu in self.gpus()]

    def events(self, type_):
        events = self.admin.get("/v1/events?limit=10000", dict)["events"]
        return [event["data"] for event in events if event["type"] == type_]

    def claim_cgroups(self):
        return [
            path for directory in self.root.directories for path in Path(directory).glob("claim-*")
        ]

    def _remove_cgroups(self):
        if os.geteuid() == 0:
            self.root.kill()
            for process in self.root.members():
                process.send(signal.SIGKILL)
        # A container's runtime makes it in every hierarchy.
        mounts = set(files.mounts().values())
        return all(Cgroup("none", f"{mount}/{self.cgroup}").remove() for mount in mounts)
