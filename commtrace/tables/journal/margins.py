"""Tells the rows that a part asked for from those that came with them."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from commtrace.tables import schema
from commtrace.tables.part import Part

# The columns of `collectives` that it takes.
MARKED_BY = ("step", "issue_ns", "status", "_abandoned")


def with_margins(tables: schema.Tables, part: Part, ends: Sequence[int]) -> schema.Tables:
    """`ends` has, for each row of `ranks`, the id after the last call in its journal."""
    marked = {}
    for name, time in schema.LONG.items():
        asked = part.asks_for(time, "end_ns" if name == "steps" and not part.continues else None)
        if part.unfinished and name in ("collectives", "replays"):
            is_abandoned = pl.col("_abandoned") if name == "collectives" else False
            asked |= ((pl.col("status") != "done") | is_abandoned) & Part(ranks=part.ranks).asks_for(time)
        rows = getattr(tables, name)
        marked[name] = rows.with_columns(_margin=~asked if rows.height else False)
    ranks = _with_unread_calls(tables.ranks, marked["collectives"], part, ends)
    return replace(tables, **marked, ranks=ranks, part=part)


def _with_unread_calls(
    ranks: pl.DataFrame, calls: pl.DataFrame, part: Part, ends: Sequence[int]
) -> pl.DataFrame:
    """For a rank of which nothing was asked, all that were not read count on both sides."""
    asked, number = part.asks_for("issue_ns"), pl.int_range(pl.len())
    spans = (
        calls.lazy()
        .select("rank", "id", row=number, asked=asked)
        .group_by("rank")
        .agg(
            read=pl.len().cast(pl.Int64),
            # Ids less rows: how many were skipped up to there.
            first=(pl.col("id") - pl.col("row")).filter("asked").min() + pl.min("row"),
            last=(pl.col("id") - pl.col("row")).filter("asked").max() + pl.min("row"),
        )
    )
    known = ranks.lazy().select("rank", dropped="dropped_collectives", end=pl.Series(ends, dtype=pl.Int64))
    skipped, dropped = pl.col("end") - pl.col("read").fill_null(0), pl.col("dropped")
    unread = known.join(spans, "rank", "left", maintain_order="left").select(
        _calls_before=(pl.coalesce("first", skipped) - dropped).clip(0),
        _calls_after=(skipped - pl.coalesce("last", dropped)).clip(0),
    )
    return ranks.with_columns(unread.collect())
