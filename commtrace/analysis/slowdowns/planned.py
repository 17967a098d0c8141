"""Tell work that one rank does by design, such as a checkpoint or an evaluation, from a slow rank."""

import numpy as np
import polars as pl

from commtrace.analysis.calls import Floats, Ints, by_rank
from commtrace.analysis.slowdowns.own_work import OwnWork


def is_planned(own: OwnWork, row: int, columns: Ints, excess: Floats) -> bool:
    """It is occasional, and either ends at a call that only such steps make, or is rank 0's between steps."""
    gaps, is_first_rank = np.diff(columns if own.steps is None else own.steps[columns]), own.ranks[row] == 0
    if 2 * len(columns) > own.work.shape[1] + 1 or 2 * np.sum(gaps == 1) > len(gaps):
        return False
    # A checkpoint and an evaluation can each have their own period.
    is_regular = 2 * np.bincount(gaps).max(initial=0) > len(gaps)
    if own.steps is None or not (is_first_rank or len(columns) > 1):
        return bool(is_first_rank and is_regular)
    column = columns[excess[row, columns].argmax()]
    position, call = longest_point(own, row, column)
    if call is not None and steps_that_make(own, row, call) <= min(len(columns) + 1, len(own.steps) / 2):
        return True
    if not is_first_rank:
        return False
    passes = own.spans("forward", "backward").filter(row=row)
    if not passes.is_empty():
        return _lies_between_steps(own, passes, own.steps[column], excess[row, column])
    # Without spans, only its regularity sets it apart from a pause early in the forward pass.
    return bool(position == own.counts[row, column] - 1 or (position == 0 and is_regular))


def longest_point(own: OwnWork, row: int, column: int) -> tuple[int, int | None]:
    """The position in that window of the point after the most work, and its call."""
    points = own.graph.points.slice(own.first[row, column], own.counts[row, column])
    position = points["work_ns"].arg_max() or 0
    return position, points["call"][position]


def steps_that_make(own: OwnWork, row: int, call: int | None) -> int:
    """In how many steady steps the rank makes a call like that one."""
    if call is None:
        return 0
    calls = own.graph.tables.collectives
    op, source = calls.select("op", "source").row(call)
    steps = by_rank(calls)[int(own.ranks[row])].filter(
        pl.col("op").eq_missing(op), pl.col("source").eq_missing(source)
    )["step"]
    return len(set(steps.unique()).intersection(own.graph.steady_steps))


def _lies_between_steps(own: OwnWork, passes: pl.DataFrame, step: int, excess: float) -> bool:
    """Whether that step has more passes than usual, or its excess lies before the first or after the last."""
    steps = passes.group_by("rank", "step").agg(count=pl.len(), busy=pl.max("end_ns") - pl.min("start_ns"))
    beyond = pl.col("count", "busy") - pl.col("count", "busy").quantile(0.5, "lower")
    unusual = steps.with_columns(beyond).filter(step=step)
    return unusual.is_empty() or unusual["count"].item() > 0 or unusual["busy"].item() < excess / 2
