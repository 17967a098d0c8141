"""All-to-all splits that load one rank far more than the rest."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import group_size, is_op
from commtrace.analysis.findings.rank_trace import (
    IS_DIRECT,
    IS_FRAMEWORK,
    IS_FREE,
    Doubt,
    Finding,
    RankTrace,
    split,
)
from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.tables.schema import Tables

# Times the mean of the other members.
_LEAST_RATIO = 2.5
# Of a line's all-to-all bytes, so that one unlucky batch is no finding.
_LEAST_SHARE = 0.5

_IS_SKEWED = pl.col("is_skewed")
_FIX = (
    "Even out the splits. In a mixture of experts, add a load-balancing loss or a limit on each expert's "
    "capacity, or spread the busiest experts over several ranks."
)
_DOUBT = Doubt("May the data be routed differently?", "the model trains as well with a more even routing")


def survey(tables: Tables) -> pl.Series:
    """For every call, whether it is an all-to-all in which one member is far busier than the others."""
    skewed = _loads(tables.collectives, tables.groups).filter(
        pl.col("most") >= _LEAST_RATIO * pl.col("others")
    )
    return tables.collectives["_match"].is_in(skewed["_match"].implode()).fill_null(False).alias("is_skewed")


def _loads(calls: pl.DataFrame, groups: pl.DataFrame) -> pl.DataFrame:
    """The `most` that a member sends or receives, the `mean`, and that of the `others`, for each all-to-all.

    It must have been traced on every member: one rank's splits alone prove nothing.
    """
    size, most, total = pl.col("size"), pl.col("most"), pl.col("total")
    received = pl.col("out_bytes").cast(pl.Float64)
    return (
        calls.lazy()
        .filter(is_op("all_to_all"), pl.col("_match").is_not_null())
        .with_columns(size=group_size(groups))
        .group_by("_match")
        .agg(size.first(), seen=received.count(), total=received.sum(), most=CALL_BYTES.max())
        .filter(pl.col("seen") == size, size > 1, most > 0)
        .select("_match", "most", others=(total - most) / (size - 1), mean=total / size)
        .collect(engine="streaming")
    )


def find(trace: RankTrace) -> Iterator[Finding]:
    if not trace.calls["is_skewed"].any():
        return
    is_eligible = IS_DIRECT | IS_FRAMEWORK | pl.col("cause").is_in(["compiled", "unknown"])
    # The way to the experts, the way back and both their gradients have one cause.
    layer = pl.col("module").cast(pl.String).str.replace_all(r"\b\d+\b", "*")
    calls = trace.calls.filter(IS_FREE, is_op("all_to_all"), is_eligible, ~pl.col("is_setup"))
    for alike in split(calls, pl.coalesce(layer, pl.col("source").cast(pl.String)).alias("place")):
        skewed = alike.filter(_IS_SKEWED)
        if skewed.height and skewed["bytes"].sum() >= _LEAST_SHARE * float(alike["bytes"].sum()):
            yield _finding(trace, skewed)


def _finding(trace: RankTrace, calls: pl.DataFrame) -> Finding:
    tables = trace.tables
    members = tables.collectives.select("rank", "_match", "op", "group", "in_bytes", "out_bytes").filter(
        pl.col("_match").is_in(calls["_match"].implode())
    )
    loads = _loads(members, tables.groups)
    busiest = members.join(loads, on="_match").filter(pl.col("most") == CALL_BYTES)["rank"]
    rank, times = busiest.value_counts().sort("count", "rank", descending=[True, False]).row(0)
    most, others = loads.select(pl.mean("most", "others")).row(0)
    who = f"rank {rank}" if times == loads.height else f"the busiest rank, most often {rank},"
    message = (
        f"The splits of an all-to-all are imbalanced: {who} sends or receives {most:,.0f} bytes a call, "
        f"and the others {others:,.0f} on average. They all wait for it."
    )
    calls = calls.join(loads, on="_match", maintain_order="left").with_columns(bytes="most")
    excess = 1 - pl.col("mean") / pl.col("most")
    return trace.finding(
        "imbalanced_all_to_all", calls, message, _FIX, doubt=_DOUBT, bytes_share=excess, time_share=excess
    )
