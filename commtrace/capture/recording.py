"""Starts and stops traces. The first one to start patches torch, and the last one to stop restores it."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from commtrace.capture import journal_file
from commtrace.capture.causes import follow_causes
from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.versions import warn_once_if_newer
from commtrace.capture.describer import Describer
from commtrace.capture.events import follow_events
from commtrace.capture.hooks import follow_torch
from commtrace.capture.limits import check_stall_after, parse_size, refuse_unless_full
from commtrace.capture.native import extension
from commtrace.capture.native.loader import load_native
from commtrace.capture.observer import Observer
from commtrace.capture.spans import follow_spans
from commtrace.capture.unseen import follow_unseen
from commtrace.errors import CommtraceError

_HEARTBEAT_PERIOD = 0.5


class _Capture:
    """What the open traces share."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.features = Features()
        try:
            follow_torch(self.features)
            follow_causes(self.features)
            follow_unseen(self.features)
            follow_spans(self.features)
            follow_events(self.features)
            self.describer = Describer(self._learn_ranks)
            for mesh in torch_internals.existing_meshes():
                self.describer.mesh_created(mesh)
        except BaseException:
            self.features.undo()
            raise

    def _learn_ranks(self) -> None:
        for recording in list(self.recordings):
            recording.learn_rank()


_lock = threading.RLock()
_capture: _Capture | None = None
# The process that made each, and the reference whose callback removes it.
_temporary_folders: dict[Path, tuple[int, object]] = {}


class Recording:
    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        max_size: int | str | None,
        stall_after: float | None,
        observer: Observer | None,
        labels: Mapping[str, object] | None = None,
    ) -> None:
        """A command's trace has `labels`, which go into the header. The command also ends it."""
        self.labels = labels or {}
        self._folder = None if folder is None else Path(folder).absolute()
        self._max_size = parse_size(max_size)
        self._stall_after = check_stall_after(stall_after)
        self._observer = observer
        self._path: Path | None = None
        self._native: extension.Recording | None = None
        self._rank_is_certain = False
        self._expected: tuple[object, object] = None, None

    @property
    def active(self) -> bool:
        return self._native is not None

    @property
    def path(self) -> Path:
        if self._path is None:
            raise CommtraceError("this tracer has no journal: it was not entered, or its disk was full")
        return self._path

    def start(self) -> None:
        warn_once_if_newer()
        load_native()
        with _lock:
            if self.active:
                raise CommtraceError("this tracer is already tracing; make another to nest traces")
            try:
                extension.call_uninterrupted(self._start)
            except BaseException as error:
                # A signal's handler runs once the trace has begun, and no `with` will end that one.
                self.stop(error)
                raise

    def stop(self, error: BaseException | None = None) -> None:
        with _lock:
            if self.active:
                extension.call_uninterrupted(self._stop, error)

    def _start(self) -> None:
        global _capture
        _leave_forks_untraced()
        capture = _capture or _Capture()
        try:
            self._open(capture)
        finally:
            if capture.recordings:
                _capture = capture
            else:
                capture.features.undo()

    def _stop(self, error: BaseException | None) -> None:
        global _capture
        self.learn_rank()
        native, self._native = self._native, None
        if _capture is None or native is None:
            return
        _capture.recordings.remove(self)
        _capture.describer.observers.pop(native, None)
        _capture.describer.session.close(native, _describe_failure(error))
        if not _capture.recordings:
            _capture.features.undo()
            _capture = None
        if not native.flush():
            print(
                f"commtrace: warning: the end of {self.path} is lost: its server is silent", file=sys.stderr
            )
        elif self._folder is not None and not os.path.exists(self.path):
            print(f"commtrace: warning: {self.path} was removed or moved during the trace", file=sys.stderr)

    def flush(self) -> None:
        """Makes the file hold all that has happened so far."""
        if native := self._native:
            native.flush()

    def expect_rank(self, rank_and_world_size: tuple[object, object]) -> None:
        """Takes what the job has asked to join as, where it gave them."""
        self._expected = rank_and_world_size
        self.learn_rank()

    def learn_rank(self) -> None:
        """Until there is a process group, the job's request or the launcher's variables are a guess."""
        if self._rank_is_certain or self._native is None:
            return
        self._rank_is_certain = dist.is_initialized()
        if identity := _identity(self._expected):
            self._native.set_rank(*identity)
            self._path = journal_file.rename_for_rank(self.path, identity[0])

    def forget(self) -> None:
        self._native = None

    def _open(self, capture: _Capture) -> None:
        identity = _identity(self._expected)
        self._path = None
        try:
            folder = self._folder or self._temporary_folder()
            process = journal_file.describe_process(folder, torch.__version__, self.labels)
            path, descriptor = journal_file.create_journal(folder, identity[0] if identity else None)
        except OSError as error:
            refuse_unless_full(self._folder or error.filename, error)
            _warn_untraced(self._folder, error.strerror)
            return
        # Short enough that a stall is noticed on time.
        period = (
            min(_HEARTBEAT_PERIOD, max(self._stall_after / 4, 0.01))
            if self._stall_after
            else _HEARTBEAT_PERIOD
        )
        try:
            self._native = capture.describer.session.open(
                descriptor,
                os.fsencode(path),
                process,
                self._max_size,
                int(period * 1e9),
                min(int(self._stall_after * 1e9), 1 << 61),
                os.environ.get("COMMTRACE_MMAP") != "0",
                self._observer is not None,
            )
        except RuntimeError as error:
            path.unlink(missing_ok=True)
            _warn_untraced(folder, error)
            return
        self._path = path
        self._rank_is_certain = False
        capture.recordings.append(self)
        if self._observer is not None:
            capture.describer.observers[self._native] = self._observer
        for note in capture.features.notes:
            extension.note(note)
        self.learn_rank()

    def _temporary_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="commtrace-"))
        # Not weakref.finalize, whose own Python would lose what a signal handler raises in it.
        remove = functools.partial(extension.call_uninterrupted, _remove_folder, folder)
        _temporary_folders[folder] = (os.getpid(), weakref.ref(self, remove))
        return folder


