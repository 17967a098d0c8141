"""An implicit redistribution that is a large share of the traffic."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.rank_trace import (
    IS_FREE,
    Finding,
    RankTrace,
    commonest,
    forced_by,
    split,
    tensor_of,
)

_LEAST_SHARE = 0.2
_PREPARATION = ("distribute", "setup", "checkpoint")

# The terms of a partial tensor have to be added up somewhere, whatever the placements.
_IS_REDUCTION = is_op("all_reduce", "reduce_scatter")


def find(trace: RankTrace) -> Iterator[Finding]:
    is_preparation = pl.col("is_setup") | pl.col("cause").is_in(_PREPARATION).fill_null(False)
    traffic = trace.calls.filter(~is_preparation, "is_chosen")
    total = traffic["bytes"].cast(pl.Float64).sum()
    # The position of a foreach operator's argument is that of a tensor in its list.
    is_foreach = pl.col("aten_op").cast(pl.String).str.contains("_foreach_|_fused_")
    site = "source", "aten_op", "argument", "src", "dst"
    calls = (
        traffic.filter(IS_FREE, pl.col("kind") == "implicit")
        .filter(pl.col("cause_detail").is_null() | (pl.col("cause") == "compiled"))
        .with_columns(argument=pl.when(~is_foreach).then("arg_index"))
        .with_columns(share=pl.col("bytes").cast(pl.Float64).sum().over(site) / (total or 1))
        .filter(pl.col("share") >= _LEAST_SHARE)
    )
    for alike in split(calls, *site):
        call = commonest(alike, "bytes")
        message = (
            f"An implicit redistribution is {call['share']:.0%} of the traffic: {forced_by(call)}, "
            f"{tensor_of(call)}, is forced from {call['src']} to {call['dst']}"
            + (", in backward." if call["phase"] == "backward" else ".")
        )
        yield trace.finding(
            "implicit_redistribution",
            alike,
            message,
            _fix(call, alike.select(_IS_REDUCTION.all()).item()),
            removed=~_IS_REDUCTION,
            variant=tuple(call[name] for name in site),
        )


def _fix(call: dict, only_reduces: bool) -> str:
    if only_reduces:
        return (
            "The reduction itself is needed, so choose its place with `redistribute`: where the tensor is "
            "smallest, and to a Shard placement if the operator can take one, which moves half the data."
        )
    return (
        f"Keep that tensor as {call['dst']} from where it is made, or place the operator's other arguments "
        f"so that it can work on {call['src']}. If the move is intended, write it out with `redistribute`."
    )
