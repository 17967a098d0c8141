"""What a step would take after a change."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats
from commtrace.analysis.graph.model import Graph, step_split
from commtrace.analysis.graph.replay import Change, Replayer
from commtrace.analysis.graph.step_time import middle_half
from commtrace.errors import CommtraceError
from commtrace.tables.schema import FRAME_SEPARATOR, Tables

_KEYS = (
    "recorded_step_ns",
    "predicted_step_ns",
    "recorded_mean_step_ns",
    "predicted_mean_step_ns",
    "transfer_ns",
)
_SUGGESTED = 5


def predict(
    graph: Graph, change: Change, steps: Collection[int], transfer_ns: Floats | None = None
) -> dict[str, Any]:
    """A typical step and the mean of `steps`, before and after, and a step's transfers on one rank.

    `transfer_ns` is by call, and takes the place of its recorded transfer unless it is NaN.
    """
    replayer = Replayer(graph, steps)
    if replayer.edges is None:
        return dict.fromkeys(_KEYS)
    if transfer_ns is not None:
        rows, service = (replayer.edges.calls[name].to_numpy() for name in ("row", "service"))
        factors = np.ones(len(transfer_ns))
        factors[rows] = np.nan_to_num(transfer_ns[rows] / service.clip(1), nan=1)
        change = replace(change, transfer_factor=factors)
    sampled = replayer.run(change)
    split = step_split(graph).filter(pl.col("step").is_in(list(steps)))
    recorded = split.group_by("step").agg(recorded_ns=pl.mean("total_ns"))

    def typical(rows: pl.DataFrame, column: str) -> float:
        return float(middle_half(rows, column)[column].to_numpy().mean())

    def mean(rows: pl.DataFrame, column: str) -> float:
        return float(rows[column].to_numpy().mean())

    figures = []
    for statistic in (typical, mean):
        # The sample gives the ratio, and the whole run the step that it applies to.
        before = statistic(recorded, "recorded_ns")
        figures += [
            before,
            before * statistic(sampled, "predicted_ns") / max(statistic(sampled, "recorded_ns"), 1),
        ]
    typical_steps = middle_half(sampled, "recorded_ns")["step"]
    issued = replayer.edges.points.filter("issues", pl.col("step").is_in(typical_steps.implode()))
    calls = replayer.edges.calls.filter(pl.col("row").is_in(issued["call"].cast(pl.Int64).implode()))
    rank_steps = split.filter(pl.col("step").is_in(typical_steps.implode())).height
    figures.append(_transfer_time(calls, change) / rank_steps)
    return dict(zip(_KEYS, map(round, figures), strict=True))


def _transfer_time(calls: pl.DataFrame, change: Change) -> float:
    row, service, scalable = (calls[name].to_numpy() for name in ("row", "service", "scalable"))
    factor = (
        change.transfer_factor[row]
        if isinstance(change.transfer_factor, np.ndarray)
        else change.transfer_factor
    )
    times = service * factor * (1 - scalable + scalable / change.bandwidth)
    return float((times if change.removed is None else times[~change.removed[row]]).sum())


def calls_from(tables: Tables, places: Sequence[str]) -> Flags:
    """The calls with one of `places`, each `FILE:LINE`, in their stack, and their peers' parts of them."""
    calls = tables.collectives
    stacks = calls.select("source", "stack").unique()
    frames = stacks.with_columns(
        frame=pl.concat_list(
            pl.col("source").cast(pl.String),
            pl.col("stack").cast(pl.String).fill_null("").str.split(FRAME_SEPARATOR),
        )
    ).explode("frame")
    known = sorted(filter(None, frames["frame"].unique()))
    named = frames.filter(pl.col("frame").is_in([_frame_named(place, known) for place in places]))
    is_named = pl.any_horizontal(
        pl.col("stack").is_in(named["stack"].drop_nulls().implode()),
        pl.col("source").is_in(named.filter(pl.col("frame") == pl.col("source"))["source"].implode()),
    ).fill_null(False)
    matches = calls.lazy().filter(is_named).select(pl.col("_match").drop_nulls().unique()).collect()
    is_peer = pl.col("_match").is_in(matches["_match"].implode()).fill_null(False)
    return calls.select(is_named | is_peer).to_series().to_numpy()


def _frame_named(place: str, known: Sequence[str]) -> str:
    if not (parts := re.fullmatch(r"(?:\.{1,2}/)*(.+):0*([0-9]+)", place)):
        raise CommtraceError(f"{place!r} is not a file and a line, such as train.py:42")
    # The report shortens a long path with dots.
    file, line = parts[1].removeprefix(".../"), parts[2]
    in_file = [frame for frame in known if f"/{frame.rpartition(':')[0]}".endswith(f"/{file.lstrip('/')}")]
    found = [frame for frame in in_file if frame.endswith(f":{line}")]
    if len(found) == 1:
        return found[0]
    if found:
        raise CommtraceError(f"{place} could be {' or '.join(found[:_SUGGESTED])}; give more of the path")
    if not known:
        raise CommtraceError(f"no call comes from {place}: this run names no lines")
    others = sorted(in_file, key=lambda frame: abs(int(frame.rpartition(":")[2]) - int(line[:9]))) or known
    raise CommtraceError(f"no call comes from {place}; some come from {', '.join(others[:_SUGGESTED])}")
