"""Every route, with every role."""

import secrets

from gpuledger.server.dashboard.actions import ACTIONS
from gpuledger.server.routes import ALL
from tests.support.ledger import cards, job_request
from tests.support.visits import known_person

ADMIN, NODE = {"admin"}, {"admin", "its agent"}
CONTROL, RAW = NODE | {"owner"}, {"admin", "auditor"}
EVERYONE = CONTROL | {"stranger", "auditor", "another agent"}
OWNERS = {"admin", "owner"}
NAMES = {"name": "n1", "target": "n1", "task": "t", "scope": "user", "month": "2026-02"}
PEOPLE = OWNERS | {"stranger", "auditor"}
INVENTORY = {"gpus": cards("GPU-n1-0")}

# The claim is the owner's, on the node n1. What removes things comes last.
TABLE = {
    "POST /v1/claims": (CONTROL | {"stranger"}, {"gpus": 0, "node": "n1"}),
    "POST /v1/claims/batch": (EVERYONE, {}),  # each item is checked: see test_batches.py
    "POST /v1/claims/{id}/assign": (CONTROL, None),
    "POST /v1/claims/{id}/extend": (CONTROL, {"duration": 1}),
    "POST /v1/claims/{id}/release": (CONTROL, None),
    "POST /v1/claims/{id}/lift": (ADMIN, {"reason": "r"}),
    "POST /v1/claims/{id}/commands": (NODE, {"program": "p", "exit_status": 0}),
    "POST /v1/claims/{id}/containers": (NODE, {"id": "c", "image": "i", "enforcement": "none"}),
    "POST /v1/claims/{id}/incidents": (NODE, {"kind": "overrun", "detail": "d"}),
    "POST /v1/claims/{id}/rendezvous": (NODE, {"host": "h", "port": 1}),
    "POST /v1/jobs": (OWNERS | {"stranger"}, None),
    "POST /v1/jobs/{id}/cancel": (OWNERS, {}),
    "POST /v1/jobs/{id}/retry": (OWNERS, {"members": []}),
    "POST /v1/tasks/{task}/release": (OWNERS, None),
    "POST /v1/audit/acknowledge": (ADMIN, {"reason": "r"}),
    "POST /v1/clock/set-back": (ADMIN, {"reason": "r"}),
    **dict.fromkeys(
        [
            *(f"GET /v1/claims/{{id}}{part}" for part in ("", "/steps", "/why")),
            *(f"GET /v1/{name}" for name in ("tasks/{task}", "queue", "quotas", "projects")),
            *(f"GET /v1/{name}" for name in ("nodes", "nodes/{name}", "gpus", "assignments")),
            *(f"GET /v1/{name}" for name in ("status", "who", "history", "usage", "clock")),
            *("GET /v1/audit/checkpoint", "GET /monitor/statistics"),
            *(f"GET /v1/{name}" for name in ("caller", "jobs", "jobs/{name}", "jobs/{id}/members")),
            *(f"GET /v1/{name}" for name in ("standing", "prices", "months", "months/{month}")),
            "GET /v1/months/{month}/holdings",
            *("GET /v1/service", "GET /metrics", "GET /metrics/snapshot"),
        ],
        (EVERYONE, None),
    ),
    "GET /v1/events": (RAW, None),
    "GET /v1/audit/export": (RAW, None),
    "PUT /v1/nodes/{name}": (NODE, INVENTORY),
    "POST /v1/nodes/{name}/heartbeat": (NODE, None),
    "POST /v1/nodes/{name}/poll": (NODE, None),
    "POST /v1/cordons/{target}": (ADMIN, {"reason": "r"}),
    "POST /v1/cordons/{target}/lift": (ADMIN, None),
    "PUT /v1/quotas/{scope}/{name}": (ADMIN, {"gpus": 1}),
    "DELETE /v1/quotas/{scope}/{name}": (ADMIN, None),
    "POST /v1/projects/{name}/members": (ADMIN, {"add": ["a"]}),
    "DELETE /v1/projects/{name}/members": (ADMIN, None),
    "PUT /v1/projects": (ADMIN, {"rule": "optional"}),
    "PUT /v1/users/{name}/project": (ADMIN, {"project": "p"}),
    "POST /v1/prices": (ADMIN, {"model": "a100", "amount": "1"}),
    "PUT /v1/months": (ADMIN, {"tz": "Asia/Tokyo"}),
    "POST /v1/months/{month}/adjustments": (ADMIN, {"owner": "o", "credit": "1", "reason": "r"}),
    "POST /v1/months/{month}/waivers": (ADMIN, {"reason": "r"}),
    "POST /v1/months/{month}/close": (ADMIN, {}),
    "POST /v1/sign-in-links": (PEOPLE, None),
    "POST /v1/sessions": (PEOPLE, None),
    "GET /v1/sessions": (PEOPLE, None),
    "DELETE /v1/sessions/{id}": (OWNERS, None),
    "DELETE /v1/identities/{name}": (ADMIN, None),
    "POST /actions/extend": (OWNERS, {"duration": "1d"}),
    "POST /actions/release": (OWNERS, {}),
    "POST /actions/cancel": (OWNERS, {}),
    "POST /actions/end": (ADMIN, {"reason": "r"}),
    **{
        f"POST /actions/{action}": (ADMIN, {"target": "n1", "reason": "r"})
        for action in ("cordon", "drain", "uncordon", "acknowledge")
    },
    "POST /v1/nodes/{name}/invitation": (ADMIN, {}),
    "POST /v1/nodes/{name}/join": (set(), None),  # it takes an invitation
    "POST /v1/tokens": (ADMIN, {"name": "n1", "role": "user"}),
    "GET /v1/tokens": (ADMIN, None),
    "DELETE /v1/tokens/{name}": (ADMIN, None),
    "POST /v1/nodes/{name}/report": (NODE, {"inventory": INVENTORY, "enforcement": "none"}),
    "PUT /v1/nodes/{name}/jobs": (NODE, {"jobs": []}),
    "DELETE /v1/nodes/{name}": (ADMIN, None),
}


