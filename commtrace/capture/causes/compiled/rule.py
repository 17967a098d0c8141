"""Reads the labels when compiled code runs."""

import functools
import linecache
import sys
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from torch import fx

from commtrace._user_files import is_inductor_file
from commtrace.capture.causes.compiled.compilations import Compilation, Place, compilations
from commtrace.capture.causes.compiled.inductor import LABELS
from commtrace.capture.causes.compiled.labels import Label, is_collective, label_of
from commtrace.capture.causes.verdict import Stack, Verdict, is_module_call, is_users_call
from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.manifest import CompiledCalls
from commtrace.capture.context.frames import Frame, Frames
from commtrace.capture.context.modules import ModulePaths, join_path
from commtrace.capture.context.names import LayoutText, Names, SourceLine
from commtrace.capture.context.spmd_axes import SpmdAxes
from commtrace.capture.native import extension

# Nothing says when an autograd node is freed. This many cover the layers and microbatches of a large step.
_MOST_CALLS = 1 << 14
_UNLABELLED = "not labelled"
_RUNTIME = (CompiledCalls.autograd, CompiledCalls.inductor)


class _Call(NamedTuple):
    """One call of a compiled function."""

    paths: tuple[str | None, ...]  # of its anchors
    caller: tuple[SourceLine, ...]


class CompiledCode:
    def __init__(self, names: Names, modules: ModulePaths, axes: SpmdAxes) -> None:
        self._names = names
        self._modules = modules
        self._axes = axes
        # For backward, by compilation and the autograd node's sequence number.
        self._calls: OrderedDict[tuple[str, int], _Call] = OrderedDict()

    def judge(self, stack: Stack, inner: Verdict | None) -> Verdict | None:
        """`inner` is what the frames inside the graph say, as when the backend has left DTensors in it."""
        if not CompiledCalls.is_on:
            return inner
        frames = Frames(takewhile(lambda frame: not is_users_call(frame), stack.all))
        graph = next((frame for frame in frames if frame.is_graph), None)
        if graph is None or graph.depth > len(stack.in_module):
            return inner or self._judge_runtime(stack)
        if not frames.find(CompiledCalls.dynamo, *_RUNTIME) and not is_inductor_file(graph.code.co_filename):
            return inner
        compilation, slots, find_call = self._caller_of(stack)
        if inner and (inner.refine or compilation is None):
            return inner
        cause, detail = (inner.cause, inner.detail) if inner else ("compiled", None)
        if not is_inductor_file(graph.code.co_filename):
            explain = None

            def refine(module: Any, *values: Any) -> Any:
                nonlocal explain
                explain = explain or self._explainer(*_label_in_graph(module, graph), compilation, find_call)
                return explain(*values)

            return Verdict(cause, detail, refine, [graph.slot_of("self"), *slots])
        by_line = _globals_of(graph).get(LABELS)
        if by_line is None or graph.line not in by_line:
            return inner or Verdict(cause, _UNLABELLED if by_line is None else "fused")
        label = by_line[graph.line]
        first = min(line for line, other in by_line.items() if other.redistribution == label.redistribution)
        refine = self._explainer(label, id(by_line), graph.line == first, compilation, find_call)
        return Verdict(cause, detail, refine, slots)

    def _judge_runtime(self, stack: Stack) -> Verdict | None:
        """Either a graph that has no Python frame, or the making of a compiled function's autograd node."""
        if not stack.in_library.find(*_RUNTIME):
            return None
        compilation, slots, find_call = self._caller_of(stack)
        if compilation is None:
            return Verdict("compiled", _UNLABELLED)

        def note_call(*values: Any) -> None:
            self._calls[compilation.name, torch_internals.last_node_number()] = find_call(*values)
            if len(self._calls) > _MOST_CALLS:
                self._calls.popitem(last=False)

        return Verdict("compiled", _UNLABELLED, note_call, slots)

    def _caller_of(self, stack: Stack) -> tuple[Compilation | None, list[Any], Callable[..., _Call]]:
        """The compiled frame's compilation, and a way to tell its calls apart. Backward has no such frame."""
        for frame in stack.all:
            compilation = next(filter(None, map(compilations.get, frame.code.co_names)), None)
            if compilation is not None:
                break
        else:
            return None, [], lambda: _Call((), ())
        outside = Frames(stack.all[frame.depth + 1 :])
        caller = tuple(other.source_line for other in outside if other.is_user)
        in_module = any(map(is_module_call, outside))
        anchors = compilation.anchors

        def path_of(module: Any) -> str | None:
            # A compiled function calls its modules unseen. Outside any other, each is a root.
            if module is not None and not in_module and self._modules.path_of(module) is None:
                self._modules.locate(module, None)
            return self._modules.path_of(module)

        def find_call(*values: Any) -> _Call:
            found = (anchor.find(value) for anchor, value in zip(anchors, values, strict=True))
            return _Call(tuple(map(path_of, found)), caller)

        return compilation, [frame.slot_of(anchor.variable or "") for anchor in anchors], find_call

    def _explainer(
        self,
        label: Label,
        graph_id: int,
        begins: bool,
        running: Compilation | None,
        find_call: Callable[..., _Call],
    ) -> Callable[..., Any]:
        name, index = label.origin or ("", 0)
        place = compilations[name].places[index] if name in compilations else Place((), None, "")
        in_forward = running is not None and running.name == name
        text, shape = None if label.layout is None else LayoutText(*label.layout), label.shape
        if (move := place.transition) is not None:
            axis = move.axis if isinstance(move.axis, str) else move.axis()
            text = self._axes.layout(axis, move.src, move.dst, move.dtype)
            # Each is one collective.
            shape, begins = move.shape(text.mesh_shape[0]) if text else None, True
        layout = None if text is None else self._names.layout(text)

        @functools.lru_cache(maxsize=1024)
        def refinement(call: _Call | None, in_backward: bool) -> Any:
            anchor = None if call is None or place.anchor is None else call.paths[place.anchor]
            if in_backward:
                phase = "recompute" if label.is_forward else None
            else:
                phase = None if anchor is None else "forward"
            return extension.Refinement(
                detail=self._names.text(None if label.origin else _UNLABELLED),
                phase=self._names.text(phase),
                stack=self._names.stack(place.lines + (call.caller if call else ())),
                module=self._names.text(None if anchor is None else join_path(anchor, place.path)),
                layout=layout,
                shape=shape,
                key=hash((graph_id, label.redistribution)),
                begins=begins,
            )

        def explain(*values: Any) -> Any:
            node = torch_internals.running_node_number()
            call = find_call(*values) if in_forward else self._calls.get((name, node or 0))
            return refinement(call, node is not None)

        return explain


def _globals_of(frame: Frame) -> dict[str, Any]:
    """A stack is judged on its own thread, while it stands."""
    real: Any = sys._getframe()
    while real is not None and real.f_code is not frame.code:
        real = real.f_back
    return {} if real is None else real.f_globals


def _label_in_graph(module: Any, frame: Frame) -> tuple[Label, int, bool]:
    """For a backend that runs FX's own code, where each line begins with its node's name."""
    name = linecache.getline(frame.code.co_filename, frame.line).partition("=")[0].partition(":")[0].strip()
    begun = set()
    for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
        if node.name == name:
            label = label_of(node)
            return label, id(frame.code), label.redistribution not in begun
        if is_collective(node.target):
            begun.add(label_of(node).redistribution)
    return Label(None, False, None, None, -1), 0, True
