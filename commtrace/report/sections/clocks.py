"""How far each host's clock was from the common one."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType

from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, listed, rest_of
from commtrace.tables.text import name_ranks


def summarise(reported: ReportedRun) -> Report:
    figures = (pl.first(f"clock_{name}").alias(name) for name in ("offset_ns", "drift_ppm", "uncertainty_ns"))
    clock = pl.coalesce("clock", -1 - pl.col("rank"))
    clocks = reported.whole.ranks.group_by(clock, maintain_order=True).agg(
        pl.first("host"), *figures, ranks="rank"
    )
    return {"clocks": clocks.drop("clock").to_dicts()}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["clocks"]
    if sum(row.get("offset_ns") is not None for row in rows) < 2:
        return
    remark = "offset: ahead of the common clock" + (
        "; the least certain hosts" if len(rows) > SHOWN_ROWS else ""
    )
    aligned = [row for row in rows if row["offset_ns"] is not None]
    shown = sorted(aligned, key=lambda row: -row["uncertainty_ns"])[:SHOWN_ROWS]
    yield terminal.heading("Clocks", remark)
    yield terminal.table(
        "host", ["offset", "drift", "uncertainty"], (_cells(row) for row in rows if row in shown)
    )
    yield from rest_of(rows)


def _cells(row: Row) -> list[str]:
    return [
        listed(row["host"], name_ranks(row["ranks"])),
        terminal.duration(row["offset_ns"]),
        "-" if row["drift_ppm"] is None else f"{row['drift_ppm']:.1f} ppm",
        terminal.duration(row["uncertainty_ns"]),
    ]
