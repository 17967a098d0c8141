"""Many small collectives in a row, which could be one."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.metrics import IS_METRIC_SYNC
from commtrace.analysis.findings.pairing import is_mispaired
from commtrace.analysis.findings.rank_trace import (
    IN_GRADIENT_HOOK,
    IS_DIRECT,
    IS_FREE,
    IS_OWN_REDISTRIBUTION,
    IS_REPLAYED,
    Doubt,
    Finding,
    RankTrace,
    combined,
    is_work_of,
    lines_of,
    some_of,
    split,
)

_LARGEST_BYTES = 64 << 10
_FEWEST_CALLS = 8
# Calls that lie further apart have real work between them, and are not what holds it up.
_LONGEST_PAUSE_NS = 5_000_000

_PHASE = pl.col("phase")
_IN_GRAPH = _PHASE.eq_missing("backward") & ~IN_GRADIENT_HOOK
_ALIKE = ("run", "group", "dtype", "reduce_op", "peer")
_BATCH = (*_ALIKE, "lane")


def find(trace: RankTrace) -> Iterator[Finding]:
    # A layer needs the result of the one before, so a run ends with its module. Gradients need no others.
    place = "op", "step", "phase", "_function", pl.when(~IN_GRADIENT_HOOK).then("module")
    differentiated = trace.calls.filter(_IN_GRAPH)["source"].drop_nulls().unique()
    # A profiler's trace names no line or module, so only its optimizer is known to loop over tensors.
    is_eligible = (
        pl.when(pl.col("source").is_null())
        .then(_PHASE.eq_missing("optimizer") & (IS_OWN_REDISTRIBUTION | (pl.col("cause") == "unknown")))
        .otherwise((IS_DIRECT | IS_OWN_REDISTRIBUTION) & ~pl.col("source").is_in(differentiated.implode()))
    )
    # An evaluation gathers each batch's results, with a forward pass in between that leaves no call.
    is_evaluation = is_work_of("accelerate", "metric sync") & ~trace.in_most_steps().over("stack")
    pause = pl.col("issue_ns").diff() - pl.col("blocked_ns").fill_null(0).shift()
    calls = (
        trace.calls.with_columns(pause_ns=pl.when(~IS_REPLAYED).then(pause))
        # Helpers that reduce a metric often begin with a barrier.
        .filter(~is_op("barrier"), ~IS_METRIC_SYNC, ~is_evaluation)
        .with_columns(run=pl.struct(place).rle_id())
        .filter(IS_FREE, is_eligible, ~pl.col("is_one_off"), pl.col("bytes") <= _LARGEST_BYTES)
        .filter(is_op("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"))
        .filter(pl.len().over(_ALIKE) >= _FEWEST_CALLS)
        .with_columns(lane=_lane(), line=pl.first("source").over("run"))
        .with_columns(is_first=pl.struct(_BATCH).is_first_distinct())
    )
    for alike in split(calls, "line", "op"):
        is_leisurely = alike.filter(~pl.col("is_first")).select(pl.median("pause_ns") > _LONGEST_PAUSE_NS)
        if not (is_leisurely.item() or alike["is_first"].all() or is_mispaired(trace, alike)):
            yield _finding(trace, alike)


def _lane() -> pl.Expr:
    """Equal for the calls of a run that may share a batch.

    The lines of a loop's body tend to feed each other, so each is batched with its own later turns only.
    Neighbouring lines that run once are batched together.
    """
    recurs = {name: pl.len().over("run", name) > 1 for name in ("stack", "source")}
    return (
        pl.when(recurs["stack"])
        .then(combined("source", "stack"))
        .when(recurs["source"])
        .then(combined("source"))
        .otherwise(-2 - recurs["source"].cum_sum().cast(pl.Int64))
    )


def _finding(trace: RankTrace, calls: pl.DataFrame) -> Finding:
    call = calls.row(0, named=True)
    runs = calls.group_by("run").agg(length=pl.len(), lanes=pl.n_unique("lane"))
    op, lengths, largest = call["op"], runs["length"].sort(), calls.select(pl.max("bytes")).item()
    often = f"{lengths[-1]:,}" if lengths[0] == lengths[-1] else f"Up to {lengths[-1]:,}"
    message = f"{often} small {op} calls run in a row, of at most {largest:,} bytes each"
    if len(lines := lines_of(calls["source"])) > 1:
        message += f", at {some_of(lines)}"
    how = f"concatenate the tensors, make one {op} of that, and split the result."
    if (runs["lanes"] > 1).any():
        fix = (
            f"Batch each line's calls across the turns: {how} Keep the lines apart, as one may feed the next."
        )
        doubt = Doubt("Are the turns of their loop independent?", "no turn needs a result of an earlier one")
    else:
        fix = f"Batch them: {how}"
        doubt = Doubt("Are they independent of each other?", "none needs the result of another")
    if call["cause"] == "redistribution":
        fix += " DTensors need `to_local()` before, and `DTensor.from_local` after."
    # Calls that are all in flight at once cannot need each other.
    are_concurrent = pl.col("is_async") & (pl.col("wait_ns") > pl.max("issue_ns").over(_BATCH))
    return trace.finding(
        "small_collectives",
        calls,
        message + ".",
        fix,
        doubt=None if calls.select(are_concurrent.fill_null(False).all()).item() else doubt,
        removed=~pl.col("is_first"),
        bytes_share=0.0,
        variant=op,
    )
