"""Turns every failure of a command into one line and status 2, since status 1 says that a hang was found."""

import errno
import os
import sys
import traceback

from commtrace.errors import CommtraceError

FAILED = 2
OUT_OF_MEMORY = "out of memory; use a machine with more, or read fewer files at once"
HOW_TO_REPORT = "for a bug report, run it again with COMMTRACE_TRACEBACK=1"
_LONGEST_CAUSE = 300


def wants_traceback() -> bool:
    return os.environ.get("COMMTRACE_TRACEBACK", "0") not in ("", "0")


def describe(error: BaseException) -> str:
    if isinstance(error, CommtraceError):
        return str(error)
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return OUT_OF_MEMORY
    return f"unexpected {type(error).__name__}: {first_line(str(error))}; {HOW_TO_REPORT}"


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_LONGEST_CAUSE] or "no cause was given"


def report_failure(error: BaseException) -> int:
    if wants_traceback():
        traceback.print_exception(error)
    # After a MemoryError, its frames still hold what filled the memory.
    traceback.clear_frames(error.__traceback__)
    return fail(describe(error))


def fail(message: str) -> int:
    # A path can hold a newline, or a terminal's escape code.
    line = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message)
    print("commtrace:", line, file=sys.stderr)
    return FAILED
