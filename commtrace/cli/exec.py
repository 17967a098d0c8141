"""Runs any command, and traces each Python process under it that joins a process group."""

import argparse
import importlib.util
import shutil

from commtrace.capture.native.build import ensure_built
from commtrace.cli import _tracing
from commtrace.cli._environment import pass_on
from commtrace.cli._stand_in import end_like, run_to_its_end
from commtrace.errors import CommtraceError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "commtrace exec [options] -- COMMAND [ARGS ...]"
    _tracing.add_trace_options(parser)
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="a launcher or a job, with its arguments"
    )


def execute(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise CommtraceError("nothing to run; give a command after --")
    if shutil.which(words[0]) is None:
        raise CommtraceError(f"cannot run {words[0]}: no such command, or it is not executable")
    command = _tracing.command_of(arguments)
    # Without torch here, the job's is in another environment, whose ranks build the tracer as they join.
    if importlib.util.find_spec("torch") is not None:
        ensure_built()
    speaks = _tracing.is_outermost(command) and _tracing.is_first_task()
    pass_on(command)
    status = run_to_its_end(words)
    if speaks and not _tracing.conclude(command, arguments.output, failed=status != 0):
        from commtrace.tables.journal.gaps import HOW_TO_FOLLOW

        _tracing.say("nothing was traced: no process that commtrace could follow joined a process group.")
        if status == 0:
            _tracing.say(HOW_TO_FOLLOW)
    return end_like(status)