def test_the_table_has_every_route():
    assert TABLE.keys() == {f"{route.method} {route.path}" for route in [*ALL, *ACTIONS]}


async def test_each_role_may_do_its_own_part_and_a_refusal_stores_nothing(quick_api):
    api = quick_api
    roles = {"owner": "user", "stranger": "user", "auditor": "auditor", "admin": "admin"}
    tokens = {who: await api.token(f"the {who}", role) for who, role in roles.items()}
    for who, node in (("its agent", "n1"), ("another agent", "n2")):
        tokens[who] = await api.token(who, "agent", node=node)
    tokens["its agent"] = await api.token("its agent", "agent", node="n1", trusted=True)
    report = {"inventory": INVENTORY, "enforcement": "none", "takes_jobs": True}
    await api.ok("POST", "/v1/nodes/n1/report", report, tokens["its agent"])
    job = await api.ok("POST", "/v1/jobs", job_request("0" * 16, task="n1"), tokens["owner"])
    for request, (allowed, body) in TABLE.items():
        method, path = request.split()
        for who, token in tokens.items():
            subject = job
            if path.startswith("/v1/claims/") or path.endswith(("release", "extend", "end")):
                subject = await api.claim(tokens["owner"], gpus=0, task="t", node="n1")
            if path.startswith(("/v1/sessions/", "/v1/identities/")):
                subject = {"id": secrets.token_hex(32)}
                known_person(api, "the owner" if "{id}" in path else NAMES["name"], subject["id"])
            if path.startswith("/actions/"):
                body = {"target": subject["id"], **TABLE[request][1]}
            filled = path.format(id=subject["id"], **NAMES)
            if request == "POST /v1/jobs":
                body = job_request(secrets.token_hex(8), gpus=0)
            before = await api.position()
            reply = await api.call(method, filled + "?gpu=n1:0" * (path == "/v1/who"), body, token)
            if who in allowed:
                assert reply.status < 300 or reply.status == 409, (request, who, reply.body)
            else:
                assert (reply.status, await api.position()) == (403, before), (request, who)
