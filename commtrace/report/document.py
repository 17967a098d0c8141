"""The report: a list of sections.

A section is a module with two functions. `summarise(reported)` returns its keys of the JSON report.
`render(report)` yields what the terminal shows, from those keys alone, so the two cannot disagree.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from rich.console import Console

from commtrace.report.sections import (
    Report,
    ReportedRun,
    call_sites,
    clocks,
    exposure,
    findings,
    overlap,
    overview,
    redistributions,
    stragglers,
    totals,
    traffic,
)

# From the top down.
_SECTIONS: tuple[ModuleType, ...] = (
    overview,
    findings,
    stragglers,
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


def _without_times(value: Any) -> Any:
    """Every key that ends in `_ns` goes, in every section."""
    if isinstance(value, dict):
        kept = (key for key in value if not key.endswith("_ns") and key != "time_exact")
        return {key: _without_times(value[key]) for key in kept}
    return list(map(_without_times, value)) if isinstance(value, list) else value
