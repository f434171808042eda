"""Restarts, outages, second services and restored databases."""

import asyncio
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from gpuledger.core.log import export
from gpuledger.core.log.audit import Audit
from gpuledger.core.log.errors import BadLog
from gpuledger.core.state import snapshot
from harness.postgres import running_cluster
from tests.support.api import Api, eventually
from tests.support.databases import drop_guards, sql


async def verified(api):
    audit = Audit()
    audit.take(list(export.read((await api.get("/v1/audit/export")).splitlines())))
    audit.finish()
    return audit.fold.state


async def breaks(api):
    reply = await api.call("GET", "/v1/status")
    return reply.status == 200 and reply.body["breaks"]


async def test_a_restart_rebuilds_the_view_from_a_snapshot_and_its_tail(api, monkeypatch):
    monkeypatch.setattr(snapshot, "MIN_INTERVAL", 10)
    await api.node(gpus=8)
    for _ in range(10):
        await api.act(await api.claim(), "release")
    await eventually(lambda: sql(api.database_url, "SELECT 1 FROM snapshots"))
    token = await api.token("alice")
    await api.act(await api.claim(token, gpus=2), "assign", token=token)
    before = await api.get("/v1/status")
    await api.restart()
    after = await api.ok("GET", "/v1/status", token=token)
    assert (after["nodes"], after["claims"]) == (before["nodes"], before["claims"])


async def test_a_second_service_answers_503_until_the_first_is_gone(new_database):
    url = new_database()
    first = await Api(url).__aenter__()
    await first.node()
    async with Api(url, wait=False) as second:
        claim = await first.claim()
        refused = await second.call("POST", "/v1/claims", {"gpus": 1})
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert (await second.call("GET", "/healthz")).status == 200
        await first.__aexit__()
        await second.until_ready()
        assert list((await verified(second)).claims) == [claim["id"]]


async def test_a_log_cut_short_under_a_live_service_is_not_forked(api):
    await api.node()
    kept, lost = await api.claim(), await api.claim()
    await drop_guards(api.database_url)
    await sql(api.database_url, f"DELETE FROM events WHERE position >= {lost['position']}")
    await api.call("POST", "/v1/claims", {"gpus": 0, "task": "during"})
    (found,) = await eventually(lambda: breaks(api))
    assert found["position"] == lost["position"]
    assert [c.id for c in (await verified(api)).claims.values() if c.gpus] == [kept["id"]]
    assert [h["claim"] for h in (await api.get("/v1/history"))["holdings"]] == [kept["id"]]


@pytest.mark.parametrize("put_back", [shutil.move, shutil.copyfile])
@pytest.mark.parametrize("is_during_a_write", [False, True])
async def test_an_sqlite_file_put_back_under_a_live_service_is_noticed(
    quick_api, tmp_path, put_back, is_during_a_write
):
    api, file = quick_api, Path(quick_api.database.name)

    async def at_rest():
        await api.get("/v1/history")
        return Path(f"{file}-wal").stat().st_size == 0

    await api.node()
    kept = await api.claim()
    await sql(api.database_url, f"VACUUM INTO '{tmp_path}/backup'")
    for _ in range(50):
        await api.act(await api.claim(), "release")
    await eventually(at_rest)
    async with api.database.writing() if is_during_a_write else nullcontext():
        put_back(tmp_path / "backup", file)
    assert await eventually(lambda: breaks(api))
    later = await api.claim()
    await api.restart()
    assert list((await verified(api)).claims) == [kept["id"], later["id"]]
    assert await sql(api.database_url, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.needs("postgres")
async def test_with_the_database_down_callers_get_503_and_it_recovers_by_itself():
    with running_cluster() as cluster:
        async with Api(cluster.create_database()) as api:
            await api.node()
            before = await api.claim()
            await api.get("/v1/events")
            await asyncio.to_thread(cluster.stop, crash=True)
            for request in (
                ("POST", "/v1/claims", {"gpus": 1}),
                ("GET", "/v1/gpus"),
                ("GET", "/readyz"),
            ):
                reply = await api.call(*request)
                assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            await asyncio.to_thread(cluster.start)
            await api.until_ready()
            after = await api.claim()
            assert list((await verified(api)).claims) == [before["id"], after["id"]]


async def test_a_damaged_log_stops_the_service_and_names_the_position(api):
    await api.node()
    await api.claim(task="honest")
    await drop_guards(api.database_url)
    await sql(api.database_url, "UPDATE events SET body = replace(body, 'honest', 'forged')")
    with pytest.raises(BadLog, match="position 3"):
        await api.restart()
