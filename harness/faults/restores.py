"""Backups that are put back after work has gone on: a waiter has started, and a token is gone."""

import secrets
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from gpuledger.client.errors import CallFailed, Refused
from harness import postgres
from harness.daemons import GPULEDGER, clean_environment
from harness.faults import callers, harms
from harness.faults.told import Restore
from harness.waiting import until

CROWD = 4  # tasks, which is more than a node has room for
WAITER_SECONDS = 15
UNDER_FAULTS_SECONDS = 60  # which is how long an unused reservation lasts


class Export:
    """gpuledger's own backup, imported while the services are stopped."""

    def __init__(self, site):
        self._site, self._lines = site, site.export()
        self.position = len(self._lines)

    def put_back(self):
        """Returns the lines that are lost."""
        site, name = self._site, self._site.database_name
        with site.services_turn, harms.down(*site.services):
            lost = _client("psql", site, "-XAtq", "-c", _lines_after(self.position))
            site.cluster.sql(site.cluster.url("postgres"), f"DROP DATABASE {name} WITH (FORCE)")
            site.cluster.create_database(name)
            _run([*GPULEDGER, "audit", "import", "-", "--database", site.database], self._lines)
        return lost.splitlines()


class Dump:
    """Postgres's own, put back in one transaction under the running services."""

    def __init__(self, site):
        self._site, self._script = site, _client("pg_dump", site, "--clean")
        rows = self._script.partition(b"\nCOPY public.events ")[2].partition(b"\n\\.\n")[0]
        self.position = rows.count(b"\n")

    def put_back(self):
        steps = ["-c", "LOCK events", "-c", _lines_after(self.position), "-f", "-"]
        flags = ["-XAtq", "-v", "ON_ERROR_STOP=1", "--single-transaction", *steps]
        while True:
            try:
                output = _client("psql", self._site, *flags, given=[self._script])
                return [line for line in output.splitlines() if line.startswith(b"{")]
            except RuntimeError as error:
                if "deadlock" not in str(error):  # with the service, which writes its history
                    raise


@contextmanager
def restored(kind, scene):
    """It has missed its mark unless a claim waits in the backup, and runs when that is put back."""
    site, told, chance, agent = scene
    token = f"revoked-{secrets.token_hex(4)}"
    secret = site.issue(token)
    is_backed_up, is_over, running = threading.Event(), threading.Event(), set()

    def hold(claim):
        if is_backed_up.is_set():
            running.add(claim)
            is_over.wait()
        is_backed_up.wait()  # the first to start then make room for the waiters

    def waiting():
        return {
            claim["id"]
            for claim in site.insist("GET", f"/v1/queue?node={agent.node}")["claims"]
            if claim["transient"]
        }

    with ThreadPoolExecutor(CROWD) as pool:
        crowd = [
            pool.submit(callers.run_tasks, agent, told, hold, is_over, callers.LIMITED)
            for _ in range(CROWD)
        ]
        try:
            until(lambda: time.sleep(0.1) or len(waiting()) > 1, "claims to wait", 120)
            waiters, backup = waiting(), kind(site)
            waiters &= waiting()
            with suppress(Refused):  # a repeat finds it gone, and the checker sees that it is
                site.insist("DELETE", f"/v1/tokens/{token}")
            is_backed_up.set()
            with suppress(TimeoutError):
                until(lambda: waiters & running, "a waiter to start", WAITER_SECONDS)
            has_missed = not waiters & running
            time.sleep(chance.uniform(0, 1))
            began, lost = time.time(), backup.put_back()
            told.restores.append(
                restore := Restore(backup.position, lost, began, time.time(), token)
            )
            time.sleep(chance.uniform(0, 2))  # some end before their agent has reported them
        finally:
            is_backed_up.set()
            is_over.set()
    for each in crowd:
        each.result()
    tasks_start = partial(scene.await_tasks, len(site.agents), "after a restore", restore.ended)
    try:
        tasks_start(seconds=UNDER_FAULTS_SECONDS)
    except TimeoutError:
        # Reservations in the backup, whose `run` has gone since, can fill a node until they expire.
        # Nothing expires until a leader has lasted a node timeout, so the services get some peace.
        with site.services_turn:
            tasks_start()
    told.revoked[token] = until(lambda: _status_for(site, secret), "an answer to a token", 120)
    yield has_missed


def _status_for(site, secret):
    try:
        Client(Endpoint(site.urls, secret), 3).get("/v1/nodes", dict)
    except CallFailed as error:
        return None if error.is_passing else error.status
    return 200


def _lines_after(position):
    line = "json_build_object('hash', encode(hash, 'hex'), 'event', body)"
    return f"SELECT {line} FROM events WHERE position > {position} ORDER BY position"


def _client(program, site, *flags, given=()):
    return _run([postgres.programs() / program, *flags, site.database], given)


def _run(command, given):
    done = subprocess.run(
        command, input=b"".join(given), capture_output=True, env=clean_environment()
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed: {done.stderr.decode()}")
    return done.stdout
