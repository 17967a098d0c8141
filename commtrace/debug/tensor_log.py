"""A line for each operator, with numbered tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch
from torch.utils.weak import WeakIdKeyDictionary

from commtrace.capture.observer import CollectiveTag
from commtrace.debug import internals
from commtrace.debug.formatting import format_arguments, format_object, format_tag, format_type, with_notes
from commtrace.debug.tags import TagCollector

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Capture:
    def __init__(self, number_plain_tensors: bool, traceback_kinds: dict[str, bool]) -> None:
        self.lines: list[str] = []
        self.tracebacks: list[Any] = []
        self.collector = TagCollector()
        self._number_plain_tensors = number_plain_tensors
        self._traceback_kinds = traceback_kinds
        self._ids = WeakIdKeyDictionary()
        self._unused_ids = itertools.count()

    def add(self, name: str, args: Any, kwargs: Any, result: Any, tags: list[CollectiveTag]) -> None:
        with internals.no_torch_function():
            arguments = format_arguments(args, kwargs, lambda value: self._format(value, typed=False))
            line = f"{self._format(result, typed=True)} = {name}({arguments})"
        self.lines.append(with_notes(line, [*map(format_tag, tags)]))
        if any(self._traceback_kinds.values()):
            self.tracebacks.append(internals.gather_traceback(**self._traceback_kinds))

    def close(self) -> None:
        self.collector.close()
        self._ids.clear()
        if self.tracebacks:
            self.tracebacks[:] = internals.symbolize_tracebacks(self.tracebacks)

    def _format(self, value: Any, typed: bool) -> str:
        return str(internals.tree_map(lambda leaf: self._format_leaf(leaf, typed), value))

    def _format_leaf(self, leaf: Any, typed: bool) -> str:
        if not isinstance(leaf, torch.Tensor):
            return format_object(leaf)
        if type(leaf) in _PLAIN_TENSORS and not self._number_plain_tensors:
            return " ".join(line.strip() for line in repr(leaf).splitlines() if line)
        if leaf not in self._ids:
            self._ids[leaf] = next(self._unused_ids)
        name = f"${self._ids[leaf]}"
        while isinstance(leaf, LoggingTensor):
            leaf = leaf.elem
        return f"{name}: {format_type(leaf)}" if typed else name


_captures: list[_Capture] = []


def _logged(operator: Any, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
    """Run `call`, and give every open capture its line."""
    if not _captures or internals.in_compiler():
        return call()
    with ExitStack() as spans:
        issued = {capture: spans.enter_context(capture.collector.span()) for capture in tuple(_captures)}
        result = call()
    for capture, tags in issued.items():
        capture.add(f"{operator.__module__}.{operator.__name__}", args, kwargs, result, tags)
    return result


class LoggingTensor(torch.Tensor):
    """Wraps the tensor `elem`, and logs every operator that is called on it.

    With `requires_grad`, autograd follows the wrapper. Otherwise, if `elem` requires grad, it follows `elem`.
    """

    elem: torch.Tensor
    __slots__ = ("elem",)
    __torch_function__ = internals.disabled_torch_function
    _always_reentrant = False

    @staticmethod
    def __new__(cls: type[LoggingTensor], elem: torch.Tensor, requires_grad: bool = False) -> LoggingTensor:
        strided = elem.layout == torch.strided
        wrapper: LoggingTensor = internals.make_wrapper_subclass(
            cls,
            elem.shape,
            strides=elem.stride() if strided else None,
            storage_offset=elem.storage_offset() if strided else None,
            dtype=elem.dtype,
            layout=elem.layout,
            device=elem.device,
            requires_grad=requires_grad,
        )
        wrapper.elem = elem.detach() if requires_grad else elem
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__(tensor_contents=repr(self.elem))  # type: ignore[call-arg]

    def tolist(self) -> Any:
        return self.elem.tolist()

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        inner_args, inner_kwargs = internals.tree_map_only(LoggingTensor, lambda t: t.elem, (args, kwargs))
        # Autograd is switched off this far down the dispatcher, unless the call starts from the top again.
        reenter = cls._always_reentrant or any(
            isinstance(leaf, LoggingTensor) and leaf.elem.requires_grad
            for leaf in internals.tree_leaves((args, kwargs))
        )

        def call() -> Any:
            with enable_reentrant_dispatch() if reenter else nullcontext():
                return internals.tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))

        result = _logged(func, args, kwargs, call)
        if torch.Tag.inplace_view in func.tags:  # the wrapper's own shape must follow
            return internals.correct_aliasing(func, args, kwargs, result)
        return result


class LoggingTensorReentrant(LoggingTensor):
    """A `LoggingTensor` whose inner calls always go through the whole dispatcher, autograd included."""

    _always_reentrant = True


class LoggingTensorMode(internals.ObservingMode):
    """Logs every operator inside the `with`, whatever its tensors."""

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return _logged(func, args, kwargs, lambda: func(*args, **kwargs))


@internals.never_compiled
def log_input(name: str, value: object) -> None:
    """Give `value` its number in every open capture, on a line of its own."""
    if torch.compiler.is_dynamo_compiling():
        return
    for capture in tuple(_captures):
        capture.add("input", (name,), {}, value, [])


@contextmanager
def capture_logs(
    is_mode: bool = False, python_tb: bool = False, script_tb: bool = False, cpp_tb: bool = False
) -> Iterator[Any]:
    """Yield the list of lines. If any traceback is asked for, yield that list and a list of tracebacks.

    `is_mode` numbers plain tensors too. The tracebacks, one a line, are symbolized when the `with` ends.
    """
    kinds = {"python": python_tb, "script": script_tb, "cpp": cpp_tb}
    with closing(_Capture(is_mode, kinds)) as capture:
        _captures.append(capture)
        try:
            yield (capture.lines, capture.tracebacks) if any(kinds.values()) else capture.lines
        finally:
            _captures.remove(capture)


@contextmanager
def capture_logs_with_logging_tensor_mode(
    python_tb: bool = False, script_tb: bool = False, cpp_tb: bool = False
) -> Iterator[Any]:
    """`capture_logs(is_mode=True)` with a `LoggingTensorMode`."""
    with capture_logs(True, python_tb, script_tb, cpp_tb) as logs, LoggingTensorMode():
        yield logs
