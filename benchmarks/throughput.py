"""Durable claims and releases a second on the Alibaba fleet, beside a bare aiohttp echo."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from harness import alibaba
from harness.daemons import Daemon, Service
from harness.postgres import running_cluster
from harness.waiting import free_port

HERE = Path(__file__).parent
TARGET = 0.40


class Round(NamedTuple):
    requests: int
    rate: float
    p50_ms: float
    p99_ms: float


def load(url, token, connections, seconds):
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", HERE / "churn.lua", url]
    output = subprocess.check_output(command, env={**os.environ, "TOKEN": token}, text=True)
    requests, microseconds, errors, p50, p99 = map(int, output.partition("RESULT")[2].split())
    if errors:
        sys.exit(f"{errors} requests to {url} failed:\n{output}")
    return Round(requests, requests / microseconds * 1e6, p50 / 1000, p99 / 1000)


@contextmanager
def running_echo(scratch):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with Daemon(
        [sys.executable, HERE / "echo.py", port],
        None,
        Path(scratch, "echo.log"),
        lambda: Client(Endpoint(url)).call("POST", "/v1/claims", int, 1),
    ):
        yield url


def durable_load(service, token, connections, seconds):
    before = service.admin.get("/v1/audit/checkpoint", dict)["position"]
    result = load(service.url, token, connections, seconds)
    # This waits for the history tables, so that they are not made on the echo's time.
    written = service.admin.get("/v1/history?limit=1", dict)["position"] - before
    if written < result.requests:
        sys.exit(f"{result.requests} requests were answered, but only {written} events stored")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as scratch,
        running_cluster() as cluster,
        Service(scratch, cluster.create_database()) as service,
        running_echo(scratch) as echo_url,
    ):
        alibaba.register(service.admin)
        token = service.issue("benchmark")
        ratios = []
        for number in range(1, given.rounds + 1):
            echo = load(echo_url, token, given.connections, given.seconds)
            ours = durable_load(service, token, given.connections, given.seconds)
            ratios.append(ours.rate / echo.rate)
            print(
                f"round {number}: gpuledger {ours.rate:,.0f}/s (p50 {ours.p50_ms:.1f} ms, "
                f"p99 {ours.p99_ms:.1f} ms), echo {echo.rate:,.0f}/s, {ratios[-1]:.0%}"
            )
    verdict = "met" if median(ratios) >= TARGET else "MISSED"
    print(f"median {median(ratios):.0%} of the echo; the target of {TARGET:.0%} is {verdict}")


if __name__ == "__main__":
    main()
