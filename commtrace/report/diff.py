"""A comparison of two runs, for the terminal."""

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.select import Numbers
from commtrace.report import terminal
from commtrace.report.sections import Report, Row, described, listed
from commtrace.tables.text import counted

_SHOWN_CHANGES = 30


def _count(number: float | None) -> str:
    # One more call on one of a thousand ranks must not read as none.
    return f"{number:.2g}" if number and abs(number) < 0.01 else terminal.count(number)


_MEASURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "calls": ("calls", _count),
    "bytes": ("bytes", terminal.size),
    "time_ns": ("time", terminal.duration),
    "transfer_ns": ("predicted time", terminal.duration),
}


def render(comparison: Report) -> Iterator[RenderableType]:
    for name in "ab":
        side = comparison[name]
        steps = side["steps"] and f"step{'s' * (len(side['steps']) > 1)} {_ranges(side['steps'])}"
        yield terminal.plain(f"{name.upper()}: {listed(side['path'], counted(side['ranks'], 'rank'), steps)}")
    for note in comparison["notes"]:
        yield terminal.plain(f"Note: {note}", "yellow")

    unit = "a step" if comparison["a"]["steps"] else "in all"
    headings = [_MEASURES[name][0] for name in comparison["difference"]]
    totals = [
        *([name.upper(), *_figures(comparison[name])] for name in "ab"),
        ["B - A", *_figures(comparison["difference"], signed=True)],
    ]
    yield terminal.heading("Totals", f"for one rank, {unit}")
    yield terminal.table("run", headings, totals)

    changes = comparison["changes"]
    yield terminal.heading("Changes", "B - A" if changes else "none")
    if changes:
        yield terminal.table("operation, cause and line", headings, map(_cells, changes[:_SHOWN_CHANGES]))
    if len(changes) > _SHOWN_CHANGES:
        yield terminal.plain(f"... and {len(changes) - _SHOWN_CHANGES:,} more, in --json", "dim")
    yield ""
    yield terminal.plain(_verdict(comparison, unit), "bold red" if comparison["regressions"] else "bold")
    if "network" in comparison:
        yield terminal.plain(_cheaper(comparison, unit), "bold")


def _cheaper(comparison: Report, unit: str) -> str:
    a, b = (comparison[name]["transfer_ns"] for name in "ab")
    if a is None or b is None:
        return f"The calls of {'A' if a is None else 'B'} could not be predicted on {comparison['network']}."
    less, more = map(terminal.duration, sorted((a, b)))
    if a == b:
        return f"On {comparison['network']}, both communicate for {less} {unit}."
    return (
        f"On {comparison['network']}, {'A' if a < b else 'B'} communicates for less: {less} {unit}, against "
        f"{more}. How much of that computation hides is not compared."
    )


def _ranges(steps: list[int]) -> str:
    return Numbers.of(pl.Series(steps)).abridged()


def _figures(figures: Row, signed: bool = False) -> list[str]:
    return [
        "+" * (signed and (figures[name] or 0) > 0) + show(figures[name])
        for name, (_, show) in _MEASURES.items()
        if name in figures
    ]


def _cells(row: Row) -> list[str | Text]:
    op = (row["op"] or "unknown") + (f" on {row['mesh_dim']}" if row["mesh_dim"] else "")
    cause = " ".join(filter(None, [row["cause"], row["cause_detail"]]))
    label = described(
        f"{row['change']}: {listed(op, cause, row['phase'])}",
        row["source"] and terminal.short_source(row["source"]),
        row["code"] and f"`{row['code']}`",
    )
    return [label, *_figures(row["difference"], signed=True)]


def _verdict(comparison: Report, unit: str) -> str:
    phrases = []
    for name, amount in comparison["difference"].items():
        if amount:
            shown = _MEASURES[name][1](abs(amount))
            noun = {
                "calls": "call" + "s" * (abs(amount) != 1),
                "bytes": "data",
            }.get(name, _MEASURES[name][0])
            phrases.append(
                f"{shown} {'more' if amount > 0 else 'fewer' if name == 'calls' else 'less'} {noun}"
            )
    summary = f"B has {' and '.join(phrases)} {unit}" if phrases else "the totals are the same"
    if comparison["regressions"]:
        return f"Regression in {' and '.join(_MEASURES[n][0] for n in comparison['regressions'])}: {summary}."
    if any((amount or 0) > 0 for amount in comparison["difference"].values()):
        summary += f", within the tolerance of {100 * comparison['tolerance']:g}%"
    return f"No regression: {summary}."
