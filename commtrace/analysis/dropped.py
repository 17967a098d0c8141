"""Which summaries the dropped calls belong to, and how many of them a selection takes."""

from dataclasses import replace

import polars as pl

from commtrace.tables.schema import DROPPED_TOTALS, Tables

# A row without finished steps lies within one step.
LAST_STEP = pl.col("first_step") + (pl.col("steps") - 1).clip(lower_bound=0)
_AMOUNTS = ("calls", "bytes", "redistributions")


def dropped_by_summary(tables: Tables) -> pl.DataFrame:
    """The summaries as far as the last that lost a call, with the `_AMOUNTS` that each lost.

    The oldest calls go first, so the totals of the dropped ones say how far they reach.
    """
    of_calls = ~pl.col("is_redistribution")
    totals = tables.dropped_totals.group_by("rank").agg(
        pl.col("calls", "bytes").filter(of_calls).sum().name.prefix("all_"),
        all_redistributions=pl.sum("redistributions"),
    )
    rows = tables.step_summaries.select("rank", "first_step", "steps", "start_ns", "end_ns", *_AMOUNTS)
    rows = rows.join(totals, "rank", maintain_order="left")
    left = {
        name: pl.col(f"all_{name}") - pl.col(name).cum_sum().over("rank") + pl.col(name) for name in _AMOUNTS
    }
    rows = rows.with_columns(left[name].clip(0, name).alias(name) for name in _AMOUNTS).with_columns(
        is_reached=pl.col("calls").cum_sum(reverse=True).over("rank") > 0
    )
    return rows.filter(pl.col("is_reached") | (pl.col("redistributions") > 0))


def before_kept_calls(tables: Tables) -> pl.DataFrame:
    """`dropped_by_summary`, where a block that goes on among the kept calls ends at the first of them."""
    lost = dropped_by_summary(tables)
    if tables.collectives.height:
        kept = tables.collectives.group_by("rank").agg(step=pl.min("step"), issue_ns=pl.min("issue_ns"))
        lost = lost.join(kept, "rank", "left", maintain_order="left").with_columns(
            steps=pl.min_horizontal("steps", (pl.col("step") - pl.col("first_step") + 1).clip(lower_bound=1)),
            end_ns=pl.min_horizontal(
                "end_ns", pl.max_horizontal("issue_ns", "start_ns").fill_null(pl.col("end_ns"))
            ),
        )
    return lost


def with_summaries(tables: Tables, is_chosen: pl.Expr) -> tuple[Tables, pl.DataFrame]:
    """The summaries of which `is_chosen` holds, and their dropped calls. Also gives those that lost calls.

    The totals by call site cannot be divided, so a part of them is one row a rank, of no known site.
    """
    lost = before_kept_calls(tables)
    chosen = lost.filter(is_chosen)
    totals = tables.dropped_totals
    if chosen.height < lost.height or tables.step_summaries.is_empty():
        sums = chosen.group_by("rank", maintain_order=True).agg(pl.sum(*_AMOUNTS))
        parts = [
            DROPPED_TOTALS.to_frame(),
            sums.filter(pl.col("calls") > 0).select("rank", "calls", "bytes", is_redistribution=False),
            sums.filter(pl.col("redistributions") > 0).select(
                "rank", "redistributions", is_redistribution=True
            ),
        ]
        totals = pl.concat(parts, how="diagonal").sort("rank")
    summaries = tables.step_summaries.filter(is_chosen)
    return replace(tables, step_summaries=summaries, dropped_totals=totals), chosen.filter("is_reached")
