"""Exposed and overlapped communication in each step."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType

from commtrace.analysis.graph.exposure import TIMES, exposure_by_step
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, rest_of

_HEADINGS = {
    "duration_ns": "step time",
    "communication_ns": "in flight",
    "exposed_ns": "exposed",
    "overlapped_ns": "overlapped",
    "unobserved_ns": "unobserved",
}


def summarise(reported: ReportedRun) -> Report:
    means = pl.col("duration_ns", *TIMES).mean().round().cast(pl.Int64)
    steps = (
        exposure_by_step(reported.tables)
        .group_by("step")
        .agg(pl.len().alias("ranks"), means, pl.all("time_exact"))
    )
    return {"by_step": steps.sort("step", nulls_last=True).to_dicts()}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["by_step"]
    if not rows:
        return
    remark = "for one rank; exposed: the rank was held"
    keys = [key for key in _HEADINGS if key != "unobserved_ns" or any(row[key] for row in rows)]
    if len(rows) > SHOWN_ROWS:
        remark += "; the most exposed steps"
    shown = sorted(sorted(range(len(rows)), key=lambda index: -rows[index]["exposed_ns"])[:SHOWN_ROWS])
    yield terminal.heading("Communication by step", remark)
    yield terminal.table(
        "step", [_HEADINGS[key] for key in keys], (_cells(rows[index], keys) for index in shown)
    )
    yield from rest_of(rows)
    if "unobserved_ns" in keys:
        yield terminal.plain("unobserved: awaited by a future or a GPU stream, so it may be either", "dim")


def _cells(row: Row, keys: list[str]) -> list[str]:
    bounded = () if row["time_exact"] else ("communication_ns", "overlapped_ns")
    figures = (terminal.duration(row[key], key not in bounded or not row[key]) for key in keys)
    return ["(unknown)" if row["step"] is None else str(row["step"]), *figures]
