"""Turns a journal's history into its rows of the table of step summaries."""

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.history import History

_OF_ONE_STEP = ("longest_step", "longest_step_ns", "least_work_ns", "most_work_ns")


def step_summaries(rank: int, to_unix_ns: int, history: History) -> pl.DataFrame:
    columns = dict(zip(layout.SUMMARY, history.summaries.T, strict=True))
    steps, lengths = columns["steps"], columns.pop("length_ns")
    after = np.cumsum(steps) + np.int64(history.steps_before)
    end = history.start_ns + np.cumsum(lengths) + np.int64(history.time_before_ns)
    is_sound = (history.summaries >= 0).all(axis=1) & (columns["longest_step"] <= steps)
    is_sound &= (after.view(np.uint64) < 1 << 31) & (end.view(np.uint64) < layout.MAX_MONOTONIC_NS)
    columns |= {
        "first_step": after - steps,
        "longest_step": after - steps + columns["longest_step"],
        "start_ns": end - lengths + to_unix_ns,
        "end_ns": end + to_unix_ns,
        "complete": end <= history.complete_until_ns,
    }
    # Each row's place follows from those before it, so damage spoils all later ones.
    rows = pl.DataFrame(columns).filter(np.logical_and.accumulate(is_sound))
    rows = rows.with_columns(pl.when(pl.col("steps") > 0).then(pl.col(_OF_ONE_STEP)), rank=rank)
    return rows.select(schema.STEP_SUMMARIES.names()).cast(schema.STEP_SUMMARIES)
