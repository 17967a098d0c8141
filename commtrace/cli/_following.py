"""Sets this process up to be traced for a command, as its root or as a child."""

from commtrace.capture.following.command import Command
from commtrace.capture.following.process_trace import ProcessTrace
from commtrace.cli._environment import keep_passing_on

_trace: ProcessTrace | None = None


def follow(command: Command, *, is_root: bool = False) -> ProcessTrace:
    global _trace
    _trace = ProcessTrace(command, lambda: _start_logs(command), is_root=is_root)
    _trace.follow()
    keep_passing_on()
    return _trace


def follow_child(command: str) -> None:
    """For `_startup/sitecustomize.py`. A child that is itself `commtrace run` keeps its own options."""
    if _trace is None:
        follow(Command.decode(command))


def _start_logs(command: Command) -> None:
    if command.log_dispatch:
        from commtrace.debug.dispatch_log import print_until_exit

        print_until_exit()
