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
    events = pl.concat(
        [
            pl.DataFrame({"asked": asked, "reached": start, "left": start, "queued": queued}).with_columns(
                step=calls["step"], is_wait=False
            ),
            pl.DataFrame({"asked": wait_asked, "reached": wait, "left": np.maximum(wait, done)})
            .with_columns(queued=False, step=calls["step"], is_wait=True)
            .filter(wait_asked < NEVER),
        ]
    )
    return np.where(blocking, start, _in_stream_order(events)[: len(start)]), wait, blocking, observed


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


def _in_stream_order(events: pl.DataFrame) -> Ints:
    """When the stream came to each thing that the host `asked` of it.

    For a `queued` kernel, `reached` is only the latest possible time. The stream's work between the known
    times on either side is then shared out as the host's is in an undisturbed step.
    """
    asked, reached = pl.col("asked"), pl.col("reached")
    in_wait = pl.when("is_wait").then(reached)
    # A kernel in a stream that does not follow the computation, as FSDP's all-gathers are, can start before
    # waits that were asked for earlier. It says nothing of where the computation was.
    is_ahead = (reached < in_wait.cum_max().forward_fill()).fill_null(False)
    is_known = ~pl.col("queued") & ~is_ahead

    def around(time: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
        known = pl.when(is_known).then(time)
        return known.forward_fill(), known.backward_fill()

    events = (
        events.with_row_index()
        .sort("asked", "reached", maintain_order=True)
        .with_columns(
            pause=asked.diff().fill_null(0),
            position=pl.int_range(pl.len()).over("step"),
            count=pl.len().over("step"),
            latest=pl.min_horizontal(reached, in_wait.cum_min(reverse=True).backward_fill()),
        )
        .with_columns(host=pl.min("pause").over("position", "count").cum_sum())
    )
    host, latest = pl.col("host"), pl.col("latest")
    host_before, host_after = around(host)
    end = around(latest)[1]
    begin = pl.min_horizontal(
        around(pl.when(pl.col("left") > reached).then("left").otherwise(latest))[0], end
    )
    share = (host - host_before) / (host_after - host_before).clip(lower_bound=1)
    estimate = (begin + (share * (end - begin)).cast(pl.Int64)).clip(asked, None)
    events = events.with_columns(at=pl.min_horizontal(pl.when("queued").then(estimate), latest))
    return integers(events.sort("index")["at"], 0)
