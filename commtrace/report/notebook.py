"""The report as Python values."""

import io
from copy import deepcopy
from typing import Any

import polars as pl

from commtrace.analysis.calls import batches
from commtrace.analysis.graph.exposure import TIMES, exposure_by_step
from commtrace.analysis.join.outside_steps import set_apart
from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.report import terminal
from commtrace.report.document import render_screen
from commtrace.report.sections import Report
from commtrace.tables import schema

_FINDINGS = pl.Schema(
    {
        "kind": pl.String(),
        "certain": pl.Boolean(),
        **dict.fromkeys(("message", "fix", "source", "code"), pl.String()),
        "rank": pl.Int32(),
        **dict.fromkeys(("calls", "calls_saved", "bytes_saved", "time_saved_ns"), pl.Int64()),
        "step_share": pl.Float64(),
    }
)


class ReadableReport(dict[str, Any]):
    """The keys of `commtrace report --json`. It prints as the terminal's report."""

    def __init__(self, report: Report) -> None:
        super().__init__(deepcopy(report))
        text = io.StringIO()
        render_screen(report, terminal.console(text))
        self._text = text.getvalue().rstrip()

    def __repr__(self) -> str:
        return self._text


def findings_table(report: Report) -> pl.DataFrame:
    return schema.from_rows(_FINDINGS, report["findings"])


def steps_table(tables: schema.Tables) -> pl.DataFrame:
    """A row for each finished step on each rank, with or without calls."""
    key = ["rank", "step"]
    apart = set_apart(tables)
    totals = pl.concat(
        batch.group_by(key).agg(calls=pl.len().cast(pl.Int64), bytes=CALL_BYTES.sum())
        for batch in batches(apart.collectives)
    )
    return (
        apart.steps.filter("complete", pl.col("step") >= 0)
        .select(*key, "start_ns", "end_ns", duration_ns=pl.col("end_ns") - pl.col("start_ns"))
        .join(totals, on=key, how="left")
        .join(exposure_by_step(tables).drop("duration_ns"), on=key, how="left")
        .with_columns(
            pl.when(pl.col("calls").is_null()).then(0).otherwise(name).alias(name) for name in TIMES
        )
        .with_columns(pl.col("calls", "bytes").fill_null(0))
        .sort(key)
    )
