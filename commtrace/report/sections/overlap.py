"""Each rank's communication kernels, and how much of them computation hid. Only profiles have kernels."""

from collections.abc import Iterator

from rich.console import RenderableType

from commtrace.analysis.graph.overlap import overlap
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, rest_of

_PERCENTAGES = ("overlap_percent", "exact_overlap_percent")


def summarise(reported: ReportedRun) -> Report:
    rows = overlap(reported.tables).to_dicts()
    for row in rows:
        row.update({key: round(row[key], 2) for key in _PERCENTAGES if row[key] is not None})
    return {"overlap": rows}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["overlap"]
    if not rows:
        return
    if len(rows) > SHOWN_ROWS:
        rows = sorted(rows, key=lambda row: -row["kernel_ns"])
    yield terminal.heading(
        "Kernel overlap", "the share of communication kernels' time with computation beside it"
    )
    cells = (
        [
            f"rank {row['rank']}",
            terminal.duration(row["kernel_ns"]),
            *("-" if row[key] is None else f"{row[key]:.2f}%" for key in _PERCENTAGES),
        ]
        for row in rows[:SHOWN_ROWS]
    )
    yield terminal.table("rank", ["kernel time", "overlap", "exact"], cells)
    yield from rest_of(rows)
    yield terminal.plain(
        "overlap: as in HolisticTraceAnalysis, without the last of several steps; exact: the whole trace",
        "dim",
    )
