"""Placements as text that reads the same on every torch version."""

from collections.abc import Iterable
from typing import Any

# Every attribute that can change a placement's text. The native cache of layouts is keyed on them.
TEXT_ATTRIBUTES = ("dim", "split_factor", "reduce_op", "norm_type")


def format_placement(placement: Any) -> str:
    # By name, because the private classes move between modules from one release to the next.
    kind = type(placement).__name__.lstrip("_")
    if kind == "StridedShard":
        return f"SS({placement.dim}, {placement.split_factor})"
    if kind == "MaskPartial":
        return "MaskP"
    if kind == "NormPartial":
        return f"NormP({float(placement.norm_type):g})"
    if kind == "Shard":
        return f"S({placement.dim})"
    if kind == "Replicate":
        return "R"
    if kind == "Partial":
        return "P" if placement.reduce_op == "sum" else f"P({placement.reduce_op})"
    return f"{kind}({placement.dim})" if hasattr(placement, "dim") else kind


def format_placements(placements: Iterable[Any]) -> str:
    return f"[{', '.join(map(format_placement, placements))}]"


def format_spmd_type(spmd_type: Any, dimensions: int) -> str:
    """As the placements of a mesh of one dimension. DTensor counts a tensor's dimensions from the front."""
    dim = getattr(spmd_type, "dim", None)
    return f"[{spmd_type.name}]" if dim is None else f"[S({dim + dimensions if dim < 0 else dim})]"
