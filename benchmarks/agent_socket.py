"""One login abuses an agent's socket while another uses `run`, beside a quiet agent. Needs root."""

import argparse
import asyncio
import multiprocessing
import pwd
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.load import verdict
from gpuledger.agent.cgroups import choice, files
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from harness import alibaba
from harness.daemons import GPULEDGER, Daemon, Service, clean_environment
from harness.logins import connect_as
from harness.postgres import running_cluster
from harness.waiting import until

ABUSER, USER = "nobody", "daemon"
MAX_MIB = 200
WORKERS = 2  # each has a limit on open files of its own

GET = b"GET %s HTTP/1.1\r\nHost: h\r\n\r\n"
BODY = b"POST /v1/claims HTTP/1.1\r\nHost: h\r\nContent-Length: 1048576\r\n\r\n" + bytes(10**6)
POLL = b"/v1/assignments?node=n1&wait=60&after=%d"


def loads(position):
    """For each: the logins that send it, the connections of each, and what is sent on each."""
    others = [ABUSER, "bin", "sys", "games"]
    return {
        "quiet": ([], 0, b""),
        "600 unread GET /v1/status": ([ABUSER], 600, GET % b"/v1/status"),
        "600 unfinished bodies": ([ABUSER], 600, BODY),
        "20,000 idle connections": ([ABUSER], 20_000, b""),
        "600 x 1,000 pipelined": ([ABUSER], 600, GET % b"/local/node" * 1000),
        "4 logins x 1,000 long polls": (others, 1000, GET % (POLL % position())),
    }


def abuse(logins, count, sent, path, has_sent, may_end):
    lines = []
    for login in logins:
        for _ in range(count):
            lines.append(line := connect_as(login, path))
            line.settimeout(0.05)
            with suppress(OSError):
                line.sendall(sent)
    has_sent.wait()
    may_end.wait()


@contextmanager
def abused(path, logins, count, sent):
    has_sent, may_end = multiprocessing.Barrier(WORKERS + 1), multiprocessing.Event()
    arguments = logins, count // WORKERS, sent, path, has_sent, may_end
    workers = [multiprocessing.Process(target=abuse, args=arguments) for _ in range(WORKERS)]
    try:
        for worker in workers:
            worker.start()
        has_sent.wait(90)
        yield
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


class Node:
    def __init__(self, stack, scratch, service):
        self.socket, cgroup = scratch / "sock", f"gpuledger-bench-{secrets.token_hex(4)}"
        self.root = choice.every_hierarchy(cgroup)
        token = service.issue("agent-n1", "agent", node="n1")
        flags = ["--node", "n1", "--simulate", "8", "--socket", self.socket, "--cgroup", cgroup]
        self.agent = Daemon(
            [*GPULEDGER, "agent", "--data-dir", scratch / "node", *flags],
            clean_environment(GPULEDGER_URL=service.url, GPULEDGER_TOKEN=token),
            scratch / "agent.log",
            lambda: "in step" in self.agent.log.read_text(),
        )
        stack.enter_context(self.agent)

    def start(self, *command, **options):
        account, may_read = pwd.getpwnam(USER), "+dac_read_search"  # a Python under root's home
        identity = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        caps = [f"--inh-caps={may_read}", f"--ambient-caps={may_read}"]
        words = ["setpriv", *identity, *caps, *GPULEDGER, "run", "--", *command]
        environment = clean_environment(GPULEDGER_SOCKET=self.socket)
        return subprocess.Popen(words, env=environment, cwd="/", **options)

    def run_ms(self):
        """None if it fails."""
        began = time.perf_counter()
        return None if self.start("true").wait() else (time.perf_counter() - began) * 1000

    def repair_seconds(self, pid):
        """From when a task is moved out of its cgroup until it is back. None if it never is."""
        place = Path(f"/proc/{pid}/cgroup")
        confined, began = place.read_text(), time.perf_counter()
        for directory in map(Path, self.root.directories):
            if any(directory.glob("claim-*")):
                files.write(directory / "cgroup.procs", str(pid))
        with suppress(TimeoutError):
            until(lambda: place.read_text() == confined, seconds=15)
            return time.perf_counter() - began
        return None


async def register(service, copies):
    async def put(name, node, copy):
        gpus = [{**gpu, "uuid": f"{gpu['uuid']}-{copy}"} for gpu in node["gpus"]]
        async with session.put(f"/v1/nodes/{name}-{copy}", json={**node, "gpus": gpus}):
            pass

    async with aiohttp.ClientSession(
        service.url, headers=service.admin.endpoint.headers, raise_for_status=True
    ) as session:
        for copy in range(copies):
            await asyncio.gather(*(put(*each, copy) for each in alibaba.nodes().items()))


def measure(service, node, pid, rounds):
    def position():
        return service.admin.get("/v1/audit/checkpoint", dict)["position"]

    quiet = None
    for name in loads(position):
        Path(f"/proc/{node.agent.process.pid}/clear_refs").write_text("5")  # a new peak
        with abused(node.socket, *loads(position)[name]):
            repair = node.repair_seconds(pid)
            times = [node.run_ms() for _ in range(rounds)]
        served, peak = [each for each in times if each], node.agent.peak_mib()
        ms = median(served) if served else float("inf")
        quiet = quiet or (peak, ms)
        is_met = peak < MAX_MIB and len(served) == rounds and repair is not None
        print(
            f"{name:28} agent {peak:4.0f} MiB ({peak / quiet[0]:.1f}x), "
            f"run {ms:5.0f} ms ({ms / quiet[1]:.1f}x), {len(served)}/{rounds} served, "
            f"repair {'never' if repair is None else f'{repair:.1f} s'}: {verdict(is_met)}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=1, help="of Alibaba's fleet")
    parser.add_argument("--rounds", type=int, default=9, help="of `run`, under each load")
    given = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch.chmod(0o755)
        database = stack.enter_context(running_cluster()).create_database()
        service = stack.enter_context(Service(scratch / "service", database))
        asyncio.run(register(service, given.copies))
        node = Node(stack, scratch, service)
        size = sum(map(len, Client(Endpoint(socket=str(node.socket))).lines("/v1/status", 2**16)))
        print(f"/v1/status is {size / 2**20:.1f} MiB", flush=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with node.start("sh", "-c", "echo $$; exec cat", **pipes) as task:
            measure(service, node, int(task.stdout.readline()), given.rounds)


if __name__ == "__main__":
    main()
