"""The benchmark's table, and the arithmetic that fills it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.join.cost import BUS_FACTOR, MESSAGE_BYTES
from commtrace.bench.cases import Case, layout_text

RESULTS = pl.Schema(
    {
        "src": pl.String(),
        "dst": pl.String(),
        "mesh_shape": pl.List(pl.Int64),
        "shape": pl.List(pl.Int64),
        "dtype": pl.String(),
        "even": pl.Boolean(),
        "tensor_bytes": pl.Int64(),
        "collectives": pl.List(pl.String),
        "collective_bytes": pl.List(pl.Int64),
        "bytes": pl.Int64(),
        "rounds": pl.Int64(),
        "time_ns": pl.Int64(),
        "spread_ns": pl.Int64(),
        "raw_ns": pl.Int64(),
        "overhead_ns": pl.Int64(),
        "ratio": pl.Float64(),
        "algbw_gbps": pl.Float64(),
        "busbw_gbps": pl.Float64(),
        "correct": pl.Boolean(),
    }
)

_CALLS = pl.Schema({"op": pl.String(), "size": pl.Int64(), "in_bytes": pl.Int64(), "out_bytes": pl.Int64()})


def result_row(
    case: Case, correct: bool, calls: Sequence[dict[str, Any]], times: Sequence[int], raw_times: Sequence[int]
) -> dict[str, Any]:
    """`raw_times` is empty where nothing was replayed: there were no `calls`, or they could not be."""
    sizes = pl.DataFrame(calls, schema=_CALLS).select(
        "op", message=MESSAGE_BYTES, bus=MESSAGE_BYTES * BUS_FACTOR
    )
    moved = sizes["message"].sum()
    low, median, high = np.percentile(times, [25, 50, 75])
    time = round(median)
    raw = round(np.median(raw_times)) if raw_times else None if calls else 0
    return {
        "src": layout_text(case.src),
        "dst": layout_text(case.dst),
        "mesh_shape": list(case.mesh_shape),
        "shape": list(case.shape),
        "dtype": case.dtype,
        "even": case.even,
        "tensor_bytes": case.tensor_bytes,
        "collectives": sizes["op"].to_list(),
        "collective_bytes": sizes["message"].to_list(),
        "bytes": moved,
        "rounds": len(times),
        "time_ns": time,
        "spread_ns": round(high - low) if len(times) > 1 else None,
        "raw_ns": raw,
        "overhead_ns": None if raw is None else time - raw,
        "ratio": time / raw if raw else None,
        "algbw_gbps": float(moved) / time if moved else None,
        "busbw_gbps": float(sizes["bus"].sum()) / time if moved else None,
        "correct": correct,
    }
