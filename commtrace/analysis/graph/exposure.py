"""How much of each step's communication held the rank, and how much ran behind its work."""

import numpy as np
import polars as pl

from commtrace.analysis.calls import Ints, integers, on_backend
from commtrace.analysis.graph.activity import activities, new_time
from commtrace.analysis.join.outside_steps import set_apart
from commtrace.tables.schema import Tables

TIMES = ("communication_ns", "exposed_ns", "overlapped_ns", "unobserved_ns")
_SCHEMA = {"rank": pl.Int32, "step": pl.Int32, **dict.fromkeys(TIMES, pl.Int64), "time_exact": pl.Boolean}


def exposure_by_step(tables: Tables) -> pl.DataFrame:
    """A row for each rank and step that communicated, with `duration_ns` and the columns of `TIMES`.

    `communication_ns` is the time with any call in flight, and the sum of the other three. Where
    `time_exact` is false, it and `overlapped_ns` are upper bounds. Set-up and what follows the last step
    have rows of their own, with the negative numbers of `outside_steps`.
    """
    tables = set_apart(tables)
    extra = {"exact": pl.col("done_exact").fill_null(False), "real": ~on_backend(tables.groups, "fake")}
    parts = [pl.DataFrame(schema=_SCHEMA)]
    for activity in activities(tables.collectives, **extra):
        calls, start, done = activity.calls, activity.start, activity.done
        counted = (calls["real"] & calls["done"].is_not_null()).to_numpy()
        if not counted.any():
            continue
        steps, index = np.unique(integers(calls["step"], -1)[counted], return_inverse=True)
        start, done, held, observed = (a[counted] for a in (start, done, activity.held, activity.observed))
        total = _union_by_step(start, done, index)
        exposed = _union_by_step(np.where(observed, held, done), done, index)
        at_most = np.maximum(_union_by_step(np.where(observed, held, start), done, index), exposed)
        # A call that outlives its step can cover time that the next step's calls are held for.
        total = np.maximum(total, at_most)
        exact = np.bincount(index, ~calls["exact"].to_numpy()[counted]) == 0
        columns = [
            np.full(len(steps), activity.rank),
            steps,
            total,
            exposed,
            total - at_most,
            at_most - exposed,
        ]
        parts.append(pl.DataFrame([*columns, exact], schema=_SCHEMA, orient="col"))
    durations = tables.steps.select("rank", "step", duration_ns=pl.col("end_ns") - pl.col("start_ns"))
    rows = pl.concat(parts, rechunk=True).with_columns(step=pl.when(pl.col("step") != -1).then("step"))
    return rows.join(durations, ["rank", "step"], "left", maintain_order="left")


def _union_by_step(begins: Ints, ends: Ints, index: Ints) -> Ints:
    order = np.argsort(begins, kind="stable")
    return np.bincount(index[order], new_time(begins[order], ends[order])).astype(np.int64)
