"""Reads everything that a profile shows, operators and kernels included, for drawing rather than analysis."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables.files import list_files
from commtrace.tables.journal.layout import SUFFIX
from commtrace.tables.kineto.events import MAX_MICROSECONDS, Trace, nanoseconds
from commtrace.tables.kineto.folder import SUFFIXES, read_each_rank

# On a device, `pid` is the device and `tid` the stream.
_ON_DEVICE = "^(kernel|gpu_.*|cuda_sync|Kernel|Memcpy|Memset)$"
_TEXT_FIELDS = {"name": "name", "category": "cat", "pid": "pid", "tid": "tid"}


class _WholeTrace(Trace):
    def __init__(self, path: Path) -> None:
        self._batches: list[pl.DataFrame] = []
        super().__init__(path)

    def _add_events(self, events: list[Any]) -> None:
        super()._add_events(events)
        events = [e for e in events if e.cat != "Trace" and max(abs(e.ts), abs(e.dur)) < MAX_MICROSECONDS]
        text = {
            column: pl.Series([str(getattr(event, field)) for event in events], dtype=pl.Categorical)
            for column, field in _TEXT_FIELDS.items()
        }
        starts = nanoseconds([event.ts for event in events])
        ends = starts + nanoseconds([event.dur for event in events])
        self._batches.append(pl.DataFrame({**text, "start_ns": starts, "end_ns": ends}))

    def slices(self) -> pl.DataFrame:
        return pl.concat(self._batches).with_columns(
            pl.col("start_ns", "end_ns") + self.base_ns,
            on_device=pl.col("category").cast(pl.String).str.contains(_ON_DEVICE),
        )


def read_slices(
    path: str | os.PathLike[str], progress: Callable[[int, int], None]
) -> tuple[dict[int, tuple[Path, pl.DataFrame]], list[str]]:
    """Each rank's file and slices, and notes.

    The columns are `name`, `category`, `pid`, `tid`, `on_device`, and `start_ns` and `end_ns` in Unix time.
    """
    path = Path(path)
    files = [file for file in list_files(path) if file == path or file.suffix.lower() in SUFFIXES]
    if not files or files[0].suffix == SUFFIX:
        raise CommtraceError(f"{path} holds no torch.profiler traces")
    return read_each_rank(
        path, files, _WholeTrace, lambda trace, rank: (trace.path, trace.slices()), progress
    )
