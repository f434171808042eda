"""What an earlier version stored opens, whole, in this one. The files are never made again."""

import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from gpuledger.core import export
from gpuledger.core.audit import Audit
from tests.support.api import Api
from tests.support.databases import load
from tests.support.ledger import T0

GOLDEN = Path(__file__).with_name("golden")
EXPORT = (GOLDEN / "v1.jsonl").read_bytes()
CHECKPOINT = "38:e0256496b3d4a6175c76c2ccda7a4631ee819242082beade756ae3f232a321c7"


def test_the_golden_log_verifies():
    audit = Audit()
    audit.take(list(export.read(EXPORT.splitlines())))
    assert export.show_checkpoint(audit.finish()) == CHECKPOINT


@pytest.mark.parametrize("source", ["the SQLite file", "the export, on Postgres"])
async def test_the_golden_ledger_gives_the_same_answers(request, tmp_path, source):
    if source == "the SQLite file":
        url = f"sqlite:///{shutil.copy(GOLDEN / 'v1.sqlite', tmp_path)}"
    else:
        url = request.getfixturevalue("cluster").create_database()
        await load(url, list(export.read(EXPORT.splitlines())))
    async with Api(url) as api:
        assert (await api.get("/v1/audit/export")).startswith(EXPORT)
        fleet = await api.ok("GET", "/v1/status", token="golden-alice")
        assert [(c["task"], c["share"], c["state"]) for c in fleet["claims"]] == [
            ("open", 0.25, "assigned")
        ]
        assert fleet["nodes"][0]["resources"] == {
            "cpus": 8,
            "gpus(ml)": 1,
            "ports": "[80-89]",
            "ssd": "{a,b}",
        }
        assert fleet["nodes"][0]["gpus"][2]["reason"] == "cordoned: fan"
        assert [each["witness"] for each in fleet["breaks"]] == ["n1"]

        rows = (await api.get("/v1/usage"))["rows"]
        assert [tuple(row.values()) for row in rows] == [("alice", 4, 3, 1.5), ("bob", 2, 2, None)]
        who = await api.get("/v1/who", gpu="n1:1", at=(T0 + timedelta(minutes=90)).isoformat())
        assert (who["gpu"], who["holders"][0]["task"], len(who["unconfirmed"])) == (
            "GPU-a",
            "train",
            1,
        )
