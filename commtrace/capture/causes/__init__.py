"""Says which part of torch caused a collective: the `cause` and `cause_detail` columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from commtrace.capture.frames import Frame
from commtrace.capture.modules import ModulePaths
from commtrace.capture.names import Names


@dataclass(frozen=True)
class Verdict:
    """What a stack alone says. With no `cause`, the native tracer decides between `ddp` and `user`."""

    cause: str | None = None
    detail: str | None = None
    # Called at each call from this stack, with the values of `probes`. Returns a native Refinement, or None.
    refine: Callable[..., Any] | None = None
    probes: Sequence[Any] = ()


class Causes:
    def __init__(self, names: Names, modules: ModulePaths) -> None:
        self._names = names
        self._modules = modules

    def judge(self, frames: Sequence[Frame]) -> Verdict:
        """Called once for each stack, which may be a collective's, a redistribution's or a module's."""
        if any(
            frame.torch_file in ("distributed/tensor/_redistribute.py", "distributed/tensor/_dispatch.py")
            for frame in frames
        ):
            return Verdict("redistribution")
        return Verdict("user" if any(frame.is_user for frame in frames) else None)
