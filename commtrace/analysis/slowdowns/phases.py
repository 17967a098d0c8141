"""In which pass of its step, or between which two, a slow rank loses the time."""

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats
from commtrace.analysis.slowdowns.own_work import OwnWork

PASSES = {
    "data": "the fetch",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}
_PIECE = ["earlier_kind", "earlier_source", "kind", "source"]


def phase_of_excess(own: OwnWork, row: int, excess: Floats) -> str | None:
    """Such as `in the forward pass at train.py:7`, or None if no one piece holds half of the excess."""
    windows = excess[row] > 0
    stage = next(rows for rows in own.stages.values() if row in rows)
    # A peer in the same steps is the better standard: a host that waits for its device waits as long there.
    peer = stage[excess[stage].sum(1).argmin()]
    spans = own.spans(*PASSES).filter(pl.col("row").is_in([row, peer]))
    usual = _pieces(spans, peer, ~windows if peer == row else windows)
    beyond = _pieces(spans, row, windows).join(usual, _PIECE, "left", nulls_equal=True)
    beyond = beyond.with_columns(pl.col("time") - pl.col("time_right").fill_null(0)).sort("time", *_PIECE)
    if usual.is_empty() or beyond.is_empty() or beyond["time"][-1] < excess[row, windows].mean() / 2:
        return None
    earlier_kind, earlier_source, kind, source = beyond.select(_PIECE).row(-1)
    if earlier_kind is None:
        return f"in {_named(kind, source)}{_code(own, source)}"
    return f"between {_named(earlier_kind, earlier_source)} and {_named(kind, source)}{_code(own, source)}"


def _pieces(spans: pl.DataFrame, row: int, windows: Flags) -> pl.DataFrame:
    """The mean `time` of a window in each span, and in each gap between two."""
    reached = pl.col("end_ns").cum_max().shift()
    outermost = spans.filter(row=row).filter((pl.col("start_ns") >= reached).fill_null(True))
    gaps = outermost.with_columns(
        earlier_kind=pl.col("kind").shift(),
        earlier_source=pl.col("source").shift(),
        time=pl.col("start_ns") - reached,
    )
    return (
        pl.concat([gaps.slice(1), outermost], how="diagonal")
        .filter(pl.col("column").is_in(np.flatnonzero(windows).tolist()))
        .group_by(_PIECE)
        .agg(pl.sum("time") / max(windows.sum(), 1))
    )


def _named(kind: str, source: str | None) -> str:
    return PASSES[kind] + (f" at {source}" if source else "")


def _code(own: OwnWork, source: str | None) -> str:
    """A journal has the text of those lines that make calls."""
    codes = own.graph.tables.collectives.select(
        pl.col("_code").filter(pl.col("source").eq_missing(source)).first()
    )
    return f", `{codes.item()}`" if source and codes.item() else ""
