"""Notes the transitions of spmd_types that Dynamo inlines, since those never run as functions."""

import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import fx

from commtrace.capture.compat.manifest import CompiledSpmdTypes
from commtrace.capture.context.placements import format_spmd_type

# The key in a node's `meta`, from when Dynamo makes the node until its graph is complete.
TRANSITION = "commtrace_transition"


class Transition(NamedTuple):
    axis: str | weakref.ref[Any]  # a name in the current mesh, or a group
    src: str
    dst: str
    dtype: torch.dtype
    sizes: tuple[int, ...] | None  # of this rank's input; None if they do not give the whole shape
    sharded_dim: int | None

    def shape(self, ranks: int) -> tuple[int, ...] | None:
        if self.sizes is None:
            return None
        return tuple(size * ranks if dim == self.sharded_dim else size for dim, size in enumerate(self.sizes))


def note_transition(translator: Any) -> Iterator[None]:
    """Follows the inlining of one. An outer transition ends later, and so overwrites the inner's notes."""
    arguments = dict(translator.symbolic_locals)
    graph = translator.output.graph
    last = next(iter(reversed(graph.nodes)), None)
    yield
    transition = _read(arguments, translator.output.side_effects)
    for node in reversed(graph.nodes):
        if node is last:
            break
        for made in (node, *_forward_nodes(node, translator.output.nn_modules)):
            made.meta[TRANSITION] = transition


def _forward_nodes(node: fx.Node, subgraphs: dict[str, fx.GraphModule]) -> Iterator[fx.Node]:
    """Of an autograd function. Its backward is another subgraph, with transitions of its own."""
    if getattr(node.target, "__name__", None) == "autograd_function_apply":
        forward: Any = node.args[0]
        yield from subgraphs[forward.target].graph.nodes


def _read(arguments: dict[str, Any], side_effects: Any) -> Transition | None:
    def type_of(variable: Any) -> Any:
        # An S(0) that the compiled code makes itself has its field only in Dynamo's records.
        if variable.is_realized() and side_effects.has_pending_mutation_of_attr(variable.unwrap(), "dim"):
            return SimpleNamespace(dim=_value_of(side_effects.load_attr(variable.unwrap(), "dim")))
        return _value_of(variable)

    try:
        x = arguments["x"].as_proxy().node.meta["example_value"]
        src, dst = type_of(arguments["src"]), type_of(arguments["dst"])
        axis, dtype = _value_of(arguments["axis"]), _value_of(arguments["op_dtype"])
        splits = [_value_of(value) for name, value in arguments.items() if name.endswith("split_sizes")]
    except NotImplementedError:
        return None  # one of them is symbolic
    with torch._C.DisableTorchFunction():
        sizes, dtype = tuple(x.shape), dtype or x.dtype
    sharded_dim = src.dim % len(sizes) if hasattr(src, "dim") else None
    is_uneven = sharded_dim is not None and any(split is not None for split in splits)
    return Transition(
        axis if isinstance(axis, str) else weakref.ref(CompiledSpmdTypes.group_of_axis.get()(axis)),
        format_spmd_type(src, len(sizes)),
        format_spmd_type(dst, len(sizes)),
        dtype,
        # Reading a symbolic size would make the compiler specialise on it.
        None if is_uneven or any(type(size) is not int for size in sizes) else sizes,
        sharded_dim,
    )


def _value_of(variable: Any) -> Any:
    """It leaves a lazy variable lazy, since using one adds a guard to the compiled code."""
    if not variable.is_realized():
        return variable.peek_value()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if not hasattr(variable, "value"):
        raise NotImplementedError
    return variable.value
