"""Writes a run in the format that a file's name asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import BinaryIO

import polars as pl

from commtrace.analysis.select import Numbers
from commtrace.errors import CommtraceError
from commtrace.export import table_files
from commtrace.export.timeline import chrome
from commtrace.export.timeline.model import Rank, Timeline, Track
from commtrace.export.timeline.path_tracks import path_tracks
from commtrace.export.timeline.run_timeline import lay_out
from commtrace.export.windows import windows
from commtrace.output import replacing
from commtrace.tables.schema import Tables

# A slice with its arguments takes about 2 kB in the UI's engine, and a browser tab gives that about 2 GB.
_MOST_SLICES = 750_000
_ARGUMENTS_A_SLICE = 30

TABLES = ("collectives", "redistributions", "replays", "groups")


def _write_perfetto(timeline: Timeline, file: BinaryIO) -> None:
    # Its message definitions are slow to load, and no other format needs them.
    from commtrace.export.timeline.perfetto import write_perfetto

    write_perfetto(timeline, file)


_TIMELINE_WRITERS: dict[str, Callable[[Timeline, BinaryIO], None]] = {
    ".pftrace": _write_perfetto,
    ".json": chrome.write_chrome,
    ".json.gz": chrome.write_chrome_gzip,
}
_TABLE_WRITERS = {
    ".parquet": table_files.write_parquet,
    ".csv": table_files.write_csv,
    ".jsonl": table_files.write_jsonl,
}


def format_of(path: str | os.PathLike[str], table: str | None = None) -> str:
    """The suffix that picks the format. It needs no run, so a command can refuse before it reads one."""
    suffixes = [*_TIMELINE_WRITERS, *_TABLE_WRITERS]
    suffix = next((suffix for suffix in suffixes if os.fspath(path).lower().endswith(suffix)), None)
    if suffix is None:
        raise CommtraceError(f"cannot write {path}: unknown format; end the name in {', '.join(suffixes)}")
    if table not in (None, *TABLES):
        raise CommtraceError(f"cannot write {path}: no table {table!r}; choose from {', '.join(TABLES)}")
    if table is not None and suffix in _TIMELINE_WRITERS:
        raise CommtraceError(
            f"cannot write {path}: a timeline holds every table; for one, use {', '.join(_TABLE_WRITERS)}"
        )
    return suffix


def is_timeline(path: str | os.PathLike[str]) -> bool:
    return format_of(path) in _TIMELINE_WRITERS


def size_warning(tables: Tables, extra_tracks: Iterable[Track] = ()) -> str | None:
    """What to tell the user if the timeline is more than Perfetto's UI can load, with filters that fit."""
    # Each item of a list is an argument too, and a large all-to-all has thousands.
    items = pl.sum_horizontal(0, pl.col(pl.List(pl.Int64)).list.len())
    load = 1 + items / _ARGUMENTS_A_SLICE
    drawn = (tables.collectives, tables.redistributions, tables.replays, tables.spans)
    parts = [rows for table in drawn for _, rows in windows(table)]
    loads = pl.concat(
        rows.select("rank", "step", load=load).group_by("rank", "step").sum()
        for rows in parts or [tables.collectives]
    )
    extra = sum(track.slices.height for track in extra_tracks)
    if loads["load"].sum() + extra <= _MOST_SLICES:
        return None
    filters = []
    for column in ("rank", "step"):
        each = loads.drop_nulls(column).group_by(column).agg(pl.col("load").sum()).sort(column)
        fitting = each.filter(pl.col("load").cum_sum() <= _MOST_SLICES)[column]
        if 0 < len(fitting) < each.height:
            filters.append(f"--{column}s {Numbers(((fitting[0], fitting[-1]),))}")
    slices = sum(table.height for table in drawn)
    advice = f", such as {' or '.join(filters)}" if filters else " together, or with --from and --to"
    return (
        f"This timeline of {slices:,} slices is too large for Perfetto's UI. "
        f"Narrow it with --ranks and --steps{advice}."
    )


def export(
    tables: Tables,
    path: str | os.PathLike[str],
    *,
    table: str | None = None,
    extra_tracks: Iterable[Track] = (),
    extra_inputs: Iterable[str] = (),
    whole: Tables | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Timelines show `extra_tracks` too, and call `progress(done, total)` as they go through the ranks.

    `whole` is the run of which `tables` is a selection.
    """
    suffix = format_of(path, table)
    with replacing(path, [*tables.ranks["path"].drop_nulls(), *extra_inputs]) as file:
        if suffix in _TABLE_WRITERS:
            _TABLE_WRITERS[suffix](getattr(tables, table or "collectives"), file)
            return
        timeline = lay_out(tables, [*path_tracks(tables, whole or tables), *extra_tracks], whole)
        if progress is not None:
            timeline = replace(timeline, ranks=_reporting(timeline, progress))
        _TIMELINE_WRITERS[suffix](timeline, file)


def _reporting(timeline: Timeline, progress: Callable[[int, int], None]) -> Iterator[Rank]:
    for rank in timeline.ranks:
        progress(rank.number, timeline.last_rank + 1)
        yield rank
