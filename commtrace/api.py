"""The public front. It joins the layers, and imports each of them on first use."""

from __future__ import annotations

import os
import sys
import warnings
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

    from commtrace.capture.observer import Observer
    from commtrace.report.sections import Report, ReportedRun
    from commtrace.tables.schema import Tables


class Run:
    """A traced job's tables, as Polars DataFrames. Made by `load` and `Tracer.run`."""

    def __init__(self, tables: Tables) -> None:
        from commtrace.analysis.join.ranks import join_ranks

        self._tables = join_ranks(tables)

    @cached_property
    def collectives(self) -> pl.DataFrame:
        """A row for each call on each rank."""
        return _public(self._tables.collectives)

    @cached_property
    def redistributions(self) -> pl.DataFrame:
        """A row for each DTensor redistribution on each rank, whether or not it moved data."""
        return _public(self._tables.redistributions)

    @cached_property
    def replays(self) -> pl.DataFrame:
        """A row for each launch, on each rank, of a CUDA graph that holds collectives."""
        return _public(self._tables.replays)

    @cached_property
    def groups(self) -> pl.DataFrame:
        """A row for each process group."""
        return _public(self._tables.groups)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """A row for each finished step on each rank."""
        from commtrace.report.notebook import steps_table

        return steps_table(self._tables)

    @cached_property
    def findings(self) -> pl.DataFrame:
        """A row for each thing to change, the certain ones first."""
        from commtrace.report.notebook import findings_table

        return findings_table(self._report)

    @property
    def notes(self) -> tuple[str, ...]:
        """What is missing from the tables or was left out, a sentence each."""
        return self._tables.notes

    def report(self) -> dict[str, Any]:
        """The keys of `commtrace report --json`. It prints as the terminal's report."""
        from commtrace.report.notebook import ReadableReport

        return ReadableReport(self._report)

    def export(self, path: str | os.PathLike[str], *, table: str | None = None) -> None:
        """Write a timeline (.pftrace, .json, .json.gz) or a table (.parquet, .csv, .jsonl).

        `table` is "collectives" (the default), "redistributions", "replays" or "groups".
        """
        from commtrace.export.formats import export

        export(self._tables, path, table=table)

    @cached_property
    def _reported(self) -> ReportedRun:
        from commtrace.report.sections import ReportedRun

        return ReportedRun(self._tables, self._tables)

    @cached_property
    def _report(self) -> Report:
        from commtrace.report.document import summarise

        return summarise(self._reported)

    def _repr_html_(self) -> str:
        from commtrace.report.html.page import summary

        return summary(self._report, self._reported)

    def __repr__(self) -> str:
        collectives, redistributions = self._tables.collectives.height, self._tables.redistributions.height
        return f"<commtrace.Run: {collectives:,} collectives, {redistributions:,} redistributions>"


def _public(table: pl.DataFrame) -> pl.DataFrame:
    from commtrace.tables.schema import public

    return public(table)


def load(path: str | os.PathLike[str], *, run: int | None = None) -> Run:
    """Read journals or torch.profiler traces: a folder, or one file. `run` picks among a folder's runs."""
    from commtrace.tables.reader import read

    tables = read(path, run=run)
    lost = tables.ranks["lost_collectives"].sum() or tables.ranks["lost_redistributions"].sum()
    if lost or tables.skipped_journals:
        warnings.warn(f"{path}: records were lost to damage. {' '.join(tables.notes)}", stacklevel=2)
    return Run(tables)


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

        self._recording.flush()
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
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from commtrace.capture import compiled_step

        compiled_step.step()
    elif (recording := sys.modules.get("commtrace.capture.recording")) is not None:
        recording.step()


def get_include() -> str:
    """The folder that holds `param_comms.h`, for an extension's include path."""
    from commtrace.capture.native.build import source_folder

    return str(source_folder())
