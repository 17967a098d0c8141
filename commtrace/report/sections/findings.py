"""What to change."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from commtrace.analysis.findings import find_findings
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, listed, rest_of
from commtrace.tables.text import counted


def summarise(reported: ReportedRun) -> Report:
    return {"findings": [finding.as_row() for finding in find_findings(reported.tables, reported.whole)]}


def render(report: Report) -> Iterator[RenderableType]:
    rows = report["findings"]
    if not rows:
        if report["all_ranks"]["calls"]:
            yield terminal.heading("Findings", "none")
        return
    yield terminal.heading("Findings", "what to change; figures are for one rank over the whole run")
    for number, row in enumerate(rows[:SHOWN_ROWS], 1):
        where = [row["source"] and terminal.short_source(row["source"]), row["code"] and f"`{row['code']}`"]
        lines = [
            terminal.plain("  ".join(filter(None, where)), "dim"),
            terminal.plain(_figures(row)),
            terminal.plain(f"Fix: {row['fix']}"),
        ]
        yield _Numbered(number, [terminal.plain(row["message"], "bold"), *filter(None, lines)])
    yield from rest_of(rows)


def _figures(row: Row) -> str:
    calls = counted(row["calls"], "call") + (f" on rank {row['rank']}" if row["rank"] else "")
    savings = listed(
        row["calls_saved"] and counted(row["calls_saved"], "call"),
        row["bytes_saved"] and terminal.size(row["bytes_saved"]),
        row.get("time_saved_ns") and f"about {terminal.duration(row['time_saved_ns'])}",
    )
    return f"{calls}; the fix could save {savings}." if savings else f"{calls}."


@dataclass(frozen=True)
class _Numbered:
    """Paragraphs that hang beside a number. Rich's own padding would fill each line with spaces."""

    number: int
    paragraphs: list[Text]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        margin = f"{self.number}.".ljust(4)
        for paragraph in self.paragraphs:
            for line in paragraph.wrap(console, options.max_width - len(margin), overflow="fold"):
                line.rstrip()
                yield Text.assemble(margin, line)
                margin = " " * len(margin)
