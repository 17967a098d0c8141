"""The calls that the overhead benchmarks time, on the fake backend."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

WORLD_SIZE = 8


@contextmanager
def fake_world(size: int) -> Iterator[None]:
    """Make this process rank 0."""
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def standard_calls() -> Iterator[dict[str, Callable[[], object]]]:
    with fake_world(WORLD_SIZE):
        mesh = init_device_mesh("cpu", (WORLD_SIZE,))
        plain = torch.ones(8, 8)
        x = DTensor.from_local(torch.ones(1, 8), mesh, [Shard(0)])
        y = DTensor.from_local(torch.ones(1, 32), mesh, [Shard(0)])
        calls: dict[str, Callable[[], object]] = {
            "t + t": lambda: plain + plain,
            "DTensor add, no communication": lambda: x + x,
            "dist.all_reduce": lambda: dist.all_reduce(plain),
            "redistribute, S(0) to R": lambda: y.redistribute(mesh, [Replicate()]),
            "mm with an implicit gather": lambda: torch.mm(x, y),
        }
        if importlib.util.find_spec("spmd_types"):
            import spmd_types as spmd

            tp = mesh.get_group()
            calls["spmd_types, S(0) to R"] = lambda: spmd.redistribute(plain, tp, src=spmd.S(0), dst=spmd.R)
        yield calls