def step() -> None:
    capture = _capture
    if capture is not None:
        capture.describer.session.step()


def _identity(expected: tuple[object, object]) -> tuple[int, int] | None:
    """The global rank and the world size."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, world_size = (
        str(given) if isinstance(given, int) and given >= 0 else os.environ.get(name, "")
        for given, name in zip(expected, ("RANK", "WORLD_SIZE"), strict=True)
    )
    known = rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size) < 1 << 31
    return (int(rank), int(world_size)) if known else None


def _describe_failure(error: BaseException | None) -> bytes | None:
    if (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    ):
        return None
    return traceback.format_exception_only(error)[0].strip()[:200].encode(errors="backslashreplace")


def _warn_untraced(folder: Path | None, reason: object) -> None:
    where = folder or "a temporary folder"
    print(f"commtrace: warning: cannot trace to {where}, and the job goes on: {reason}", file=sys.stderr)


def _remove_folder(folder: Path, _: object = None) -> None:
    owner, _ = _temporary_folders.pop(folder, (None, None))
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@atexit.register
def _stop_all() -> None:
    for recording in list(_capture.recordings) if _capture else ():
        if not recording.labels:
            recording.stop()
    for folder in list(_temporary_folders):
        _remove_folder(folder)


def _leave_to_parent() -> None:
    """A forked worker leaves its parent's traces. The native side has already let go of the journals."""
    global _capture, _lock
    _lock = threading.RLock()
    if _capture is not None:
        for recording in _capture.recordings:
            recording.forget()
        _capture.features.undo()
        _capture = None


@functools.cache
def _leave_forks_untraced() -> None:
    os.register_at_fork(after_in_child=functools.partial(extension.call_uninterrupted, _leave_to_parent))
