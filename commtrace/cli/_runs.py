"""What the commands that read a run share: their options, the reading, progress and hints."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from commtrace.analysis.history.history import STEPS_AROUND
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.parts import in_one_piece
from commtrace.analysis.select import Numbers, without_margin
from commtrace.analysis.selection import Selection, as_ranges
from commtrace.errors import CommtraceError
from commtrace.report import terminal
from commtrace.report.sections import ReportedRun
from commtrace.tables.part import Part
from commtrace.tables.reader import open_run
from commtrace.tables.schema import Tables
from commtrace.tables.stored import StoredRun


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="DIR",
        help="a folder of journals, profiler traces or Flight Recorder dumps, or one file",
    )
    parser.add_argument(
        "--run", type=int, metavar="N", help="which run of the folder: 0 is the oldest (default: the latest)"
    )


SELECTION_OPTIONS = ("ranks", "steps", "from", "to")


def add_selection_options(parser: argparse.ArgumentParser, ranks: bool = True) -> None:
    if ranks:
        parser.add_argument("--ranks", metavar="LIST", help="only these ranks, such as 0,4-7")
    else:
        parser.set_defaults(ranks=None)
    parser.add_argument(
        "--steps", metavar="LIST", help="only these steps, such as 10-12, or 10- for the rest"
    )
    parser.add_argument("--from", metavar="SECONDS", help="only what starts this long into the run, or later")
    parser.add_argument("--to", metavar="SECONDS", help="only what starts before this long into the run")


@contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `advance(done, total)`. The bar shows only on a terminal, and leaves nothing behind."""
    console = terminal.console(sys.stderr)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield lambda done, total: None
        return
    columns = (
        TextColumn(activity),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=math.inf
    ) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def opened(arguments: argparse.Namespace, steps: Numbers | None = None) -> StoredRun:
    with progress("Opening") as advance:
        return open_run(arguments.path, run=arguments.run, progress=advance, steps=as_ranges(steps))


def open_selected(arguments: argparse.Namespace) -> tuple[StoredRun, Selection]:
    ranks, steps = (_numbers(option, getattr(arguments, option)) for option in ("ranks", "steps"))
    first, last = (_seconds(option, getattr(arguments, option)) for option in ("from", "to"))
    if last is not None and last <= (first or 0):
        raise CommtraceError(f"--to: {last:g} s is not after {first or 0:g} s, so the period is empty")
    stored = opened(arguments, steps and steps.widened(STEPS_AROUND))
    try:
        return stored, Selection.of(stored, ranks, steps, first, last)
    except CommtraceError as error:
        raise CommtraceError(f"{arguments.path}: {error}") from None


def read_joined(stored: StoredRun, part: Part) -> Tables:
    with progress("Reading") as advance:
        tables = stored.read(part, progress=advance)
    with progress("Joining the ranks"):
        return join_ranks(tables)


def read_selected(arguments: argparse.Namespace) -> ReportedRun:
    """All that the options select, in one piece, and the calls around it."""
    stored, selection = open_selected(arguments)
    around = read_joined(stored, in_one_piece(stored, selection.part))
    tables = selection.narrow(without_margin(around))
    if tables.dropped_totals.height and tables.collectives.is_empty() and not selection.is_everything:
        first = stored.extents["first_step"].max()
        kept = f"; every rank has its calls after step {first!s}" if first else ""
        raise CommtraceError(
            f"{arguments.path}: the selected calls were dropped, so only `report` covers them{kept}"
        )
    return ReportedRun(tables, around, selection.period)


def _numbers(option: str, text: str | None) -> Numbers | None:
    try:
        return None if text is None else Numbers.parse(text)
    except CommtraceError as error:
        raise CommtraceError(f"--{option}: {error}") from None


def _seconds(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise CommtraceError(f"--{option}: {text!r} is not a number of seconds into the run, such as 90 or 2.5")


def same_run(command: str, arguments: argparse.Namespace, options: Sequence[str]) -> list[str]:
    """The words of another command on this run, with those of `options` that were given."""
    path = f"./{arguments.path}" if arguments.path.startswith("-") else arguments.path
    given = [option for option in options if getattr(arguments, option) is not None]
    return ["commtrace", command, path, *(f"--{option}={getattr(arguments, option)}" for option in given)]


def tell(message: str) -> None:
    """Print a line to stderr, out of the way of whatever stdout carries."""
    terminal.console(sys.stderr).print(terminal.plain(message), soft_wrap=True)
