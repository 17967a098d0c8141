"""Calls, bytes and time, added up over the run and given for one rank.

A row's figures are the mean over the `ranks` that made such calls. Times are null when no call has one.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from commtrace.tables.schema import Tables

# The larger of what a rank supplies and what it gets, which is the size that nccl-tests reports.
CALL_BYTES = pl.max_horizontal("in_bytes", "out_bytes")
# A call that never reached the device has only the time at which it was issued.
CALL_START = pl.coalesce("start_ns", "issue_ns")

_CALL_TIME = pl.col("done_ns") - CALL_START
_IS_BOUND = ~pl.col("done_exact") & pl.col("done_ns").is_not_null()

_CALL_KEYS = ("op", "group", "mesh_dim", "cause", "cause_detail", "phase", "module", "source")
_REDISTRIBUTION_KEYS = ("src", "dst", "kind", "aten_op", "arg_index", "mesh", "dtype", "phase", "source")
_BLOCK_ROWS = 250_000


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
        for block in _blocks(tables.collectives)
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


def redistribution_totals(tables: Tables) -> pl.DataFrame:
    """Totals by placements and cause, with layers folded as in `call_sites`.

    `time_ns` is `inside_ns`, during which its collectives ran, even after it returned, plus `outside_ns`,
    the rest of its own span: planning, padding and copies. `shape` is null where it varied.
    """
    parts = []
    for block in _blocks(tables.redistributions):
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
    start, end = pl.col("start_ns"), pl.col("end_ns")
    spans = redistributions.lazy().select("rank", "id", "start_ns", "end_ns")
    overlap = pl.min_horizontal("done_ns", end) - pl.max_horizontal("began_ns", start)
    caused = (
        calls.lazy()
        .select(
            "rank",
            "done_ns",
            id="redistribution_id",
            began_ns=CALL_START,
            bytes=CALL_BYTES,
            is_bound=_IS_BOUND,
        )
        .join(spans, on=["rank", "id"])
        .with_columns(
            inside_ns=pl.col("done_ns") - pl.col("began_ns"),
            covered_ns=overlap.clip(lower_bound=0),
        )
        .group_by("rank", "id")
        .agg(
            pl.col("bytes", "inside_ns", "covered_ns").sum(),
            pl.col("is_bound").any(),
            calls=pl.len(),
            ended=pl.col("inside_ns").count(),
            hull_ns=pl.col("done_ns").max() - pl.col("began_ns").min(),
        )
    )
    # Calls that ran side by side must not count twice.
    inside = pl.min_horizontal("inside_ns", "hull_ns").fill_null(0)
    outside = (end - start - pl.min_horizontal("covered_ns", "hull_ns").fill_null(0)).clip(lower_bound=0)
    is_over = pl.col("calls").eq_missing(pl.col("ended")) & outside.is_not_null()
    times = {"time_ns": inside + outside, "inside_ns": inside, "outside_ns": outside}
    keys = ("rank", *_REDISTRIBUTION_KEYS, "module")
    totals = (
        redistributions.lazy()
        .select(*keys, "id", "start_ns", "end_ns", _shape=pl.col("shape").hash())
        .with_row_index("_row")
        .join(caused, on=["rank", "id"], how="left")
        .with_columns(**{name: pl.when(is_over).then(time) for name, time in times.items()})
        .group_by(keys)
        .agg(
            pl.len().alias("count"),
            pl.col("calls", "bytes").sum(),
            *map(_sum, times),
            pl.col("is_bound").any(),
            pl.col("_row").first(),
            _least_shape=pl.col("_shape").min(),
            _most_shape=pl.col("_shape").max(),
        )
        .collect()
    )
    return totals.with_columns(shape=redistributions["shape"].gather(totals["_row"])).drop("_row")


_MODULES = pl.col("module").drop_nulls().unique().alias("modules")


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


def _blocks(table: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """At least one piece, and each small enough that the work on it stays in the processor's caches."""
    return table.iter_slices(_BLOCK_ROWS) if table.height else iter([table])
