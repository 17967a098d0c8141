"""Choose the steps that stand for a run, so that a replay's cost does not grow with the run's length."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import Ints
from commtrace.analysis.graph.model import Graph

# A replay takes time for each point of one rank in turn, and for all ranks' points together.
_POINTS_IN_TURN, MOST_POINTS = 5_000, 400_000
# A replayed point takes about three times the memory of a recorded one, so a smaller graph gets fewer.
_SHARE, _FEWEST_POINTS = 1 / 3, 150_000
_WINDOW_STEPS, _MOST_WINDOWS = 4, 50
_SHORT_LEAD_IN = 1 / 4  # of a step
# Of a longer step, such as a whole run that counts none, only the beginning is replayed.
_LONGEST_STEP_POINTS = 20_000


@dataclass(frozen=True)
class Sample:
    steps: list[int]
    points: Ints  # rows of `Graph.points`: those of the steps, and of each one's predecessor as a lead-in


def sample(graph: Graph, steps: Collection[int] | None = None) -> Sample:
    """All of `steps`, by default the steady ones, or else windows that are spread evenly over them."""
    wanted = sorted(graph.steady_steps if steps is None else steps)
    sizes = graph.step_sizes.filter(pl.col("step").is_in(wanted))
    wanted = sorted(sizes["step"])
    if not wanted:
        return Sample([], np.zeros(0, np.int64))
    deepest, widest = sizes.select(pl.col("deepest", "points").mean()).row(0)
    affordable = int(min(max(graph.points.height * _SHARE, _FEWEST_POINTS), MOST_POINTS) / widest)
    if len(wanted) > min(affordable, _POINTS_IN_TURN / deepest):
        # Windows with a gap between them are replayed side by side.
        length = int(np.clip(min(affordable - 1, _POINTS_IN_TURN / deepest), 1, _WINDOW_STEPS))
        count = int(np.clip(min(affordable / (length + 1), len(wanted) / (length + 2)), 1, _MOST_WINDOWS))
        firsts = ((np.arange(count) + 0.5) * len(wanted) / count - length / 2).astype(int).clip(0)
        wanted = [step for first in firsts for step in wanted[first : first + length]]
    chosen = pl.col("step").is_in([*wanted, *(step - 1 for step in wanted)])
    rows = graph.points.select("rank", "step", "at_ns").with_row_index("row").filter(chosen)
    if affordable < 2:
        # There is room only for the end of the lead-in.
        is_late = pl.col("at_ns").rank("max").over("step") > (1 - _SHORT_LEAD_IN) * pl.len().over("step")
        rows = rows.filter(pl.col("step").is_in(wanted) | is_late)
    if sizes["deepest"].max() > _LONGEST_STEP_POINTS:  # type: ignore[operator]
        beyond = pl.int_range(pl.len()).over("rank", "step") >= _LONGEST_STEP_POINTS
        rows = rows.with_columns(cut=pl.when(beyond).then("at_ns"))
        rows = rows.filter((pl.col("at_ns") < pl.min("cut").over("step")).fill_null(True))
    return Sample(wanted, rows["row"].to_numpy().astype(np.int64))
