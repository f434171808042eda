"""What a scrape or a dashboard costs claims, on the Alibaba fleet with most of its GPUs held.

Each watcher asks again as soon as it is answered, which is far harder than any real one does.
"""

import argparse
import random
import tempfile
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from time import perf_counter, sleep
from urllib.request import Request, urlopen

from benchmarks.bench_ledger import BenchLedger
from benchmarks.load import durable_load
from gpuledger.api.requests.claims import ClaimRequest
from gpuledger.core.log.events import ClaimReleased
from gpuledger.server.http.pacing import QUIET_AFTER_SECONDS
from gpuledger.server.metrics.meters import Meters
from harness import alibaba
from harness.daemons import Service
from harness.postgres import running_cluster

WATCHED = ("/metrics", "/", "/timeline")
HELD_GPUS = 4500
CONNECTIONS = (1, 64)


def fill(service):
    chance, held = random.Random(1), 0
    while held < HELD_GPUS:
        gpus = chance.choice((1, 1, 2, 4))
        request = {"gpus": gpus, "duration": 86400, "owner": f"user-{chance.randrange(100)}"}
        service.admin.call("POST", "/v1/claims", dict, request)
        held += gpus


def send_readings(service):
    """They count for a minute."""
    figures = {"utilisation": 87, "memory_used_mib": 9000, "power_watts": 250, "temperature_c": 66}
    for name, node in alibaba.nodes().items():
        gpus = [{"uuid": gpu["uuid"], "age_seconds": 0, **figures} for gpu in node["gpus"]]
        service.admin.call("POST", f"/v1/nodes/{name}/heartbeat", dict, {"gpus": gpus})


def fetch(service, path):
    """Seconds."""
    headers = {"Authorization": f"Bearer {service.token}", "Accept-Encoding": "gzip"}
    began = perf_counter()
    with urlopen(Request(service.url + path, headers=headers)) as response:
        response.read()
    return perf_counter() - began


@contextmanager
def watching(service, path):
    done = threading.Event()

    def watch():
        while path and not done.is_set():
            fetch(service, path)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
            watcher.result()


def counting_seconds():
    """What the writer spends on metrics for one event, if it has a commit to itself."""
    meters, claim = Meters(), BenchLedger().offer(ClaimRequest(gpus=1))
    fact = ClaimReleased(claim.id, "requested")
    timer = timeit.Timer(lambda: (meters.applied(fact, claim), meters.committed(1, 0.001)))
    return min(timer.repeat(5, 10_000)) / 10_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    rounds = {(path, n): [] for path in (None, *WATCHED) for n in CONNECTIONS}
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_cluster() as cluster,
        Service(scratch, cluster.create_database(), "--node-timeout", "1h") as service,
    ):
        alibaba.register(service.admin)
        fill(service)
        token = service.issue("benchmark")
        send_readings(service)
        fetch(service, WATCHED[0])  # it sees that the log has grown, so readers rest for a while
        sleep(QUIET_AFTER_SECONDS)
        alone = {path: median(fetch(service, path) for _ in range(5)) for path in WATCHED}
        for _ in range(given.rounds):
            send_readings(service)
            for (path, connections), results in rounds.items():
                with watching(service, path):
                    results.append(durable_load(service, token, connections, given.seconds))

    def figure(path, connections, name):
        return median(getattr(result, name) for result in rounds[path, connections])

    p99, rate = figure(None, 1, "p99_ms"), figure(None, 64, "rate")
    print(f"unwatched: one client's p99 is {p99:.1f} ms, and 64 clients make {rate:,.0f}/s")
    for path in WATCHED:
        took_ms, watched_p99 = alone[path] * 1e3, figure(path, 1, "p99_ms")
        print(
            f"{path} takes {took_ms:.0f} ms. Meanwhile one client's p99 is {watched_p99:.1f} ms, "
            f"{watched_p99 / took_ms:.0%} of that, and 64 clients keep "
            f"{figure(path, 64, 'rate') / rate:.0%} of their rate"
        )
    counting, request = counting_seconds(), 1 / figure(None, 1, "rate")
    print(f"counting takes {counting * 1e6:.1f} us, {counting / request:.1%} of a lone request")


if __name__ == "__main__":
    main()
