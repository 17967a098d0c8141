"""The call tree as nested slices, below the run's own tracks."""

import os
import time
from pathlib import Path

import polars as pl

from commtrace.api import Run
from commtrace.debug.calls import Call, walk
from commtrace.debug.formatting import format_tag
from commtrace.export import formats
from commtrace.export.timeline.model import Track
from commtrace.tables.journal.header import read_header

_SLICES = pl.Schema(
    {
        "thread": pl.Int64,
        "name": pl.String,
        "category": pl.String,
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,
    }
)
_ARGUMENTS = pl.Schema(
    {"arguments": pl.String, "error": pl.String, "redistribution_id": pl.Int64, "collectives": pl.String}
)


def export(roots: list[Call], run: Run, path: str | os.PathLike[str]) -> None:
    tables, now = run._tables, time.monotonic_ns()
    if tables.ranks.is_empty():
        rank, to_unix = 0, time.time_ns() - now
    else:
        # The journal's own offset: another reading of the clocks would push collectives out of their calls.
        rank, to_unix = tables.ranks["rank"][0], read_header(Path(tables.ranks["path"][0])).to_unix_ns
    rows = [
        (
            call._thread,
            repr(call) if call.kind == "redistribution" else call.name,
            call.kind,
            call._start_ns + to_unix,
            (call._end_ns or now) + to_unix,
            call.arguments,
            call.error,
            call.redistribution_id,
            "; ".join(map(format_tag, call.collectives)) or None,
        )
        for call in walk(roots)
    ]
    calls = pl.DataFrame(rows, schema={**_SLICES, **_ARGUMENTS}, orient="row")
    tracks = [
        Track(rank, f"operators, thread {thread}", own.select(*_SLICES), own.select(*_ARGUMENTS))
        for (thread,), own in calls.group_by("thread", maintain_order=True)
    ]
    formats.export(tables, path, extra_tracks=tracks)
