"""Calls, bytes and time, added up over the run and given for one rank.

A row's figures are the mean over the `ranks` that made such calls. Times are null when no call has one.
Replayed calls that have no times of their own add their replay's span to a row once, which bounds them all.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from commtrace.analysis.calls import ALWAYS, CALL_START, IS_BOUNDED, NEVER, batches, integers
from commtrace.tables.schema import FRAME_SEPARATOR, Tables

# The larger of what a rank supplies and what it gets, which is the size that nccl-tests reports.
CALL_BYTES = pl.max_horizontal("in_bytes", "out_bytes")

_CALL_TIME = pl.col("done_ns") - CALL_START
_IS_BOUND = ~pl.col("done_exact") & pl.col("done_ns").is_not_null()
_REPLAY_SPAN = {
    "_replay": pl.when(IS_BOUNDED).then("replay_id"),
    "_span": pl.when(IS_BOUNDED).then(_CALL_TIME),
}
_MODULES = pl.col("module").drop_nulls().unique().alias("modules")

# The path goes through one rank at a time, so this is a sum over the ranks and not a mean.
_CRITICAL = pl.sum("_critical").round().cast(pl.Int64).alias("critical_path_ns")

# How two parts' figures combine, where they do not add up.
_MERGERS = {
    **{name: pl.col(name).drop_nulls().first() for name in ("_code", "_function", "shape")},
    "is_bound": pl.col("is_bound").any(),
    "_least_shape": pl.min("_least_shape"),
    "_most_shape": pl.max("_most_shape"),
}

CALL_KEYS = ("op", "group", "mesh_dim", "cause", "cause_detail", "phase", "module", "source", "stack")
REDISTRIBUTION_KEYS = ("src", "dst", "kind", "aten_op", "arg_index", "mesh", "dtype", "phase", "source")


def rows_of_rank(table: pl.DataFrame, rank: int, last: int | None = None) -> pl.DataFrame:
    """A view of the rows of one rank, or of those up to `last`, in a table that is ordered by rank."""
    first = table["rank"].search_sorted(rank, "left")
    return table.slice(first, table["rank"].search_sorted(rank if last is None else last, "right") - first)


def subtotals(tables: Tables, critical: pl.DataFrame | None = None) -> pl.DataFrame:
    """The one pass over the calls: a row for each rank and kind of call, from which `totals_by` adds up.

    `critical` gives some calls, by `rank` and `id`, their `_critical` time on a step's critical path.
    """
    own_time = pl.when(~IS_BOUNDED).then(_CALL_TIME)
    measures = {"bytes": CALL_BYTES.cast(pl.Int128), "time_ns": own_time, "blocked_ns": pl.col("blocked_ns")}
    measures["_critical"] = pl.col("_critical")
    flags = {f"_{status}": pl.col("status").eq_missing(status) for status in ("pending", "failed")}
    flags["_bounded"] = IS_BOUNDED
    if "wait_for_peers_ns" in tables.collectives.columns:
        measures["wait_for_peers_ns"] = pl.col("wait_for_peers_ns")
    return pl.concat(
        _by_rank_and(
            CALL_KEYS,
            _with_critical(block, critical).select(
                "rank",
                *CALL_KEYS,
                "_code",
                "_function",
                **_REPLAY_SPAN,
                is_bound=_IS_BOUND,
                **measures,
                **flags,
            ),
            tables.replays,
            [
                pl.col("_code", "_function").first(),
                pl.col("is_bound").any(),
                *map(_sum, measures),
                pl.col(*flags).sum().cast(pl.Int64),
                pl.len().cast(pl.Int64).alias("calls"),
            ],
        )
        for block in batches(tables.collectives)
    )


def merged(*parts: pl.DataFrame) -> pl.DataFrame:
    """Subtotals of calls, or of redistributions, as if they had been made in one pass."""
    rows = pl.concat(parts, how="diagonal_relaxed")
    keys = _keys_of(rows)
    others = [name for name in rows.columns if name not in (*keys, "_graph_spans")]
    totals = rows.group_by(keys).agg(_MERGERS.get(name, _sum(name)) for name in others)
    if "_graph" not in keys:
        return totals
    graphs = pl.concat(
        part.group_by("rank", "_graph").agg(pl.first("_graph_spans")) for part in parts if "_graph" in part
    )
    return totals.join(graphs.group_by("rank", "_graph").sum(), ["rank", "_graph"], "left")


def with_path_of(subtotals: pl.DataFrame, part: pl.DataFrame) -> pl.DataFrame:
    """With the times on the critical path that the subtotals of one part have."""
    keys = _keys_of(subtotals)
    times = pl.concat([subtotals.clear(), part], how="diagonal_relaxed").group_by(keys).agg(_sum("_critical"))
    return subtotals.drop("_critical").join(times, keys, "left", nulls_equal=True)


def _keys_of(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name in {"rank", "_graph", *CALL_KEYS, *REDISTRIBUTION_KEYS}]


def _with_critical(calls: pl.DataFrame, critical: pl.DataFrame | None) -> pl.DataFrame:
    if critical is None:
        return calls.with_columns(_critical=pl.lit(None, pl.Float64))
    times = calls.select("rank", "id").join(critical, ["rank", "id"], "left", maintain_order="left")
    return calls.with_columns(times["_critical"])


def totals_by(subtotals: pl.DataFrame, *keys: str) -> pl.DataFrame:
    return _for_one_rank(subtotals, keys)


def group_totals(subtotals: pl.DataFrame) -> pl.DataFrame:
    """Totals by operation and group, with the group's `mesh_dim` where its calls name only one."""
    named = pl.col("mesh_dim").drop_nulls()
    return _for_one_rank(subtotals, ("op", "group"), [pl.when(named.n_unique() == 1).then(named.first())])


