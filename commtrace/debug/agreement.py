"""Whether a tensor that may be spread over ranks agrees with a whole one. Every rank gets the same answer."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from commtrace.capture.context.placements import format_placements

_RTOL_BY_ITEM_SIZE = {1: 0.25, 2: 3e-2, 4: 1e-4, 8: 1e-7}
_PLOTTED_ELEMENTS = 2000

Layout = tuple[Placement, ...]


@dataclass(frozen=True)
class Agreement:
    close: bool
    error: float | None  # the largest absolute difference; None if the shapes differ
    shapes: tuple[list[int], list[int]]  # the reference's, and the candidate's
    placements: str | None = None
    inferred: bool = False  # the placements were worked out from a plain tensor's shape and values
    unreduced: bool = False  # a plain tensor that is close only once it is summed over ranks
    sample: np.ndarray | None = None  # some of the reference's elements, above the same ones of the candidate


def _largest_on_any_rank(values: list[float], mesh: DeviceMesh | None) -> list[float]:
    if mesh is None:
        return values
    shared = torch.tensor(values, dtype=torch.float64, device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return shared.tolist()


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to_dense().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()


def _local_shape(whole: torch.Size, layout: Layout, mesh: DeviceMesh) -> torch.Size:
    shape = list(whole)
    for mesh_dim, placement in enumerate(layout):
        if isinstance(placement, Shard):
            size = shape[placement.dim]
            chunk = math.ceil(size / mesh.size(mesh_dim))
            shape[placement.dim] = max(0, min(chunk, size - chunk * mesh.get_local_rank(mesh_dim)))
    return torch.Size(shape)


def looks_like_shard(local: torch.Tensor, whole: torch.Tensor) -> bool:
    if local.ndim != whole.ndim or local.shape == whole.shape:
        return False
    return all(part <= size for part, size in zip(local.shape, whole.shape, strict=True))


def _possible_layouts(local: torch.Tensor, whole: torch.Tensor, mesh: DeviceMesh) -> list[Layout]:
    """The placements that would give every rank its shape, those with no partial value first."""
    choices: list[Placement] = [Replicate(), *map(Shard, range(whole.ndim))]
    if local.is_floating_point():
        choices += [Partial(), Partial("avg")]
    layouts = sorted(itertools.product(choices, repeat=mesh.ndim), key=_partial_count)
    misfits = [float(_local_shape(whole.shape, layout, mesh) != local.shape) for layout in layouts]
    misfits = _largest_on_any_rank(misfits, mesh)
    return [layout for layout, misfit in zip(layouts, misfits, strict=True) if not misfit]


def _partial_count(layout: Layout) -> int:
    return sum(placement.is_partial() for placement in layout)


def _assemble(local: torch.Tensor, whole: torch.Tensor, layout: Layout, mesh: DeviceMesh) -> torch.Tensor:
    # Averages go as sums, which every backend has.
    for mesh_dim, placement in enumerate(layout):
        if placement == Partial("avg"):
            local = local / mesh.size(mesh_dim)
    sums = [Partial() if placement.is_partial() else placement for placement in layout]
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, sums, shape=whole.shape, stride=stride).full_tensor()


@dataclass(frozen=True)
class ValueComparer:
    """`mesh` holds the ranks over which plain tensors may be spread; with None, each stands alone."""

    mesh: DeviceMesh | None
    rtol: float | None
    atol: float

    def compare(self, candidate: torch.Tensor, reference: torch.Tensor) -> Agreement:
        if isinstance(reference, DTensor):
            reference = reference.full_tensor()
        if isinstance(candidate, DTensor):
            found = self._compare_whole(candidate.full_tensor(), reference, candidate.device_mesh)
            return replace(found, placements=format_placements(candidate.placements))
        if self.mesh is None:
            return self._compare_whole(candidate, reference, None)
        misses: list[Agreement] = []
        for layout in _possible_layouts(candidate, reference, self.mesh):
            found = self._compare_whole(
                _assemble(candidate, reference, layout, self.mesh), reference, self.mesh
            )
            found = replace(found, placements=format_placements(layout), inferred=True)
            if found.close and _partial_count(layout):
                # What the next node sees is the summand, so that is the error worth showing.
                return replace(misses[0], placements=found.placements, unreduced=True)
            if found.close:
                return found
            misses.append(found)
        shapes = ([*reference.shape], [*candidate.shape])
        return misses[0] if misses else Agreement(False, None, shapes, inferred=True)

    def _compare_whole(
        self, candidate: torch.Tensor, reference: torch.Tensor, mesh: DeviceMesh | None
    ) -> Agreement:
        shapes = ([*reference.shape], [*candidate.shape])
        if candidate.shape != reference.shape or candidate.is_complex() != reference.is_complex():
            return Agreement(False, None, shapes)
        if not reference.numel():
            return Agreement(True, 0.0, shapes)
        ours, theirs = _numbers(candidate), _numbers(reference)
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        errors = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        # Rounding in a sum scales with its terms, not with a result that happens to be near zero.
        sizes = theirs.abs().nan_to_num(0, 0)
        allowed = self.atol + self._rtol(candidate, reference) * (sizes + sizes.median())
        error, too_far = _largest_on_any_rank([errors.max().item(), float((errors > allowed).any())], mesh)
        picked = torch.arange(0, len(ours), math.ceil(len(ours) / _PLOTTED_ELEMENTS))
        picked = torch.cat([picked, errors.argmax()[None]])
        return Agreement(
            not too_far, error, shapes, sample=torch.stack([theirs[picked], ours[picked]]).numpy()
        )

    def _rtol(self, *tensors: torch.Tensor) -> float:
        if self.rtol is not None:
            return self.rtol
        dtypes = [tensor.dtype.to_real() for tensor in tensors]
        return max(
            (_RTOL_BY_ITEM_SIZE[dtype.itemsize] for dtype in dtypes if dtype.is_floating_point), default=0
        )
