"""The trace that a command keeps of one process, from its joining a process group to its end."""

import atexit
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.following import endings
from commtrace.capture.following.command import Command
from commtrace.errors import CommtraceError

if TYPE_CHECKING:
    from commtrace.capture.recording import Recording

# A child may belong to another environment, with a torch that lacks what the tracer needs. Anything else may
# be the job's own exception, from a signal handler.
_FAULTS = (CommtraceError, ImportError, AttributeError, TypeError)


class ProcessTrace:
    """A forked child inherits this object, and gets a trace of its own if it joins a group.

    The root is the process that the command began with. `on_start` is called once torch is being traced.
    """

    def __init__(self, command: Command, on_start: Callable[[], None], *, is_root: bool = False) -> None:
        self.command = command
        self.is_root = is_root
        self._on_start: Callable[[], None] | None = on_start
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._recording: Recording | None = None
        self._has_tried = False
        self._joined_as: tuple[int, int] | None = None

    def follow(self) -> None:
        # Before the job registers its own handlers, which may communicate, so that it runs after them.
        atexit.register(lambda: self.stop(endings.uncaught_error()))
        os.register_at_fork(after_in_child=self._forked)
        ImportWatcher("torch.distributed.distributed_c10d", self._patch)

    def start(self) -> None:
        with self._lock:
            if self._has_tried:
                return
            self._has_tried = True
            try:
                self._open()
            except _FAULTS as error:
                print(f"commtrace: warning: the job goes on untraced: {error}", file=sys.stderr)

    def stop(self, error: BaseException | None = None) -> None:
        if self._recording is not None:
            self._recording.stop(error)

    def _open(self) -> None:
        from commtrace.capture.context import user_code
        from commtrace.capture.recording import Recording

        command = self.command
        user_code.skip(command.skip)
        labels = {"command": command.id, "is_root": self.is_root}
        recording = Recording(command.folder, command.max_size, command.stall_after, None, labels)
        recording.start()
        self._recording = recording
        if not self.is_root:
            endings.before_abrupt_exit(self._exiting)
        # What it sets up outlasts a fork.
        on_start, self._on_start = self._on_start, None
        if on_start is not None:
            on_start()

    def _exiting(self, status: int) -> None:
        if status == 0:
            self.stop()
        elif self._recording is not None:
            # The journal stays open, as that of any process that died.
            self._recording.flush()

    def _forked(self) -> None:
        self.is_root = False
        self._reset()

    def _patch(self, c10d: ModuleType) -> None:
        join, leave = c10d.init_process_group, c10d.destroy_process_group
        endings.after_failed_worker(self.stop)

        @functools.wraps(join)
        def init_process_group(*arguments: Any, **keywords: Any) -> Any:
            # Before the rendezvous, which is a common place to hang.
            self.start()
            if self._recording is not None:
                self._recording.expect_rank(_requested_rank(join, arguments, keywords))
            try:
                result = join(*arguments, **keywords)
            except BaseException as error:
                endings.hide_frame(error)
                raise
            self._joined((c10d.get_rank(), c10d.get_world_size()))
            return result

        @functools.wraps(leave)
        def destroy_process_group(*arguments: Any, **keywords: Any) -> Any:
            try:
                result = leave(*arguments, **keywords)
            except BaseException as error:
                endings.hide_frame(error)
                raise
            if endings.is_pool_worker() and not c10d.is_initialized():
                self._stop_until_next_join()
            return result

        _replace(c10d, join, init_process_group)
        _replace(c10d, leave, destroy_process_group)

    def _stop_until_next_join(self) -> None:
        with self._lock:
            self.stop()
            self._has_tried = False
            self._joined_as = None

    def _joined(self, identity: tuple[int, int]) -> None:
        with self._lock:
            if self._recording is None:
                return
            # A journal is one rank's, and a process may join again as another.
            if self._joined_as not in (None, identity):
                self._stop_until_next_join()
                self.start()
            self._joined_as = identity
            self._recording.learn_rank()


def _replace(c10d: ModuleType, function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    # The other two have the function already only if torch was imported as Python started.
    for name in (c10d.__name__, "torch.distributed", "torch.distributed.device_mesh"):
        if getattr(sys.modules.get(name), wrapper.__name__, None) is function:
            setattr(sys.modules[name], wrapper.__name__, wrapper)


def _requested_rank(join: Callable[..., Any], arguments: Any, keywords: Any) -> tuple[object, object]:
    """The rank and the world size in a call of `init_process_group`, or None for either."""
    given = dict(zip(inspect.signature(join).parameters, arguments, strict=False)) | keywords
    return given.get("rank"), given.get("world_size")
