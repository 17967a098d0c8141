"""The public front. It joins the layers, and imports each of them on first use."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commtrace.capture.observer import Observer
    from commtrace.tables.schema import Tables


class Run:
    """A traced job's tables."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables


def load(path: str | os.PathLike[str], *, run: int | None = None) -> Run:
    """Read a folder of journals, or one journal. `run` picks among several runs in a folder."""
    from commtrace.tables.reader import read

    return Run(read(path, run=run))


class Tracer:
    """Traces this process between `__enter__` and `__exit__`. Made by `trace`."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        max_size: int | str | None = None,
        stall_after: float | None = None,
        observer: Observer | None = None,
    ) -> None:
        from commtrace.capture.recording import Recording

        self._recording = Recording(folder, max_size, stall_after, observer)
        self._run: Run | None = None

    def __enter__(self) -> Tracer:
        self._recording.start()
        self._run = None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._recording.stop(error)

    @property
    def run(self) -> Run:
        """This rank's tables. Inside the `with`, they hold what has happened so far."""
        from commtrace.tables.reader import read

        run = self._run or Run(read(self._recording.path))
        if not self._recording.active:
            self._run = run
        return run


def trace(
    folder: str | os.PathLike[str] | None = None,
    *,
    max_size: int | str | None = None,
    stall_after: float | None = None,
) -> Tracer:
    """Trace every collective of this process inside a `with`.

    The journal goes into `folder`, or into a temporary one that lasts as long as the tracer. At `max_size`
    (bytes, or text such as "200MB"; by default 1 GiB) its oldest records are dropped. After `stall_after`
    seconds without progress (by default 60; 0 for never), every thread's Python stack is saved.
    """
    return Tracer(folder, max_size, stall_after)


def step() -> None:
    """End a step. Once this is called, optimizer steps are not counted. Outside a trace it does nothing."""
    recording = sys.modules.get("commtrace.capture.recording")
    if recording is not None:
        recording.step()


def get_include() -> str:
    """The folder that holds `param_comms.h`, for an extension's include path."""
    package = Path(__file__).resolve().parent
    installed = package / "csrc"
    return str(installed if installed.is_dir() else package.parent / "csrc")
