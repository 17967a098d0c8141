"""What to change."""

from collections.abc import Iterator

from rich.console import RenderableType

from commtrace.report import terminal
from commtrace.report.sections import BRIEF_ROWS, SHOWN_ROWS, Report, ReportedRun, Row, listed, rest_of
from commtrace.tables.text import counted


def summarise(reported: ReportedRun) -> Report:
    return {"findings": [finding.as_row() for finding in reported.findings]}


def render(report: Report) -> Iterator[RenderableType]:
    return _findings(report, SHOWN_ROWS, SHOWN_ROWS)


def brief(report: Report) -> Iterator[RenderableType]:
    # A screen holds two with their fixes, or else one and the gist of a few more.
    return _findings(report, BRIEF_ROWS, 2 if len(report["findings"]) <= 2 else 1)


def _findings(report: Report, shown: int, in_full: int) -> Iterator[RenderableType]:
    rows = report["findings"]
    if not rows:
        if any(row["op"] for row in report["by_op"]):
            yield terminal.heading("Findings", "none")
        return
    scope = "the calls that were kept" if report["history"] else "the whole run"
    yield terminal.heading("Findings", f"what to change; figures are for one rank over {scope}")
    for number, row in enumerate(rows[:shown], 1):
        source = row["source"] and terminal.short_source(row["source"])
        if number <= in_full:
            lines = [
                terminal.plain("  ".join(filter(None, [source, row["code"] and f"`{row['code']}`"])), "dim"),
                terminal.plain(savings(row)),
                terminal.plain(f"Fix: {row['fix']}"),
            ]
        else:
            lines = [terminal.plain("  ".join(filter(None, [source, savings(row)])), "dim")]
        yield terminal.Numbered(number, [terminal.plain(row["message"], "bold"), *filter(None, lines)])
    yield from rest_of(rows, shown)


def savings(row: Row) -> str:
    calls = counted(row["calls"], "call") + (f" on rank {row['rank']}" if row["rank"] else "")
    saved = listed(
        row["calls_saved"] and counted(row["calls_saved"], "call"),
        row["bytes_saved"] and terminal.size(row["bytes_saved"]),
        row.get("time_saved_ns") and f"about {terminal.duration(row['time_saved_ns'])}",
    )
    share = row.get("step_share")
    gain = "" if share is None else f" ({terminal.percent(share)} of a step)"
    return f"{calls}; the fix could save {saved}{gain}." if saved else f"{calls}{gain}."
