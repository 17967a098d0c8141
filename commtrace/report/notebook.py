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
    rows = (
        apart.steps.filter("complete", pl.col("step") >= 0)
        .select(*key, "start_ns", "end_ns", duration_ns=pl.col("end_ns") - pl.col("start_ns"))
        .join(totals, on=key, how="left")
        .join(exposure_by_step(tables).drop("duration_ns"), on=key, how="left")
        .with_columns(
            pl.when(pl.col("calls").is_null()).then(0).otherwise(name).alias(name) for name in TIMES
        )
        .with_columns(pl.col("calls", "bytes").fill_null(0))
    )
    return _with_summaries(rows, tables).sort(key)


def _with_summaries(rows: pl.DataFrame, tables: schema.Tables) -> pl.DataFrame:
    """A step that has lost calls has the figures of its own summary, if it still has one, and no others."""
    limited = tables.ranks.filter(pl.col("dropped_collectives") > 0).select("rank")
    if limited.is_empty():
        return rows
    cuts = limited.join(tables.collectives.group_by("rank").agg(cut=pl.min("step")), "rank", "left")
    is_cut = pl.col("step") <= pl.col("rank").replace_strict(
        cuts["rank"], cuts["cut"].fill_null(2**31 - 1), default=-1
    )
    summaries = tables.step_summaries.filter("complete", steps=1).select(
        "rank",
        "start_ns",
        "end_ns",
        "calls",
        "bytes",
        step="first_step",
        duration_ns=pl.col("end_ns") - pl.col("start_ns"),
    )
    bare = rows.filter(is_cut).select("rank", "step", "start_ns", "end_ns", "duration_ns")
    early = pl.concat([summaries.filter(is_cut), bare], how="diagonal").unique(["rank", "step"], keep="first")
    return pl.concat([rows.filter(~is_cut), early], how="diagonal")
