"""The call tree, and its text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from commtrace.capture.observer import CollectiveTag
from commtrace.debug.formatting import format_bytes, format_tag, with_notes

Kind = Literal["function", "dtensor", "redistribution", "collective", "local"]

# Rows of the `collectives` table, by id, with these columns.
TIME_COLUMNS = ("id", "status", "issue_ns", "start_ns", "done_ns", "done_exact", "device_ns")
Rows = Mapping[int, Mapping[str, Any]]


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """One line of the tree. It keeps the arguments as text, and so holds no tensor."""

    kind: Kind
    op: Any
    name: str
    arguments: str
    depth: int
    _thread: int
    _start_ns: int  # on the journal's clock
    _end_ns: int | None = None
    error: str | None = None
    redistribution_id: int | None = None
    collectives: tuple[CollectiveTag, ...] = ()
    children: list[Call] = field(default_factory=list)
    _tag_only: bool = False  # stands for a collective that no recorded operator issued

    def __repr__(self) -> str:
        return f"{self.name}({self.arguments})"


def walk(calls: Iterable[Call]) -> Iterator[Call]:
    for call in calls:
        yield call
        yield from walk(call.children)


def listed(calls: Iterable[Call]) -> list[Call]:
    """The calls that the plain tree shows, in its order."""
    return [call for call in walk(calls) if not call._tag_only]


def _communicating(calls: Iterable[Call]) -> Iterator[Call]:
    for call in calls:
        below = [*_communicating(call.children)]
        if below or call.collectives or call.kind == "collective":
            yield call
            yield from below


def _format_time(tags: Iterable[CollectiveTag], rows: Rows) -> str:
    total, exact = 0, True
    for tag in tags:
        row = rows.get(tag.id)
        if row is None:  # dropped from a full journal
            return "time=unknown"
        if row["status"] != "done":
            return str(row["status"])
        if row["device_ns"] is not None:
            total += row["device_ns"]
        else:
            total += row["done_ns"] - (row["start_ns"] or row["issue_ns"])
            exact = exact and row["done_exact"]
    return f"time{'=' if exact else '<='}{total / 1000:.1f}us"


def _notes(call: Call, rows: Rows | None) -> Iterator[str]:
    if rows is not None:
        for tag in call.collectives:
            yield f"{format_tag(tag)} {_format_time([tag], rows)}"
        if call.kind == "redistribution":
            tags = [tag for inner in walk([call]) for tag in inner.collectives]
            totals = f"collectives={len(tags)} {format_bytes(tags)}"
            yield f"{totals} {_format_time(tags, rows)}" if tags else totals
    # An exception passes through every enclosing call. Only the one where it began is marked.
    if call.error is not None and all(child.error != call.error for child in call.children):
        yield f"raised {call.error}"


def render(roots: list[Call], rows: Rows | None, only_comms: bool) -> str:
    """With `rows`, collectives and redistributions carry their tags."""
    select = _communicating if only_comms else listed if rows is None else walk
    return "\n".join(
        with_notes("  " * (call.depth + 1) + repr(call), [*_notes(call, rows)]) for call in select(roots)
    )
