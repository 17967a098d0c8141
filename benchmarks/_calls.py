"""The five calls that the overhead benchmarks time, on the fake backend with 8 ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

WORLD_SIZE = 8


@contextmanager
def standard_calls() -> Iterator[dict[str, Callable[[], object]]]:
    """Make this process rank 0 of a fake world, and give the calls by name."""
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=WORLD_SIZE, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (WORLD_SIZE,))
        plain = torch.ones(8, 8)
        x = DTensor.from_local(torch.ones(1, 8), mesh, [Shard(0)])
        y = DTensor.from_local(torch.ones(1, 32), mesh, [Shard(0)])
        yield {
            "t + t": lambda: plain + plain,
            "DTensor add, no communication": lambda: x + x,
            "dist.all_reduce": lambda: dist.all_reduce(plain),
            "redistribute, S(0) to R": lambda: y.redistribute(mesh, [Replicate()]),
            "mm with an implicit gather": lambda: torch.mm(x, y),
        }
    finally:
        dist.destroy_process_group()
