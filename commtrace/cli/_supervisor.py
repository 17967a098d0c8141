"""Runs a command in a child process, to report the failures that Python cannot catch.

When memory runs out, Polars aborts the process, OpenBLAS exits with 1, or the kernel kills it. A panic in
Polars prints several lines of its own before it becomes an exception.
"""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from types import FrameType
from typing import IO, NoReturn

from commtrace.cli._failures import FAILED, HOW_TO_REPORT, OUT_OF_MEMORY, fail, first_line, report_failure

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The child adds this to its status, which tells it from that of a library that calls exit().
_OWN_STATUS = 100


def supervise(command: Callable[[], int]) -> int:
    """`command` returns 0, 1 or 2. This process must have started no threads."""
    try:
        native_errors = tempfile.TemporaryFile()  # noqa: SIM115
        lifeline, parents_end = os.pipe()
        child = os.fork()
    except OSError:
        return command()
    if child == 0:
        os.close(parents_end)
        _be_the_child(command, native_errors, lifeline)
    for number in _FORWARDED:
        signal.signal(number, lambda number, frame: os.kill(child, number))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for number in _FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    with native_errors:
        native_errors.seek(0)
        return _conclude(status, native_errors.read().decode(errors="replace"))


def _conclude(status: int, native_errors: str) -> int:
    if -status in _FORWARDED:
        signal.raise_signal(-status)
    if status - _OWN_STATUS == FAILED:
        return FAILED
    if status - _OWN_STATUS in (0, 1):
        sys.stderr.write(native_errors)
        return status - _OWN_STATUS
    if "memory allocation" in native_errors.lower():  # the words of Rust and of OpenBLAS
        return fail(OUT_OF_MEMORY)
    if status == -signal.SIGKILL:
        return fail(f"killed, most likely for running {OUT_OF_MEMORY}")
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    return fail(f"crashed ({how}): {first_line(native_errors)}; {HOW_TO_REPORT}")


def _be_the_child(command: Callable[[], int], native_errors: IO[bytes], lifeline: int) -> NoReturn:
    status = FAILED
    try:
        # Python's own messages and progress bars still reach the terminal at once.
        sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")
        os.dup2(native_errors.fileno(), 2)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt_once)
        threading.Thread(target=_end_with_the_parent, args=[lifeline], daemon=True).start()
        status = command()
        sys.stderr.flush()
    except SystemExit as request:  # from argparse
        status = FAILED if request.code else 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except Exception as error:
        status = report_failure(error)
    finally:
        os._exit(_OWN_STATUS + status)


def _interrupt_once(number: int, frame: FrameType | None) -> NoReturn:
    """Ctrl-C comes from the terminal and through the parent. The second must not cut the cleanup short."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    raise KeyboardInterrupt


def _end_with_the_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(FAILED)
