"""The report: a list of sections.

A section is a module. `summarise(reported)` returns its keys of the JSON report. `render(report)` yields
what `--all` shows, from those keys alone, so the two cannot disagree. A section of the first screen also
has `brief(report)`, which yields what matters most first, since the screen may cut it short.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from rich.console import Console

from commtrace.report.screen import print_within
from commtrace.report.sections import (
    Report,
    ReportedRun,
    call_sites,
    clocks,
    critical_path,
    exposure,
    findings,
    history,
    notes,
    overlap,
    overview,
    problems,
    redistributions,
    slowdowns,
    step_time,
    totals,
    traffic,
)

SCREEN_LINES = 45

# From the top down.
_SECTIONS: tuple[ModuleType, ...] = (
    overview,
    notes,
    history,
    step_time,
    problems,
    slowdowns,
    findings,
    critical_path,
    totals,
    redistributions,
    call_sites,
    exposure,
    overlap,
    traffic,
    clocks,
)


def summarise(reported: ReportedRun, progress: Callable[[int, int], None] | None = None) -> Report:
    report: Report = {}
    for done, section in enumerate(_SECTIONS):
        if progress is not None:
            progress(done, len(_SECTIONS))
        report |= section.summarise(reported)
    return report if reported.timed else _without_times(report)


def render(report: Report, console: Console) -> None:
    for section in _SECTIONS:
        for piece in section.render(report):
            console.print(piece)


def render_screen(report: Report, console: Console, lines: int = SCREEN_LINES) -> None:
    briefs = [section.brief(report) for section in _SECTIONS if hasattr(section, "brief")]
    print_within(console, briefs, lines)


def _without_times(value: Any) -> Any:
    """Every key that ends in `_ns` goes, in every section."""
    if isinstance(value, dict):
        kept = (key for key in value if not key.endswith("_ns") and key != "time_exact")
        return {key: _without_times(value[key]) for key in kept}
    return list(map(_without_times, value)) if isinstance(value, list) else value
