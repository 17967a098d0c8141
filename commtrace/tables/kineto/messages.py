"""What a call moved, and with whom, in the contract's conventions rather than NCCL's."""

import math
from typing import Any, NamedTuple

from commtrace.tables.kineto.calls import Call
from commtrace.tables.kineto.events import MOST_REMEMBERED, NO_ARGUMENTS, Arguments
from commtrace.tables.kineto.groups import Groups
from commtrace.tables.kineto.names import SYMMETRIC_MEMORY, dtype_of, is_fused, symmetric_operation
from commtrace.tables.kineto.values import count_of, counts_of, item_of

_MAX_ELEMENTS = 1 << 58  # the bytes must fit too
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_IN_PLACE = ("all_reduce", "broadcast", "reduce")


class _Positions(NamedTuple):
    """Of an operator's arguments. These have stayed put since the operators were added."""

    input: int | None = None
    output: int | None = None
    peer: int | None = None
    tag: int | None = None


_POSITIONS = {
    "all_reduce": _Positions(0, 0),
    "broadcast": _Positions(0, 0, peer=2),
    "reduce": _Positions(0, 0, peer=3),
    "all_gather": _Positions(1, 0),
    "reduce_scatter": _Positions(1, 0),
    "all_to_all": _Positions(1, 0),
    "gather": _Positions(1, 0, peer=3),
    "scatter": _Positions(1, 0, peer=3),
    "send": _Positions(0, None, peer=2, tag=3),
    "recv": _Positions(None, 0, peer=2, tag=3),
}
_ANY_SOURCE = _Positions(None, 0, tag=2)
# By a word in a symmetric memory operator's name. The first that fits wins, and the rest give only an input.
_SYMMETRIC_POSITIONS = {
    "vdev": _Positions(),  # its tensors are buffers, and the sizes are on the device
    "multi_root": _Positions(0),
    "tile_reduce": _Positions(0, peer=2),
    "one_shot_reduce": _Positions(0, peer=2),
    "broadcast": _Positions(0, peer=1),
    "multimem_all_gather": _Positions(0, 2),
    "reduce_scatter_out": _Positions(0, 3),
    "reduce_scatter_offset": _Positions(0, 1),
    "all_to_all": _Positions(0, 1),
    "_get": _Positions(None, 0),
}
_OUT_SPLITS, _IN_SPLITS = 3, 4  # of alltoall_base_


class Messages:
    """Describes one rank's calls. Most repeat an earlier one, and share its arguments and its description."""

    def __init__(self, rank: int, groups: Groups) -> None:
        self._rank, self._groups = rank, groups
        self._known: dict[tuple, dict[str, Any]] = {}

    def describe(self, call: Call) -> dict[str, Any]:
        """Columns of the collectives table. `group` is still a `GroupKey`."""
        if len(call.fallbacks) == 1 and call.fallbacks[0].op == call.op:
            return self.describe(call.fallbacks[0]) | {"operator": call.span.name}
        spans = (call.operator, call.record, call.backend[0] if call.backend else None)
        arguments = [span.arguments if span else NO_ARGUMENTS for span in spans]
        name = call.operator.name if call.operator else None
        key = (call.op, name, *map(id, arguments))
        if key not in self._known:
            if len(self._known) == MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = self._describe(call.op, name, *arguments)
        return self._known[key]

    def _describe(
        self, op: str, name: str | None, operator: Arguments, record: Arguments, backend: Arguments
    ) -> dict[str, Any]:
        if name and name.startswith(SYMMETRIC_MEMORY):
            return self._describe_symmetric(op, name, operator, record)
        at = _ANY_SOURCE if name == "c10d::recv_any_source_" else _POSITIONS.get(op, _Positions())
        group, members, size = self._groups.of(record)
        peer = (
            None if at is _ANY_SOURCE else _peer(op, record, item_of(operator.input_values, at.peer), members)
        )
        is_root = None if peer is None else peer == self._rank

        inputs, outputs = (_sizes(item_of(operator.input_shapes, i)) for i in (at.input, at.output))
        supplied = _first(count_of(record.in_numel), _total(inputs))
        received = _first(count_of(record.out_numel), _total(outputs))
        if supplied is None and op != "reduce_scatter":  # Gloo's span would show only a piece of that
            supplied = _total(_sizes(backend.input_shapes))
        supplied, received = _conventional(op, supplied, received, size, is_root)

        types = [
            record.dtype,
            *(item_of(operator.input_types, i) for i in at[:2]),
            item_of(backend.input_types, 0),
        ]
        dtype, width = (
            next(filter(None, map(dtype_of, types)), (None, None)) if op != "barrier" else (None, None)
        )
        columns = {
            "group": group,
            "op": op,
            "operator": name or (record.collective if op == "custom" else None),
            "dtype": dtype,
            "peer": peer,
            "tag": count_of(item_of(operator.input_values, at.tag), below=1 << 31),
            "is_async": _is_async(name, operator, record),
        }
        for side, total, listed, tensors, position in (
            ("in", supplied, record.in_splits, inputs, _IN_SPLITS),
            ("out", received, record.out_splits, outputs, _OUT_SPLITS),
        ):
            total = count_of(total, below=_MAX_ELEMENTS)
            columns |= _amounts(side, total, width)
            splits = counts_of(listed)
            if name == "c10d::alltoall_":
                splits = splits or tensors
            elif name == "c10d::alltoall_base_" and splits is None:
                splits = counts_of(item_of(operator.input_values, position))
            if splits == [] and op == "all_to_all" and size:
                splits = [1] * size
            columns[f"{side}_splits"] = _in_elements(splits, total, size)
        return columns

    def _describe_symmetric(
        self, op: str, name: str, operator: Arguments, record: Arguments
    ) -> dict[str, Any]:
        """A profile holds no string argument, so only a fallback's `record` can name the group."""
        at = next((at for word, at in _SYMMETRIC_POSITIONS.items() if word in name), _Positions(0))
        group, members, size = self._groups.of(record)
        shapes = operator.input_shapes
        supplied, received = (_total(_sizes(item_of(shapes, position))) for position in at[:2])
        dtype, width = dtype_of(item_of(operator.input_types, 0)) or (None, None)
        if is_fused(name) and op == "reduce_scatter":  # it sends the product
            left, right = (counts_of(item_of(shapes, position)) for position in range(2))
            supplied = math.prod(left[:-1]) * right[-1] if left and right else None
            dtype, width = (None, None) if "scaled" in name else (dtype, width)
        if op == "reduce_scatter" and received is None and supplied is not None and size:
            received = supplied // size
        if op == "custom":
            supplied, received = (supplied, 0) if symmetric_operation(name) == "put" else (0, received)
        supplied, received = _conventional(op, supplied, received, size, None)
        return {
            "group": group,
            "op": op,
            "operator": name,
            "dtype": dtype,
            "peer": _peer(op, NO_ARGUMENTS, item_of(operator.input_values, at.peer), members),
            # The others run in the caller's stream, and hold up whatever follows in it.
            "is_async": is_fused(name) or "low_contention" in name,
            **_amounts("in", count_of(supplied, below=_MAX_ELEMENTS), width),
            **_amounts("out", count_of(received, below=_MAX_ELEMENTS), width),
        }


