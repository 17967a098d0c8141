"""Passes a command on to the Python processes under it, through their environment."""

import os

from commtrace.capture.following.command import Command
from commtrace.capture.following.process_trace import ProcessTrace

# DeepSpeed sends the variables whose names begin with PYTHON to the other hosts, and drops most others.
_VARIABLE = "PYTHON_COMMTRACE"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")

_trace: ProcessTrace | None = None


def pass_on(command: Command) -> None:
    """Each Python that starts from now on runs `_startup/sitecustomize.py`, which calls `follow_child`."""
    os.environ[_VARIABLE] = command.encode()
    path = os.environ.get("PYTHONPATH")
    others = [folder for folder in path.split(os.pathsep) if folder != _STARTUP] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])


def inherited() -> Command | None:
    """The command that this process runs under."""
    try:
        return Command.decode(os.environ[_VARIABLE])
    except (KeyError, ValueError, TypeError):
        return None


def follow(command: Command, *, is_root: bool = False) -> ProcessTrace:
    global _trace
    _trace = ProcessTrace(command, lambda: _start_logs(command), is_root=is_root)
    _trace.follow()
    return _trace


def follow_child(command: str) -> None:
    # A child that is itself `commtrace run` has its own orders.
    if _trace is None:
        follow(Command.decode(command))


def _start_logs(command: Command) -> None:
    if command.log_dispatch:
        from commtrace.debug.dispatch_log import print_until_exit

        print_until_exit()
