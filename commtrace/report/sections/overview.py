"""The size of the run, and what is missing from it."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType

from commtrace.analysis.calls import IS_BOUNDED
from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun, listed
from commtrace.tables.text import counted, name_ranks


def summarise(reported: ReportedRun) -> Report:
    tables = reported.tables
    status = pl.col("status")
    all_ranks = tables.collectives.lazy().select(
        calls=pl.len(),
        bytes=CALL_BYTES.cast(pl.Int128).sum(),
        pending=(status == "pending").sum(),
        failed=(status == "failed").sum(),
        redistributions=tables.redistributions.height,
    )
    notes = list(tables.notes)
    for (message,), raised in tables.ranks.filter(state="raised").group_by("message", maintain_order=True):
        if not any(message in note for note in notes if message):
            notes.append(f"The job raised on {name_ranks(raised['rank'])}: {message}")
    if bounded := tables.collectives.select(IS_BOUNDED.sum()).item():
        notes.append(
            f"For {counted(bounded, 'replayed call')}, only the span of the CUDA graph's replay is known. "
            "Each total counts such a span once, as a bound, and waits for peers in it are unknown."
        )
    if not reported.timed:
        notes.append("Times are left out, because the fake backend moves no data.")
    return {
        "world_size": tables.world_size,
        "ranks": len({*tables.ranks["rank"], *reported.subtotals["rank"].unique()}),
        "steps": tables.steps.filter("complete")["step"].n_unique(),
        "backends": sorted(tables.groups["backend"].drop_nulls().unique()),
        "all_ranks": all_ranks.collect(engine="streaming").row(0, named=True),
        "notes": notes,
    }


def headline(report: Report) -> tuple[str, str]:
    """What ran, and what it did."""
    ranks, world_size, total = report["ranks"], report["world_size"], report["all_ranks"]
    who = counted(ranks, "rank") if world_size in (None, ranks) else f"{ranks:,} of {world_size:,} ranks"
    steps = counted(report["steps"], "step") if report["steps"] else None
    figures = listed(
        counted(total["calls"], "call"),
        terminal.size(total["bytes"]),
        counted(total["redistributions"], "redistribution"),
        *(f"{counted(total[status], 'call')} {status}" for status in ("pending", "failed") if total[status]),
    )
    return listed(who, steps, *report["backends"]), f"All ranks together: {figures}"


def render(report: Report) -> Iterator[RenderableType]:
    title, figures = headline(report)
    yield terminal.plain(title, "bold")
    yield terminal.plain(figures)
    for note in report["notes"]:
        yield terminal.plain(f"Note: {note}", "yellow")
