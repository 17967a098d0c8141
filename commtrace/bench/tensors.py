"""A case's input, and the check of its result. Neither relies on DTensor's own splitting or gathering."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from commtrace.bench.cases import ITEM_BYTES, Case, Layout, Shape, sharded_dim


def placements(layout: Layout) -> tuple[Placement, ...]:
    return tuple(
        Shard(dim) if (dim := sharded_dim(text)) is not None else Partial() if text == "P" else Replicate()
        for text in layout
    )


def make_input(case: Case, mesh: DeviceMesh, device: torch.device) -> DTensor:
    full = (
        torch.empty(case.shape, device=device)
        if device.type == "meta"
        else _full_tensor(case.shape, case.dtype, device)
    )
    local = _shard(full, case.src, mesh)
    for mesh_dim, placement in enumerate(case.src):
        if placement == "P" and not local.is_meta:
            # Whole terms that add up to the value, so that the sum is exact in any order and any dtype.
            local = (local.int() + mesh.get_local_rank(mesh_dim)) // mesh.size(mesh_dim)
    local = local.to(getattr(torch, case.dtype), copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(local, mesh, placements(case.src), shape=full.shape, stride=full.stride())


def has_right_form(case: Case, result: DTensor, mesh: DeviceMesh) -> bool:
    local = result.to_local()
    return (
        result.shape == case.shape
        and result.placements == placements(case.dst)
        and local.dtype == getattr(torch, case.dtype)
        and local.shape == _shard(_full_tensor(case.shape, case.dtype, local.device), case.dst, mesh).shape
    )


def has_right_values(case: Case, result: DTensor, mesh: DeviceMesh) -> bool:
    """Compare with this rank's part of the full tensor. Every rank's result must have the right form."""
    local = result.to_local()
    expected = _shard(_full_tensor(case.shape, case.dtype, local.device), case.dst, mesh)
    values = local.to(torch.float32 if ITEM_BYTES[case.dtype] <= 4 else torch.float64, copy=True).contiguous()
    for mesh_dim, placement in enumerate(case.dst):
        if placement == "P":
            dist.all_reduce(values, group=mesh.get_group(mesh_dim))
    # torch may make new terms of a sum by dividing, which rounds. Everything else is exact.
    rounds = "P" in case.dst and local.is_floating_point()
    tolerance = 2 * torch.finfo(local.dtype).eps if rounds else 0
    return torch.allclose(values, expected.to(values.dtype), rtol=tolerance, atol=0)


@functools.lru_cache(maxsize=1)
def _full_tensor(shape: Shape, dtype: str, device: torch.device) -> torch.Tensor:
    """Random whole numbers that the dtype holds exactly, alike on all ranks. Zero would pass for padding."""
    low, high = (0, 1) if dtype == "bool" else (1, 8 if dtype.startswith("float8") else 100)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high + 1, shape, generator=generator, dtype=torch.uint8).to(device)


def _shard(tensor: torch.Tensor, layout: Layout, mesh: DeviceMesh) -> torch.Tensor:
    """As torch.chunk splits: the first shards are full, and the last may be short or empty."""
    for mesh_dim, placement in enumerate(layout):
        if (dim := sharded_dim(placement)) is not None:
            length = tensor.shape[dim]
            chunk = -(-length // mesh.size(mesh_dim))
            start = min(chunk * mesh.get_local_rank(mesh_dim), length)
            tensor = tensor.narrow(dim, start, min(chunk, length - start))
    return tensor
