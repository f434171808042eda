"""What callers were told, against the exported log. It uses none of the product's code."""

import hashlib
import json
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise


def violations(export, told):
    events, hashes, previous = [None], [None], bytes(32)
    for line in export:
        row = json.loads(line)
        previous = hashlib.sha256(previous + row["event"].encode()).digest()
        events.append(json.loads(row["event"]))
        hashes.append(previous.hex())
        if (row["hash"], events[-1]["position"]) != (hashes[-1], len(events) - 1):
            return [f"broken: the chain, at {len(events) - 1}"]
    grants, releases = (
        {event["data"]["claim"]: event for event in events[1:] if event["type"] == type_}
        for type_ in ("claim.reserved", "claim.released")
    )
    return [
        *told.surprises,
        *_in_the_log(events[1:]),
        *_of_claims(told.claims, events, grants),
        *_of_reads(told.reads, hashes),
        *_of_tasks(told.tasks, grants, releases),
    ]


def _in_the_log(events):
    held, taken, by_key = {}, Counter(), {}
    for event in events:
        data = event["data"]
        if data.get("key") and by_key.setdefault(data["key"], data["claim"]) != data["claim"]:
            yield f"twice: the key {data['key']} made two claims"
        if event["type"] == "claim.reserved":
            held[data["claim"]] = Counter(
                {g["uuid"]: data.get("share_milli", 1000) for g in data["gpus"]}
            )
            taken += held[data["claim"]]
            if max(taken.values(), default=0) > 1000:
                yield f"twice: a GPU has two holders at {event['position']}"
        elif event["type"] == "claim.released":
            taken -= held.pop(data["claim"])
    yield from (f"leaked: claim {claim} was never released" for claim in held)


def _of_claims(claims, events, grants):
    by_key = {}
    for key, claim in claims:
        if by_key.setdefault(key, claim["id"]) != claim["id"]:
            yield f"twice: the key {key} was answered with two claims"
        event = events[claim["position"]] if claim["position"] < len(events) else None
        kind = event and event["type"].removeprefix("claim.")
        state = {"cancelled": "released", "promoted": "queued"}.get(kind, kind)
        if (event and event["data"].get("claim"), state) != (claim["id"], claim["state"]):
            yield f"lost: claim {claim['id']} was {claim['state']} at {claim['position']}"
        elif claim["gpus"] and _uuids(claim) != _uuids(grants[claim["id"]]["data"]):
            yield f"lost: claim {claim['id']} was told of other GPUs"


def _of_reads(reads, hashes):
    for known, shown in reads:
        if hashes[shown["position"] : shown["position"] + 1] != [shown["hash"]]:
            yield f"lost: a read showed {shown['position']}:{shown['hash']}"
        if shown["position"] < known:
            yield f"stale: a read showed {shown['position']}, after {known} was acknowledged"


def _of_tasks(tasks, grants, releases):
    on_gpu = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task["began"]):
        on_gpu[task["gpu"]].append(task)
        if task["status"] != 7:
            yield f"killed: the task of claim {task['claim']} ended with {task['status']}"
        grant, release = grants.get(task["claim"]), releases.get(task["claim"])
        if not grant or _uuids(grant["data"]) != [task["gpu"]]:
            yield f"lost: the task of claim {task['claim']} ran on {task['gpu']}"
        elif task["began"] < _time(grant) or (release and _time(release) < task["ended"]):
            yield f"unheld: the task of claim {task['claim']} ran while its GPU was on offer"
    for earlier, later in (pair for here in on_gpu.values() for pair in pairwise(here)):
        if later["began"] < earlier["ended"]:
            yield f"twice: claims {earlier['claim']} and {later['claim']} ran on one GPU at once"


def _uuids(claim):
    return [gpu["uuid"] for gpu in claim["gpus"]]


def _time(event):
    return datetime.fromisoformat(event["time"]).timestamp()
