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
from commtrace.analysis.network.breakdown import breakdown, finished_steps
from commtrace.analysis.network.call_times import call_times
from commtrace.analysis.network.model import Network
from commtrace.analysis.slowdowns import without_stragglers
from commtrace.cli import _network, _runs
from commtrace.errors import CommtraceError
from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun
from commtrace.report.sections.network import render_breakdown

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
    _network.add_network_options(parser)
    _runs.add_selection_options(parser, ranks=False)
    parser.add_argument("--json", action="store_true", help="print the same numbers as JSON")


def execute(arguments: argparse.Namespace) -> int:
    bandwidth = _factor(arguments.bandwidth)
    network = _network.network_of(arguments)
    reported = _runs.read_selected(arguments)
    with _runs.progress("Replaying"):
        change = replace(_change(reported, arguments), bandwidth=bandwidth)
        if network is None:
            report: Report = predict(reported.graph, change, reported.steady_steps) | {"notes": []}
        else:
            report = _on_network(reported, change, network)
    report["notes"] = [*reported.tables.notes, *report["notes"], *_doubts(reported, report)]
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
        change = without_stragglers(reported.graph)
    if not arguments.without:
        return change
    try:
        return replace(change, removed=calls_from(reported.whole, arguments.without))
    except CommtraceError as error:
        raise CommtraceError(f"--without: {error}") from None


def _on_network(reported: ReportedRun, change: Change, network: Network) -> Report:
    times = call_times(reported.whole, network, change.bandwidth)
    report = predict(reported.graph, replace(change, bandwidth=1), reported.steady_steps, times.time_ns)
    steps = reported.steady_steps
    if report["recorded_step_ns"] is None or not reported.whole.steps["complete"].any():
        steps = finished_steps(reported.tables)
    parts = breakdown(reported.whole, times, steps, change.removed)
    total = parts.pop("transfer_ns")
    return report | {"transfer_ns": total, "network": {"name": network.name, **parts}, "notes": times.notes}


def _doubts(reported: ReportedRun, prediction: Report) -> Iterator[str]:
    if prediction["recorded_step_ns"] is None:
        why = "no call in it has times of its own" if reported.timed else "it used the fake backend"
        yield f"The run cannot be replayed, because {why}."
        if "network" not in prediction:
            yield "With --network, such as --network h100, its communication can be predicted."
            return
        yield "Computation and overlap are unknown, so this is a step's communication, and not its length."
    if not reported.whole.steps["complete"].any():
        yield "The run counts no steps, so all of it stands for one."
    elif prediction["recorded_step_ns"] is None and finished_steps(reported.tables) == [0]:
        yield "The only step is the first, which includes the set-up."
    if not reported.graph.points.filter("waits")["observed"].all():
        yield "Some waits left no record, and are inferred. The gain may be smaller than this."


def _render(report: Report, arguments: argparse.Namespace) -> Iterator[RenderableType]:
    if "network" in report:
        yield from render_breakdown(report["network"])
    changes = [
        *([f"on {report['network']['name']}"] if "network" in report else []),
        *(["without stragglers"] if arguments.no_stragglers else []),
        *([f"with {float(arguments.bandwidth):g} times the bandwidth"] if arguments.bandwidth else []),
        *(f"without the calls from {place}" for place in arguments.without),
    ]
    if report["recorded_step_ns"] is not None:
        title = (
            " and ".join(changes)
            or "with no change; give --no-stragglers, --bandwidth, --without or --network"
        )
        yield terminal.plain(title[0].upper() + title[1:], "bold")
        rows = (
            _row(report, *each) for each in (("A typical step", "step_ns"), ("The mean step", "mean_step_ns"))
        )
        yield terminal.table("", ["recorded", "predicted", "change"], rows)
    if report["transfer_ns"] is not None:
        yield terminal.plain(
            f"A rank's transfers would take {terminal.duration(report['transfer_ns'])} a step."
        )
    yield from (terminal.plain(note, "dim") for note in report["notes"])


def _row(report: Report, label: str, key: str) -> list[str]:
    before, after = report[f"recorded_{key}"], report[f"predicted_{key}"]
    return [label, terminal.duration(before), terminal.duration(after), f"{after / max(before, 1) - 1:+.1%}"]
