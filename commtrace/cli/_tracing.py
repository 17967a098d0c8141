"""What `run` and `exec` share: their options, and their last words."""

import argparse
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from commtrace.capture.following.command import Command
from commtrace.capture.limits import check_stall_after, parse_size, refuse_unless_full
from commtrace.cli._environment import inherited
from commtrace.errors import CommtraceError

# Set by torchrun, Slurm, Open MPI and MPICH.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def add_trace_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", default="runs", metavar="DIR", help="the run's folder (default: runs)"
    )
    parser.add_argument(
        "--max-size", metavar="SIZE", help="drop a rank's oldest records beyond this (default: 1GiB)"
    )
    parser.add_argument(
        "--stall-after",
        type=float,
        metavar="SECONDS",
        help="save a rank's Python stacks after so long without progress (default: 60; 0 for never)",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="blame the caller of this package or module, never a line inside it; may be repeated",
    )
    parser.add_argument(
        "--log-dispatch",
        action="store_true",
        help="print a line on entering and leaving each DTensor operator",
    )


def command_of(arguments: argparse.Namespace) -> Command:
    """Checks the options, and makes the folder. Under a command with the same folder, it is part of that."""
    parse_size(arguments.max_size)
    check_stall_after(arguments.stall_after)
    for package in arguments.skip:
        if not all(part.isidentifier() for part in package.split(".")):
            raise CommtraceError(
                f"--skip takes a name as `import` does, such as my_project.comm, not {package!r}"
            )
    _check_writable(Path(arguments.output))
    folder, outer = str(Path(arguments.output).absolute()), inherited()
    return Command(
        id=outer.id if outer and outer.folder == folder else os.urandom(8).hex(),
        folder=folder,
        max_size=arguments.max_size,
        stall_after=arguments.stall_after,
        log_dispatch=arguments.log_dispatch,
        skip=arguments.skip,
    )


def is_outermost(command: Command) -> bool:
    """Call this before the command is passed on."""
    outer = inherited()
    return outer is None or outer.id != command.id


def is_first_task() -> bool:
    """Where a launcher has started commtrace once for each rank, one of them speaks for all."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


def conclude(command: Command, output: str, *, failed: bool) -> bool:
    """Says what the command's run lacks, and what to do next. False if it left no journal."""
    # Not before the job has ended: these import numpy, which reads the job's settings as it loads.
    from commtrace.tables.journal import layout
    from commtrace.tables.journal.commands import launchers_among
    from commtrace.tables.journal.gaps import about_absent_ranks, about_no_calls
    from commtrace.tables.journal.header import read_header
    from commtrace.tables.journal.runs import main_run, split_runs

    headers = []
    for path in Path(command.folder).glob(f"*{layout.SUFFIX}"):
        with suppress(CommtraceError):
            headers += [read_header(path)] if path.is_file() else []
    own = [header for header in headers if header.command == command.id]
    if not own:
        return False
    for launcher in launchers_among(own):
        with suppress(OSError):
            launcher.path.unlink()
    runs = [run for run in split_runs(headers) if any(header.command == command.id for header in run)]
    run = runs[main_run(runs)] if runs else own
    # After a failure, the job's own output says why.
    for sentence in [] if failed else [*about_no_calls(run)] or [*about_absent_ranks(run)]:
        say(sentence)
    suggest_next(output, failed=failed)
    return True


def suggest_next(output: str, *, failed: bool) -> None:
    say(f"next, run: commtrace {'diagnose' if failed else 'report'} {shlex.quote(output)}")


def say(message: str) -> None:
    # The job may have closed stderr, or its reader may be gone.
    with suppress(OSError, ValueError):
        print(f"commtrace: {message}", file=sys.stderr)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        refuse_unless_full(folder, error)
