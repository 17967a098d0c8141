"""Exposed and overlapped communication in each step."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType

from commtrace.analysis.graph.exposure import TIMES
from commtrace.analysis.join.outside_steps import AFTER_LAST_STEP, NAMES, SET_UP
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, rest_of

_HEADINGS = {
    "duration_ns": "step time",
    "communication_ns": "in flight",
    "exposed_ns": "exposed",
    "overlapped_ns": "overlapped",
    "unobserved_ns": "unobserved",
}
_OUTSIDE = {"set_up": SET_UP, "after_last_step": AFTER_LAST_STEP}


def summarise(reported: ReportedRun) -> Report:
    steps = reported.exposure.with_columns(pl.col("duration_ns", *TIMES).round().cast(pl.Int64))
    steps = steps.filter(~reported.history.early.holds("step").fill_null(False))
    rows = {row["step"]: row for row in steps.sort("step", nulls_last=True).to_dicts()}
    outside = {
        key: rows.pop(number) | {"step": None} if number in rows else None for key, number in _OUTSIDE.items()
    }
    return {"by_step": list(rows.values()), **outside}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["by_step"]
    before, after = (
        [report[key] | {"step": NAMES[number]}] if report.get(key) else [] for key, number in _OUTSIDE.items()
    )
    everything = [*before, *rows, *after]
    if not everything:
        return
    remark = "for one rank; exposed: the rank was held"
    keys = [key for key in _HEADINGS if key != "unobserved_ns" or any(row[key] for row in everything)]
    if len(rows) > SHOWN_ROWS:
        remark += "; the most exposed steps"
    shown = sorted(sorted(range(len(rows)), key=lambda index: -rows[index]["exposed_ns"])[:SHOWN_ROWS])
    yield terminal.heading("Communication by step", remark)
    yield terminal.table(
        "step",
        [_HEADINGS[key] for key in keys],
        (_cells(row, keys) for row in (*before, *(rows[index] for index in shown), *after)),
    )
    yield from rest_of(rows)
    if "unobserved_ns" in keys:
        yield terminal.plain("unobserved: awaited by a future or a GPU stream, so it may be either", "dim")


def _cells(row: Row, keys: list[str]) -> list[str]:
    bounded = () if row["time_exact"] else ("communication_ns", "overlapped_ns")
    figures = (terminal.duration(row[key], key not in bounded or not row[key]) for key in keys)
    return ["(unknown)" if row["step"] is None else str(row["step"]), *figures]
