"""Metrics that Lightning or torchmetrics synchronises one by one, in every step."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.pairing import is_mispaired
from commtrace.analysis.findings.rank_trace import (
    IS_FREE,
    Doubt,
    Finding,
    RankTrace,
    combined,
    commonest,
    has_text,
    is_work_of,
)

# A loss and one more figure are what anybody logs.
_FEWEST_METRICS = 3

_KIND = "metrics_one_by_one"
_IS_TORCHMETRICS = is_work_of("torchmetrics", "metric sync") | has_text(
    "source", r"/torchmetrics/utilities/distributed\.py:"
)
# The function's name serves where Lightning's calls have the cause `user`.
_IS_LOGGED = ~_IS_TORCHMETRICS & (
    is_work_of("lightning", "metric sync") | pl.col("_function").eq_missing("_sync_ddp")
)
_IS_VALUE = _IS_LOGGED & ~is_op("barrier")
# Lightning puts a barrier before each reduction.
_IS_ITS_BARRIER = is_op("barrier") & (
    _IS_LOGGED | (pl.col("cause").eq_missing("lightning") & _IS_VALUE.shift(-1, fill_value=False))
)
# Other rules leave these alone, even where they are too few for a finding. It needs all of a rank's calls.
IS_METRIC_SYNC = _IS_VALUE | _IS_ITS_BARRIER | _IS_TORCHMETRICS


def find(trace: RankTrace) -> Iterator[Finding]:
    yield from _logged(trace)
    yield from _torchmetrics(trace)


def _logged(trace: RankTrace) -> Iterator[Finding]:
    calls = (
        trace.calls.filter(_IS_VALUE | _IS_ITS_BARRIER, trace.in_most_steps().over("stack"))
        # Each microbatch of a step logs its own metrics, and other calls come between them.
        .with_columns(
            run=((pl.col("id").diff() > 1) | (pl.col("step").diff() != 0)).fill_null(True).cum_sum()
        )
        # A maximum cannot share a call with a sum. A barrier goes with the value after it.
        .with_columns(how=pl.when(_IS_VALUE).then(combined("group", "reduce_op")).backward_fill())
        .with_columns(
            metrics=_IS_VALUE.sum().over("run", "how"),
            is_first=pl.struct("run", "how", "op").is_first_distinct(),
        )
    )
    calls = calls.filter(pl.col("metrics") >= _FEWEST_METRICS).filter(trace.in_most_steps(), IS_FREE)
    if calls.is_empty() or is_mispaired(trace, calls):
        return
    call = commonest(calls, "metrics", "source")
    each = "a barrier and an all_reduce" if (calls["op"] == "barrier").any() else "a collective"
    yield trace.finding(
        _KIND,
        calls,
        f"Lightning synchronises {call['metrics']:,} metrics one by one in every step, each with {each}.",
        "Stack the values that have the same `reduce_fx`, reduce each stack once with "
        "`self.trainer.strategy.reduce` and that `reduce_op`, and pass the results to `self.log` without "
        "`sync_dist=True`. If a figure for the epoch will do, keep `sync_dist` and pass "
        "`on_step=False, on_epoch=True`, which synchronises once an epoch.",
        removed=~pl.col("is_first"),
        bytes_share=0.0,
        at=call,
    )


def _torchmetrics(trace: RankTrace) -> Iterator[Finding]:
    calls = trace.calls.filter(_IS_TORCHMETRICS).filter(trace.in_most_steps(), IS_FREE)
    if calls.is_empty() or is_mispaired(trace, calls):
        return
    yield trace.finding(
        _KIND,
        calls,
        "torchmetrics synchronises each state of each metric in every step, with a barrier and gathers.",
        "Leave `dist_sync_on_step` off, call `update()` in the step, and call `compute()` once an epoch.",
        doubt=Doubt("Would once an epoch do?", "no step needs the metric's value over all ranks"),
        removed=True,
    )
