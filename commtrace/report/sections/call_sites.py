"""The costliest call sites."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from commtrace.report import terminal
from commtrace.report.sections import (
    BRIEF_ROWS,
    SHOWN_ROWS,
    Report,
    ReportedRun,
    Row,
    cost_table,
    described,
    listed,
    operation,
    rest_of,
)


def summarise(reported: ReportedRun) -> Report:
    return {"call_sites": reported.call_sites}


def render(report: Report) -> Iterator[RenderableType]:
    return _costliest(report, SHOWN_ROWS)


def brief(report: Report) -> Iterator[RenderableType]:
    """Stands in for the critical path where a run has none."""
    if not (report["critical_path"] or {}).get("call_sites"):
        yield from _costliest(report, BRIEF_ROWS)


def _costliest(report: Report, shown: int) -> Iterator[RenderableType]:
    rows = report["call_sites"]
    if not any(row["source"] or row["modules"] for row in rows):
        return
    legend = "; critical: on one step's critical path" if "critical_path_ns" in rows[0] else ""
    yield terminal.heading("Costliest call sites", f"for one rank{legend}")
    yield cost_table(report, "operation, cause and line", [(_label(row), row) for row in rows[:shown]])
    yield from rest_of(rows, shown)


def _label(row: Row) -> Text:
    where = terminal.short_source(row["source"]) if row["source"] else "(no line of the user's)"
    if row["caller"]:
        where += f" from {terminal.short_source(row['caller'])}"
    cause = " ".join(filter(None, [row["cause"], row["cause_detail"]]))
    place = listed(row["phase"], terminal.modules(row["modules"]))
    return described(listed(operation(row), cause), where, place, row["code"] and f"`{row['code']}`")
