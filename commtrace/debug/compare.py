"""Finds the first node at which a sharded or transformed graph departs from its reference."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.fx import Node

from commtrace.capture.observer import CollectiveTag
from commtrace.debug import internals
from commtrace.debug.agreement import Agreement, ValueComparer, looks_like_shard
from commtrace.debug.formatting import format_tag
from commtrace.debug.interpreter import (
    DebugInterpreter,
    Program,
    as_graph_module,
    checked_name,
    detached_copy,
)
from commtrace.debug.pairing import pair_nodes, same_structure
from commtrace.errors import CommtraceError

Inputs = Sequence[Any] | Mapping[str, Any] | torch.Tensor

_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")
_COLLECTIVES_PRINTED = 5


@dataclass(frozen=True)
class Comparison:
    """`node` is the candidate's first diverging node, or None if the graphs agree."""

    errors: dict[str, float | None] = field(repr=False)
    node: str | None = None
    reference_node: str | None = None
    error: float | None = None
    placements: str | None = None
    collectives: dict[str, list[CollectiveTag]] = field(default_factory=dict)
    _explanation: str = field(default="", repr=False)
    _sample: np.ndarray | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        if self.node is None:
            return f"the graphs agree ({len(self.errors)} nodes compared)"
        lines = [f"{self.node} diverges from the reference's {self.reference_node}: {self._explanation}"]
        if self.placements is not None:
            lines.append(f"  placements: {self.placements}")
        tags = [f"    {name}: {format_tag(tag)}" for name, own in self.collectives.items() for tag in own]
        lines.append(f"  collectives up to it: {len(tags) or 'none'}")
        if len(tags) > _COLLECTIVES_PRINTED:
            lines.append("    ...")
        return "\n".join(lines + tags[-_COLLECTIVES_PRINTED:])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the node's values against the reference's, and every node's error, as .png, .svg or .pdf."""
        from commtrace.debug.plot import plot_comparison

        plot_comparison(self.errors, self.node, self._sample, path)


def _run(program: Program, inputs: Inputs) -> DebugInterpreter:
    module = as_graph_module(program)
    interpreter = DebugInterpreter(module, module.graph.nodes)
    inputs = detached_copy(inputs)  # a graph may write to its inputs
    # Both graphs draw the same random numbers, and the caller's stream is left where it was.
    accelerators = [torch.accelerator.current_device_index()] if torch.accelerator.is_available() else []
    with torch.random.fork_rng(accelerators):
        if isinstance(inputs, Mapping):
            interpreter.run(**inputs)
        else:
            interpreter.run(*([inputs] if isinstance(inputs, torch.Tensor) else inputs))
    return interpreter


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in internals.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _outputs(run: DebugInterpreter) -> list[tuple[Node, torch.Tensor]]:
    """Each number or tensor that the graph returned, with the node that made it."""
    output = run.graph.output_node()
    values, sources = internals.tree_leaves(run.captured[output.name]), internals.tree_leaves(output.args)
    if len(values) != len(sources):  # a node's whole tuple is returned
        sources = [output] * len(values)
    return [
        (source if isinstance(source, Node) else output, torch.as_tensor(value))
        for source, value in zip(sources, values, strict=True)
        if isinstance(value, (torch.Tensor, int, float))
    ]


def _default_mesh(
    ours: DebugInterpreter, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]
) -> DeviceMesh | None:
    """None unless the candidate shows that it is distributed, since a lone rank must not wait for others."""
    tensors = _tensors(ours.captured)
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            return tensor.device_mesh
    if not tensors or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if ours.collectives or any(looks_like_shard(*pair) for pair in pairs):
        return DeviceMesh.from_group(dist.group.WORLD, tensors[-1].device.type)  # type: ignore[arg-type]
    return None


def _worst(found: Iterable[Agreement]) -> Agreement:
    return max(found, key=lambda each: (not each.close, not each.unreduced, each.error is None, each.error))


