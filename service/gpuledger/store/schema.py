"""The tables. Only `events` is the truth. Snapshots and history can be remade from it.

Derived tables keep times as whole microseconds since 1970, so that sums are exact and the same
arithmetic runs on both databases. The audit views turn them back into timestamps.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
)

FOREVER = 2**62  # the end time of something that has not ended

metadata = MetaData()

Position = BigInteger().with_variant(Integer, "sqlite")  # on SQLite, INTEGER makes it the row id


def _position() -> Column[int]:
    return Column("position", Position, primary_key=True, autoincrement=False)


events = Table(
    "events",
    metadata,
    _position(),
    Column("hash", LargeBinary, nullable=False),
    Column("body", Text, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    _position(),
    Column("hash", LargeBinary, nullable=False),
    Column("version", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

# The rest of a snapshot that is too large for one row.
snapshot_parts = Table(
    "snapshot_parts",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),  # from 1
    Column("body", LargeBinary, nullable=False),
)

# One row: the last event that the history tables below have taken in.
history_cursor = Table(
    "history_cursor",
    metadata,
    _position(),
    Column("hash", LargeBinary, nullable=False),
    Column("version", Integer, nullable=False),
)

# One row for each claim, live or finished. See history/tables/claim_history.py.
claims = Table(
    "claims",
    metadata,
    _position(),  # of claim.reserved, or else of claim.queued
    Column("id", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("project", Text),
    Column("node", Text, nullable=False),
    Column("share_milli", Integer, nullable=False),
    Column("reserved_us", BigInteger, nullable=False),
    Column("assigned_us", BigInteger),
    Column("released_us", BigInteger),
    Column("assigned_position", BigInteger),
    Column("released_position", BigInteger),
    Column("busy_milli", Integer),  # its GPUs' busy fraction over its life; null if unmeasured
    Column("span", Integer, nullable=False),  # a class of duration: see history/tables/spans.py
    Column("body", Text, nullable=False),  # a ClaimHistory, as JSON. SQL never looks inside it
    Column("misdated_until_us", BigInteger),  # when it was logged, if its start is implausible
    Column("last_seen_us", BigInteger),  # set only if nobody saw it end
    # The rest are only for the audit views, except `preemptible`, on which a price can depend.
    *(Column(name, Text) for name in ("worker", "state", "enforcement", "program")),
    *(Column(name, Text) for name in ("reserved_by", "released_by", "release_reason", "note")),
    *(Column(name, BigInteger) for name in ("queued_us", "enforced_us")),
    Column("exit_status", Integer),
    *(Column(name, Double) for name in ("mean_utilisation", "peak_memory_mib", "energy_joules")),
    Column("preemptible", Boolean, nullable=False, server_default=false()),
    Index("claims_id", "id"),
    Index("claims_task", "task"),
    Index("claims_owner", "owner", "reserved_us"),
    Index("claims_node", "node", "reserved_us"),
    Index("claims_time", "reserved_us"),
    Index("claims_span", "span", "reserved_us"),
)
Index(
    "claims_project",
    claims.c.project,
    claims.c.reserved_us,
    postgresql_where=claims.c.project.is_not(None),
    sqlite_where=claims.c.project.is_not(None),
)
for _column in (claims.c.misdated_until_us, claims.c.last_seen_us):  # nearly always null
    _is_set = _column.is_not(None)
    Index(f"claims_{_column.name}", _column, postgresql_where=_is_set, sqlite_where=_is_set)

# One row for each GPU of a claim. Here and below, `slot` numbers the rows of one position.
holdings = Table(
    "holdings",
    metadata,
    _position(),
    Column("slot", Integer, primary_key=True, autoincrement=False),
    Column("gpu", Text, nullable=False),
    Column("model", Text),
    Column("simulated", Boolean, nullable=False),
    Column("reserved_us", BigInteger, nullable=False),
    Column("card_milli", Integer, nullable=False, server_default="1000"),
    Index("holdings_gpu", "gpu", "reserved_us"),
)

# Every event that is not about a claim, with a row for each GPU that it touches.
notices = Table(
    "notices",
    metadata,
    _position(),
    Column("slot", Integer, primary_key=True, autoincrement=False),
    Column("time_us", BigInteger, nullable=False),
    Column("type", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("node", Text),
    Column("gpu", Text),
    Column("gpu_index", Integer),
    Column("detail", Text, nullable=False),
    Index("notices_gpu", "gpu", "time_us"),
    Index("notices_node", "node", "time_us"),
    Index("notices_type", "type", "time_us"),
    Index("notices_time", "time_us"),
)

# A node's silence, or one user's use of a GPU with no claim. See history/tables/conditions.py.
conditions = Table(
    "conditions",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),  # its first event
    Column("slot", Integer, primary_key=True, autoincrement=False),
    Column("type", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("gpu", Text),
    Column("owner", Text),
    Column("start_us", BigInteger, nullable=False),
    Column("end_us", BigInteger, nullable=False),  # FOREVER while it lasts
    Column("end_position", BigInteger),
    Index("conditions_node", "node", "type", "start_us", "end_us"),
    Index("conditions_end", "end_us", "start_us"),
    Index("conditions_gpu", "gpu", "start_us"),
    Index("conditions_owner", "owner", "start_us"),
)

# Events that were logged after they happened. Replay to a past time must apply these too.
late_events = Table(
    "late_events",
    metadata,
    _position(),
    Column("occurred_us", BigInteger, nullable=False),
)

# One row for each job, live or finished. See history/tables/job_history.py.
jobs = Table(
    "jobs",
    metadata,
    _position(),  # of job.submitted
    Column("id", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("end_us", BigInteger, nullable=False),  # FOREVER while it is live
    Column("body", Text, nullable=False),
    Index("jobs_id", "id"),
    Index("jobs_task", "task", "owner"),
    Index("jobs_owner", "owner", "end_us"),
    Index("jobs_end", "end_us"),
)

# One row for each member that has had an attempt, or was cancelled by itself.
job_members = Table(
    "job_members",
    metadata,
    Column("job", Text, primary_key=True),
    Column("member", BigInteger, primary_key=True, autoincrement=False),  # its index
    Column("state", Text, nullable=False),
    Column("body", Text, nullable=False),
)

HISTORY = (history_cursor, claims, holdings, notices, conditions, late_events, jobs, job_members)

# One row: the last event that has been turned into messages. See outbox.py.
outbox_cursor = Table("outbox_cursor", metadata, _position())

# The messages that a destination has yet to accept. Deleting a row loses that message.
outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    Column("destination", Text, nullable=False),  # a digest, since the URL can hold a password
    Column("position", BigInteger, nullable=False),
    Column("owner", Text),
    Column("title", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Column("due_us", BigInteger, nullable=False),
    Index("outbox_due", "destination", "due_us", "position"),
)