def _amounts(side: str, elements: int | None, width: int | None) -> dict[str, int | None]:
    return {
        f"{side}_numel": elements,
        f"{side}_bytes": elements if not elements else width and elements * width,
    }


def _peer(op: str, record: Arguments, argument: Any, members: tuple[int, ...] | None) -> int | None:
    """Operators, and NCCL's `Rank`, give the root or the other end as a rank within the group."""
    if op not in ("send", "recv", *_ROOTED):
        return None
    index = _first(count_of(argument), count_of(record.rank))
    if members is not None and index is not None:
        return members[index] if index < len(members) else None
    return count_of({"send": record.destination, "recv": record.source}.get(op), below=1 << 31)


def _conventional(
    op: str, supplied: int | None, received: int | None, size: int | None, is_root: bool | None
) -> tuple[int | None, int | None]:
    """NCCL counts a send's and a receive's buffer twice, and gives every member the root's numbers."""

    def whole(known: int | None, piece: int | None) -> int | None:
        return piece * size if known is None and piece is not None and size else known

    if op == "barrier":
        return 0, 0
    if op == "send":
        return supplied, 0
    if op == "recv":
        return 0, _first(received, supplied)
    if op in _IN_PLACE:
        return supplied, supplied
    if op == "all_gather":
        return supplied, whole(received, supplied)
    if op == "reduce_scatter":
        return whole(supplied, received), received
    if op == "gather":
        return supplied, None if is_root is None else whole(received, supplied) if is_root else 0
    if op == "scatter":
        return None if is_root is None else whole(supplied, received) if is_root else 0, received
    return supplied, received


def _in_elements(splits: list[int] | None, total: int | None, size: int | None) -> list[int] | None:
    """Splits count rows or elements, depending on the operator. Either way they add up to the total."""
    if not splits or total is None or size not in (None, len(splits)):
        return None
    if not any(splits):
        return None if total else splits
    row, rest = divmod(total, sum(splits))
    return None if rest else [split * row for split in splits]


def _is_async(name: str | None, operator: Arguments, record: Arguments) -> bool | None:
    if name == "c10d::monitored_barrier_":
        return False
    values = operator.input_values if isinstance(operator.input_values, list) else []
    if flags := [value == "True" for value in values if value in ("True", "False")]:
        return flags[0]
    return record.is_async if isinstance(record.is_async, bool) else None


def _sizes(shapes: Any) -> list[int] | None:
    """The elements of a tensor, or of each in a list. `[]` is a scalar, but also a list left unrecorded."""
    if not isinstance(shapes, list) or not shapes:
        return None
    dimensions = [counts_of(shape) for shape in (shapes if isinstance(shapes[0], list) else [shapes])]
    return None if None in dimensions else [math.prod(shape or ()) for shape in dimensions]


def _total(sizes: list[int] | None) -> int | None:
    return None if sizes is None else sum(sizes)


def _first(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)
