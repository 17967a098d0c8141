"""The way in: finds out what a path holds, and reads it."""

import os
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.files import list_files
from commtrace.tables.flight_recorder.folder import read_dumps
from commtrace.tables.flight_recorder.names import find_dumps
from commtrace.tables.journal import layout
from commtrace.tables.journal.folder import JournalRun
from commtrace.tables.kineto.document import NotATraceError, parts
from commtrace.tables.kineto.folder import SUFFIXES, read_traces
from commtrace.tables.part import Ranges
from commtrace.tables.stored import Progress, StoredRun, column_names


def read(
    path: str | os.PathLike[str],
    *,
    run: int | None = None,
    progress: Progress | None = None,
    columns: Collection[str] | None = None,
) -> schema.Tables:
    """All of a run, with the arguments of `open_run` and `StoredRun.read`."""
    tell = progress or (lambda done, total: None)
    stored = open_run(path, run=run, progress=lambda done, total: tell(done, 2 * total), columns=columns)
    return stored.read(columns=columns, progress=lambda done, total: tell(total + done, 2 * total))


def open_run(
    path: str | os.PathLike[str],
    *,
    run: int | None = None,
    progress: Progress | None = None,
    columns: Collection[str] | None = None,
    steps: Ranges | None = None,
) -> StoredRun:
    """Open a folder, or one file: its journals, or else its profiler traces, or else Flight Recorder's dumps.

    `run` picks among the runs in a folder: 0 is the oldest and -1, the default, the latest. `progress` is
    called with the files done and their total. Traces and dumps are read at once, and keep only `columns`.
    `steps`, in order, are all that will be selected. The summaries of the others may then be merged.
    """
    path, names = Path(path), column_names(columns)
    progress = progress or (lambda done, total: None)

    files = list_files(path)
    journals = [file for file in files if file.suffix.lower() == layout.SUFFIX]
    if journals or _is_journal(path):
        return JournalRun(path, journals or files, run, progress, steps)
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
        return StoredRun(read_dumps(path, dumps, empty, names, progress))
    return StoredRun(read_traces(path, traces, names, progress))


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