def call_sites(subtotals: pl.DataFrame) -> pl.DataFrame:
    """Totals by what was called and from where. Layers, buckets and microbatches that differ only in their
    numbers share a row, which lists their `modules`."""
    alike = subtotals.with_columns(
        without_numbers(subtotals["module"]).alias("_layer"), without_numbers(subtotals["cause_detail"])
    )
    alike = alike.join(_callers(subtotals), "stack", "left")
    keys = ("op", "mesh_dim", "cause", "cause_detail", "phase", "source", "caller", "_layer")
    details = [pl.col("_code").first().alias("code"), _MODULES, _CRITICAL]
    return _for_one_rank(alike, keys, details).drop("_layer")


def _callers(subtotals: pl.DataFrame) -> pl.DataFrame:
    """For each `stack` through a helper that others share, the `caller` at which they part."""
    # A module's line is told apart by the module.
    stacks = (
        subtotals.filter(pl.col("_function") != "forward").select("source", "stack").unique().drop_nulls()
    )
    frames = stacks.with_columns(caller=pl.col("stack").cast(pl.String).str.split(FRAME_SEPARATOR))
    frames = frames.with_columns(depth=pl.int_ranges(pl.col("caller").list.len())).explode("caller", "depth")
    differing = frames.filter(pl.col("caller").n_unique().over("source", "depth") > 1)
    return differing.filter(pl.col("depth") == pl.col("depth").min().over("source")).select("stack", "caller")


def module_totals(subtotals: pl.DataFrame) -> pl.DataFrame:
    """Totals by mesh dimension and `layer`, which stands for `modules` that differ only in numbers."""
    alike = subtotals.with_columns(layer=without_numbers(subtotals["module"]))
    return _for_one_rank(alike, ("layer", "mesh_dim"), [_MODULES])


def redistribution_subtotals(tables: Tables, critical: pl.DataFrame | None = None) -> pl.DataFrame:
    """As `subtotals`, for redistributions."""
    parts = []
    for block in batches(tables.redistributions):
        ranks = block["rank"]
        calls = (
            rows_of_rank(tables.collectives, ranks[0], ranks[-1]) if len(ranks) else tables.collectives[:0]
        )
        parts.append(_redistribution_subtotals(block, _with_critical(calls, critical), tables.replays))
    return pl.concat(parts)


