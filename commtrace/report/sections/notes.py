"""What is missing from the run, or was left out."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType

from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun
from commtrace.tables.text import counted, name_ranks


def summarise(reported: ReportedRun) -> Report:
    tables = reported.tables
    notes = list(tables.notes)
    for (message,), raised in tables.ranks.filter(state="raised").group_by("message", maintain_order=True):
        if not any(message in note for note in notes if message):
            notes.append(f"The job raised on {name_ranks(raised['rank'])}: {message}")
    if bounded := reported.ledger.total("_bounded"):
        notes.append(
            f"For {counted(bounded, 'replayed call')}, only the span of the CUDA graph's replay is known. "
            "Each total counts such a span once, as a bound, and waits for peers in it are unknown."
        )
    notes += _about_dropped(reported)
    if not reported.timed:
        notes.append("Times are left out, because the fake backend moves no data.")
    return {"notes": notes}


def _about_dropped(reported: ReportedRun) -> Iterator[str]:
    ranks, history = reported.tables.ranks, reported.history
    totalled = reported.whole.dropped_totals["rank"].unique().implode()
    if (
        untotalled := ranks.filter(pl.col("dropped_collectives") > 0, ~pl.col("rank").is_in(totalled))
    ).height:
        yield f"The totals leave out the calls that {name_ranks(untotalled['rank'])} dropped."
    rest = "Every other figure is of the calls that were kept."
    if (steps := history.early).ranges:
        subject = f"Steps {steps.abridged()} have" if steps.count > 1 else f"Step {steps} has"
        yield f"{subject} summaries only, which count in the totals, the mean step and the slow ranks. {rest}"
    elif reported.ledger.total("_dropped"):
        yield f"The totals count the dropped calls. {rest}"


def render(report: Report) -> Iterator[RenderableType]:
    for note in report["notes"]:
        yield terminal.plain(f"Note: {note}", "yellow")


brief = render
