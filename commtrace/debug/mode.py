"""DebugMode: the tree of calls behind a stretch of code, joined with the native tags."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any

from commtrace.api import Run
from commtrace.capture.context.placements import format_placements
from commtrace.debug import calls, internals
from commtrace.debug.formatting import format_error
from commtrace.debug.recorder import FunctionMode, OperatorMode, Recorder
from commtrace.errors import CommtraceError


def _placements_text(placements: str | Iterable[Any]) -> str:
    if isinstance(placements, str):
        return placements
    placements = getattr(placements, "placements", placements)
    return format_placements(placements if isinstance(placements, Iterable) else [placements])


class DebugMode:
    """Records torch functions, DTensor operators, redistributions, collectives and local operators.

    Each `with` starts a new tree. `record_bookkeeping` adds attribute getters, sharding propagation and
    torch's other work on its own behalf.
    """

    @internals.outside_graphs
    def __init__(
        self,
        record_torchfunction: bool = True,
        record_faketensor: bool = False,
        record_realtensor: bool = True,
        *,
        record_bookkeeping: bool = False,
    ) -> None:
        self._record_functions = record_torchfunction
        self._options = {
            "fake": record_faketensor,
            "real": record_realtensor,
            "bookkeeping": record_bookkeeping,
        }
        self._recorder = Recorder(**self._options)
        self._modes: ExitStack | None = None

    @internals.outside_graphs
    def __enter__(self) -> DebugMode:
        if self._modes is not None:
            raise CommtraceError("this DebugMode is already active; make another one to nest them")
        recorder = self._recorder = Recorder(**self._options)
        recorder.trace.start_if_distributed()
        self._modes = ExitStack()
        self._modes.enter_context(OperatorMode(recorder))
        if self._record_functions:
            self._modes.enter_context(FunctionMode(recorder))
        return self

    @internals.outside_graphs
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        modes, self._modes = self._modes, None
        if modes is not None:
            modes.close()
            self._recorder.trace.stop(error)

    @property
    def operators(self) -> list[calls.Call]:
        """One call for each line of `debug_string()`."""
        return calls.listed(self._recorder.roots)

    @property
    def run(self) -> Run:
        """This rank's tables. They are empty in a process with no process group."""
        tracer = self._recorder.trace.tracer
        if tracer is not None:
            return tracer.run
        from commtrace.tables.schema import COLLECTIVES, Tables

        return Run(Tables(world_size=None, collectives=COLLECTIVES.to_frame()))

    @internals.outside_graphs
    def debug_string(self, comms: bool = False, only_comms: bool = False) -> str:
        """The tree. `comms` adds the native tags, and `only_comms` keeps the branches that communicate."""
        rows = None
        if comms:
            times = self.run.collectives.select(calls.TIME_COLUMNS)
            rows = {row["id"]: row for row in times.iter_rows(named=True)}
        return calls.render(self._recorder.roots, rows, only_comms)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the tree and its collectives for Perfetto (.pftrace) or Chrome (.json, .json.gz)."""
        from commtrace.debug.timeline import export

        export(self._recorder.roots, self.run, path)

    @contextmanager
    def record_redistribute_calls(
        self, arg_idx: int | None, src: str | Iterable[Any], dst: str | Iterable[Any]
    ) -> Iterator[None]:
        """Put the calls inside under one's own redistribution. `src` and `dst` are placements or text."""
        if self._modes is None:
            yield
            return
        recorder, failure = self._recorder, None
        recorder.redistribution_started(None, _placements_text(src), _placements_text(dst), arg_idx)
        try:
            yield
        except BaseException as error:
            failure = format_error(error)
            raise
        finally:
            recorder.redistribution_ended(failure is not None, failure)
