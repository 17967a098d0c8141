"""How much of each step's communication held the rank, and how much ran behind its work."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_BOUNDED, Ints, by_rank, integers
from commtrace.analysis.graph.holds import holds_by_rank, new_time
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
    bounded = by_rank(
        tables.collectives.lazy()
        .filter(IS_BOUNDED, ~pl.col("status").eq_missing("pending"))
        .select("rank", pl.col("step").fill_null(-1), "start_ns", "done_ns")
        .drop_nulls()
        .unique(maintain_order=True)
        .collect()
    )
    parts = [pl.DataFrame(schema=_SCHEMA)]
    for holds in holds_by_rank(tables, exact=pl.col("done_exact").fill_null(False)):
        held = np.where(holds.observed, holds.wait.clip(holds.start, holds.done), holds.done)
        step, exact = integers(holds.calls["step"], -1), holds.calls["exact"].to_numpy()
        columns = [step, holds.start, holds.done, holds.start + holds.launch, held, holds.observed, exact]
        columns = [each[holds.calls["done"].is_not_null().to_numpy()] for each in columns]
        if holds.rank in bounded:
            pairs = zip(columns, _of_replays(bounded.pop(holds.rank)), strict=True)
            columns = [np.concatenate(pair) for pair in pairs]
        parts.append(_of_rank(holds.rank, *columns))
    parts += (_of_rank(rank, *_of_replays(spans)) for rank, spans in bounded.items())
    durations = tables.steps.select("rank", "step", duration_ns=pl.col("end_ns") - pl.col("start_ns"))
    rows = pl.concat(parts, rechunk=True).sort("rank", maintain_order=True)
    rows = rows.with_columns(step=pl.when(pl.col("step") != -1).then("step"))
    return rows.join(durations, ["rank", "step"], "left", maintain_order="left")


def over_ranks(rows: pl.DataFrame) -> pl.DataFrame:
    """A row for each step, with the means of its `ranks`."""
    means = pl.col("duration_ns", *TIMES).mean()
    return rows.group_by("step").agg(pl.len().alias("ranks"), means, pl.all("time_exact"))


def over_parts(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Puts together the results of `over_ranks`. A step that is longer than a part has a row in several."""
    ranks = pl.col("ranks")
    sums = (pl.col(TIMES) * ranks).sum() / ranks.max()
    return pl.concat(parts).group_by("step").agg(pl.max("ranks", "duration_ns"), sums, pl.all("time_exact"))


def _of_replays(spans: pl.DataFrame) -> list[np.ndarray]:
    """Calls that ran at some unknown time in their replay's span."""
    step, start, done = (integers(spans[name], 0) for name in ("step", "start_ns", "done_ns"))
    return [step, start, done, start, done, *np.zeros((2, len(step)), bool)]


def _of_rank(rank: int, *columns: np.ndarray) -> pl.DataFrame:
    """A call held the rank from its `start` until it was `launched`, and again from `held` until `done`."""
    step, start, done, launched, held, observed, exact = columns
    steps, index = np.unique(step, return_inverse=True)
    twice, ends = np.tile(index, 2), np.concatenate([launched, done])
    exposed = _union_by_step(np.concatenate([start, held]), ends, twice)
    at_most = _union_by_step(np.concatenate([start, np.where(observed, held, start)]), ends, twice)
    at_most = np.maximum(at_most, exposed)
    # A call that outlives its step can cover time that the next step's calls are held for.
    total = np.maximum(_union_by_step(start, done, index), at_most)
    times = [total, exposed, total - at_most, at_most - exposed]
    rows = [np.full(len(steps), rank), steps, *times, np.bincount(index, ~exact) == 0]
    return pl.DataFrame(rows, schema=_SCHEMA, orient="col")


def _union_by_step(begins: Ints, ends: Ints, index: Ints) -> Ints:
    order = np.argsort(begins, kind="stable")
    return np.bincount(index[order], new_time(begins[order], ends[order])).astype(np.int64)
