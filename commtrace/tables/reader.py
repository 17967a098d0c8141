"""The way in: finds out what a path holds, and reads it."""

import os
from collections.abc import Callable, Collection
from itertools import chain
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.files import list_files
from commtrace.tables.flight_recorder.folder import read_dumps
from commtrace.tables.flight_recorder.names import find_dumps
from commtrace.tables.journal import layout
from commtrace.tables.journal.folder import read_journals
from commtrace.tables.kineto.document import NotATraceError, parts
from commtrace.tables.kineto.folder import SUFFIXES, read_traces


def read(
    path: str | os.PathLike[str],
    *,
    run: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    columns: Collection[str] | None = None,
) -> schema.Tables:
    """Read a folder, or one file: its journals, or else its profiler traces, or else Flight Recorder's dumps.

    `run` picks among the runs in a folder: 0 is the oldest and -1, the default, the latest. `progress` is
    called with the files done and their total. `columns` are those of `collectives` to keep, by default all;
    `rank` and `id` always stay.
    """
    path = Path(path)
    names = [name for name in schema.COLLECTIVES if columns is None or name in ("rank", "id", *columns)]
    if unknown := set(columns or ()) - set(names):
        raise ValueError(f"collectives has no columns {sorted(unknown)}")
    progress = progress or (lambda done, total: None)

    files = list_files(path)
    journals = [file for file in files if file.suffix.lower() == layout.SUFFIX]
    if journals or _is_journal(path):
        return read_journals(path, journals or files, run, names, progress)
    dumps, empty = find_dumps(files)
    traces = [file for file in files if file == path or file.suffix.lower() in SUFFIXES]
    if not traces and not dumps:
        raise CommtraceError(
            f"{path} holds no commtrace journals and no torch.profiler traces or Flight Recorder dumps"
            + _hint(path)
        )
    if run not in (None, 0, -1):
        raise CommtraceError(f"{path} holds no journals, so there is no run {run} for --run to pick")
    if dumps and not any(map(_is_trace, sorted(set(traces) - set(dumps)))):
        return read_dumps(path, dumps, empty, names, progress)
    return read_traces(path, traces, names, progress)


def _hint(folder: Path) -> str:
    if not os.listdir(folder):
        return ": it is empty, so no traced process has joined a process group"
    found = chain.from_iterable(folder.glob(f"*/*{ending}") for ending in (layout.SUFFIX, ".trace.json*"))
    return next((f"; did you mean {file.parent}?" for file in found), "")


def _is_journal(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(layout.MAGIC)) == layout.MAGIC
    except OSError:
        return False


def _is_trace(path: Path) -> bool:
    try:
        next(parts(path), None)
    except CommtraceError as error:
        return not isinstance(error, NotATraceError)
    return True
