"""Totals by operation and group, by cause, and by mesh dimension."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.totals.sums import group_totals, totals_by
from commtrace.report import terminal
from commtrace.report.sections import (
    BRIEF_ROWS,
    SHOWN_ROWS,
    Report,
    ReportedRun,
    Row,
    cost_table,
    costliest_first,
    listed,
    rest_of,
)

_SHOWN_GROUPS = 4


def summarise(reported: ReportedRun) -> Report:
    groups = reported.tables.groups.select("group", "description", "size")
    by_group = group_totals(reported.ledger.calls).join(groups, on="group", how="left")
    return {
        "by_op": costliest_first(reported, totals_by(reported.ledger.calls, "op")),
        "by_group": costliest_first(reported, by_group),
        "by_cause": costliest_first(reported, totals_by(reported.ledger.calls, "cause")),
        "by_mesh_dim": costliest_first(reported, totals_by(reported.ledger.calls, "mesh_dim")),
    }


def render(report: Report) -> Iterator[RenderableType]:
    if not report["by_op"]:
        return
    yield terminal.heading("Totals", "for one rank: the mean over the ranks that made such calls")
    yield cost_table(report, "operation and group", list(_operations(report)))
    for key, label, unknown in (("cause", "cause", "unknown"), ("mesh_dim", "mesh dimension", "no mesh")):
        rows = report[f"by_{key}"]
        if any(row[key] is not None for row in rows):
            yield ""
            yield cost_table(report, label, [(row[key] or f"({unknown})", row) for row in rows[:SHOWN_ROWS]])
            yield from rest_of(rows)
    if legend := _legend(report["by_op"]):
        yield ""
        yield terminal.plain(legend, "dim")


def brief(report: Report) -> Iterator[RenderableType]:
    """Stands in for the step's time where a run has none."""
    if report["by_group"] and not report["step_time"]:
        rows = [(f"{row['op'] or 'unknown'} on {group_label(row)}", row) for row in report["by_group"]]
        yield terminal.heading("Totals", "for one rank: the mean over the ranks that made such calls")
        yield cost_table(report, "operation and group", rows[:BRIEF_ROWS])
        yield from rest_of(report["by_group"], BRIEF_ROWS)


def _operations(report: Report) -> Iterator[tuple[str | Text, Row | None]]:
    for total in report["by_op"]:
        op = total["op"] or "unknown"
        groups = [row for row in report["by_group"] if row["op"] == total["op"]]
        if len(groups) == 1:
            yield f"{op} on {group_label(groups[0])}", total
            continue
        yield op, total
        yield from ((f"  {group_label(row)}", row) for row in groups[:_SHOWN_GROUPS])
        if len(groups) > _SHOWN_GROUPS:
            yield terminal.plain(f"  ... and {len(groups) - _SHOWN_GROUPS:,} more, in --json", "dim"), None


def group_label(row: Row) -> str:
    if row["group"] is None:
        return "an unknown group"
    # torch gives these two to groups that the user did not describe.
    description = None if row["description"] in ("undefined", "default_pg") else row["description"]
    # torch names some groups with forty hexadecimal digits.
    key = row["group"] if len(row["group"]) <= 16 else row["group"][:8] + "..."
    about = listed(row["mesh_dim"] or description, row["size"] and f"size {row['size']:,}")
    return f"group {key} ({about})" if about else f"group {key}"


def _legend(rows: list[Row]) -> str:
    meanings = {
        "time_ns": "time: from start to end",
        "blocked_ns": "blocked: the caller was held",
        "wait_for_peers_ns": "waiting: for a later rank",
    }
    parts = [text for key, text in meanings.items() if any(row.get(key) is not None for row in rows)]
    if not all(row.get("time_exact", True) for row in rows):
        parts.append("<: at most")
    return "; ".join(parts)
