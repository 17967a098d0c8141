"""The ranks that made the others wait."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.select import Numbers
from commtrace.analysis.slowdowns.stragglers import find_stragglers
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, described, listed, rest_of

_SHOWN_RANGES = 6


def summarise(reported: ReportedRun) -> Report:
    # --ranks hides no culprit: those who waited are explained by those left out.
    steps = {*reported.tables.steps["step"].unique(), *reported.tables.collectives["step"].unique()} - {None}
    chosen = None if reported.tables is reported.whole else steps or None
    return {"stragglers": find_stragglers(reported.whole, chosen, reported.period)}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["stragglers"]
    if not rows:
        return
    yield terminal.heading("Stragglers", "they made the others wait, and not because they were waiting")
    cells = [(_label(row), terminal.duration(row["lost_ns"])) for row in rows[:SHOWN_ROWS]]
    yield terminal.table("rank, and where it lost the most", ["lost"], cells)
    yield from rest_of(rows)


def _label(row: Row) -> Text:
    who = f"rank {row['rank']}" + (f" on {row['host']}" if row["host"] else "")
    source, previous = (row[key] and terminal.short_source(row[key]) for key in ("source", "previous_source"))
    return described(
        listed(who, _steps(row["steps"])),
        f"late to {row['op'] or 'a call'}" + (f" at {source}" if source else ""),
        listed(row["phase"], terminal.modules([] if row["module"] is None else [row["module"]])),
        previous and f"after a call at {previous}",
    )


def _steps(steps: list[int]) -> str | None:
    if not steps:
        return None
    ranges = Numbers.of(pl.Series(steps)).ranges
    more = f" and more, {len(steps):,} in all" if len(ranges) > _SHOWN_RANGES else ""
    return f"in step{'s' * (len(steps) > 1)} {Numbers(ranges[:_SHOWN_RANGES])}{more}"
