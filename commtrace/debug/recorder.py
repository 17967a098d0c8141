"""Builds the call tree from three sources: torch functions, dispatched operators and the native tracer."""

import functools
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from commtrace.capture.observer import CollectiveTag
from commtrace.debug import internals
from commtrace.debug.calls import Call, Kind
from commtrace.debug.formatting import format_arguments, format_error
from commtrace.debug.tags import LazyTrace

_BOOKKEEPING_FUNCTIONS = {"__get__", "__set__", "_wrap_tensor_autograd", "_wrap_tensor_autograd.default"}
_UNKNOWN_ERROR = "an exception"

# What an operator's tensors are.
_Family = Literal["plain", "fake", "dtensor", "awaiting", "subclass"]


class _Operator(NamedTuple):
    name: str
    kind: Kind
    is_bookkeeping: bool


def _function_name(function: Any) -> str:
    if isinstance(function, internals.OpOverload):
        return str(function.__qualname__)
    module = getattr(function, "__module__", None)
    if module is not None and hasattr(function, "__name__"):
        return f"{module}.{function.__name__}"
    attribute = getattr(getattr(function, "__self__", None), "__name__", None)
    return str(function) if attribute is None else f"torch.Tensor.{attribute}.{function.__name__}"


@functools.lru_cache(maxsize=4096)
def _describe(operator: Any) -> _Operator:
    kind: Kind = "collective" if internals.is_collective(operator) else "local"
    return _Operator(_function_name(operator), kind, internals.is_bookkeeping(operator))


@functools.lru_cache(maxsize=256)
def _family(types: tuple[type, ...]) -> _Family:
    if any(issubclass(each, DTensor) for each in types):
        return "dtensor"
    if internals.AsyncCollectiveTensor in types:
        return "awaiting"
    return "fake" if all(issubclass(each, internals.FakeTensor) for each in types) else "subclass"


class _Thread:
    """Where one thread stands in the tree."""

    __slots__ = ("below_functions", "id", "open_calls", "operators_seen", "relayed")

    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.open_calls: list[Call] = []
        self.below_functions = 0  # inside an operator or a redistribution, torch functions are plumbing
        self.operators_seen = 0
        self.relayed: Any = None  # the operator that is on its way to a tensor subclass


class _Threads(threading.local):
    def __init__(self) -> None:
        self.current = _Thread()


class Recorder:
    """The tree of one `with`, and the observer of its trace."""

    def __init__(self, *, fake: bool, real: bool, bookkeeping: bool) -> None:
        self.roots: list[Call] = []
        self.trace = LazyTrace(self)
        self._fake, self._real, self._bookkeeping = fake, real, bookkeeping
        self._threads = _Threads()
        self._owner = self._threads.current

    def _siblings(self, thread: _Thread) -> tuple[list[Call], int]:
        """The list that this thread's next call joins, and its depth."""
        enclosing = thread.open_calls
        if not enclosing and thread is not self._owner and internals.in_backward():
            enclosing = self._owner.open_calls[-1:]  # an accelerator's backward has its own thread
        return (enclosing[-1].children, enclosing[-1].depth + 1) if enclosing else (self.roots, 0)

    def _open(self, thread: _Thread, kind: Kind, op: Any, name: str, arguments: str) -> Call:
        siblings, depth = self._siblings(thread)
        call = Call(kind, op, name, arguments, depth, thread.id, monotonic_ns())
        siblings.append(call)
        thread.open_calls.append(call)
        return call

    def _close(self, thread: _Thread) -> None:
        thread.open_calls.pop()._end_ns = monotonic_ns()

    def function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        thread = self._threads.current
        if (
            thread.below_functions
            or (getattr(function, "__name__", None) in _BOOKKEEPING_FUNCTIONS and not self._bookkeeping)
            or internals.in_compiler()
        ):
            return function(*args, **kwargs)
        self.trace.start_if_distributed()
        with internals.no_torch_function():
            arguments = format_arguments(args, kwargs)
        seen = thread.operators_seen
        call = self._open(thread, "function", function, _function_name(function), arguments)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            call.error = format_error(error)
            raise
        finally:
            self._close(thread)
        computed = call.children or thread.operators_seen != seen or isinstance(result, torch.Tensor)
        if not computed and not self._bookkeeping:  # a query, such as size() or is_contiguous()
            siblings = self._siblings(thread)[0]
            if siblings[-1] is call:
                siblings.pop()
        return result

    def _is_shown(self, thread: _Thread, family: _Family) -> bool:
        if family == "awaiting":
            return False  # the operator comes back on the plain tensor, after the wait
        fake = family == "fake" or internals.in_fake_mode()
        if family != "dtensor" and not (self._fake if fake else self._real):
            return False
        if internals.in_compiler():
            return False
        may_be_propagation = fake or (thread.open_calls and thread.open_calls[-1].kind == "dtensor")
        return self._bookkeeping or not (may_be_propagation and internals.in_sharding_propagation())

    def operator(self, mode: internals.ObservingMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        thread = self._threads.current
        if types and thread.relayed is op:
            thread.relayed = None
            return NotImplemented
        self.trace.start_if_distributed()
        name, kind, is_bookkeeping = _describe(op)
        thread.operators_seen += not is_bookkeeping
        family = _family(types) if types else "plain"
        call = None
        if (self._bookkeeping or not is_bookkeeping) and self._is_shown(thread, family):
            with internals.no_torch_function():
                arguments = format_arguments(args, kwargs)
            call = self._open(thread, "dtensor" if family == "dtensor" else kind, op, name, arguments)
        thread.below_functions += 1
        try:
            if kind == "collective" and family == "plain" and not internals.in_fake_mode():
                return internals.call_collective(op, args, kwargs)
            if family in ("plain", "fake"):
                return op(*args, **kwargs)
            # Returning NotImplemented at once would show the subclass's work too, but not where it ends.
            thread.relayed = op
            return mode.call_from_below(op, args, kwargs)
        except BaseException as error:
            if call is not None:
                call.error = format_error(error)
            raise
        finally:
            thread.relayed = None
            thread.below_functions -= 1
            if call is not None:
                self._close(thread)

    def collective_issued(self, tag: CollectiveTag) -> None:
        thread = self._threads.current
        if not thread.open_calls or thread.open_calls[-1].kind not in ("collective", "local"):
            call = self._open(thread, "collective", None, tag.operator, "")
            call.collectives, call._tag_only = (tag,), True
            self._close(thread)
        else:
            thread.open_calls[-1].collectives += (tag,)

    def redistribution_started(self, row: int | None, src: str, dst: str, arg_index: int | None) -> None:
        if internals.in_compiler():
            return
        thread = self._threads.current
        if arg_index is None:
            call = self._open(thread, "redistribution", None, "redistribute", f"{src} -> {dst}")
        else:
            arguments = f"{arg_index}, {src} -> {dst}"
            call = self._open(thread, "redistribution", None, "redistribute_input", arguments)
        call.redistribution_id = row
        thread.below_functions += 1

    def redistribution_ended(self, failed: bool, error: str | None = None) -> None:
        thread = self._threads.current
        if not thread.open_calls or thread.open_calls[-1].kind != "redistribution" or internals.in_compiler():
            return
        if failed:
            call = thread.open_calls[-1]
            call.error = error or (call.children and call.children[-1].error) or _UNKNOWN_ERROR
        thread.below_functions -= 1
        self._close(thread)


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile inlines this method into its graphs, and must find nothing else in it.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._recorder.function(func, args, kwargs or {})


class OperatorMode(internals.ObservingMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.operator(self, func, types, args, kwargs or {})
