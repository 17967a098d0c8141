"""Place a GPU's calls on its compute stream, whose progress is the rank's however far the host runs ahead."""

import numpy as np
import polars as pl

from commtrace.analysis.calls import ALWAYS, IS_POINT_TO_POINT, NEVER, Flags, Ints, by_rank, integers
from commtrace.tables.schema import Tables

COLUMNS = {
    "stream": pl.col("_stream"),
    "communicator": pl.when(~IS_POINT_TO_POINT).then(pl.col("group").to_physical()),
    # FSDP makes blocking calls, but in streams of its own.
    "is_fsdp": pl.col("cause").eq_missing("fsdp"),
}

# A kernel was queued behind another if the pause between them is below this share of the other's time.
_QUEUED_WITHIN = 0.1


def compute_kernels(tables: Tables) -> dict[int, pl.DataFrame]:
    """Each rank's computation in a profiler's trace, in order of start and on the common clock."""
    offsets = tables.ranks.select("rank", offset=pl.col("clock_offset_ns").cast(pl.Int64))
    kernels = tables.kernels.filter(~pl.col("is_communication")).join(offsets, "rank", "left")
    moved = pl.col("start_ns", "end_ns") - pl.col("offset").fill_null(0)
    return by_rank(kernels.select("rank", moved).sort("rank", "start_ns"))


def queue(calls: pl.DataFrame, stream_waits: pl.DataFrame | None) -> pl.DataFrame:
    """Pairs of positions in one rank's `calls`: the kernel of `later` cannot start until `earlier` ends."""
    calls = calls.select("id", "asked", "start", "done", "stream", "communicator").with_row_index("later")
    pairs = [
        calls.drop_nulls(key).select("later", earlier=pl.col("later").shift().over(key))
        for key in ("stream", "communicator")
    ]
    if stream_waits is not None:
        waits = _with_calls(stream_waits, calls.select("id", earlier="later")).sort("issue_ns")
        following = calls.select("later", "stream", "asked").drop_nulls().sort("asked")
        pairs.append(
            waits.join_asof(
                following,
                left_on="issue_ns",
                right_on="asked",
                by="stream",
                strategy="forward",
                check_sortedness=False,
            ).select("later", "earlier")
        )
    found = pl.concat(pairs).drop_nulls().unique()
    return found.filter(calls["done"].gather(found["earlier"]) <= calls["start"].gather(found["later"]))


def place(
    calls: pl.DataFrame, stream_waits: pl.DataFrame | None, kernels: pl.DataFrame | None
) -> tuple[Ints, Ints, Flags, Flags]:
    """The `issue`, `wait`, `blocking` and `observed` of `Holds`, for one rank's calls on its device."""
    start, asked = integers(calls["start"], 0), integers(calls["asked"], 0)
    done = np.maximum(integers(calls["done"], 0), start)
    main = _compute_stream(calls, stream_waits)
    in_main = pl.col("stream").eq_missing(main) if main is not None else ~pl.col("is_fsdp")
    in_main = pl.when(pl.col("stream").is_null()).then(~pl.col("is_fsdp")).otherwise(in_main)
    blocking = calls.select(pl.col("blocking") & in_main).to_series().to_numpy()
    wait, wait_asked = np.where(blocking, start, NEVER), np.where(blocking, asked, NEVER)
    observed = blocking.copy()
    if stream_waits is not None:
        # Stream waits are followed, so a call without one held nothing.
        observed |= calls["stream"].is_not_null().to_numpy()
        recorded = _waits_of(calls, stream_waits.filter(pl.col("stream").eq_missing(main)))
        wait = np.where(blocking, wait, integers(recorded["reached_ns"], NEVER))
        wait_asked = np.where(blocking, asked, integers(recorded["issue_ns"], NEVER))
    if kernels is not None:
        # The device waited from the moment at which it had nothing left to compute.
        busy_until = np.append(ALWAYS, np.maximum.accumulate(kernels["end_ns"].to_numpy()))
        idle = np.maximum(busy_until[np.searchsorted(kernels["start_ns"].to_numpy(), done)], start)
        blocking = blocking & (idle == start)
        wait, observed = np.where(idle < done, idle, NEVER), np.ones(len(start), bool)
        wait_asked = np.where(blocking, asked, NEVER)

    pairs = queue(calls, stream_waits)
    later, earlier = pairs["later"].to_numpy(), pairs["earlier"].to_numpy()
    queued = np.zeros(len(start), bool)
    queued[later[start[later] - done[earlier] <= _QUEUED_WITHIN * (done - start)[earlier]]] = True
    queued &= ~blocking & (asked < start)
    known = wait_asked < NEVER
    issue = _in_stream_order(
        asked=np.concatenate([asked, wait_asked[known]]),
        reached=np.concatenate([start, wait[known]]),
        left=np.concatenate([start, np.maximum(wait, done)[known]]),
        unknown=np.concatenate([queued, np.zeros(known.sum(), bool)]),
    )[: len(start)]
    return np.where(blocking, start, issue), wait, blocking, observed


def _with_calls(stream_waits: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    return stream_waits.join(calls, left_on="collective_id", right_on="id")


def _compute_stream(calls: pl.DataFrame, stream_waits: pl.DataFrame | None) -> int | None:
    """The stream that calls hold most often, of those that are not there only to run calls."""
    is_inline = pl.col("blocking") & ~pl.col("is_fsdp")
    inline, side = (calls.filter(rule)["stream"].drop_nulls() for rule in (is_inline, ~is_inline))
    held = pl.concat([inline, *([] if stream_waits is None else [stream_waits["stream"].drop_nulls()])])
    counts = held.value_counts().with_columns(
        computes=pl.col("stream").is_in(inline.implode()) | ~pl.col("stream").is_in(side.implode())
    )
    best = counts.filter("computes").sort("count", "stream", descending=[True, False])
    return best["stream"][0] if best.height else None


def _waits_of(calls: pl.DataFrame, stream_waits: pl.DataFrame) -> pl.DataFrame:
    """Each call's wait. Calls that were launched together share their times, and one record."""
    launches = calls.select("id", "stream", "start", "done")
    launch = ("start", "done")
    waits = _with_calls(stream_waits.drop_nulls("reached_ns").drop("stream"), launches)
    first = waits.group_by(launch).agg(pl.min("reached_ns", "issue_ns"))
    return launches.join(first, launch, "left", maintain_order="left")


def _in_stream_order(asked: Ints, reached: Ints, left: Ints, unknown: Flags) -> Ints:
    """When the stream came to each thing that the host `asked` of it.

    Where that is `unknown`, `reached` is only the latest possible time. The stream's work between the known
    times on either side is then shared out as the host's was.
    """
    order = np.lexsort((reached, asked))
    asked, reached, left, unknown = asked[order], reached[order], left[order], unknown[order]
    latest = np.minimum.accumulate(reached[::-1])[::-1]
    positions = np.arange(len(order))
    before = np.maximum.accumulate(np.where(unknown, 0, positions))
    after = np.minimum.accumulate(np.where(unknown, len(order) - 1, positions)[::-1])[::-1]
    begin = np.minimum(np.where(left > reached, left, latest)[before], latest[after])
    share = (asked - asked[before]) / np.maximum(asked[after] - asked[before], 1)
    estimate = np.maximum(begin + (share * (latest[after] - begin)).astype(np.int64), asked)
    result = np.empty_like(latest)
    result[order] = np.where(unknown, np.minimum(estimate, latest), latest)
    return result
