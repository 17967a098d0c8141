"""Finds the files that a path stands for."""

import os
from pathlib import Path

from commtrace.errors import CommtraceError


def list_files(path: Path) -> list[Path]:
    """`path` itself, or the regular files in it that are not hidden. Opening a pipe could wait for ever."""
    try:
        if path.is_file():
            return [path]
        if path.exists() and not path.is_dir():
            raise CommtraceError(f"cannot read {path}: it is neither a folder nor a regular file")
        return sorted(entry for entry in path.iterdir() if entry.name[0] != "." and os.path.isfile(entry))
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None
