"""The costliest redistributions."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from commtrace.report import terminal
from commtrace.report.sections import (
    SHOWN_ROWS,
    Report,
    ReportedRun,
    Row,
    cost_table,
    described,
    listed,
    rest_of,
)


def summarise(reported: ReportedRun) -> Report:
    return {"redistributions": reported.redistributions}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["redistributions"]
    if not rows:
        return
    remark = "for one rank" + ("; time inside its collectives, and outside" if "time_ns" in rows[0] else "")
    yield terminal.heading("Costliest redistributions", remark)
    yield cost_table(report, "placements and cause", [(_label(row), row) for row in rows[:SHOWN_ROWS]])
    yield from rest_of(rows)


def forced_by(row: Row) -> str | None:
    """The operator and argument behind an implicit redistribution."""
    argument = "" if row["arg_index"] is None else f" arg {row['arg_index']}"
    return row["aten_op"] and row["aten_op"] + argument


def tensor(row: Row) -> str:
    return (row["dtype"] or "") + ("" if row["shape"] is None else str(row["shape"]))


def _label(row: Row) -> Text:
    placements = f"{terminal.count(row['count'])} x {row['src'] or '?'} -> {row['dst'] or '?'}"
    return described(
        placements + (f" on {row['mesh']}" if row["mesh"] else ""),
        tensor(row),
        row["source"] and terminal.short_source(row["source"]),
        listed(row["phase"], terminal.modules(row["modules"])),
        " in ".join(filter(None, ["implicit", forced_by(row)])) if row["kind"] == "implicit" else None,
    )
