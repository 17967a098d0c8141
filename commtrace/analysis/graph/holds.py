"""When a rank issued each of its calls, and when the call held it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    IS_BOUNDED,
    NEVER,
    Flags,
    Ints,
    batches,
    by_rank,
    integers,
    is_op,
    on_backend,
)
from commtrace.analysis.graph import streams
from commtrace.tables.schema import Tables

_ON_DEVICE = pl.col("device_ns").is_not_null()
_IS_ASYNC = pl.col("is_async").fill_null(True)  # or not known to block
_ON_HOST_ASYNC = _IS_ASYNC & ~_ON_DEVICE
_DONE = pl.when(~pl.col("status").eq_missing("pending")).then("done_ns")
_COLUMNS = {
    "rank": pl.col("rank"),
    "id": pl.col("id"),
    "step": pl.col("step"),
    "thread": pl.col("thread"),
    "in_model": pl.col("phase").ne_missing("other"),
    "in_backward": pl.col("phase").eq_missing("backward"),
    "asked": pl.coalesce("issue_ns", "start_ns"),
    "start": pl.col("start_ns"),
    "done": _DONE,
    "on_device": _ON_DEVICE,
    "blocking": ~_IS_ASYNC,
    # On a GPU, wait() holds a stream and not the host.
    "waited": pl.when(_ON_HOST_ASYNC).then("wait_ns"),
    "launch": pl.when(_ON_HOST_ASYNC).then(
        pl.col("blocked_ns") - (_DONE - pl.col("wait_ns")).clip(lower_bound=0).fill_null(0)
    ),
    "abandoned": pl.col("_abandoned").fill_null(False),
    "is_send": is_op("send"),
    "bucket": pl.when(_ON_HOST_ASYNC, pl.col("cause").eq_missing("ddp")).then(pl.col("bucket").fill_null(-1)),
    **streams.COLUMNS,
}


@dataclass(frozen=True)
class Holds:
    """One rank's calls in order of start, on the timeline of its host, or on a GPU of its compute stream."""

    rank: int
    calls: pl.DataFrame  # has each one's `row` in `collectives`
    start: Ints
    done: Ints  # the start, for a call that has not ended
    issue: Ints  # when the rank let it go, which for a queued kernel is before its start
    launch: Ints  # how long an asynchronous call kept its caller before it returned
    wait: Ints  # it held the rank from here until `done`; NEVER if the rank did not wait for it
    blocking: Flags  # it was issued and waited for in one go
    observed: Flags  # False where `wait` is inferred


def holds_by_rank(tables: Tables, **extra: pl.Expr) -> Iterator[Holds]:
    """Calls that took no time or have no times of their own are left out. `extra` adds to `calls`."""
    timed = pl.col("start_ns").is_not_null() & ~IS_BOUNDED & ~on_backend(tables.groups, "fake")
    stream_waits = by_rank(tables.stream_waits.sort("rank", maintain_order=True))
    kernels = streams.compute_kernels(tables)
    pids = dict(tables.ranks.select("rank", "pid").iter_rows())
    first = 0
    for batch in batches(tables.collectives):
        rows = batch.lazy().with_row_index("row", first).filter(timed).select("row", **_COLUMNS, **extra)
        first += batch.height
        for rank, calls in by_rank(rows.collect()).items():
            if not calls["start"].is_sorted():
                calls = calls.sort("start", maintain_order=True)
            yield _holds(rank, calls, pids.get(rank), stream_waits.get(rank), kernels.get(rank))


def _holds(
    rank: int,
    calls: pl.DataFrame,
    pid: int | None,
    stream_waits: pl.DataFrame | None,
    kernels: pl.DataFrame | None,
) -> Holds:
    start = integers(calls["start"], 0)
    done = np.maximum(integers(calls["done"], 0), start)
    on_device, blocking = calls["on_device"].to_numpy(), calls["blocking"].to_numpy()
    issue, wait = start, np.where(blocking, start, integers(calls["waited"], NEVER))
    observed = (wait < NEVER) | (calls["abandoned"].to_numpy() & ~on_device)
    if on_device.any():
        placed = streams.place(calls.filter("on_device"), stream_waits, kernels)
        issue, blocking = issue.copy(), blocking.copy()
        for whole, part in zip((issue, wait, blocking, observed), placed, strict=True):
            whole[on_device] = part
    if not observed.all():
        inferred, certain = _inferred_waits(calls, issue, done)
        wait, observed = np.where(observed, wait, inferred), observed | certain
    aside = _in_background(calls, pid) & ~on_device
    wait = np.where(aside | calls["done"].is_null().to_numpy(), NEVER, np.maximum(wait, issue))
    launch = np.where(aside, 0, integers(calls["launch"], 0).clip(0, np.minimum(wait, done) - issue))
    # A call that is issued during a blocking one, as in a batch, does not follow from that one's end.
    issued = np.sort(issue)
    alone = np.searchsorted(issued, done) - np.searchsorted(issued, issue) <= 1
    return Holds(rank, calls, start, done, issue, launch, wait, blocking & alone & (wait < NEVER), observed)


def _inferred_waits(calls: pl.DataFrame, issue: Ints, done: Ints) -> tuple[Ints, Flags]:
    """A wait that left no record cannot have begun before the last call issued in the meantime."""
    issued = np.sort(issue)
    wait = issued[(np.searchsorted(issued, done) - 1).clip(0)]
    is_bucket = calls["bucket"].is_not_null().to_numpy()
    if is_bucket.any():
        # DDP waits once a backward pass, as soon as it has issued its last bucket.
        rows = np.flatnonzero(is_bucket)
        bucket, step = integers(calls["bucket"], -1)[rows], integers(calls["step"], 0)[rows]
        # Where buckets have no numbers, only a call outside the backward pass shows that it has ended.
        outside = np.cumsum(~is_bucket & ~calls["in_backward"].to_numpy())[rows]
        begins_again = np.where(bucket[1:] < 0, np.diff(outside) > 0, np.diff(bucket) <= 0)
        last = rows[np.append(begins_again | (np.diff(step) != 0), True)]
        wait[rows] = np.maximum(wait[rows], issue[last[np.searchsorted(last, rows)]])
    return np.where(calls["is_send"].to_numpy(), NEVER, wait), is_bucket


def _in_background(calls: pl.DataFrame, pid: int | None) -> Flags:
    """Calls of a thread that runs beside the training, as an asynchronous checkpoint's does."""
    threads = integers(calls["thread"], -1)
    if (threads == threads[0]).all():
        return np.zeros(len(threads), bool)
    numbers, counts = np.unique(threads, return_counts=True)
    training = [-1, pid or -1, numbers[counts.argmax()], *np.unique(threads[calls["in_model"].to_numpy()])]
    return ~np.isin(threads, training)


def new_time(begins: Ints, ends: Ints) -> Ints:
    """How much each interval adds to the union of those before it. They must be in order of beginning."""
    covered = np.concatenate([begins[:1], np.maximum.accumulate(ends)[:-1]])
    return np.maximum(ends - np.maximum(begins, covered), 0)
