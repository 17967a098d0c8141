"""Lets the debug layer follow a trace as it happens, without reading the journal."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class CollectiveTag:
    """The native record of one call, as it stands at the issue. `id` is its row in the observed trace."""

    id: int
    op: str
    operator: str
    group: str
    dtype: str | None
    in_numel: int
    out_numel: int
    in_bytes: int
    out_bytes: int
    in_splits: list[int] | None
    out_splits: list[int] | None


class Observer(Protocol):
    """Called on the thread that does the work, whichever that is. An observer's exception is not raised."""

    def collective_issued(self, tag: CollectiveTag) -> None:
        """Called just before the backend gets the call. Threads that run no Python are not reported."""

    def redistribution_started(self, row: int | None, src: str, dst: str, arg_index: int | None) -> None:
        """`row` is the redistribution's id, or None for fake tensors. `arg_index` is None if explicit."""

    def redistribution_ended(self, failed: bool) -> None:
        """Ends this thread's latest redistribution."""
