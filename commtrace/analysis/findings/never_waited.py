"""An asynchronous call that nothing ever waits on."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import on_backend
from commtrace.analysis.findings.rank_trace import (
    IS_DIRECT,
    IS_FREE,
    IS_OWN_REDISTRIBUTION,
    IS_REPLAYED,
    Doubt,
    Finding,
    RankTrace,
    among,
    split,
    tensor_of,
)

_DOUBT = Doubt(
    "Is the result really unused?",
    "nothing reads it later than the trace shows, or on a rank that was not traced",
)


def find(trace: RankTrace) -> Iterator[Finding]:
    calls = trace.calls.filter(
        IS_FREE, "is_async", ~IS_REPLAYED, pl.col("wait_ns").is_null(), pl.col("status") != "failed"
    )
    yield from _dropped_handles(trace, calls)
    yield from _unused_results(trace, calls)


def _dropped_handles(trace: RankTrace, calls: pl.DataFrame) -> Iterator[Finding]:
    if not trace.tables.ranks.filter(rank=trace.rank, state="raised").is_empty():
        # The exception dropped whatever was in flight.
        calls = calls.filter(pl.col("step") < trace.steps_ended)
    for alike in split(calls.filter(IS_DIRECT, "_abandoned"), "source", "op"):
        op = alike["op"][0] or "call"
        yield trace.finding(
            "never_waited",
            alike,
            f"An asynchronous {op} is never waited on: its handle is dropped, so its tensors may be read or "
            "changed while it runs, and its errors are lost.",
            "Keep the handle, and call `wait()` on it before the tensors are used.",
            variant=op,
        )


def _unused_results(trace: RankTrace, calls: pl.DataFrame) -> Iterator[Finding]:
    """DTensor waits on a result at its first use. That may come a step later, or after the trace."""
    # Only a journal has tensor ids, and only a journal records waits.
    records_waits = pl.col("input_id").is_not_null() & ~on_backend(trace.tables.groups, "fake")
    calls = calls.filter(IS_OWN_REDISTRIBUTION, records_waits, pl.col("step") < trace.steps_ended - 1)
    if calls.is_empty():
        return
    # Every member must take part in a call that one of them needs, in any step and from whichever line.
    is_related = among(calls, "stack") | among(calls, "_match")
    waited = trace.on_every_rank(is_related & pl.col("wait_ns").is_not_null(), "stack", "_match")
    is_needed = (among(waited, "stack") | among(waited, "_match")).any().over("stack")
    for alike in split(calls.filter(~is_needed), "source"):
        call = alike.row(0, named=True)
        yield trace.finding(
            "never_waited",
            alike,
            f"{tensor_of(call)} is redistributed {call['src']} -> {call['dst']}, but no rank waits for "
            "the result.",
            "Delete the redistribution.",
            doubt=_DOUBT,
            removed=True,
        )
