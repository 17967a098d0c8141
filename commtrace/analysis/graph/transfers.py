"""When the data of some calls really moved, and how much of that time a faster link would save."""

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, IS_ROOT, Floats, Ints, dependencies, is_op
from commtrace.analysis.graph.model import Graph, comparable_match
from commtrace.analysis.totals.sums import CALL_BYTES

# A call this small takes only latency. Such calls show how much of a larger one's time is latency too.
_SMALL_BYTES = 4096


def transfers(graph: Graph, rows: Ints, origin: int) -> pl.DataFrame:
    """A row for each of these calls, with times counted from `origin`.

    - `match` numbers the logical collectives from 0, and `entered` is when the last member had started it.
    - `end` is its end, or an estimate where only a bound is known, and `joins` whether that needed them all.
    - `service` is the time that it would take with its group's links to itself.
    - `scalable` is the share of that which is not latency.
    """
    tables = graph.tables
    supplies, depends = dependencies(tables.groups)
    calls = tables.collectives[rows].select(
        "rank",
        "id",
        "op",
        "group",
        "done_exact",
        "transfer_ns",
        _match=comparable_match(tables),
        bytes=CALL_BYTES,
        on_device=pl.col("device_ns").is_not_null(),
        is_message=IS_POINT_TO_POINT,
        is_source=is_op("broadcast", "scatter") & IS_ROOT,
        needs_all=depends & (supplies | IS_POINT_TO_POINT),
        start=(pl.col("start_ns") - origin).cast(pl.Float64),
        done=(pl.max_horizontal("start_ns", "done_ns") - origin).cast(pl.Float64),
    )
    unmatched = -1 - pl.int_range(pl.len())
    calls = calls.with_columns(
        issue=(graph.issued_ns[rows] - origin).astype(float),
        match=(pl.coalesce("_match", unmatched).rank("dense") - 1).cast(pl.Int64),
    )
    # A queued kernel has entered only when it starts.
    calls = calls.with_columns(entered=pl.max("start").over("match"))
    calls = calls.with_columns(joins=pl.col("needs_all") | (pl.col("done") >= pl.col("entered")))
    calls = _with_ends(calls)
    return _with_latency(calls.with_columns(service=_services(calls)))


def _with_ends(calls: pl.DataFrame) -> pl.DataFrame:
    """Where a call's end is only a bound, a peer's exact end stands in, or else the time of like calls."""
    exact = pl.when("done_exact").then("done")
    calls = calls.with_columns(known=pl.coalesce(exact, exact.max().over("match")))
    taken = pl.col("known") - pl.col("entered")
    like = ("group", "op", "bytes")
    usual = pl.coalesce(taken.median().over(like), (pl.col("done") - pl.col("entered")).min().over(like))
    estimate = pl.coalesce("known", pl.col("entered") + usual.clip(lower_bound=0))
    return calls.with_columns(end=pl.min_horizontal("done", pl.max_horizontal(estimate, "start")))


def _services(calls: pl.DataFrame) -> Floats:
    """Gloo runs several calls of a group at once, and each gets a share of the time for which any ran."""
    shares_links = ~pl.col("on_device") & ~pl.col("is_message")
    link = pl.when(shares_links.all()).then(pl.col("group").to_physical().cast(pl.Int64).first())
    matches = (
        calls.group_by("match")
        .agg(
            pl.first("op"),
            pl.mean("bytes"),
            begin=pl.coalesce(pl.col("done") - pl.col("transfer_ns"), "entered").max(),
            end=pl.col("end").filter("joins").mean(),
            link=link,
        )
        .sort("match")
        .with_columns(
            end=pl.max_horizontal("begin", "end"), link=pl.col("link").fill_null(-1 - pl.col("match"))
        )
    )
    count = matches.height
    times = np.concatenate([matches["begin"].to_numpy(), matches["end"].to_numpy()])
    order = np.lexsort((np.arange(2 * count) < count, times, np.tile(matches["link"].to_numpy(), 2)))
    running = np.cumsum(np.where(order < count, 1, -1))[:-1]
    served, stretch = np.empty((2, 2 * count))
    served[order] = np.append(0, np.cumsum(np.diff(times[order]) * (running > 0) / np.maximum(running, 1)))
    stretch[order] = np.append(0, np.cumsum(running <= 0))
    # Whichever of them went first, calls of one operation needed the links in proportion to their sizes.
    matches = matches.with_columns(share=served[count:] - served[:count], stretch=stretch[:count])
    size, share = pl.col("bytes"), pl.col("share")
    by_size = (share.sum() * size / size.sum()).over("stretch", "op", size >= _SMALL_BYTES)
    return (
        matches.select(pl.when(size >= _SMALL_BYTES).then(by_size).otherwise(share))
        .to_series()
        .to_numpy()[calls["match"].to_numpy()]
    )


def _with_latency(calls: pl.DataFrame) -> pl.DataFrame:
    is_small = (pl.col("bytes").max().over("match") < _SMALL_BYTES).fill_null(False)
    calls = calls.with_columns(small=pl.when(is_small | is_op("barrier")).then("service"))
    latency = pl.coalesce(pl.median("small").over("group"), pl.median("small"), 0)
    share = (1 - latency / pl.col("service").clip(lower_bound=1)).clip(0, 1)
    return calls.with_columns(scalable=pl.when(pl.col("small").is_null()).then(share).otherwise(0.0))
