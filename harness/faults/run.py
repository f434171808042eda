"""One run. The seed fixes the faults and the requests, though not how they interleave."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import NamedTuple

from gpuledger.client.errors import CallFailed
from harness.faults import callers, checker, harms
from harness.waiting import until

# Each has its weight, and how long it lasts. The long ones outlast the leader's hold on its lock.
ON_SERVICES = {
    "leader killed": (10, 0.3, harms.killed),
    "leader frozen": (5, 1, harms.frozen),
    "leader frozen until deposed": (1, 8, harms.frozen),
    "leader cut off": (5, 1, harms.cut_off),
    "leader cut off until deposed": (1, 8, harms.cut_off),
    "commit unanswered": (15, 0, harms.commit_unanswered),
}
ON_AGENTS = {
    "agent killed": (3, 0.5, harms.killed),
    "agent frozen": (2, 2, harms.frozen),
    "agent cut off": (2, 2, harms.cut_off),
    "agent cut off until silent": (0.3, 6, harms.cut_off),
}
ON_POSTGRES = {
    "Postgres killed": (4, 0.2, harms.postgres_killed),
    "Postgres frozen": (3, 1, harms.postgres_frozen),
    "Postgres frozen past every timeout": (0.3, 8, harms.postgres_frozen),
    "disk full": (3, 1.5, harms.disk_full),
}
EVERY = ON_SERVICES | ON_AGENTS | ON_POSTGRES
LAST_RELEASE_SECONDS = 75


class Outcome(NamedTuple):
    faults: Counter
    told: callers.Told
    events: int
    violations: list


def schedule(seed, count):
    weights = [weight for weight, _, _ in EVERY.values()]
    return random.Random(seed).choices(list(EVERY), weights, k=count)


def run(site, seed, faults):
    """Faults on the services, on the agents and on Postgres overlap, as three streams."""
    told, stopping, chance = callers.Told(), threading.Event(), random.Random(seed)
    tokens = [site.issue(f"user-{number}") for number in range(4)]
    with ThreadPoolExecutor(32) as pool:
        working = [
            *(
                pool.submit(callers.claim_over_rest, site, token, told, _from(chance), stopping)
                for token in tokens
            ),
            *(pool.submit(callers.read_from, each, told, stopping) for each in site.services),
            *(
                pool.submit(callers.run_tasks, agent, told, lasting, stopping)
                for agent in site.agents
                for lasting in (lambda: None, lambda each=_from(chance): each.uniform(0.5, 4))  # noqa: B008
            ),
        ]
        try:
            until(lambda: sum(bool(c["supervisor"]) for c in _held(site)) >= 2, "tasks", 60)
            streams = [
                pool.submit(_inflict, site, told, [f for f in faults if f in kinds], _from(chance))
                for kinds in (ON_SERVICES, ON_AGENTS, ON_POSTGRES)
            ]
            for stream in streams:
                stream.result()
            _revive([*site.services, *site.agents], told)
        finally:
            stopping.set()
        for job in working:
            job.result()
    with suppress(TimeoutError):  # a claim whose asker died with its agent takes a minute to end
        until(lambda: site.leader() and not _held(site), "the last release", LAST_RELEASE_SECONDS)
    export = list(site.admin.lines("/v1/audit/export", 2**23))
    return Outcome(Counter(faults), told, len(export), checker.violations(export, told))


def _inflict(site, told, faults, chance):
    for fault in faults:
        while _try(site, told, fault, chance):
            pass
        since = len(told.claims)
        until(lambda since=since: len(told.claims) > since + 8, f"work to go on after {fault}", 90)
        if fault not in ON_POSTGRES:  # each stream sees to its own, which the others never kill
            _revive(site.agents if fault in ON_AGENTS else site.services, told)


def _try(site, told, fault, chance):
    _, seconds, harm = EVERY[fault]
    if fault in ON_SERVICES:
        target = until(site.leader, "a leader", 90)
        reading = callers.reading_from(target, told)
    else:
        time.sleep(chance.uniform(0, 3))
        target = chance.choice(site.agents) if fault in ON_AGENTS else site
        reading = nullcontext(lambda: None)
    with reading as ask, harm(target) as has_missed:
        time.sleep(seconds * (chance.uniform(0.2, 1) if seconds < 5 else 1))
        ask()  # by now another may lead, and have told callers more
    return has_missed


def _revive(daemons, told):
    for daemon in daemons:
        if daemon.process.poll() is not None:
            told.surprises.append(f"died: {daemon.log.read_text()[-500:]}")
            daemon.start(wait=False)


def _held(site):
    while True:
        with suppress(CallFailed):
            return site.admin.get("/v1/assignments", dict)["claims"]


def _from(chance):
    return random.Random(chance.random())