def _suspects(ours: DebugInterpreter, found: dict[str, Agreement], wrong_outputs: list[Node]) -> set[str]:
    """The differing nodes that reach a wrong output with no agreeing node in between.

    Any other difference was undone later, or is between nodes that were never meant to be equal.
    """
    suspects, seen = set(), set()
    pending = [(node, False) for node in wrong_outputs]
    while pending:
        node, reduced_later = state = pending.pop()
        agreement = found.get(node.name)
        if state in seen or (agreement and (agreement.close or (agreement.unreduced and reduced_later))):
            continue
        seen.add(state)
        if agreement is not None:
            suspects.add(node.name)
        reduces = any(tag.op in _REDUCTIONS for tag in ours.collectives.get(node.name, ()))
        pending += [(source, reduces or (reduced_later and not agreement)) for source in node.all_input_nodes]
    return suspects


def _explain(agreement: Agreement) -> str:
    if agreement.error is None:
        return f"its shape is {agreement.shapes[1]}, not {agreement.shapes[0]}"
    text = f"largest error {agreement.error:.3g}"
    if agreement.unreduced:
        return f"{text}. It is right only once reduced over ranks, so an all-reduce is missing after it"
    return text


def compare_graphs(
    reference: Program,
    candidate: Program,
    reference_inputs: Inputs,
    candidate_inputs: Inputs | None = None,
    *,
    rtol: float | None = None,
    atol: float = 1e-5,
    mesh: DeviceMesh | None = None,
    pairs: Mapping[str, str | None] | None = None,
) -> Comparison:
    """Run both graphs, and name the candidate's first node whose values diverge.

    If the candidate is distributed, every rank must call this. `mesh` says over which ranks its plain
    tensors are spread. `pairs` overrides which reference node, if any, a candidate node is compared with.
    """
    reference, candidate = as_graph_module(reference), as_graph_module(candidate)
    partners: dict[str, str | None] = {**pair_nodes(candidate.graph, reference.graph)}
    for name, partner in (pairs or {}).items():
        partners[checked_name(candidate.graph, name)] = partner and checked_name(reference.graph, partner)
    theirs = _run(reference, reference_inputs)
    ours = _run(candidate, reference_inputs if candidate_inputs is None else candidate_inputs)
    our_outputs, their_outputs = _outputs(ours), _outputs(theirs)
    if len(our_outputs) != len(their_outputs):
        raise CommtraceError(
            f"the candidate returns {len(our_outputs)} values and the reference {len(their_outputs)}; "
            "make them return the same ones"
        )

    values = {}
    for node in candidate.graph.nodes:
        if partner := partners.get(node.name):
            our_tensors, their_tensors = (
                _tensors(ours.captured[node.name]),
                _tensors(theirs.captured[partner]),
            )
            if our_tensors and len(our_tensors) == len(their_tensors):
                values[node.name] = [*zip(our_tensors, their_tensors, strict=True)]
    comparer = ValueComparer(
        mesh or _default_mesh(ours, (pair for own in values.values() for pair in own)), rtol, atol
    )
    found = {name: _worst(comparer.compare(*pair) for pair in own) for name, own in values.items()}

    wrong_outputs = []
    for (node, ours_value), (partner_node, their_value) in zip(our_outputs, their_outputs, strict=True):
        agreement = comparer.compare(ours_value, their_value)
        if node not in wrong_outputs and (node.name not in found or not agreement.close):
            found[node.name], partners[node.name] = agreement, partner_node.name
        if not agreement.close:
            wrong_outputs.append(node)
    suspects = _suspects(ours, found, wrong_outputs)
    if same_structure(candidate.graph, reference.graph):
        # No pair is in doubt, so a difference counts even if it is undone, unless the layout was a guess.
        suspects |= {name for name, each in found.items() if not each.close and not each.inferred}
    order = [node.name for node in candidate.graph.nodes]
    errors = {name: found[name].error for name in order if name in found}
    first = next((name for name in order if name in suspects), None)
    if first is None:
        return Comparison(errors)
    earlier = order[: order.index(first) + 1]
    collectives = {name: ours.collectives[name] for name in earlier if name in ours.collectives}
    worst = found[first]
    return Comparison(
        errors,
        first,
        partners[first],
        worst.error,
        worst.placements,
        collectives,
        _explain(worst),
        worst.sample,
    )
