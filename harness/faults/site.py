"""A small site: Postgres, two services and two agents, with a wire between each pair."""

import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpuledger.agent.cgroups import choice
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from harness.daemons import GPULEDGER, Daemon, Service, clean_environment
from harness.postgres import running_cluster
from harness.waiting import until
from harness.wire import Wire

DISK_MIB = 768


class Site:
    def __init__(self, stack, scratch, program):
        self.scratch, self.disk = scratch, scratch / "disk"
        self.disk.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "faults", self.disk], check=True
        )
        stack.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        (self.disk / "postgres").mkdir()
        # Small segments, so that a full disk soon reaches the write-ahead log too.
        self.cluster = stack.enter_context(
            running_cluster(self.disk / "postgres", options=["--wal-segsize=1"])
        )
        database, self.token = self.cluster.create_database(), secrets.token_hex(16)
        self.services = [self._service(stack, name, database, program) for name in "ab"]
        self.urls = ",".join(service.url for service in self.services)
        self.admin = Client(Endpoint(self.urls, self.token), 30)
        until(self.leader, "a leader", 90)
        self.agents = [self._agent(stack, name) for name in ("n1", "n2")]
        for agent in self.agents:
            agent.wait_until_ready()
        cards = [{"uuid": f"GPU-bare-{minor}", "minor": minor} for minor in range(4)]
        self.admin.call("PUT", "/v1/nodes/bare", dict, {"gpus": cards})

    def leader(self):
        return next((service for service in self.services if service.leads()), None)

    def issue(self, name, role="user", **more):
        body = {"name": name, "role": role, **more}
        return self.admin.call("POST", "/v1/tokens", dict, body)["token"]

    def _service(self, stack, name, database, program):
        wire = stack.enter_context(Wire(self.cluster.port))
        wired = database.replace(f":{self.cluster.port}/", f":{wire.port}/")
        service = Service(
            self.scratch / name, wired, "--node-timeout", "4s", program=program, token=self.token
        )
        service.wires = [wire]
        stack.callback(service.kill)
        return service.start(wait=False)

    def _agent(self, stack, name):
        wires = [stack.enter_context(Wire(int(s.url.rpartition(":")[2]))) for s in self.services]
        cgroup, socket = f"gpuledger-faults-{secrets.token_hex(4)}", self.scratch / f"{name}.sock"
        settings = {
            "URL": ",".join(f"http://127.0.0.1:{wire.port}" for wire in wires),
            "TOKEN": self.issue(f"agent-{name}", "agent", node=name),
            "DATA_DIR": self.disk / name,
            "DOCKER_SOCKET": self.scratch / "no-docker.sock",
            "NODE": name,
            "SIMULATE": 4,
            "SOCKET": socket,
            "CGROUP": cgroup,
        }
        agent = Daemon(
            [*GPULEDGER, "agent"],
            clean_environment(**{f"GPULEDGER_{key}": value for key, value in settings.items()}),
            self.scratch / f"{name}.log",
            lambda: "in step" in agent.log.read_text(),
        )
        agent.wires, agent.socket = wires, socket
        stack.callback(_remove_cgroups, choice.every_hierarchy(cgroup))
        stack.callback(agent.kill)
        return agent.start(wait=False)


@contextmanager
def running_site(program=GPULEDGER):
    with tempfile.TemporaryDirectory(prefix="gpuledger-") as scratch, ExitStack() as stack:
        Path(scratch).chmod(0o755)
        yield Site(stack, Path(scratch), program)


def _remove_cgroups(root):
    for process in root.members():
        process.send(signal.SIGKILL)
    until(root.remove, "our cgroups to go")
