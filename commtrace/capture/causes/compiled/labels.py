"""Labels the nodes that AOTAutograd makes with their origin and their redistribution.

While torch traces, it copies the keys of its "current meta" that it has been told about to each new node.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import fx
from torch.fx import traceback as fx_traceback

from commtrace.capture.causes.compiled.compilations import ORIGIN, Origin
from commtrace.capture.context.names import LayoutText

REDISTRIBUTION = "commtrace_redistribution"
COPIED_KEYS = (ORIGIN, REDISTRIBUTION)

_serials = itertools.count()


class Label(NamedTuple):
    """What is known of one collective. The fields are plain data, for the caches."""

    origin: Origin | None
    is_forward: bool  # if it runs in backward all the same, it is being recomputed
    layout: tuple[Any, ...] | None  # the fields of a LayoutText
    shape: tuple[int, ...] | None
    redistribution: int  # the same for the collectives of one


def is_collective(operator: Any) -> bool:
    namespace = getattr(operator, "namespace", "")
    return ("c10d" in namespace or namespace == "_dtensor") and "wait_tensor" not in str(operator)


def label_of(node: fx.Node) -> Label:
    serial, layout, shape = node.meta.get(REDISTRIBUTION) or (-1, None, None)
    return Label(
        node.meta.get(ORIGIN), node.meta.get("partitioner_tag") == "is_forward", layout, shape, serial
    )


class _Open(threading.local):
    def __init__(self) -> None:
        self.metas: list[dict[str, Any]] = []


_open = _Open()


def redistribution_started(layout: LayoutText, sizes: Iterable[Any] | None) -> None:
    meta = fx_traceback.get_current_meta()
    # Reading a symbolic size would make the compiler specialise on it.
    shape = None if sizes is None or any(type(size) is not int for size in sizes) else tuple(sizes)
    meta[REDISTRIBUTION] = (next(_serials), tuple(layout), shape)
    _open.metas.append(meta)


def redistribution_ended() -> None:
    if _open.metas:
        _open.metas.pop().pop(REDISTRIBUTION, None)


class _ForwardStack(list[str]):
    origin: Origin | None = None

    def copy(self) -> "_ForwardStack":
        return _with_origin(self, self.origin)


def _with_origin(stack: list[str], origin: Origin | None) -> _ForwardStack:
    carrier = _ForwardStack(stack)
    carrier.origin = origin
    return carrier


@contextlib.contextmanager
def origins_carried_to_backward() -> Iterator[None]:
    """AOTAutograd saves the stack with each autograd node, and restores it to trace that node's backward.

    The origin rides along. torch's own link, by sequence number, misses a redistribution whose forward
    makes no node.
    """
    save, restore = fx_traceback.format_stack, fx_traceback.set_stack_trace

    def format_stack() -> list[str]:
        return _with_origin(save(), fx_traceback.get_current_meta().get(ORIGIN))

    def set_stack_trace(stack: list[str]) -> None:
        restore(stack)
        if fx_traceback.has_preserved_node_meta():
            fx_traceback.get_current_meta()[ORIGIN] = getattr(stack, "origin", None)

    fx_traceback.format_stack, fx_traceback.set_stack_trace = format_stack, set_stack_trace
    try:
        yield
    finally:
        fx_traceback.format_stack, fx_traceback.set_stack_trace = save, restore
