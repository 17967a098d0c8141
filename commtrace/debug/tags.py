"""The link to the native tags."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from commtrace.api import Tracer
from commtrace.capture.observer import CollectiveTag, Observer

# For a journal that nobody will read, in what may be a long job.
_UNREAD_JOURNAL_SIZE = "16MB"


class LazyTrace:
    """A trace that starts once there is a process group. A process without one needs no native build."""

    def __init__(self, observer: Observer, max_size: str | None = None) -> None:
        self.tracer: Tracer | None = None
        self._observer = observer
        self._max_size = max_size
        self._waiting = True
        self._lock = threading.RLock()

    def start_if_distributed(self) -> None:
        if self._waiting and dist.is_initialized():
            with self._lock:
                if self._waiting:
                    self._waiting = False
                    tracer = Tracer(max_size=self._max_size, stall_after=0, observer=self._observer)
                    self.tracer = tracer.__enter__()

    def stop(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._waiting = False
            if self.tracer is not None:
                self.tracer.__exit__(type(error) if error else None, error, None)


class _OpenLists(threading.local):
    def __init__(self) -> None:
        self.lists: list[list[CollectiveTag]] = []


class TagCollector:
    """Says which collectives a stretch of code issued. Spans nest, and each thread has its own."""

    def __init__(self) -> None:
        self._open = _OpenLists()
        self._trace: LazyTrace | None = LazyTrace(self, _UNREAD_JOURNAL_SIZE)

    @contextmanager
    def span(self) -> Iterator[list[CollectiveTag]]:
        if self._trace is not None:
            self._trace.start_if_distributed()
        tags: list[CollectiveTag] = []
        self._open.lists.append(tags)
        try:
            yield tags
        finally:
            self._open.lists.pop()

    def close(self) -> None:
        # Dropped, because the trace refers back to its observer, and its journal lasts as long as it does.
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.stop()

    def collective_issued(self, tag: CollectiveTag) -> None:
        for tags in self._open.lists:
            tags.append(tag)

    def redistribution_started(self, row: int | None, src: str, dst: str, arg_index: int | None) -> None:
        pass

    def redistribution_ended(self, failed: bool) -> None:
        pass
