"""The size of the run, and the verdict on it."""

from collections.abc import Iterator

import polars as pl
from rich.console import RenderableType

from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun, listed
from commtrace.report.sections.verdict import verdict
from commtrace.tables.text import counted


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
    return {
        "world_size": tables.world_size,
        "ranks": len({*tables.ranks["rank"], *reported.subtotals["rank"].unique()}),
        "steps": tables.steps.filter("complete")["step"].n_unique(),
        "backends": sorted(tables.groups["backend"].drop_nulls().unique()),
        "all_ranks": all_ranks.collect(engine="streaming").row(0, named=True),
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
    yield from map(terminal.plain, headline(report))
    yield ""
    yield terminal.plain(verdict(report), "bold")


brief = render
