"""What the commands that read a run share: their options, the reading, progress and hints."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, select
from commtrace.errors import CommtraceError
from commtrace.report import terminal
from commtrace.tables.reader import read
from commtrace.tables.schema import Tables


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="DIR", help="a folder of journals or torch.profiler traces, or one file"
    )
    parser.add_argument(
        "--run", type=int, metavar="N", help="which run of the folder: 0 is the oldest (default: the latest)"
    )


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", metavar="LIST", help="only these ranks, such as 0,4-7")
    parser.add_argument(
        "--steps", metavar="LIST", help="only these steps, such as 10-12, or 10- for the rest"
    )


@contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `advance(done, total)`. The bar shows only on a terminal, and leaves nothing behind."""
    console = terminal.console(sys.stderr)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield lambda done, total: None
        return
    columns = TextColumn(activity), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def read_joined(arguments: argparse.Namespace) -> Tables:
    with progress("Reading") as advance:
        tables = read(arguments.path, run=arguments.run, progress=advance)
    with progress("Joining the ranks"):
        return join_ranks(tables)


def read_selected(arguments: argparse.Namespace) -> tuple[Tables, Tables]:
    """The part of the run that the options select, and the whole."""
    ranks, steps = (_numbers(option, getattr(arguments, option)) for option in ("ranks", "steps"))
    whole = read_joined(arguments)
    try:
        return select(whole, ranks, steps), whole
    except CommtraceError as error:
        raise CommtraceError(f"{arguments.path}: {error}") from None


def _numbers(option: str, text: str | None) -> Numbers | None:
    try:
        return None if text is None else Numbers.parse(text)
    except CommtraceError as error:
        raise CommtraceError(f"--{option}: {error}") from None


def same_run(command: str, arguments: argparse.Namespace, options: Sequence[str]) -> list[str]:
    """The words of another command on this run, with those of `options` that were given."""
    path = f"./{arguments.path}" if arguments.path.startswith("-") else arguments.path
    given = [option for option in options if getattr(arguments, option) is not None]
    return ["commtrace", command, path, *(f"--{option}={getattr(arguments, option)}" for option in given)]


def tell(message: str) -> None:
    """Print a line to stderr, out of the way of whatever stdout carries."""
    terminal.console(sys.stderr).print(terminal.plain(message), soft_wrap=True)
