"""Checks the options of a trace. It needs no torch, so `run` can refuse them before the job starts."""

import errno
import math
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.sizes import parse_bytes

_DEFAULT_MAX_SIZE = 1 << 30
_SMALLEST_MAX_SIZE = 32 << 10
_DEFAULT_STALL_AFTER = 60.0


def parse_size(size: int | str | None) -> int:
    """Bytes, from a number or from text such as 200MB or 1GiB."""
    if size is None:
        return _DEFAULT_MAX_SIZE
    value = parse_bytes(str(size))
    if value is None:
        raise CommtraceError(f"cannot read {size!r} as a size; give bytes, or a size such as 200MB or 1GiB")
    if value < _SMALLEST_MAX_SIZE:
        raise CommtraceError(f"a journal cannot be kept within {size!r}; the smallest limit is 32KiB")
    return min(value, 1 << 62)


def check_stall_after(seconds: float | None) -> float:
    if seconds is None:
        return _DEFAULT_STALL_AFTER
    if not 0 <= seconds < math.inf:
        raise CommtraceError(f"the stall time must be a number of seconds, or 0 for never, not {seconds}")
    return seconds


def refuse_unless_full(folder: Path | str, error: OSError) -> None:
    """A full disk is no reason not to run the job, and the tracer only warns of it."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise CommtraceError(f"cannot write to {folder}: {reason}") from error
