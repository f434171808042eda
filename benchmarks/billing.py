"""Closing a month of a million events beside a plain `usage`, and what budgets add to a claim."""

import argparse
import asyncio
import tempfile
import threading
from datetime import timedelta
from itertools import cycle, islice
from statistics import median, quantiles
from time import perf_counter

from benchmarks import long_log
from benchmarks.load import durable_load, verdict
from harness import alibaba
from harness.daemons import Service, resident_mib
from harness.postgres import running_cluster


def timed(call, *arguments):
    began = perf_counter()
    call(*arguments)
    return perf_counter() - began


def closing(scratch, cluster, events, rounds):
    """A month closes once, so each round has a copy of the database."""
    long_log.STEP = timedelta(days=30) / events
    asyncio.run(long_log.grow(original := cluster.create_database("original"), events))
    cluster.sql(original, "VACUUM ANALYZE")
    found = []
    for number in range(rounds):
        cluster.sql(cluster.url("postgres"), f"CREATE DATABASE copy{number} TEMPLATE original")
        with Service(scratch, cluster.url(f"copy{number}")) as service:
            found.append(_one_close(service))
    usage, close, grown, slowest, claims = map(median, zip(*found, strict=True))
    print(
        f"{events:,} events: usage {usage:.2f} s, close {close:.2f} s: {close / usage:.2f}x, ",
        end="",
    )
    print(verdict(close <= 2 * usage))
    print(f"  the service grew by {grown:.1f} MiB")
    print(f"  {claims:.0f} claims were made meanwhile, the slowest in {slowest * 1000:.0f} ms")


def _one_close(service):
    admin, latencies, peak, is_over = service.admin, [], [0], threading.Event()
    admin.get("/v1/usage?month=2024-01", dict)  # into Postgres's cache
    usage = timed(admin.get, "/v1/usage?month=2024-01", dict)
    admin.call("POST", "/v1/prices", dict, {"model": "*", "amount": "2.50", "from": "2024-01-01"})
    admin.call("POST", "/v1/prices", dict, {"model": "*", "amount": "2.75", "from": "2024-01-16"})

    def claim_meanwhile():
        while not is_over.wait(0.02):
            latencies.append(timed(admin.call, "POST", "/v1/claims", dict, {"share": 0.01}))
            peak.append(resident_mib(service.process.pid))

    before = resident_mib(service.process.pid)
    (claiming := threading.Thread(target=claim_meanwhile)).start()
    close = timed(admin.call, "POST", "/v1/months/2024-01/close", dict, {})
    is_over.set()
    claiming.join()
    return usage, close, max(peak) - before, max(latencies), len(latencies)


def budgets(scratch, cluster, pairs):
    """One service, whose user has a budget in one round of each pair."""
    with Service(scratch, cluster.create_database()) as service:
        alibaba.register(service.admin)
        token, quota = service.issue("benchmark"), "/v1/quotas/user/benchmark"

        def rate(has_budget):
            if has_budget:
                service.admin.call("PUT", quota, dict, {"budget": 10**6})
            found = durable_load(service, token, 64, 1).rate
            if has_budget:
                service.admin.call("DELETE", quota, dict)
            return found

        added = []
        for order in islice(cycle([(False, True), (True, False)]), pairs):  # so that drift cancels
            rates = {has_budget: rate(has_budget) for has_budget in order}
            added.append(rates[False] / rates[True] - 1)
    lower, middle, upper = quantiles(added)
    print(f"a budget adds {middle:+.1%} to a claim and its release ", end="")
    print(f"(quartiles {lower:+.0%} and {upper:+.0%}): {verdict(middle < 0.05)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="*", default=[100_000, 1_000_000])
    given = parser.parse_args()
    for events in given.events:
        with tempfile.TemporaryDirectory() as scratch, running_cluster() as cluster:
            closing(scratch, cluster, events, 3)
    with tempfile.TemporaryDirectory() as scratch, running_cluster() as cluster:
        budgets(scratch, cluster, 100)


if __name__ == "__main__":
    main()
