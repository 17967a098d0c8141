"""The ways in which a process ends that an exit handler cannot tell apart, or does not see at all."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def uncaught_error() -> BaseException | None:
    """In an exit handler, the exception that ended the program."""
    frames = getattr(sys, "last_traceback", None)
    # pytest and consoles set these too, for exceptions that they caught.
    reached_the_top = frames is not None and frames.tb_frame.f_back is None
    return getattr(sys, "last_value", None) if reached_the_top else None


def before_abrupt_exit(callback: Callable[[int], None]) -> None:
    """Calls back with the status of `os._exit`, which ends every forked worker and runs no exit handler."""
    leave = os._exit

    @functools.wraps(leave)
    def _exit(status: int) -> NoReturn:
        try:
            callback(status)
        finally:
            leave(status)

    vars(os)["_exit"] = _exit


def after_failed_worker(callback: Callable[[BaseException], None]) -> None:
    """Calls back with the exception that ends a worker of multiprocessing, which catches it itself."""
    from multiprocessing.process import BaseProcess

    def run(work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            hide_frame(error)
            if not isinstance(error, SystemExit):
                callback(error)
            elif error.code:
                # torch's spawn hands a worker's exception to the parent, and exits while handling it.
                callback(error.__context__ or error)
            raise

    # On the instance, because a subclass may have a run() of its own.
    def starting(process: Any, *arguments: Any, **keywords: Any) -> Any:
        process.run = functools.partial(run, process.run)
        return start(process, *arguments, **keywords)

    start = BaseProcess._bootstrap  # type: ignore[attr-defined]
    BaseProcess._bootstrap = starting  # type: ignore[attr-defined]


def is_pool_worker() -> bool:
    """A pool of multiprocessing kills its workers when all has gone well, which is no death to report."""
    from multiprocessing.process import current_process

    return "PoolWorker-" in current_process().name


def hide_frame(error: BaseException) -> None:
    """Takes the wrapper that caught `error` out of its traceback. Python 3.10 puts it back."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
