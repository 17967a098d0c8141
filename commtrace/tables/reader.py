"""The way in: finds out what a path holds, and reads it."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.folder import read_journals


def read(
    path: str | os.PathLike[str],
    *,
    run: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    columns: Collection[str] | None = None,
) -> schema.Tables:
    """Read a folder of journals, or one journal.

    `run` picks among the runs in a folder: 0 is the oldest and -1, the default, the latest. `progress` is
    called with the files done and their total. `columns` are those of `collectives` to keep, by default all;
    `rank` and `id` always stay.
    """
    path = Path(path)
    names = [name for name in schema.COLLECTIVES if columns is None or name in ("rank", "id", *columns)]
    if unknown := set(columns or ()) - set(names):
        raise ValueError(f"collectives has no columns {sorted(unknown)}")
    try:
        files = [path] if path.is_file() else sorted(path.iterdir())
        files = [f for f in files if f == path or (f.suffix.lower() == layout.SUFFIX and f.is_file())]
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None
    if not files:
        raise CommtraceError(f"{path} holds no journals")
    return read_journals(path, files, run, names, progress or (lambda done, total: None))
