import asyncio

import gpuledger
from gpuledger.core.decisions import reserve
from tests.support.api import ADMIN_TOKEN


def batch(api, token=ADMIN_TOKEN, **body):
    return api.call("POST", "/v1/claims/batch", body, token)


def outcomes(items):
    return [item.get("state") or item["code"] for item in items]


async def test_releases_go_first_and_each_bad_item_fails_alone(api):
    await api.node(gpus=2)
    alice = await api.token("alice")
    mine, theirs = await api.claim(alice), await api.claim()
    asked = [{"gpus": 1}, {"gpus": 1}, {"gpus": "one"}, 7, {"gpus": 3}, {"gpus": 1, "wait": True}]
    reply = await batch(
        api, alice, reserve=asked, release=[theirs["id"], "", "nothing", mine["id"]]
    )
    assert reply.status == 200
    assert outcomes(reply.body["release"]) == ["not_owner", "invalid", "no_such_claim", "released"]
    assert outcomes(reply.body["reserve"]) == [
        *("reserved", "no_room", "invalid", "invalid", "too_few_gpus", "queued")
    ]
    await api.restart()
    assert {claim["id"] for claim in await api.holding()} == {
        theirs["id"],
        reply.body["reserve"][0]["id"],
    }


async def test_a_key_makes_one_claim_in_a_batch_or_alone(quick_api):
    await quick_api.node()
    single = await quick_api.ok("POST", "/v1/claims", {"gpus": 1}, headers={"Idempotency-Key": "a"})
    items = [{"gpus": 1, "idempotency_key": key} for key in "abb"]
    first = (await batch(quick_api, reserve=[*items, {"gpus": 2, "idempotency_key": "b"}])).body
    a, b, b_again, other = first["reserve"]
    assert (a["id"], b["id"], other["code"]) == (
        single["id"],
        b_again["id"],
        "idempotency_key_reused",
    )
    assert (await batch(quick_api, reserve=items)).body["reserve"] == [a, b, b]


async def test_each_item_counts_against_its_callers_limits(quick_api, monkeypatch):
    monkeypatch.setattr(reserve, "MAX_CLAIMS_PER_OWNER", 3)
    await quick_api.node()
    await quick_api.ok("PUT", "/v1/quotas/user/admin", {"gpus": 1})
    reply = await batch(quick_api, reserve=[{"gpus": n} for n in (1, 1, 0, 0, 0)])
    assert outcomes(reply.body["reserve"]) == [
        *("reserved", "over_quota", "reserved", "reserved", "too_many_claims")
    ]


async def test_a_batch_that_is_too_long_or_is_no_batch_is_refused_whole(quick_api):
    await quick_api.node()
    before = await quick_api.position()
    for body in (
        {"reserve": [{"gpus": 0}] * 600, "release": ["x"] * 401},
        {"reserve": {}},
        {"x": []},
    ):
        assert (await batch(quick_api, **body)).status == 422
    assert await quick_api.position() == before


async def test_the_python_client_reserves_and_releases_many(quick_api):
    await quick_api.node(gpus=256)
    client = gpuledger.Client(quick_api.url, ADMIN_TOKEN)
    *granted, refused = await asyncio.to_thread(client.reserve_many, [{"duration": 60}] * 257)
    assert (len({claim.gpus for claim in granted}), refused.code) == (256, "no_room")
    async with gpuledger.AsyncClient(quick_api.url, ADMIN_TOKEN) as client:
        released = await client.release_many(claim.id for claim in granted)
    assert [claim.id for claim in released] == [claim.id for claim in granted]
    assert await quick_api.holding() == []


async def test_an_invalid_item_of_many_fails_alone(quick_api):
    await quick_api.node()
    async with gpuledger.AsyncClient(quick_api.url, ADMIN_TOKEN) as client:
        many = [{"gpsu": 1}, {"task": "a"}, {"gpus": -1}, {"task": "b"}]
        misspelt, first, negative, second = await client.reserve_many(many)
    assert (first.task, second.task, misspelt.code, negative.status) == ("a", "b", "invalid", 422)
    assert "gpsu" in str(misspelt)
