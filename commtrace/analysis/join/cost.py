"""Split each call into waiting for peers and transfer, and give its bandwidth."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    ALWAYS,
    IS_BOUNDED,
    IS_DONE,
    IS_POINT_TO_POINT,
    NEVER,
    Ints,
    batches,
    dependencies,
    group_size,
    integers,
    is_op,
    match_count,
    on_backend,
)
from commtrace.analysis.join.clocks import ClockErrors
from commtrace.tables.schema import Tables

_SIZE = pl.col("size")
_LARGER_SIDE = pl.max_horizontal("in_bytes", "out_bytes")

# nccl-tests' S. Only the root of a gather or a scatter holds every chunk.
MESSAGE_BYTES = (
    pl.when(is_op("gather"))
    .then(pl.col("in_bytes") * _SIZE)
    .when(is_op("scatter"))
    .then(pl.col("out_bytes") * _SIZE)
    .when(~is_op("barrier"))
    .then(_LARGER_SIDE)
)
# What each rank sends, as a multiple of the call's bytes and (n - 1) / n. These are nccl-tests' factors.
PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "gather": 1, "scatter": 1}
BUS_FACTOR = pl.coalesce(
    *(pl.when(is_op(op)).then(passes * (_SIZE - 1) / _SIZE) for op, passes in PASSES.items()),
    pl.when(is_op("broadcast", "reduce", "send", "recv")).then(1.0),
)


def costs(tables: Tables) -> pl.DataFrame:
    """The cost columns of `collectives`, whose rows must be matched and on one clock."""
    errors = ClockErrors(tables.ranks)
    arrivals = _last_arrivals(tables, errors)
    parts = []
    for batch in batches(tables.collectives):
        batch = batch.with_columns(arrivals.select(pl.all().gather(batch["_match"])))
        parts.append(_split(batch, tables.groups, errors))
    split = pl.concat(parts)
    del parts
    return _with_early_leavers(split, tables, errors).drop("left_early")


def _last_arrivals(tables: Tables, errors: ClockErrors) -> pl.DataFrame:
    """For each match: who entered last and when, whether that is beyond doubt, and how many were seen."""
    calls = tables.collectives.select("rank", "_match", "start_ns", "_bounded")
    count = max(match_count(calls), 1)
    last, last_rank, seen = np.full(count, ALWAYS), np.zeros(count, np.int64), np.zeros(count, np.int64)
    doubtful, adrift = np.zeros(count, bool), np.zeros(count, bool)

    def entries() -> Iterator[tuple[Ints, ...]]:
        for batch in batches(calls):
            entered = batch.filter(~IS_BOUNDED).drop("_bounded").drop_nulls()
            yield tuple(integers(column, 0) for column in entered)

    for ranks, ids, starts in entries():
        np.maximum.at(last, ids, starts)
        np.add.at(seen, ids, 1)
        latest = starts == last[ids]
        last_rank[ids[latest]] = ranks[latest]
    for ranks, ids, starts in entries():
        error = errors.between(ranks, last_rank[ids])
        doubtful[ids[(ranks != last_rank[ids]) & (last[ids] - starts <= error)]] = True
        adrift[ids[error >= NEVER]] = True
    return pl.DataFrame(
        {"last_ns": last, "last_rank": last_rank, "clear": ~doubtful & (seen > 1), "seen": seen * ~adrift}
    )


def _split(calls: pl.DataFrame, groups: pl.DataFrame, errors: ClockErrors) -> pl.DataFrame:
    calls = calls.with_columns(
        size=group_size(groups),
        error=pl.Series(errors.between(integers(calls["rank"], 0), integers(calls["last_rank"], 0))),
    )
    known = (pl.col("seen") == _SIZE) & ~on_backend(groups, "fake") & pl.col("start_ns").is_not_null()
    done = pl.when(IS_DONE).then("done_ns")
    # A member that ended before the last one began did not wait for it. Where the operation does not allow
    # that, the cause is the error in placing a device's times on the host's clock.
    may_leave = ~pl.all_horizontal(dependencies(groups)) & ~is_op("recv")
    left_early = (known & may_leave & (done + pl.col("error") < pl.col("last_ns"))).fill_null(False)
    gate = pl.when(known).then(pl.min_horizontal("last_ns", "done_ns"))
    calls = calls.with_columns(gate=gate, left_early=left_early, dequeued=_dequeued(calls, groups))
    return calls.select(*_cost_columns(pl.col("dequeued")), "left_early")


def _dequeued(calls: pl.DataFrame, groups: pl.DataFrame) -> pl.Expr:
    """When a worker was free for a call. Gloo has two for each group, and they take the calls in order."""
    uses_worker = on_backend(groups, "gloo") & ~IS_POINT_TO_POINT
    if not calls.select((uses_worker & pl.col("is_async")).any()).item():
        return pl.lit(None, pl.Int64)
    done = pl.when(uses_worker & pl.col("done_exact")).then("done_ns").fill_null(ALWAYS)
    second_latest = pl.min_horizontal(done, done.cum_max().shift(fill_value=ALWAYS)).cum_max().shift()
    return pl.when(uses_worker & (second_latest.over("rank", "group") < pl.col("done_ns"))).then(
        second_latest.over("rank", "group")
    )


def _cost_columns(*others: pl.Expr) -> list[pl.Expr]:
    """From `gate`, the time at which the last peer that a call waited for, `last_rank`, entered it.

    The transfer begins then, or at the latest of the `others`.
    """
    wait = (pl.col("gate") - pl.col("start_ns")).clip(lower_bound=0)
    error = pl.col("error")
    transfer = pl.when(IS_DONE & pl.col("gate").is_not_null()).then(
        pl.col("done_ns") - pl.max_horizontal("start_ns", "gate", *others)
    )
    measured = pl.col("done_exact") & (transfer > error) & (MESSAGE_BYTES > 0)
    algbw = pl.when(measured).then(MESSAGE_BYTES / transfer)
    return [
        pl.when((error == 0) | (wait > error)).then(wait).alias("wait_for_peers_ns"),
        transfer.alias("transfer_ns"),
        pl.when(pl.col("clear") & pl.col("gate").is_not_null())
        .then(pl.col("last_rank").cast(pl.Int32))
        .alias("late_rank"),
        algbw.alias("algbw_gbps"),
        (algbw * BUS_FACTOR).alias("busbw_gbps"),
    ]


def _with_early_leavers(split: pl.DataFrame, tables: Tables, errors: ClockErrors) -> pl.DataFrame:
    """Charge a member that left early, as a broadcast allows, with the last entry that it can have seen."""
    rows = split["left_early"].arg_true()
    if rows.is_empty():
        return split
    needed = "rank", "_match", "group", "op", "start_ns", "done_ns", "done_exact", "status"
    calls = tables.collectives.select(*needed, "in_bytes", "out_bytes")[rows].with_columns(row=rows)
    entries = (
        tables.collectives.lazy()
        .select("_match", last_rank="rank", gate="start_ns")
        .filter(pl.col("_match").is_in(calls["_match"].unique().implode()))
        .drop_nulls()
        .sort("gate")
        .collect()
    )
    calls = calls.sort("done_ns").join_asof(
        entries, left_on="done_ns", right_on="gate", by="_match", check_sortedness=False
    )
    error = pl.Series(errors.between(integers(calls["rank"], 0), integers(calls["last_rank"], 0)))
    calls = calls.with_columns(size=group_size(tables.groups), error=error).sort("row")
    calls = calls.with_columns(clear=pl.col("gate") - pl.col("start_ns") > pl.col("error"))
    for column in calls.select(_cost_columns()):
        split = split.with_columns(split[column.name].rechunk().scatter(calls["row"], column))
    return split
