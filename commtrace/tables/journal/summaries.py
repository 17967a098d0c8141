"""Turns a journal's history into its rows of the table of step summaries."""

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.history import History
from commtrace.tables.part import Ranges, meet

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


def merged_outside(rows: pl.DataFrame, steps: Ranges) -> pl.DataFrame:
    """One rank's summaries, with one row for each stretch of finished ones that have none of those steps."""
    first, count = rows["first_step"].to_numpy(), rows["steps"].to_numpy()
    stays = meet(first, first + count - 1, steps) | (count == 0) | ~rows["complete"].to_numpy()
    stretch = pl.Series("stretch", np.cumsum(stays | np.roll(stays, 1)))
    figures = {
        **{name: pl.first(name) for name in ("rank", "first_step", "start_ns", "complete")},
        **{name: pl.max(name) for name in ("end_ns", "longest_step_ns", "most_work_ns")},
        "least_work_ns": pl.min("least_work_ns"),
        "longest_step": pl.col("longest_step").sort_by("longest_step_ns").last(),
    }
    columns = (figures.get(name, pl.sum(name)) for name in rows.columns)
    return rows.group_by(stretch, maintain_order=True).agg(columns).drop("stretch")
