"""The way in: finds out what a path holds, and reads it."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.folder import read_journals
from commtrace.tables.kineto.folder import SUFFIXES, read_traces


def read(
    path: str | os.PathLike[str],
    *,
    run: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    columns: Collection[str] | None = None,
) -> schema.Tables:
    """Read journals or torch.profiler traces: a folder, or one file. In a folder of both, the journals.

    `run` picks among the runs in a folder: 0 is the oldest and -1, the default, the latest. `progress` is
    called with the files done and their total. `columns` are those of `collectives` to keep, by default all;
    `rank` and `id` always stay.
    """
    path = Path(path)
    names = [name for name in schema.COLLECTIVES if columns is None or name in ("rank", "id", *columns)]
    if unknown := set(columns or ()) - set(names):
        raise ValueError(f"collectives has no columns {sorted(unknown)}")
    progress = progress or (lambda done, total: None)

    files = list_files(path, (layout.SUFFIX, *SUFFIXES))
    if journals := [file for file in files if file.suffix.lower() == layout.SUFFIX or _is_journal(path)]:
        return read_journals(path, journals, run, names, progress)
    if run not in (None, 0, -1):
        raise CommtraceError(f"{path} holds no journals, so there is no run {run} for --run to pick")
    return read_traces(path, files, names, progress)


def list_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """`path` itself, whatever its name, or the files in it that have one of the `suffixes`."""
    try:
        if path.is_file():
            return [path]
        if path.exists() and not path.is_dir():
            raise CommtraceError(f"cannot read {path}: it is neither a folder nor a regular file")
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None
    if files := [entry for entry in entries if entry.suffix.lower() in suffixes and os.path.isfile(entry)]:
        return files
    if not entries:
        raise CommtraceError(f"{path} is empty: it holds no journals and no torch.profiler traces")
    folders = (entry for entry in entries[:100] if os.path.isdir(entry))
    inner = next((f for f in folders if any(e.suffix.lower() in suffixes for e in f.glob("*.*"))), None)
    hint = f"; did you mean {inner}?" if inner else ""
    raise CommtraceError(f"{path} holds no commtrace journals and no torch.profiler traces{hint}")


def _is_journal(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(layout.MAGIC)) == layout.MAGIC
    except OSError:
        return False
