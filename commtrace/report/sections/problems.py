"""What `diagnose` finds: hangs, deaths, and calls that do not belong together."""

import textwrap
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, rest_of
from commtrace.tables.text import name_ranks

_BRIEF_PROBLEMS = 2
_BRIEF_LENGTH = 240


def summarise(reported: ReportedRun) -> Report:
    # No selection hides a problem: it concerns the whole job.
    return keys_of(reported.diagnosis)


def keys_of(diagnosis: Diagnosis) -> Report:
    return {
        "problems": [problem.as_row() for problem in diagnosis.problems],
        "suspicions": [suspicion.as_row() for suspicion in diagnosis.suspicions],
    }


def render(report: Report) -> Iterator[RenderableType]:
    for key in ("problems", "suspicions"):
        for row in report[key][:SHOWN_ROWS]:
            yield terminal.heading(*_title(key, row))
            yield Text("\n".join(_wrapped(row["message"])))
        yield from rest_of(report[key])


def brief(report: Report) -> Iterator[RenderableType]:
    found = [(key, row) for key in ("problems", "suspicions") for row in report[key]]
    if not found:
        return
    title = "Problems" if report["problems"] else "Suspicions"
    yield terminal.heading(title, "`commtrace diagnose` gives the details")
    for number, (key, row) in enumerate(found[:_BRIEF_PROBLEMS], 1):
        kind, remark = _title(key, row)
        summary = row["message"].partition("\n")[0]
        text = textwrap.shorten(f"{kind} ({remark}). {summary}", _BRIEF_LENGTH, placeholder=" ...")
        yield terminal.Numbered(number, [terminal.plain(text)])
    if len(found) > _BRIEF_PROBLEMS:
        yield terminal.plain(f"  ... and {len(found) - _BRIEF_PROBLEMS:,} more", "dim")


def _title(key: str, row: Row) -> tuple[str, str]:
    verdict = "at fault:" if key == "problems" else "a suspicion, on"
    return row["kind"].replace("_", " ").capitalize(), f"{verdict} {name_ranks(row['ranks'])}"


def _wrapped(message: str) -> Iterator[str]:
    """Lines break between words only, so that a `file:line` stays whole for an editor to open."""
    for number, line in enumerate(message.split("\n")):
        first, rest = ("  - ", "    ") if number else ("  ", "  ")
        yield from textwrap.wrap(
            terminal.printable(line),
            terminal.WIDTH,
            initial_indent=first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
