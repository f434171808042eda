"""Thousands of agents on long poll: how soon one hears of a change, and a restart under them all.

They are stand-ins in this one process. Each has its own token and connection, and sends what
a real agent with eight GPUs and no task does, as often and with the same timeouts.
"""

import argparse
import asyncio
import gc
import json
import random
import resource
import sys
import tempfile
from contextlib import suppress
from statistics import quantiles
from time import monotonic, time

import msgspec
import uvloop

from benchmarks.load import verdict
from gpuledger.agent import sync
from gpuledger.agent.service.client import REPORT_REPLY_SECONDS
from gpuledger.api.protocol import CLOCK_HEADER, NODE_HEADER, POLL_REPLY_SECONDS
from gpuledger.api.views.fleet import Polled
from gpuledger.server.http.connection_limits import ConnectionLimits
from harness.daemons import Service, cpu_seconds
from harness.postgres import running_cluster

NODE_TIMEOUT = 30  # the default


class Connection:
    """Just enough HTTP, so that the stand-ins leave the cores to the service."""

    def __init__(self, port, token, node=None):
        self._port, self._token, self._writer = port, token, None
        self._headers = f"\r\n{NODE_HEADER}: {node}" if node else ""

    async def call(self, method, path, body=b""):
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{method} {path} HTTP/1.1\r\nHost: ledger\r\nAuthorization: Bearer {self._token}"
        head += f"\r\n{CLOCK_HEADER}: {time():.3f}{self._headers}"
        self._writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        headers = await self._reader.readuntil(b"\r\n\r\n")
        length = int(headers.partition(b"Content-Length: ")[2].partition(b"\r")[0])
        reply = await self._reader.readexactly(length)
        if headers[9:10] != b"2":
            raise ConnectionError(reply)
        return reply

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


class Agent:
    def __init__(self, name, port, token):
        self.name, self.is_in_step, self.news = name, False, None
        self._connection = Connection(port, token, name)
        gpus = [{"uuid": f"GPU-{name}-{n}", "minor": n, "model": "H100"} for n in range(8)]
        report = {"inventory": {"gpus": gpus}, "enforcement": "cgroup-v2", "supervisor": name}
        figures = {"utilisation": 50, "memory_used_mib": 9, "power_watts": 90, "temperature_c": 40}
        readings = [{"uuid": gpu["uuid"], "age_seconds": 1, **figures} for gpu in gpus]
        self._report, self._readings = report, {"gpus": readings}

    async def run(self):
        while True:
            try:
                with suppress(OSError, EOFError):
                    pulse = await self._tell("report", self._report, REPORT_REPLY_SECONDS)
                    self.is_in_step = True
                    await self._follow(pulse)
            finally:
                self.is_in_step = False
                self._connection.close()
            await asyncio.sleep(sync.RETRY_SECONDS * random.uniform(0.2, 1))

    async def _follow(self, pulse):
        """As `ServiceSync._follow_claims` does."""
        poll, due = self._readings, monotonic() + sync.first_pause(pulse)
        while True:
            seconds = poll.get("wait", 0) + POLL_REPLY_SECONDS
            polled = await self._tell("poll", {"supervisor": self.name, **poll}, seconds)
            if polled.claims and self.news and not self.news.done():
                self.news.set_result(monotonic())
            if polled.changed:
                await asyncio.sleep(sync.GATHER_SECONDS)
            poll = {"after": polled.position}
            if not polled.changed or monotonic() >= due:
                poll, due = poll | self._readings, monotonic() + sync.heartbeat_pause(polled)
            poll["wait"] = max(0, due - monotonic())

    async def _tell(self, route, body, seconds):
        path = f"/v1/nodes/{self.name}/{route}"
        async with asyncio.timeout(seconds):
            reply = await self._connection.call("POST", path, msgspec.json.encode(body))
        polled = msgspec.json.decode(reply, type=Polled)
        self._report["seen"] = {"position": polled.position, "hash": polled.hash}
        return polled


async def all_in_step(agents):
    began = monotonic()
    while not all(agent.is_in_step for agent in agents):
        await asyncio.sleep(0.1)
    return monotonic() - began


async def delays(admin, agents, seconds):
    """From when a claim is due to be sent until its node's agent has it, at 50 a second."""

    async def one(agent, due):
        user = admin()
        agent.news = asyncio.get_running_loop().create_future()
        body = json.dumps({"gpus": 1, "node": agent.name, "duration": 3600}).encode()
        await user.call("POST", "/v1/claims", body)
        user.close()
        return (await agent.news - due) * 1000

    began, sent = monotonic(), []
    for number, agent in enumerate(random.Random(1).sample(agents, min(len(agents), 50 * seconds))):
        await asyncio.sleep((due := began + number / 50) - monotonic())
        sent.append(asyncio.create_task(one(agent, due)))
    return await asyncio.gather(*sent)


async def measure(service, count, seconds):
    port = int(service.url.rpartition(":")[2])
    names = [f"node-{number}" for number in range(count)]
    agents = [Agent(name, port, service.issue(name, "agent", node=name)) for name in names]
    running = [asyncio.create_task(agent.run()) for agent in agents]
    await all_in_step(agents)
    await asyncio.sleep(seconds / 3)
    began, used = monotonic(), cpu_seconds(service.process.pid)
    cuts = quantiles(await delays(lambda: Connection(port, service.token), agents, seconds), n=100)
    busy = (cpu_seconds(service.process.pid) - used) / (monotonic() - began)
    print(
        f"{count:,} agents: a change arrives in {cuts[49]:.1f} ms, at p99 {cuts[98]:.1f} ms:",
        verdict(cuts[98] <= 100),
    )
    print(f"meanwhile the service takes {busy:.0%} of a core")
    peak = service.peak_mib()

    await asyncio.to_thread(service.kill)
    await asyncio.to_thread(service.start)
    back = await all_in_step(agents)
    await asyncio.sleep(NODE_TIMEOUT + 5 - back)
    events = await asyncio.to_thread(lambda: [*service.admin.lines("/v1/audit/export", 2**23)])
    silent = sum(b"node.silent" in line for line in events)
    print(
        f"after kill -9, all are back {back:.1f} s after it is ready; {silent} silent:",
        verdict(not silent),
    )
    peak = max(peak, service.peak_mib()) * 2**20 / 1e6
    print(f"the service's peak is {peak:.0f} MB: {verdict(peak < 1000)}")
    for job in running:
        job.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=40)
    given = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    room = ConnectionLimits(most).max_connections
    if given.agents >= room:
        sys.exit(f"with a limit of {most:,} open files, the service takes under {room:,} agents")
    gc.disable()  # our own pauses are not the service's
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_cluster() as cluster,
        Service(scratch, cluster.create_database()) as service,
    ):
        uvloop.run(measure(service, given.agents, given.seconds))


if __name__ == "__main__":
    main()
