"""When a rank was held by its calls, and when it did work of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commtrace.analysis.calls import IS_BOUNDED, NEVER, Ints, batches, by_rank, integers, is_op

_ON_DEVICE = pl.col("device_ns").is_not_null()
_IS_ASYNC = pl.col("is_async").fill_null(True)  # or not known to block
_IS_BUCKET = _IS_ASYNC & pl.col("cause").eq_missing("ddp") & pl.col("wait_ns").is_null()
_COLUMNS = {
    "rank": pl.col("rank"),
    "step": pl.col("step"),
    "start": pl.col("start_ns"),
    "done": pl.when(~pl.col("status").eq_missing("pending")).then("done_ns"),
    # On a GPU, wait() holds a stream at a time that the host does not see.
    "waited": pl.when(~_IS_ASYNC & ~IS_BOUNDED).then("start_ns").when(~_ON_DEVICE).then("wait_ns"),
    "abandoned": pl.col("_abandoned").fill_null(False),
    "is_send": is_op("send"),
    "is_bucket": _IS_BUCKET & ~_ON_DEVICE & ~IS_BOUNDED,
    "bucket": pl.col("bucket"),
}


@dataclass(frozen=True)
class Activity:
    """One rank's calls in order of start. Call i holds the rank from `held[i]` to `done[i]`."""

    rank: int
    calls: pl.DataFrame
    start: Ints
    done: Ints  # the start, for a call that has not ended
    held: Ints  # `done`, for a call that held nobody
    observed: NDArray[np.bool_]  # False where `held` is only the earliest that is likely

    def own_gaps(self) -> Ints:
        """For each call, the time since the one before began, less what of it the rank was held."""
        order = np.argsort(self.held, kind="stable")
        begins, ends = self.held[order], np.maximum.accumulate(self.done[order])
        total = np.cumsum(new_time(begins, self.done[order]))
        last = np.searchsorted(begins, self.start, "right") - 1
        held_so_far = np.where(last < 0, 0, total[last] - np.maximum(ends[last] - self.start, 0))
        own = self.start - held_so_far
        return np.diff(own, prepend=own[:1])


def activities(collectives: pl.DataFrame, **extra: pl.Expr) -> Iterator[Activity]:
    """Each rank's activity. Its `calls` have the `extra` columns too."""
    for batch in batches(collectives):
        timed = batch.lazy().select(**_COLUMNS, **extra).drop_nulls("start").collect()
        for rank, calls in by_rank(timed).items():
            yield _activity(
                rank, calls if calls["start"].is_sorted() else calls.sort("start", maintain_order=True)
            )


def new_time(begins: Ints, ends: Ints) -> Ints:
    """How much each interval adds to the union of those before it. They must be in order of beginning."""
    covered = np.concatenate([begins[:1], np.maximum.accumulate(ends)[:-1]])
    return np.maximum(ends - np.maximum(begins, covered), 0)


def _activity(rank: int, calls: pl.DataFrame) -> Activity:
    start, waited = integers(calls["start"], 0), integers(calls["waited"], NEVER)
    done = np.maximum(integers(calls["done"], 0), start)
    is_bucket, abandoned = calls["is_bucket"].to_numpy(), calls["abandoned"].to_numpy()
    # Nothing records a wait on a future. It cannot have begun before the last call issued in the meantime.
    latest = np.searchsorted(start, done, "right") - 1
    if is_bucket.any():
        # DDP waits once a backward pass, after it has issued its last bucket.
        bucket, step = integers(calls["bucket"], -1), integers(calls["step"], 0)
        rows = np.flatnonzero(is_bucket)
        goes_on = (np.diff(bucket[rows]) > 0) & (np.diff(step[rows]) == 0)
        ends = rows[np.append(~goes_on, True)]
        latest[rows] = np.maximum(latest[rows], ends[np.searchsorted(ends, rows)])
    held = np.where(
        waited < NEVER, waited, np.where(abandoned | calls["is_send"].to_numpy(), done, start[latest])
    )
    return Activity(
        rank, calls, start, done, np.clip(held, start, done), (waited < NEVER) | is_bucket | abandoned
    )
