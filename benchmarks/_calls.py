"""The work that the overhead benchmarks time, on the fake backend."""

import importlib.util
import runpy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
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


@contextmanager
def training_step() -> Iterator[Callable[[], None]]:
    """One step of examples/workloads/tp_sp.py."""
    workload = runpy.run_path(str(Path(__file__).parents[1] / "examples/workloads/_model.py"))
    with fake_world(2):
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        model = workload["apply_tp"](workload["LM"](), mesh, shard_logits=True)
        # The fake backend returns no real sums, so learning from them would drift.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0)
        words, targets = workload["batch"](0)

        def step() -> None:
            logits = model(words)
            with loss_parallel():
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

        yield step