def redistribution_totals(subtotals: pl.DataFrame) -> pl.DataFrame:
    """Totals by placements and cause, with layers folded as in `call_sites`.

    `time_ns` is `inside_ns`, during which its collectives ran, even after it returned, plus `outside_ns`,
    the rest of its own span: planning, padding and copies. `shape` is null where it varied.
    """
    rows = subtotals.with_columns(without_numbers(subtotals["module"]).alias("_layer"))
    has_one_shape = pl.col("_least_shape").min() == pl.col("_most_shape").max()
    with_shape = pl.col("_row").filter(pl.col("_least_shape").is_not_null()).first()
    details = [pl.when(has_one_shape).then(with_shape).alias("_row"), _MODULES, _CRITICAL]
    totals = _for_one_rank(rows.with_row_index("_row"), (*REDISTRIBUTION_KEYS, "_layer"), details)
    # The dropped calls may have been waited for after their redistribution's end.
    totals = totals.with_columns(pl.col("outside_ns").clip(0), pl.col("time_ns").clip(pl.col("inside_ns")))
    return totals.with_columns(shape=rows["shape"].gather(totals["_row"])).drop("_row", "_layer")


def _by_rank_and(
    keys: Sequence[str], rows: pl.DataFrame, replays: pl.DataFrame, sums: Sequence[pl.Expr]
) -> pl.DataFrame:
    """The `sums` of whole ranks' `rows`, which have the columns of `_REPLAY_SPAN` too.

    Where there are replays, each `_graph` has its own rows. `_spans` adds up each of their replays' spans
    once, and `_graph_spans` does so for all the graph's rows together.
    """
    if replays.is_empty():
        return rows.group_by("rank", *keys).agg(sums)
    graphs = replays.select("rank", _replay="id", _graph="graph")
    rows = rows.join(graphs, ["rank", "_replay"], "left")
    spans = rows.drop_nulls("_span").group_by("rank", "_graph", "_replay").agg(pl.max("_span"))
    whole = spans.group_by("rank", "_graph").agg(_graph_spans=pl.sum("_span"))
    once = pl.when(pl.col("_span") > 0).then("_span").filter(pl.col("_replay").is_first_distinct())
    totals = rows.group_by("rank", "_graph", *keys).agg(*sums, _spans=once.sum())
    return totals.join(whole, ["rank", "_graph"], "left")


