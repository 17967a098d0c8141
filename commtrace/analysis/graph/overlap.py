"""How much of each rank's communication ran beside computation, from a profiler's kernels."""

import numpy as np
import polars as pl

from commtrace.tables.schema import Tables

OVERLAP = pl.Schema(
    {
        "rank": pl.Int32(),
        "kernel_ns": pl.Int64(),  # the sum of all communication kernels' durations
        "overlap_percent": pl.Float64(),  # as HolisticTraceAnalysis computes it
        "exact_overlap_percent": pl.Float64(),  # over the whole trace, to the nanosecond
    }
)


def overlap(tables: Tables) -> pl.DataFrame:
    """A row for each rank that ran a communication kernel. Journals hold no kernels, and give none."""
    rows = []
    for (rank,), kernels in sorted(tables.kernels.partition_by("rank", as_dict=True).items()):
        communication = kernels.filter("is_communication")
        if not communication.is_empty():
            total = (communication["end_ns"] - communication["start_ns"]).sum()
            rows.append((rank, total, _percent(_as_in_hta(kernels)), _percent(kernels)))
    return pl.DataFrame(rows, OVERLAP, orient="row")


def _as_in_hta(kernels: pl.DataFrame) -> pl.DataFrame:
    """Without the last of several steps, which may be incomplete, and shrunk to whole microseconds."""
    kernels = kernels.filter("before_last_step")
    return kernels.with_columns(start_ns=(pl.col("start_ns") + 999) // 1000, end_ns=pl.col("end_ns") // 1000)


def _percent(kernels: pl.DataFrame) -> float | None:
    communicating = _covered(kernels.filter("is_communication"))
    computing = _covered(kernels.filter(~pl.col("is_communication")))
    return 100 * (communicating + computing - _covered(kernels)) / communicating if communicating else None


def _covered(kernels: pl.DataFrame) -> int:
    """The time during which at least one of them ran."""
    starts, ends = kernels.sort("start_ns").select("start_ns", "end_ns").to_numpy().T
    reached = np.concatenate([starts[:1], np.maximum.accumulate(ends)[:-1]])
    return int(np.maximum(ends - np.maximum(starts, reached), 0).sum())
