"""Who or what slows the job, and the ranks at fault."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.history.slowdowns import with_history
from commtrace.analysis.select import Numbers
from commtrace.analysis.slowdowns import stragglers_of
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, described, listed, rest_of

_BRIEF_ROWS = 3
_SHOWN_RANGES = 6
# The line of these kinds is where the time went. Of the others, it is the call that came next.
_PREPOSITIONS = dict.fromkeys(("slow_link", "garbage_collection", "data_loading"), "at")


def summarise(reported: ReportedRun) -> Report:
    found, history = reported.slowdowns, reported.history
    if (history.early | history.cut_up).ranges and reported.timed:
        found = with_history(found, history)
    rows = [slowdown.as_row() for slowdown in found]
    return {"slowdowns": rows, "stragglers": stragglers_of(found)}


def brief(report: Report) -> Iterator[RenderableType]:
    yield from _slowdowns(report, _BRIEF_ROWS)


def render(report: Report) -> Iterator[RenderableType]:
    yield from _slowdowns(report, SHOWN_ROWS)
    if rows := report["stragglers"]:
        yield terminal.heading("Stragglers", "they made the others wait, and not because they were waiting")
        cells = [(_straggler(report, row), terminal.duration(row["lost_ns"])) for row in rows[:SHOWN_ROWS]]
        yield terminal.table("rank, and where it lost the most", ["lost"], cells)
        yield from rest_of(rows)


def _slowdowns(report: Report, shown: int) -> Iterator[RenderableType]:
    if not (rows := report["slowdowns"]):
        return
    yield terminal.heading("Slowdowns", "worst first")
    for number, row in enumerate(rows[:shown], 1):
        lost = listed(row["kind"].replace("_", " "), f"{terminal.duration(row['lost_ns'])} lost")
        where = (
            row["source"]
            and f"{_PREPOSITIONS.get(row['kind'], 'before')} {terminal.short_source(row['source'])}"
        )
        details = terminal.plain(listed(lost, _steps(report, row), where), "dim")
        yield terminal.Numbered(number, [terminal.plain(row["message"], "bold"), details])
    yield from rest_of(rows, shown)


def _straggler(report: Report, row: Row) -> Text:
    who = f"rank {row['rank']}" + (f" on {row['host']}" if row["host"] else "")
    source, previous = (row[key] and terminal.short_source(row[key]) for key in ("source", "previous_source"))
    return described(
        listed(who, _steps(report, row)),
        (row["op"] or source) and f"late to {row['op'] or 'a call'}" + (f" at {source}" if source else ""),
        listed(row["phase"], terminal.modules([] if row["module"] is None else [row["module"]])),
        previous and f"after a call at {previous}",
    )


def _steps(report: Report, row: Row) -> str | None:
    steps = Numbers.covering(row["step_ranges"])
    if not steps.ranges or not report["steps"]:
        return None
    more = f" and more, {steps.count:,} in all" if len(steps.ranges) > _SHOWN_RANGES else ""
    return f"in step{'s' * (steps.count > 1)} {Numbers(steps.ranges[:_SHOWN_RANGES])}{more}"