def _with_spans(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Adds the replays' spans to the times, scaled so that rows with equal `keys` hold each at most once."""
    together = pl.col("_spans").sum().over("rank", "_graph", *keys)
    share = pl.when(pl.col("_spans") > 0).then(
        pl.col("_spans") * (pl.col("_graph_spans") / together).clip(0, 1)
    )
    return rows.with_columns(
        pl.coalesce(pl.col(name) + share, name, share).alias(name)
        for name in ("time_ns", "inside_ns")
        if name in rows.columns
    )


def _redistribution_subtotals(
    redistributions: pl.DataFrame, calls: pl.DataFrame, replays: pl.DataFrame
) -> pl.DataFrame:
    keys = (*REDISTRIBUTION_KEYS, "module")
    rows = (
        redistributions.select("rank", *keys, _shape=pl.col("shape").hash())
        .hstack(_own_costs(redistributions, calls))
        .with_row_index("_row")
    )
    sums = [
        pl.len().cast(pl.Int64).alias("count"),
        pl.col("calls", "bytes", "_critical").sum(),
        *map(_sum, ("time_ns", "inside_ns", "outside_ns")),
        pl.col("is_bound").any(),
        pl.col("_row").first(),
        pl.col("_shape").min().alias("_least_shape"),
        pl.col("_shape").max().alias("_most_shape"),
    ]
    totals = _by_rank_and(keys, rows, replays, sums)
    return totals.with_columns(shape=redistributions["shape"].gather(totals["_row"])).drop("_row")


def _own_costs(redistributions: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """A row for each redistribution. Its times are null until it and all its calls have ended."""
    calls = calls.select(
        "rank",
        "done_ns",
        pl.col("_critical").round(),
        id="redistribution_id",
        # A bounded call has no time of its own. Its replay's span is added later.
        start_ns=pl.when(IS_BOUNDED).then("done_ns").otherwise(CALL_START),
        _span=_REPLAY_SPAN["_span"],
        bytes=CALL_BYTES,
        is_bound=_IS_BOUND,
    ).drop_nulls("id")
    # Both tables are in order, so a search finds each call's cause several times as fast as a join.
    key = pl.col("rank").cast(pl.Int64) * (1 << 40) + pl.col("id")
    keys, wanted = (table.select(key).to_series().to_numpy() for table in (redistributions, calls))
    rows = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    found = keys[rows] == wanted
    calls, rows = calls.filter(found), rows[found]

    def each(values: pl.Series, combine: np.ufunc = np.add, empty: int = 0) -> pl.Series:
        result = np.full(len(keys), empty)
        combine.at(result, rows, integers(values, empty))
        return pl.Series(result)

    start, done = calls["start_ns"], calls["done_ns"]
    spans = redistributions.select("start_ns", "end_ns")
    overlap = done.clip(upper_bound=spans["end_ns"][rows]) - start.clip(lower_bound=spans["start_ns"][rows])
    # Calls that ran side by side must not count twice.
    hull = (each(done, np.maximum, ALWAYS) - each(start, np.minimum, NEVER)).clip(lower_bound=0)
    inside = each(done - start).clip(upper_bound=hull)
    covered = each(overlap.clip(lower_bound=0)).clip(upper_bound=hull)
    outside = (spans["end_ns"] - spans["start_ns"] - covered).clip(lower_bound=0)
    is_over = (each((done - start).is_null()) == 0) & outside.is_not_null()
    times = {"time_ns": inside + outside, "inside_ns": inside, "outside_ns": outside}
    counts = pl.DataFrame({"calls": np.bincount(rows, minlength=len(keys)), "bytes": each(calls["bytes"])})
    span = each(calls["_span"], np.maximum)
    return counts.with_columns(
        (pl.when(is_over).then(time).alias(name) for name, time in times.items()),
        is_bound=each(calls["is_bound"]) > 0,
        _critical=each(calls["_critical"]).cast(pl.Float64),
        _replay=pl.when(span > 0).then(redistributions["replay_id"]),
        _span=pl.when(span > 0).then(span),
    )


def _for_one_rank(rows: pl.DataFrame, keys: Sequence[str], details: Sequence[pl.Expr] = ()) -> pl.DataFrame:
    counts = [name for name in ("count", "calls") if name in rows.columns]
    times = [name for name in rows.columns if name.endswith("_ns")]
    # Sums over a thousand ranks can outgrow an integer column.
    rows = rows.with_columns(pl.col(*counts, *times).cast(pl.Float64), pl.col("bytes").cast(pl.Int128))
    if "_spans" in rows.columns:
        rows = _with_spans(rows, keys)
    if "_dropped" in rows.columns and "wait_for_peers_ns" in rows.columns:
        # Beside the time of all calls, the waits of only the latest would mislead.
        is_whole = pl.sum("_dropped").over(keys) == 0
        rows = rows.with_columns(pl.when(is_whole).then("wait_for_peers_ns"))
    totals = rows.group_by(keys).agg(
        *details,
        pl.col("rank").n_unique().alias("ranks"),
        *map(_sum, [*counts, "bytes", *times]),
        time_exact=~pl.col("is_bound").any(),
    )
    return totals.with_columns(
        (pl.col(counts) / pl.col("ranks")).round(2),
        # A week's bytes have more digits than a float.
        ((pl.col("bytes") + pl.col("ranks") // 2) // pl.col("ranks")).cast(pl.Int64, strict=False),
        (pl.col(times) / pl.col("ranks")).round().cast(pl.Int64, strict=False),
    )


def _sum(name: str) -> pl.Expr:
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name)


def without_numbers(texts: pl.Series) -> pl.Series:
    distinct = texts.unique().drop_nulls()
    patterns = distinct.cast(pl.String).str.replace_all(r"\b\d+\b", "*").cast(texts.dtype)
    lookup = pl.DataFrame({"text": distinct, "pattern": patterns})
    joined = texts.to_frame("text").join(lookup, on="text", how="left", maintain_order="left")
    return joined["pattern"].alias(texts.name)
