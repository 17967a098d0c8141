"""The command line. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from commtrace._version import __version__
from commtrace.cli._failures import report_failure, wants_traceback
from commtrace.cli._launch import with_command_first
from commtrace.cli._supervisor import supervise

# Only the chosen command is imported: `run` must load no Polars, and `report` no torch.
_COMMANDS = {
    "run": "trace a script or a module",
    "exec": "trace every rank that a launcher or any other command starts",
    "report": "summarise a run",
    "predict": "say what a change would do to the step time",
    "export": "write a run for Perfetto or Chrome, or as tables",
    "view": "open a run in Perfetto",
    "diagnose": "say why a job hangs or died, and which rank is at fault",
    "watch": "follow a live job, and tell of slow, stuck and dead ranks",
    "bench": "measure what each DTensor redistribution costs",
    "demo": "trace a small tensor-parallel transformer on CPU",
    "diff": "compare two runs, and fail on more communication",
    "build": "compile the native tracer for the installed torch",
}
# These use torch or start ranks, whose native messages and signals a supervisor would get in the way of.
_UNSUPERVISED = ("run", "exec", "bench", "demo", "build")


def main(argv: Sequence[str] | None = None) -> int:
    words = with_command_first(list(sys.argv[1:] if argv is None else argv))
    name = words[0] if words else None
    # A caller that passes the words, or has loaded Polars and its threads, is not a process to fork.
    is_fresh_process = argv is None and "polars" not in sys.modules
    if is_fresh_process and name in _COMMANDS.keys() - _UNSUPERVISED and not wants_traceback():
        return supervise(lambda: _execute(words))
    return _execute(words)


def _execute(words: list[str]) -> int:
    runs_a_job = words[:1] == ["run"]
    try:
        command, arguments = _parse(words)
        status: int = command.execute(arguments)
        if not runs_a_job:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        if runs_a_job:
            raise
        # The reader, such as `head`, has seen enough. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a panic in Polars is no Exception
        # `run` reports the job's Exceptions itself, and lets the rest of the job's through.
        if runs_a_job and not isinstance(error, Exception):
            raise
        return report_failure(error)


def _parse(words: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        "commtrace", description="Find what caused each collective.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"commtrace {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            command = importlib.import_module(f"commtrace.cli.{name}")
            command.configure(subparser)
    # This exits unless the first word names a command.
    arguments = parser.parse_args(words)
    return command, arguments
