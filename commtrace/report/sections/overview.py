"""The size of the run, and the verdict on it."""

from collections.abc import Iterator

from rich.console import RenderableType

from commtrace.analysis.select import Numbers
from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun, listed
from commtrace.report.sections.verdict import verdict
from commtrace.tables.text import counted


def summarise(reported: ReportedRun) -> Report:
    tables, ledger, history = reported.tables, reported.ledger, reported.history
    # A step's own record can be dropped before its calls. Only records show which steps a period cuts.
    summarised = history.chosen if reported.period is None else history.early
    return {
        "world_size": tables.world_size,
        "ranks": len({*tables.ranks["rank"], *ledger.ranks}),
        "steps": (Numbers.of(tables.steps.filter("complete")["step"]) | summarised).count,
        "backends": sorted(tables.groups["backend"].drop_nulls().unique()),
        "all_ranks": {
            **{name.lstrip("_"): ledger.total(name) for name in ("calls", "bytes", "_pending", "_failed")},
            "redistributions": int(ledger.redistributions["count"].sum()),
        },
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
