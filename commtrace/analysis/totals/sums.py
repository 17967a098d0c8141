"""Calls, bytes and time, added up over the run and given for one rank.

A row's figures are the mean over the `ranks` that made such calls. Times are null when no call has one.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from commtrace.analysis.calls import ALWAYS, NEVER, batches, integers
from commtrace.tables.schema import Tables

# The larger of what a rank supplies and what it gets, which is the size that nccl-tests reports.
CALL_BYTES = pl.max_horizontal("in_bytes", "out_bytes")
# A call that never reached the device has only the time at which it was issued.
CALL_START = pl.coalesce("start_ns", "issue_ns")

_CALL_TIME = pl.col("done_ns") - CALL_START
_IS_BOUND = ~pl.col("done_exact") & pl.col("done_ns").is_not_null()
_MODULES = pl.col("module").drop_nulls().unique().alias("modules")

_CALL_KEYS = ("op", "group", "mesh_dim", "cause", "cause_detail", "phase", "module", "source")
_REDISTRIBUTION_KEYS = ("src", "dst", "kind", "aten_op", "arg_index", "mesh", "dtype", "phase", "source")


def rows_of_rank(table: pl.DataFrame, rank: int, last: int | None = None) -> pl.DataFrame:
    """A view of the rows of one rank, or of those up to `last`, in a table that is ordered by rank."""
    first = table["rank"].search_sorted(rank, "left")
    return table.slice(first, table["rank"].search_sorted(rank if last is None else last, "right") - first)


def subtotals(tables: Tables) -> pl.DataFrame:
    """The one pass over the calls: a row for each rank and kind of call, from which `totals_by` adds up."""
    measures = {"bytes": CALL_BYTES, "time_ns": _CALL_TIME, "blocked_ns": pl.col("blocked_ns")}
    if "wait_for_peers_ns" in tables.collectives.columns:
        measures["wait_for_peers_ns"] = pl.col("wait_for_peers_ns")
    return pl.concat(
        block.lazy()
        .select("rank", *_CALL_KEYS, "_code", is_bound=_IS_BOUND, **measures)
        .group_by("rank", *_CALL_KEYS)
        .agg(pl.col("_code").first(), pl.col("is_bound").any(), *map(_sum, measures), calls=pl.len())
        .collect()
        for block in batches(tables.collectives)
    )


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
        _without_numbers(subtotals["module"]).alias("_layer"), _without_numbers(subtotals["cause_detail"])
    )
    keys = ("op", "mesh_dim", "cause", "cause_detail", "phase", "source", "_layer")
    details = [pl.col("_code").first().alias("code"), _MODULES]
    return _for_one_rank(alike, keys, details).drop("_layer")


def module_totals(subtotals: pl.DataFrame) -> pl.DataFrame:
    """Totals by mesh dimension and `layer`, which stands for `modules` that differ only in numbers."""
    alike = subtotals.with_columns(layer=_without_numbers(subtotals["module"]))
    return _for_one_rank(alike, ("layer", "mesh_dim"), [_MODULES])


def redistribution_totals(tables: Tables) -> pl.DataFrame:
    """Totals by placements and cause, with layers folded as in `call_sites`.

    `time_ns` is `inside_ns`, during which its collectives ran, even after it returned, plus `outside_ns`,
    the rest of its own span: planning, padding and copies. `shape` is null where it varied.
    """
    parts = []
    for block in batches(tables.redistributions):
        ranks = block["rank"]
        calls = (
            rows_of_rank(tables.collectives, ranks[0], ranks[-1]) if len(ranks) else tables.collectives[:0]
        )
        parts.append(_redistribution_subtotals(block, calls))
    rows = pl.concat(parts)
    rows = rows.with_columns(_without_numbers(rows["module"]).alias("_layer"))
    has_one_shape = pl.col("_least_shape").min() == pl.col("_most_shape").max()
    details = [pl.when(has_one_shape).then(pl.col("_row").first()).alias("_row"), _MODULES]
    totals = _for_one_rank(rows.with_row_index("_row"), (*_REDISTRIBUTION_KEYS, "_layer"), details)
    return totals.with_columns(shape=rows["shape"].gather(totals["_row"])).drop("_row", "_layer")


def _redistribution_subtotals(redistributions: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    keys = ("rank", *_REDISTRIBUTION_KEYS, "module")
    costs = _own_costs(redistributions, calls)
    totals = (
        redistributions.select(*keys, _shape=pl.col("shape").hash())
        .hstack(costs)
        .with_row_index("_row")
        .group_by(keys)
        .agg(
            pl.len().alias("count"),
            pl.col("calls", "bytes").sum(),
            *map(_sum, ("time_ns", "inside_ns", "outside_ns")),
            pl.col("is_bound").any(),
            pl.col("_row").first(),
            _least_shape=pl.col("_shape").min(),
            _most_shape=pl.col("_shape").max(),
        )
    )
    return totals.with_columns(shape=redistributions["shape"].gather(totals["_row"])).drop("_row")


def _own_costs(redistributions: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """A row for each redistribution. Its times are null until it and all its calls have ended."""
    calls = calls.select(
        "rank", "done_ns", id="redistribution_id", start_ns=CALL_START, bytes=CALL_BYTES, is_bound=_IS_BOUND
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
    return counts.with_columns(
        (pl.when(is_over).then(time).alias(name) for name, time in times.items()),
        is_bound=each(calls["is_bound"]) > 0,
    )


def _for_one_rank(rows: pl.DataFrame, keys: Sequence[str], details: Sequence[pl.Expr] = ()) -> pl.DataFrame:
    counts = [name for name in ("count", "calls") if name in rows.columns]
    amounts = ["bytes", *(name for name in rows.columns if name.endswith("_ns"))]
    # Sums over a thousand ranks can outgrow an integer column.
    rows = rows.with_columns(pl.col(*counts, *amounts).cast(pl.Float64))
    totals = rows.group_by(keys).agg(
        *details,
        pl.col("rank").n_unique().alias("ranks"),
        *map(_sum, counts + amounts),
        time_exact=~pl.col("is_bound").any(),
    )
    return totals.with_columns(
        (pl.col(counts) / pl.col("ranks")).round(2),
        (pl.col(amounts) / pl.col("ranks")).round().cast(pl.Int64, strict=False),
    )


def _sum(name: str) -> pl.Expr:
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name)


def _without_numbers(texts: pl.Series) -> pl.Series:
    distinct = texts.unique().drop_nulls()
    patterns = distinct.cast(pl.String).str.replace_all(r"\b\d+\b", "*").cast(texts.dtype)
    lookup = pl.DataFrame({"text": distinct, "pattern": patterns})
    joined = texts.to_frame("text").join(lookup, on="text", how="left", maintain_order="left")
    return joined["pattern"].alias(texts.name)
