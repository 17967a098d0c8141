"""Object collectives and barriers that run in every turn of the job's main loop."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.frameworks import driver_of
from commtrace.analysis.findings.metrics import IS_METRIC_SYNC
from commtrace.analysis.findings.rank_trace import (
    IS_DIRECT,
    IS_FRAMEWORK,
    IS_FREE,
    IS_OBJECT,
    Doubt,
    Finding,
    RankTrace,
    combined,
    has_text,
    split,
)

# In a job without steps, a line that comes round this often is in its main loop.
_FEWEST_TURNS = 10

_TENSOR_CALLS = {
    "lightning": "`self.all_gather` or `dist.broadcast`",
    "fabric": "`fabric.all_gather` or `dist.broadcast`",
    "accelerate": "`accelerator.gather` or `accelerate.utils.broadcast`",
}
_FIXED_LAYOUT = Doubt(
    "Would a tensor of a fixed size hold the data?", "the objects' contents are numbers, of a bounded count"
)
_ONLY_COLLECTIVES = Doubt(
    "Can the ranks do without it?", "it orders nothing but collectives: no files, shared memory or timing"
)


def find(trace: RankTrace) -> Iterator[Finding]:
    is_object = IS_OBJECT & (pl.col("cause").eq_missing("user") | IS_FRAMEWORK)
    # A framework may put a barrier of its own into another call.
    is_asked_for = pl.col("cause").eq_missing("user") | has_text("_code", "barrier|wait_for_everyone")
    is_barrier = IS_DIRECT & is_asked_for & is_op("barrier") & ~IS_METRIC_SYNC
    if not trace.calls.select((is_object | is_barrier).any()).item():
        return
    calls = trace.calls.filter(IS_FREE, is_object | is_barrier, _is_hot(trace))
    for alike in split(calls.filter(IS_OBJECT), "source", "cause_detail"):
        yield _objects(trace, alike)
    for alike in split(calls.filter(~IS_OBJECT), "source"):
        yield trace.finding(
            "barrier_in_loop",
            alike,
            "A barrier runs in every turn of the main loop, and holds each rank until the slowest arrives.",
            "Remove it, or run it only when that order matters. A collective waits for the ranks it needs.",
            doubt=_ONLY_COLLECTIVES,
            removed=True,
        )


def _is_hot(trace: RankTrace) -> pl.Expr:
    site = combined("stack", "source", "cause_detail")
    if trace.steps_ended > 1:
        return trace.in_most_steps().over(site)
    # A loop that sets things up repeats one line without others in between, and is a small part of the job.
    turns = pl.col("id").filter(pl.col("id").diff().ne_missing(1)).len().over(site)
    calls = pl.len().over(site)
    return (turns >= _FEWEST_TURNS) | ((calls >= 2 * _FEWEST_TURNS) & (2 * calls > pl.len()))


def _objects(trace: RankTrace, calls: pl.DataFrame) -> Finding:
    call, driver = calls.row(0, named=True), driver_of(trace)
    how = _TENSOR_CALLS.get(driver or "") if call["cause"] != "user" else None
    fix = (
        f"Pack the data into one tensor that every rank has allocated, and move it with one "
        f"{how or call['op'] or 'call'}. Send whatever never changes once, before the loop."
    )
    if driver in ("accelerate", "transformers") and call["op"] == "broadcast":
        fix += " If these are the batches, set `dispatch_batches=False`, so that each rank loads its own."
    return trace.finding(
        "object_collective_in_loop",
        calls,
        f"{call['cause_detail']} runs in every turn of the main loop. Each call pickles its objects and "
        "takes two collectives, one for the sizes and one for the data.",
        fix,
        doubt=_FIXED_LAYOUT,
        removed=pl.col("dtype").eq_missing("int64"),
        variant=call["cause_detail"],
    )
