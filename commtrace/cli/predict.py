"""`commtrace predict`: what a change would do to the step."""

import argparse
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from rich.console import RenderableType

from commtrace.analysis.graph.prediction import calls_from, predict
from commtrace.analysis.graph.replay import Change
from commtrace.cli import _runs
from commtrace.errors import CommtraceError
from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun

# Beyond these, a factor is a slip of the hand, and the times would leave the range of their columns.
_SLOWEST, _FASTEST = 1e-6, math.inf


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    parser.add_argument(
        "--no-stragglers",
        action="store_true",
        help="take away the extra work of the ranks that others wait for",
    )
    parser.add_argument("--bandwidth", metavar="FACTOR", help="multiply the rate of every link, such as by 2")
    parser.add_argument(
        "--without",
        metavar="FILE:LINE",
        action="append",
        default=[],
        help="remove the calls that this line makes; it may be repeated",
    )
    _runs.add_selection_options(parser, ranks=False)
    parser.add_argument("--json", action="store_true", help="print the same numbers as JSON")


def execute(arguments: argparse.Namespace) -> int:
    bandwidth = _factor(arguments.bandwidth)
    reported = _runs.read_selected(arguments)
    with _runs.progress("Replaying"):
        change = replace(_change(reported, arguments), bandwidth=bandwidth)
        prediction = predict(reported.graph, change, reported.steady_steps)
    report = prediction | {"notes": [*reported.tables.notes, *_doubts(reported, prediction)]}
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0
    console = terminal.console()
    for piece in _render(report, arguments):
        console.print(piece)
    return 0


def _factor(text: str | None) -> float:
    with suppress(ValueError):
        if _SLOWEST <= (factor := float("1" if text is None else text)) <= _FASTEST:
            return factor
    raise CommtraceError(f"--bandwidth: {text!r} is not a positive factor, such as 2 or 0.5")


def _change(reported: ReportedRun, arguments: argparse.Namespace) -> Change:
    change = Change()
    if arguments.no_stragglers:
        from commtrace.analysis.slowdowns import without_stragglers

        change = without_stragglers(reported.graph)
    if not arguments.without:
        return change
    try:
        return replace(change, removed=calls_from(reported.whole, arguments.without))
    except CommtraceError as error:
        raise CommtraceError(f"--without: {error}") from None


def _doubts(reported: ReportedRun, prediction: Report) -> Iterator[str]:
    if prediction["recorded_step_ns"] is None:
        why = "no call in it has times of its own" if reported.timed else "it used the fake backend"
        yield f"The run cannot be replayed, because {why}."
        return
    if not reported.whole.steps["complete"].any():
        yield "The run counts no steps, so all of it stands for one."
    if not reported.graph.points["observed"].all():
        yield "Some waits left no record, and are inferred. The gain may be smaller than this."


def _render(report: Report, arguments: argparse.Namespace) -> Iterator[RenderableType]:
    changes = [
        *(["without stragglers"] if arguments.no_stragglers else []),
        *([f"with {float(arguments.bandwidth):g} times the bandwidth"] if arguments.bandwidth else []),
        *(f"without the calls from {place}" for place in arguments.without),
    ]
    if report["recorded_step_ns"] is not None:
        title = " and ".join(changes) or "with no change; give --no-stragglers, --bandwidth or --without"
        yield terminal.plain(title[0].upper() + title[1:], "bold")
        rows = (
            _row(report, *each) for each in (("A typical step", "step_ns"), ("The mean step", "mean_step_ns"))
        )
        yield terminal.table("", ["recorded", "predicted", "change"], rows)
        yield terminal.plain(
            f"A rank's transfers would take {terminal.duration(report['transfer_ns'])} a step."
        )
    yield from (terminal.plain(note, "dim") for note in report["notes"])


def _row(report: Report, label: str, key: str) -> list[str]:
    before, after = report[f"recorded_{key}"], report[f"predicted_{key}"]
    return [label, terminal.duration(before), terminal.duration(after), f"{after / max(before, 1) - 1:+.1%}"]
