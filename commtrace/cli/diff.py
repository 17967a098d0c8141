"""`commtrace diff`: what appeared, vanished or grew between two runs."""

import argparse
import json
import re
from dataclasses import replace
from fractions import Fraction

import polars as pl

from commtrace.analysis.network.call_times import call_times
from commtrace.analysis.network.model import Network
from commtrace.analysis.totals.diff import COLUMNS, ComparedRun, compare
from commtrace.cli import _network, _runs
from commtrace.errors import CommtraceError
from commtrace.report import terminal
from commtrace.report.diff import render
from commtrace.tables.reader import read


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the baseline: a folder of journals or traces, or one file")
    parser.add_argument("b", metavar="B", help="the run to check")
    parser.add_argument(
        "--tolerance",
        default="0",
        metavar="SHARE",
        help="allow totals to grow this much, such as 5%% or 0.05",
    )
    parser.add_argument("--time", action="store_true", help="compare the time in collectives too")
    parser.add_argument(
        "--run",
        type=int,
        nargs=2,
        default=(None, None),
        metavar="N",
        help="which run of A's folder and of B's: 0 is the oldest (default: the latest)",
    )
    _network.add_network_options(parser)
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")


def execute(arguments: argparse.Namespace) -> int:
    tolerance = _parse_tolerance(arguments.tolerance)
    network = _network.network_of(arguments)
    a, b = map(_read, (arguments.a, arguments.b), arguments.run)
    notes: list[str] = []
    if network is not None:
        a, b = (_with_predictions(side, network, notes) for side in (a, b))
    comparison = compare(a, b, tolerance, arguments.time, None if network is None else network.name)
    comparison["notes"] += dict.fromkeys(notes)
    if arguments.json:
        print(json.dumps(comparison, indent=2))
    else:
        console = terminal.console()
        for piece in render(comparison):
            console.print(piece)
    return 1 if comparison["regressions"] else 0


def _read(path: str, run: int | None) -> ComparedRun:
    with _runs.progress("Reading") as advance:
        return ComparedRun(path, read(path, run=run, progress=advance, columns=COLUMNS))


def _with_predictions(side: ComparedRun, network: Network, notes: list[str]) -> ComparedRun:
    times = call_times(side.tables, network)
    notes += times.notes
    predicted = pl.Series(times.time_ns, nan_to_null=True).round().cast(pl.Int64, strict=False)
    return replace(side, predicted_ns=predicted)


def _parse_tolerance(text: str) -> Fraction:
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*(%?)\s*", text)
    if match is None:
        raise CommtraceError(f"--tolerance: {text!r} is not a share, such as 5% or 0.05")
    number = Fraction(match[1])
    if not match[2] and number >= 1:
        # Taken as a fraction, a 5 that was meant as 5% would let almost any regression pass.
        raise CommtraceError(
            f"--tolerance: {text!r} is ambiguous; write {match[1]}% or {float(100 * number):g}%"
        )
    return number / 100 if match[2] else number
