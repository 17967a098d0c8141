"""Whether the ranks mean the same thing by a call. If they do not, batching would only hide the bug."""

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.rank_trace import RankTrace, among
from commtrace.analysis.problems.mismatches import disagreeing
from commtrace.tables.schema import FRAME_SEPARATOR

_ARGUMENTS = ("op", "dtype", "in_numel", "out_numel", "in_bytes", "peer", "reduce_op")


def is_mispaired(trace: RankTrace, calls: pl.DataFrame) -> bool:
    """Whether some rank answers one of `calls` with other arguments, or from another line or step."""
    # The lines' calls in the steps that were not chosen can show it too.
    calls = trace.calls.filter(among(calls, "stack") | among(calls, "id"))
    columns = "rank", "_match", "group", "stack", "step", "status"
    members = trace.on_every_rank(among(calls, "_match"), *columns, *_ARGUMENTS)
    if (members["status"] == "failed").any() or len(disagreeing(members)):
        return True
    own = calls.select("_match", own_stack="stack", own_step="step")
    pairs = members.lazy().join(own.lazy(), on="_match")
    # Ranks may begin counting at different steps, but one that makes a call more than the others drifts.
    drifts = pairs.group_by("rank", "group").agg(n=(pl.col("step") - pl.col("own_step")).n_unique())
    # A root often has a branch of its own.
    stacks = pairs.filter(~is_op("broadcast", "reduce")).select("stack", "own_stack").drop_nulls().unique()
    return (drifts.collect()["n"] > 1).any() or any(_part(*pair) for pair in stacks.collect().iter_rows())


def _part(one: str, other: str) -> bool:
    """Whether two stacks differ. Hosts differ in their folders, and launchers in their outermost frames."""
    frames = zip(one.split(FRAME_SEPARATOR), other.split(FRAME_SEPARATOR), strict=False)
    return any(a.rpartition("/")[2] != b.rpartition("/")[2] for a, b in frames)
