"""Many small collectives in a row, which could be one."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.rank_trace import (
    IS_DIRECT,
    IS_FREE,
    IS_OWN_REDISTRIBUTION,
    IS_REPLAYED,
    Finding,
    RankTrace,
    lines_of,
    some_of,
    split,
)

_LARGEST_BYTES = 64 << 10
_FEWEST_CALLS = 8
# Calls that lie further apart have real work between them, and are not what holds it up.
_LONGEST_PAUSE_NS = 5_000_000

_PHASE = pl.col("phase")
_IN_GRADIENT_HOOK = pl.col("autograd_node").cast(pl.String).str.ends_with("AccumulateGrad").fill_null(False)
_IN_GRAPH = _PHASE.eq_missing("backward") & ~_IN_GRADIENT_HOOK


def find(trace: RankTrace) -> Iterator[Finding]:
    # A layer needs the result of the one before, so a run ends with its module. Gradients need no others.
    place = "op", "step", "phase", "_function", pl.when(~_IN_GRADIENT_HOOK).then("module")
    differentiated = trace.calls.filter(_IN_GRAPH)["source"].drop_nulls().unique()
    # A profiler's trace names no line or module, so only its optimizer is known to loop over tensors.
    is_eligible = (
        pl.when(pl.col("source").is_null())
        .then(_PHASE.eq_missing("optimizer") & (IS_OWN_REDISTRIBUTION | (pl.col("cause") == "unknown")))
        .otherwise((IS_DIRECT | IS_OWN_REDISTRIBUTION) & ~pl.col("source").is_in(differentiated.implode()))
    )
    batch = "run", "group", "dtype", "reduce_op", "peer"
    calls = (
        trace.calls.with_columns(
            run=pl.struct(place).rle_id(),
            pause_ns=pl.when(~IS_REPLAYED).then(
                pl.col("issue_ns").diff() - pl.col("blocked_ns").fill_null(0).shift()
            ),
        )
        .filter(IS_FREE, is_eligible, ~pl.col("is_one_off"), pl.col("bytes") <= _LARGEST_BYTES)
        .filter(is_op("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"))
        .with_columns(length=pl.len().over(batch), is_first=pl.struct(batch).is_first_distinct())
        .filter(pl.col("length") >= _FEWEST_CALLS)
        .with_columns(line=pl.first("source").over(batch))
    )
    for alike in split(calls, "line", "op"):
        if not alike.filter(~pl.col("is_first")).select(pl.median("pause_ns") > _LONGEST_PAUSE_NS).item():
            yield _finding(trace, alike)


def _finding(trace: RankTrace, calls: pl.DataFrame) -> Finding:
    call = calls.row(0, named=True)
    op, (longest, largest) = call["op"], calls.select(pl.max("length", "bytes")).row(0)
    often = f"{longest:,}" if calls["length"].min() == longest else f"Up to {longest:,}"
    message = f"{often} small {op} calls in a row, of at most {largest:,} bytes each, could be one"
    if len(lines := lines_of(calls["source"])) > 1:
        message += f", at {some_of(lines)}"
    fix = f"concatenate the tensors, make one {op} of that, and split the result"
    if call["cause"] == "redistribution":
        fix += ". DTensors need `to_local()` before, and `DTensor.from_local` after"
    return trace.finding(
        "small_collectives",
        calls,
        message + ".",
        f"If none needs the result of another, batch them: {fix}.",
        removed=~pl.col("is_first"),
        bytes_share=0.0,
        variant=op,
    )
