"""Communication that activation checkpointing does a second time."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.findings.rank_trace import (
    IS_FREE,
    IS_MODELS_OWN,
    Doubt,
    Finding,
    RankTrace,
    commonest,
    lines_of,
    some_of,
)

_FIX = (
    "Move the communication out of the checkpointed function. Or, for redistributions and functional "
    "collectives, pass `checkpoint` a `context_fn` from `create_selective_checkpoint_contexts`, with a "
    "policy that returns MUST_SAVE for the `_c10d_functional` collectives."
)
_DOUBT = Doubt(
    "Is there memory to keep the results instead?", "the results of these calls fit in memory until backward"
)


def find(trace: RankTrace) -> Iterator[Finding]:
    # FSDP's gathers in this phase are the ones that backward needs anyway.
    calls = trace.calls.filter(IS_FREE, IS_MODELS_OWN, pl.col("phase") == "recompute")
    if calls.is_empty():
        return
    operations = some_of(calls["op"].drop_nulls().to_list()) or "the communication"
    message = f"Activation recomputation repeats {operations} of the forward pass during backward"
    if len(lines := lines_of(calls["source"])) > 1:
        message += f", at {some_of(lines)}"
    at = commonest(calls, "source")
    yield trace.finding(
        "recomputed_communication", calls, message + ".", _FIX, doubt=_DOUBT, removed=True, at=at
    )
