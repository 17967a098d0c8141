"""The command line. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from commtrace._version import __version__
from commtrace.errors import CommtraceError

# Only the chosen command is imported: `run` must load no Polars, and `report` no torch.
_COMMANDS = {
    "run": "trace a script or a module",
    "report": "summarise a run",
    "export": "write a run for Perfetto or Chrome, or as tables",
    "view": "open a run in Perfetto",
    "diagnose": "say why a job hangs or died, and which rank is at fault",
    "bench": "measure what each DTensor redistribution costs",
    "demo": "trace a small tensor-parallel transformer on CPU",
    "diff": "compare two runs, and fail on more communication",
    "build": "compile the native tracer for the installed torch",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        command, arguments = _parse(words)
        status: int = command.execute(arguments)
        sys.stdout.flush()
        return status
    except CommtraceError as error:
        # A path can hold a newline, or a terminal's escape code.
        message = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(error))
        print("commtrace:", message, file=sys.stderr)
        return 2
    except BrokenPipeError:
        if words[0] == "run":
            raise
        # The reader, such as `head`, has seen enough. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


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
