"""The job's set-up, and what follows its last step. The `step` column counts them as steps."""

from dataclasses import replace

import polars as pl

from commtrace.analysis.calls import batches
from commtrace.tables.schema import Tables

# What `set_apart` puts in the place of a step's number.
SET_UP, AFTER_LAST_STEP = -2, -3
NAMES = {SET_UP: "set-up", AFTER_LAST_STEP: "after the last step"}

_SITE = ("op", "stack", "cause_detail")
_STEP = pl.col("step")


def with_bounds_of_steps(tables: Tables) -> Tables:
    """Fills in each rank's `_set_up_end_ns` and `_closing_step`."""
    ended = tables.steps.filter("complete").group_by("rank").agg(last=_STEP.max())
    if tables.part is not None:
        ended = tables.ranks.select("rank", last="_last_step").drop_nulls()
    set_ups = pl.concat(_set_up_ends(calls, ended) for calls in batches(tables.collectives))
    known = tables.ranks.select("rank", "state")
    for part in (ended, set_ups):
        known = known.join(part, "rank", "left", maintain_order="left")
    # A job that failed or still runs is in the middle of a step.
    closing = pl.when(pl.col("state") == "closed").then(pl.col("last") + 1)
    return replace(
        tables, ranks=tables.ranks.with_columns(known.select("_set_up_end_ns", _closing_step=closing))
    )


def _set_up_ends(calls: pl.DataFrame, ended: pl.DataFrame) -> pl.DataFrame:
    """Set-up ends with the last call, before the model first runs, that no later step makes again."""
    is_outside = pl.col("phase").eq_missing("other")
    rows = calls.lazy().select("rank", "step", "phase", "issue_ns", "done_ns", *_SITE)
    rows = rows.filter((_STEP == 0) | is_outside).join(
        ended.lazy().filter(pl.col("last") > 0), "rank", maintain_order="left"
    )
    recurring = rows.filter(_STEP > 0, pl.col("last") >= _STEP).select("rank", *_SITE).unique()
    return (
        rows.filter(_STEP == 0)
        .filter((~is_outside).cum_sum().over("rank") == 0)
        .join(recurring, ["rank", *_SITE], "anti", nulls_equal=True)
        .group_by("rank")
        .agg(_set_up_end_ns=pl.max_horizontal("issue_ns", "done_ns").max())
        .collect()
    )


def set_apart(tables: Tables) -> Tables:
    """Gives both their own `step`, in the calls and in the steps."""

    def of_rank(name: str) -> pl.Expr:
        return pl.col("rank").replace_strict(tables.ranks["rank"], tables.ranks[name], default=None)

    set_up_end, start, end = of_rank("_set_up_end_ns"), pl.col("start_ns"), pl.col("end_ns")
    number = pl.when(of_rank("_closing_step") == _STEP).then(AFTER_LAST_STEP).otherwise(_STEP)
    is_set_up = (_STEP == 0) & (pl.col("issue_ns") <= set_up_end)
    calls = tables.collectives.with_columns(step=pl.when(is_set_up).then(SET_UP).otherwise(number))
    is_split = (_STEP == 0) & (start < set_up_end)
    border = pl.min_horizontal(set_up_end, end)
    steps = pl.concat(
        [
            tables.steps.filter(is_split).with_columns(step=pl.lit(SET_UP, pl.Int32), end_ns=border),
            tables.steps.with_columns(step=number, start_ns=pl.when(is_split).then(border).otherwise(start)),
        ]
    )
    return replace(tables, collectives=calls, steps=steps.sort("rank", maintain_order=True))
