"""Durable claims and releases on the Alibaba fleet, beside etcd and a bare aiohttp echo."""

import argparse
import tempfile
from statistics import median

from benchmarks.load import durable_load, load, running_echo, running_etcd, verdict
from harness import alibaba
from harness.daemons import Service
from harness.postgres import running_cluster

BATCH, BATCH_CONNECTIONS = 100, 4  # as many connections as one caller has slots


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as scratch,
        running_cluster() as cluster,
        Service(scratch, cluster.create_database()) as service,
        running_echo(scratch) as echo,
        running_etcd(scratch) as etcd,
    ):
        alibaba.register(service.admin)
        token, rounds = service.issue("benchmark"), []
        for number in range(given.rounds):
            found = {"echo": load(echo, token, 64, given.seconds)}
            for connections in (64, 1):
                keys = f"{number:02}{connections:02}"  # base64, and new to etcd
                found["etcd", connections] = load(
                    etcd, keys, connections, given.seconds, "etcd.lua"
                )
                found["ours", connections] = durable_load(
                    service, token, connections, given.seconds
                )
            keys, seconds = f"{number:02}99", given.seconds
            many = load(etcd, keys, BATCH_CONNECTIONS, seconds, "etcd_batches.lua")
            found["etcd batches"] = many._replace(rate=many.rate * BATCH)
            found["our batches"] = durable_load(
                service, token, BATCH_CONNECTIONS, seconds, "batches.lua", BATCH
            )
            rounds.append(found)

    def of(name, field="rate"):
        return median(getattr(found[name], field) for found in rounds)

    def ratio(ours, peer, field="rate"):
        each = sorted(getattr(r[ours], field) / getattr(r[peer], field) for r in rounds)
        return median(each), f"({each[0]:.2f} to {each[-1]:.2f})"

    ours = "ours", 64
    print(
        f"64 connections: gpuledger {of(ours):,.0f}/s (p99 {of(ours, 'p99_ms'):.1f} ms), "
        f"etcd {of(('etcd', 64)):,.0f}/s, echo {of('echo'):,.0f}/s"
    )
    times, spread = ratio(ours, ("etcd", 64))
    print(f"  {times:.2f}x etcd {spread}; the target of 1.25x is {verdict(times >= 1.25)}")
    print("  {:.2f}x the echo {}".format(*ratio(ours, "echo")))
    print(
        f"batches of {BATCH}: gpuledger {of('our batches'):,.0f}/s, "
        f"etcd {of('etcd batches'):,.0f}/s"
    )
    times, spread = ratio("our batches", ("etcd", 64))
    print(f"  {times:.2f}x etcd's single ones {spread}; the target of 3x is {verdict(times >= 3)}")
    print("  {:.2f}x etcd's batches {}".format(*ratio("our batches", "etcd batches")))
    times, spread = ratio(("ours", 1), ("etcd", 1), "p50_ms")
    print(
        f"one client, median: gpuledger {of(('ours', 1), 'p50_ms'):.2f} ms, etcd "
        f"{of(('etcd', 1), 'p50_ms'):.2f} ms: {times:.2f}x {spread}, {verdict(times <= 1)}"
    )


if __name__ == "__main__":
    main()
