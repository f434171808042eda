"""The SQL of a usage report. Its parameters are named, so that each query is built only once.

`position + 0`, here and in other history queries, keeps the planner off the primary key.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Select,
    Text,
    and_,
    bindparam,
    case,
    cast,
    false,
    func,
    literal_column,
    null,
    select,
    tuple_,
    union,
)

from gpuledger.store.history.tables import spans
from gpuledger.store.history.tables.conditions import SILENCE
from gpuledger.store.schema import claims, conditions, holdings

_START, _END, _AS_OF, _MOST, _SKIP = (
    bindparam(name, type_=BigInteger) for name in ("start", "end", "as_of", "most", "skip")
)
_NAMED = bindparam("named", type_=Text, expanding=True)
_OTHERS = literal_column("'\t'", Text)  # the merged group's name: no real name has a tab

_Time = ColumnElement[int]
_Query = Select[*tuple[Any, ...]]


class Shape(NamedTuple):
    """What a report's queries depend on, besides their parameters."""

    keys: tuple[str, ...]
    collation: str
    only: tuple[str, ...]  # the columns that must equal the parameter only_COLUMN
    is_priced: bool


@lru_cache  # for most periods, building the queries takes longer than running them
def sums(shape: Shape, has_after: bool, has_upto: bool, merges_others: bool) -> list[_Query]:
    """A query for each of `sources`, with a row of sums for each group, size of share and rate."""
    keys, queries = shape.keys, []
    for source, overlaps in sources(shape.only):
        group = _group_key(source, keys, shape.collation)
        if merges_others:
            group = [case((name.in_(_NAMED), name), else_=_OTHERS) for name in group]
        within = [tuple_(*group) > _bound("after", keys)] if has_after else []
        within += [tuple_(*group) <= _bound("upto", keys)] if has_upto else []
        query = _sums(source, group, shape.is_priced).where(*overlaps, *within)
        queries.append((query.order_by(*group) if within else query).limit(_MOST))
    return queries


@lru_cache
def nth_group(shape: Shape) -> _Query:
    """The key of the group that is `skip` + 1 places after the key `after`."""
    keys, parts = shape.keys, []
    for source, overlaps in sources(shape.only):
        group = _group_key(source, keys, shape.collation)
        query = select(*(name.label(key) for name, key in zip(group, keys, strict=True)))
        if "model" in keys:
            query = query.join_from(source, holdings, holdings.c.position == source.c.position)
        parts.append(query.where(*overlaps, tuple_(*group) > _bound("after", keys)))
    groups = union(*parts).subquery()
    return select(groups).order_by(*groups.c).limit(1).offset(_SKIP)


@lru_cache
def sources(only: tuple[str, ...]) -> list[tuple[FromClause, list[ColumnElement[bool]]]]:
    """The claims that may be under way when an interval starts, and those that begin in it."""
    earlier = spans.begun_before(_START)
    inside = (claims.c.reserved_us >= _START, claims.c.reserved_us < _END)

    def wanted(source: FromClause) -> list[ColumnElement[bool]]:
        equal = (source.c[name] == bindparam(f"only_{name}", type_=Text) for name in only)
        return [source.c.position + 0 <= _AS_OF, *equal]

    return [(earlier, wanted(earlier)), (claims, [*wanted(claims), *inside])]


def _group_key(source: FromClause, keys: Sequence[str], collation: str) -> list[ColumnElement[str]]:
    columns = (holdings.c.model if key == "model" else source.c[key] for key in keys)
    return [
        func.coalesce(column, literal_column("''", Text)).collate(collation) for column in columns
    ]


def _bound(name: str, keys: Sequence[str]) -> ColumnElement[Any]:
    return tuple_(*(bindparam(f"{name}_{number}", type_=Text) for number in range(len(keys))))


def _sums(source: FromClause, groups: Sequence[ColumnElement[str]], is_priced: bool) -> _Query:
    claim = source.c
    has_ended = claim.released_position <= _AS_OF
    until = case((and_(has_ended, claim.released_us < _END), claim.released_us), else_=_END)
    since = _later(claim.reserved_us, _START)

    held = _length(since, until)
    in_use = _length(_later(claim.assigned_us, _START), until)
    assigned = case((claim.assigned_position <= _AS_OF, in_use), else_=0)
    # In milliseconds, or the sum of a large fleet's year would overflow 64 bits.
    busy = case((has_ended, held // 1000 * claim.busy_milli))

    seen_from = _later(claim.misdated_until_us, since)
    seen_until = _earlier(case((has_ended, claim.last_seen_us)), until)
    silent = _silent_time(source, seen_from, seen_until)
    confirmed = case((seen_until > seen_from, seen_until - seen_from - silent), else_=0)
    is_open = case((has_ended, 0), else_=1)

    # As text, since Postgres's own type for such sums takes the driver far longer to decode.
    figures = (cast(func.sum(each), Text) for each in (held, assigned, busy, confirmed, is_open))
    alike = [claim.share_milli, holdings.c.card_milli]
    rated = [holdings.c.model.label("priced_model"), claim.preemptible] if is_priced else []
    return (
        select(*groups, *(rated or (null(), false())), *alike, *figures)
        .join_from(source, holdings, holdings.c.position == claim.position)
        .group_by(*groups, *rated, *alike)
    )


def _silent_time(source: FromClause, since: _Time, until: _Time) -> _Time:
    """How long a claim's node was silent in an interval, read from one short index range.

    A node's silences do not overlap, so only the last that began earlier can reach into it.
    A silence that ended after `as_of` ended after the window too.
    """
    silence = conditions.c
    of_node = (silence.node == source.c.node, silence.type == SILENCE)

    def of_last_before(time: _Time, column: _Time) -> _Time:
        query = select(column).where(*of_node, silence.start_us < time)
        latest = query.order_by(silence.start_us.desc(), silence.end_us.desc()).limit(1)
        return latest.correlate(source).scalar_subquery()

    overlap = _length(_later(silence.start_us, since), _earlier(silence.end_us, until))
    first_start = func.coalesce(of_last_before(since, silence.start_us), since)
    total = (
        select(func.coalesce(func.sum(overlap), 0))
        .where(*of_node, silence.start_us >= first_start, silence.start_us < until)
        .where(silence.position + 0 <= _AS_OF)
        .correlate(source)
        .scalar_subquery()
    )
    # Most claims meet no silence, which takes at most one look-up to tell.
    silent_nodes = select(silence.node).where(
        silence.end_us > _START, silence.start_us < _END, silence.type == SILENCE
    )
    return case(
        (source.c.node.not_in(silent_nodes), 0),
        (of_last_before(until, silence.end_us) > since, total),
        else_=0,
    )


def _later(time: _Time, other: _Time) -> _Time:
    """Here and in `_earlier`, a null `time` gives `other`."""
    return case((time > other, time), else_=other)


def _earlier(time: _Time, other: _Time) -> _Time:
    return case((time < other, time), else_=other)


def _length(since: _Time, until: _Time) -> _Time:
    return case((until > since, until - since), else_=0)
