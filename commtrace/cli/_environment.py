"""Passes a command on to the Python processes under it, through their environment."""

import functools
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.following.command import Command
from commtrace.capture.following.endings import hide_frame

# DeepSpeed sends the variables whose names begin with PYTHON to the other hosts, and drops most others.
_VARIABLE = "PYTHON_COMMTRACE"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")


def pass_on(command: Command) -> None:
    """Each Python that starts from now on runs `_startup/sitecustomize.py`."""
    os.environ[_VARIABLE] = command.encode()
    os.environ["PYTHONPATH"] = _with_startup(os.environ.get("PYTHONPATH"))


def inherited() -> Command | None:
    """The command that this process runs under."""
    try:
        return Command.decode(os.environ[_VARIABLE])
    except (KeyError, ValueError, TypeError):
        return None


def keep_passing_on() -> None:
    """Jobs often give their children a PYTHONPATH of their own, which then gets our folder back."""
    _mend_before(subprocess.Popen, "__init__")
    # Not imported here: multiprocessing remembers `__main__` as it loads, and `run` has yet to replace that.
    ImportWatcher("multiprocessing.process", lambda module: _mend_before(module.BaseProcess, "start"))


def _mend_before(owner: type, name: str) -> None:
    start: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(start)
    def start_followed(*arguments: Any, **keywords: Any) -> Any:
        given = keywords.get("env")
        if given is None and (path := _mended_path(os.environ)):
            # Children inherit this, while `os.environ` keeps what the job put there.
            os.putenv("PYTHONPATH", path)
        elif isinstance(given, Mapping) and (path := _mended_path(given)):
            keywords["env"] = {**given, "PYTHONPATH": path}
        try:
            return start(*arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise

    setattr(owner, name, start_followed)


def _mended_path(variables: Mapping[Any, Any]) -> str | None:
    """None if it needs no change. A job that leaves out our variable too has chosen a clean start."""
    if _VARIABLE not in variables:
        return None
    path = os.fsdecode(variables.get("PYTHONPATH", ""))
    return None if path.split(os.pathsep)[0] == _STARTUP else _with_startup(path)


def _with_startup(path: str | None) -> str:
    others = [folder for folder in path.split(os.pathsep) if folder != _STARTUP] if path else []
    return os.pathsep.join([_STARTUP, *others])
