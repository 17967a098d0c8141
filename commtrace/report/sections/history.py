"""Step time over the whole run, where some of its steps have summaries only."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from commtrace.analysis.history.pace import shared_rises, step_times
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row
from commtrace.tables.text import counted

_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-=+*#@"
_WIDEST_CHART = 60


def summarise(reported: ReportedRun) -> Report:
    history = reported.history
    if not history.early.ranges and not reported.ledger.total("_dropped"):
        return {"history": None}
    periods, rises = [], []
    if history.early.ranges and len(history.shown.ranks):
        origin = reported.whole.step_summaries["start_ns"].min()
        periods = step_times(history.shown, history.border, int(origin))  # type: ignore[arg-type]
        rises = shared_rises(history.run, history.chosen) if reported.timed else []
    return {
        "history": {
            "summaries_only": history.early.as_lists(),
            "mean_step_ns": _mean(periods, "mean_ns") if periods else None,
            "periods": periods,
            "shared_slowdowns": rises,
        }
    }


def brief(report: Report) -> Iterator[RenderableType]:
    if (history := report["history"]) and history.get("mean_step_ns"):
        yield from _chart(history)
        yield from (terminal.plain(row["message"]) for row in history["shared_slowdowns"][:1])


def render(report: Report) -> Iterator[RenderableType]:
    if not (history := report["history"]) or not history.get("mean_step_ns"):
        return
    yield from _chart(history)
    yield from (terminal.plain(row["message"]) for row in history["shared_slowdowns"])
    early = [row for row in history["periods"] if row["summaries_only"]]
    groups = [*_grouped(early, SHOWN_ROWS), history["periods"][len(early) :]]
    yield ""
    yield terminal.table("steps", ["began at", "mean", "held", "longest"], map(_cells, filter(None, groups)))


def extent(history: Row) -> str:
    steps = sum(map(_steps, history["periods"]))
    return (
        f"{counted(steps, 'step')} after the first, in {terminal.duration(steps * history['mean_step_ns'])}"
    )


def _chart(history: Row) -> Iterator[RenderableType]:
    yield terminal.heading(f"Mean step: {terminal.duration(history['mean_step_ns'])}", extent(history))
    if len(history["periods"]) > 1:
        yield _Sparkline(history["periods"])


@dataclass(frozen=True)
class _Sparkline:
    """Bars that rise from zero, so that a steady job looks steady, above a mark on the early steps."""

    periods: Sequence[Row]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        steps = np.cumsum([0, *map(_steps, self.periods)])
        times = np.cumsum([0.0, *(float(row["mean_ns"] * _steps(row)) for row in self.periods)])
        edges = np.linspace(0, steps[-1], min(_WIDEST_CHART, steps[-1]) + 1)
        means = np.diff(np.interp(edges, steps, times)) / np.diff(edges)
        bars = _PLAIN_BARS if options.ascii_only or options.legacy_windows else _BARS
        # A level of its own for the usual step keeps noise from flickering between two.
        unit = max(means.max() / len(bars), 1)
        unit = np.median(means) / max(math.floor(np.median(means) / unit), 1) or 1
        line = "".join(bars[min(max(round(mean / unit), 1), len(bars)) - 1] for mean in means)
        yield Text(f"{line}  {terminal.duration(means.min())} to {terminal.duration(means.max())}")
        early = sum(_steps(row) for row in self.periods if row["summaries_only"])
        marked = max(round(len(means) * early / steps[-1]), 1)
        yield Text(f"{'^' * marked:{len(means)}}  ^ summaries only", "dim")


def _grouped(periods: Sequence[Row], most: int) -> Iterator[Sequence[Row]]:
    size = math.ceil(len(periods) / most) or 1
    return (periods[first : first + size] for first in range(0, len(periods), size))


def _cells(periods: Sequence[Row]) -> list[str]:
    first, last = periods[0]["first_step"], periods[-1]["last_step"]
    label = (
        f"{first:,}" + f" to {last:,}" * (last > first) + ", summaries only" * periods[0]["summaries_only"]
    )
    times = _mean(periods, "mean_ns"), _mean(periods, "held_ns"), max(row["longest_ns"] for row in periods)
    return [label, terminal.duration(periods[0]["start_ns"]), *map(terminal.duration, times)]


def _steps(period: Row) -> int:
    return int(period["last_step"] - period["first_step"] + 1)


def _mean(periods: Sequence[Row], key: str) -> int:
    return round(float(sum(row[key] * _steps(row) for row in periods)) / sum(map(_steps, periods)))
