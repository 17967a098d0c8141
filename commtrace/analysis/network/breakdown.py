"""A typical step's communication on a network, by mesh dimension, redistribution, module and line."""

from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, batches
from commtrace.analysis.graph.step_time import middle_half
from commtrace.analysis.network.call_times import CallTimes
from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.tables.schema import Tables

_OF_CALL = ("mesh_dim", "module", "source", "op", "cause")
_OF_REDISTRIBUTION = ("src", "dst", "mesh")
SPLITS = {
    "by_mesh_dim": ("mesh_dim",),
    "by_redistribution": _OF_REDISTRIBUTION,
    "by_module": ("module",),
    "by_source": ("source", "op", "mesh_dim", "cause"),
}


def finished_steps(tables: Tables) -> list[int]:
    """For a run without times: those that ended, without the set-up's unless there is no other."""
    ended = tables.steps.filter("complete")["step"].unique().sort().to_list()
    if tables.ranks["dropped_collectives"].fill_null(0).sum() > 0:
        cut = tables.collectives["step"].min() or 0
        return [step for step in ended if step > cut] or ended
    return [step for step in ended if step > 0] or ended


def breakdown(
    tables: Tables, times: CallTimes, steps: Collection[int], removed: Flags | None
) -> dict[str, Any]:
    """Means over ranks, and over the middle half of `steps`. Without any, the whole run is one."""
    time = times.time_ns if removed is None else np.where(removed, 0, times.time_ns)
    calls = tables.collectives.with_columns(
        time_ns=pl.Series(time, nan_to_null=True), by_formula=~times.is_interpolated
    )
    is_kept = pl.lit(True) if removed is None else pl.lit(pl.Series(~removed))
    calls = calls.with_columns(is_kept=is_kept)
    ranks = max(calls["rank"].n_unique(), 1)
    typical = _typical(calls, steps)
    is_chosen = pl.col("is_kept") & (pl.col("step").is_in(typical) if typical else True)
    layouts = tables.redistributions.select("rank", *_OF_REDISTRIBUTION, redistribution_id="id")
    sums = pl.concat(
        batch.lazy()
        .filter(is_chosen)
        .join(layouts.lazy(), ["rank", "redistribution_id"], "left")
        .group_by(*_OF_CALL, *_OF_REDISTRIBUTION, "by_formula")
        .agg(
            pl.sum("time_ns"),
            known=pl.count("time_ns"),
            calls=pl.len(),
            bytes=CALL_BYTES.cast(pl.Float64).sum(),
        )
        .collect()
        for batch in batches(calls)
    ).with_columns(pl.col("time_ns", "calls", "bytes") / (ranks * max(len(typical), 1)))
    total = sums.select(_figures()).row(0, named=True)
    splits = {
        name: (sums.drop_nulls("src") if name == "by_redistribution" else sums)
        .group_by(pl.col(*keys).cast(pl.String))
        .agg(_figures())
        .sort("transfer_ns", *keys, descending=[True, *[False] * len(keys)], nulls_last=True)
        .to_dicts()
        for name, keys in SPLITS.items()
    }
    return {"transfer_ns": 0 if sums.is_empty() else total["transfer_ns"], "basis": total["basis"], **splits}


def _typical(calls: pl.DataFrame, steps: Collection[int]) -> list[int]:
    if not steps:
        return []
    totals = calls.select("step", "time_ns").group_by("step").agg(pl.sum("time_ns"))
    every = pl.DataFrame({"step": list(steps)}, {"step": pl.Int32}).join(totals, "step", "left").fill_null(0)
    return middle_half(every, "time_ns")["step"].to_list()


def _figures() -> list[pl.Expr]:
    is_known, by_formula = pl.sum("known") > 0, pl.col("by_formula").filter(pl.col("known") > 0)
    basis = (
        pl.when(by_formula.all())
        .then(pl.lit("formula"))
        .when(by_formula.any())
        .then(pl.lit("mixed"))
        .otherwise(pl.lit("interpolated"))
    )
    return [
        pl.sum("calls").round(3),
        pl.sum("bytes").round().cast(pl.Int64, strict=False),
        pl.when(is_known).then(pl.sum("time_ns").round().cast(pl.Int64, strict=False)).alias("transfer_ns"),
        pl.when(is_known).then(basis).alias("basis"),
    ]
