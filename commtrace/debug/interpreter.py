"""Runs an FX graph node by node, keeping chosen values and each node's communication."""

import difflib
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Interpreter, Node

from commtrace.capture.observer import CollectiveTag
from commtrace.debug import internals
from commtrace.debug.arguments import bind
from commtrace.debug.tags import TagCollector
from commtrace.errors import CommtraceError

Program = GraphModule | ExportedProgram
NodeName = str | Node


class UnknownNodeError(CommtraceError, ValueError):
    """The graph has no node of this name."""


def as_graph_module(program: Program) -> GraphModule:
    module = program.module() if isinstance(program, ExportedProgram) else program
    if not isinstance(getattr(module, "graph", None), Graph):
        raise CommtraceError(
            f"a {type(program).__name__} is not a graph; use symbolic_trace, make_fx or torch.export"
        )
    return module


def checked_name(graph: Graph, node: NodeName) -> str:
    name, names = str(node), [each.name for each in graph.nodes]
    if name in names:
        return name
    near = difflib.get_close_matches(name, names)
    if near:
        hint = f"did you mean {' or '.join(map(repr, near))}?"
    else:
        hint = f"its nodes are {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}"
    raise UnknownNodeError(f"the graph has no node {name!r}; {hint}")


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return internals.copy_dtensor(tensor) if isinstance(tensor, DTensor) else tensor.detach().clone()


def detached_copy(value: Any) -> Any:
    if isinstance(value, torch.Size):  # which mapping would turn into a plain tuple
        return value
    with internals.tensors_unobserved():
        return internals.tree_map_only(torch.Tensor, _copy_tensor, value)


class DebugInterpreter(Interpreter):
    """After `run`, `captured` holds copies of the values of `capture_nodes`, by name.

    `collectives` holds the tags of each node that communicated. A run that reaches `stop_at_node` sets
    `stopped` and `stop_output`, and returns that node's output.
    """

    def __init__(
        self,
        gm: Program,
        capture_nodes: Iterable[NodeName] | NodeName | None = None,
        stop_at_node: NodeName | None = None,
        garbage_collect_values: bool = True,
    ) -> None:
        super().__init__(as_graph_module(gm), garbage_collect_values=garbage_collect_values)
        if isinstance(capture_nodes, (str, Node)):
            capture_nodes = [capture_nodes]
        self._capture_nodes = {checked_name(self.graph, node) for node in capture_nodes or ()}
        self._stop_at_node = None if stop_at_node is None else checked_name(self.graph, stop_at_node)
        self._reset()

    def _reset(self) -> None:
        self.env = {}
        self.captured: dict[str, Any] = {}
        self.collectives: dict[str, list[CollectiveTag]] = {}
        self.stopped = False
        self.stop_output: Any = None

    @internals.outside_graphs
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph with the arguments that its module takes."""
        self._reset()
        inputs = bind(self.graph, args, kwargs)
        try:
            with closing(TagCollector()) as collector:
                return self._run_nodes(inputs, collector)
        finally:
            if self.garbage_collect_values:
                self.env = {}

    def _run_nodes(self, inputs: dict[Node, Any], collector: TagCollector) -> Any:
        for node in self.graph.nodes:
            value = self.env[node] = inputs.pop(node) if node in inputs else self._evaluate(node, collector)
            if node.op == "output":
                value = self.graph.process_outputs(value)
            if node.name in self._capture_nodes or node.name == self._stop_at_node:
                self._wait_for(node, value)
            if node.name in self._capture_nodes:
                self.captured[node.name] = detached_copy(value)
            if node.name == self._stop_at_node:
                self.stopped, self.stop_output = True, value
            if self.stopped or node.op == "output":
                return value
            if self.garbage_collect_values:
                for used in self.user_to_last_uses.get(node, ()):
                    del self.env[used]
                if not node.users:
                    del self.env[node]
        return None

    def _evaluate(self, node: Node, collector: TagCollector) -> Any:
        with collector.span() as tags:
            try:
                return self.run_node(node)
            except Exception as error:
                if hasattr(error, "add_note"):  # from Python 3.11
                    error.add_note(f"while running the node {node.format_node()}")
                raise
            finally:
                if tags:
                    self.collectives[node.name] = tags

    def _wait_for(self, node: Node, value: Any) -> None:
        """A collective's output is garbage until the wait, which is a later node."""
        # A send or a receive may need one that this rank has yet to post.
        if any(tag.op not in ("send", "recv") for tag in self.collectives.get(node.name, ())):
            with internals.tensors_unobserved():
                for leaf in internals.tree_leaves(value):
                    internals.wait_for(leaf)


def run_interpreter_to_node(gm: Program, target_node: NodeName, *args: Any, **kwargs: Any) -> Any:
    """Run the graph as far as `target_node`, and return that node's output."""
    return DebugInterpreter(gm, stop_at_node=target_node).run(*args, **kwargs)


def run_interpreter_with_captures(
    gm: Program, capture_nodes: Iterable[NodeName], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Run the whole graph, and return copies of the values of `capture_nodes`, by name."""
    interpreter = DebugInterpreter(gm, capture_nodes)
    interpreter.run(*args, **kwargs)
    return interpreter.captured
