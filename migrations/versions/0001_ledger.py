"""The append-only log, its snapshots, the history tables and the audit views."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

REFUSAL = "gpuledger events are never changed or removed"


def upgrade() -> None:
    _tables()
    _indexes()
    if op.get_bind().dialect.name == "postgresql":
        _postgres_guards()
        _views(
            time="(timestamptz 'epoch' + ({0} / 1000000) * interval '1 second'"
            " + mod({0}, 1000000) * interval '1 microsecond')",
            field="({0}::json #>> '{{{1}}}')",
            separator=",",
            json_time="{0}::timestamptz",
            data="(body::json -> 'data')",
            hash_="encode(hash, 'hex')",
        )
    else:
        _sqlite_guards()
        _views(
            time="(datetime({0} / 1000000, 'unixepoch') || printf('.%06d', {0} % 1000000))",
            field="json_extract({0}, '$.{1}')",
            separator=".",
            json_time="rtrim(replace({0}, 'T', ' '), 'Z')",
            data="json_extract(body, '$.data')",
            hash_="lower(hex(hash))",
        )


def _position() -> sa.Column[int]:
    type_ = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    return sa.Column("position", type_, primary_key=True, autoincrement=False)


def _slot() -> sa.Column[int]:
    return sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False)


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, nullable=False) for name, type_ in types.items()]


def _optional(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_) for name, type_ in types.items()]


def _tables() -> None:
    big, binary, integer, text = sa.BigInteger, sa.LargeBinary, sa.Integer, sa.Text
    from_one = sa.CheckConstraint("position > 0", name="events_from_one")
    op.create_table("events", _position(), *_required(hash=binary, body=text), from_one)
    op.create_table("snapshots", _position(), *_required(hash=binary, version=integer, body=binary))
    op.create_table("history_cursor", _position(), *_required(hash=binary, version=integer))
    op.create_table(
        "claims",
        _position(),
        *_required(id=text, task=text, owner=text, node=text, share_milli=integer, reserved_us=big),
        *_optional(project=text, assigned_us=big, released_us=big),
        *_optional(assigned_position=big, released_position=big, busy_milli=integer),
        *_required(span=integer, story=text),
    )
    op.create_table(
        "holdings",
        _position(),
        _slot(),
        *_required(gpu=text, simulated=sa.Boolean, reserved_us=big),
        *_optional(model=text),
    )
    op.create_table(
        "notices",
        _position(),
        _slot(),
        *_required(time_us=big, type=text, actor=text, detail=text),
        *_optional(node=text, gpu=text, gpu_index=integer),
    )
    op.create_table("late_events", _position(), *_required(occurred_us=big))


def _indexes() -> None:
    for column in ("id", "task"):
        op.create_index(f"claims_{column}", "claims", [column])
    for column in ("owner", "node", "span"):
        op.create_index(f"claims_{column}", "claims", [column, "reserved_us"])
    op.create_index("claims_time", "claims", ["reserved_us"])
    has_project = sa.text("project IS NOT NULL")
    op.create_index(
        "claims_project",
        "claims",
        ["project", "reserved_us"],
        postgresql_where=has_project,
        sqlite_where=has_project,
    )
    op.create_index("holdings_gpu", "holdings", ["gpu", "reserved_us"])
    for column in ("gpu", "node", "type"):
        op.create_index(f"notices_{column}", "notices", [column, "time_us"])
    op.create_index("notices_time", "notices", ["time_us"])


def _postgres_guards() -> None:
    op.execute(
        "CREATE OR REPLACE FUNCTION events_refuse() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN RAISE EXCEPTION '{REFUSAL}'; END $$"
    )
    op.execute(
        "CREATE TRIGGER events_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON events "
        "FOR EACH STATEMENT EXECUTE FUNCTION events_refuse()"
    )


def _sqlite_guards() -> None:
    refuse = f"BEGIN SELECT RAISE(ABORT, '{REFUSAL}'); END"
    op.execute(f"CREATE TRIGGER events_no_update BEFORE UPDATE ON events {refuse}")
    op.execute(f"CREATE TRIGGER events_no_delete BEFORE DELETE ON events {refuse}")
    # INSERT OR REPLACE deletes without firing delete triggers.
    op.execute(
        "CREATE TRIGGER events_no_replace BEFORE INSERT ON events "
        f"WHEN EXISTS (SELECT 1 FROM events WHERE position = NEW.position) {refuse}"
    )


def _views(time: str, field: str, separator: str, json_time: str, data: str, hash_: str) -> None:
    """The same views on both databases, from each one's way to read a time and a JSON field."""

    def story(*path: str) -> str:
        return field.format("story", separator.join(path))

    def number(name: str) -> str:
        return f"CAST({story('claim', 'summary', name)} AS double precision) AS {name}"

    op.execute(f"""
        CREATE VIEW audit_events AS
        SELECT position, {json_time.format(field.format("body", "time"))} AS time,
            {field.format("body", "type")} AS type,
            {field.format("body", "actor")} AS actor, {data} AS data, {hash_} AS hash, body
        FROM events
    """)
    op.execute(f"""
        CREATE VIEW audit_claims AS
        SELECT position, id AS claim, task, {story("claim", "worker")} AS worker, owner, project,
            node, share_milli / 1000.0 AS share, {story("claim", "state")} AS state,
            {story("claim", "enforcement")} AS enforcement,
            {time.format("reserved_us")} AS reserved_at,
            {time.format("assigned_us")} AS assigned_at,
            {json_time.format(story("claim", "enforced_at"))} AS enforced_at,
            {time.format("released_us")} AS released_at,
            {story("reserved_by")} AS reserved_by, {story("ended_by")} AS released_by,
            {story("claim", "release_reason")} AS release_reason, {story("claim", "note")} AS note,
            {story("claim", "program")} AS program,
            {json_time.format(story("claim", "queued_at"))} AS queued_at,
            CAST({story("claim", "exit_status")} AS integer) AS exit_status,
            {number("mean_utilisation")}, {number("peak_memory_mib")}, {number("energy_joules")}
        FROM claims WHERE span <> -2  -- not those that were never granted
    """)
    op.execute("""
        CREATE VIEW audit_holdings AS
        SELECT holdings.gpu, holdings.model, holdings.simulated, audit_claims.*
        FROM holdings JOIN audit_claims ON audit_claims.position = holdings.position
    """)
    op.execute(f"""
        CREATE VIEW audit_notices AS
        SELECT position, {time.format("time_us")} AS time, type, actor, node, gpu, detail
        FROM notices
    """)
