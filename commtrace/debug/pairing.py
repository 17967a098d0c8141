"""Finds, for the nodes of one graph, the nodes of another that should hold the same values.

Names are weak evidence, since tracing one more `add` renumbers all the later ones. So the two sequences of
operations are aligned, as a diff aligns lines.
"""

from collections.abc import Hashable, Iterator
from itertools import pairwise

import numpy as np
from torch.fx import Graph, Node


def _operation(node: Node) -> str:
    """The same for `x + y`, `x.add(y)` and `aten.add.Tensor`."""
    if node.op == "placeholder":
        return node.op
    if isinstance(node.target, str):
        return node.target
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _traits(node: Node) -> tuple[Hashable, ...]:
    """The operation, which must be equal, and then what decides between several that are."""
    users, inputs = tuple(map(_operation, node.users)), tuple(map(_operation, node.all_input_nodes))
    return _operation(node), users, inputs, node.name


_TRAIT_WEIGHTS = np.array([8, 2, 2, 1])


def _aligned(ours: list[Node], theirs: list[Node]) -> Iterator[tuple[int, int]]:
    """The heaviest common subsequence, as positions, last first."""
    codes: dict[Hashable, int] = {}
    our_traits, their_traits = (
        np.array([[codes.setdefault(trait, len(codes)) for trait in _traits(node)] for node in nodes])
        for nodes in (ours, theirs)
    )
    best = np.zeros((len(ours) + 1, len(theirs) + 1), dtype=np.int32)
    for row, traits in enumerate(our_traits):
        equal = their_traits == traits
        gain = equal[:, 0] * (equal @ _TRAIT_WEIGHTS)
        best[row + 1, 1:] = np.maximum.accumulate(np.maximum(best[row, 1:], best[row, :-1] + gain))
    row, column = len(ours), len(theirs)
    while row and column:
        if best[row, column] == best[row - 1, column]:
            row -= 1
        elif best[row, column] == best[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            yield row, column


def _split(graph: Graph) -> tuple[list[Node], list[Node]]:
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    # What `empty` and its relatives return is arbitrary.
    body = [n for n in graph.nodes if n.op not in ("placeholder", "output") and "empty" not in _operation(n)]
    return inputs, body


def pair_nodes(candidate: Graph, reference: Graph) -> dict[str, str]:
    """Reference names by candidate name. Outputs are left to the caller."""
    (our_inputs, ours), (their_inputs, theirs) = _split(candidate), _split(reference)
    if len(our_inputs) == len(their_inputs):
        pairs = {our.name: their.name for our, their in zip(our_inputs, their_inputs, strict=True)}
    else:
        pairs = {name: name for name in {*map(str, our_inputs)} & {*map(str, their_inputs)}}
    matches = [*_aligned(ours, theirs)] if ours and theirs else []
    pairs |= {ours[row].name: theirs[column].name for row, column in matches}
    # Where one stretch of operations replaces another, their last nodes should agree.
    for (row, column), (earlier_row, earlier_column) in pairwise(
        [(len(ours), len(theirs)), *matches, (-1, -1)]
    ):
        our_rest = [node for node in ours[earlier_row + 1 : row] if node.op != "get_attr"]
        their_rest = [node for node in theirs[earlier_column + 1 : column] if node.op != "get_attr"]
        if our_rest and their_rest:
            pairs[our_rest[-1].name] = their_rest[-1].name
    return pairs


def same_structure(one: Graph, other: Graph) -> bool:
    return [*map(_wiring, one.nodes)] == [*map(_wiring, other.nodes)]


def _wiring(node: Node) -> tuple[str, ...]:
    return node.name, _operation(node), *map(str, node.all_input_nodes)
