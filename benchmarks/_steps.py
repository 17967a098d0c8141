"""Training steps of the jobs in examples/workloads, as rank 0 of two on the fake backend."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from _calls import fake_world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

Step = Callable[[], None]

MICROBATCHES = 4


def workload(name: str) -> dict[str, Any]:
    sys.path.append(str(Path(__file__).parents[1] / "examples/workloads"))
    return vars(importlib.import_module(name))


MODEL = workload("_model")
WORDS, TARGETS = MODEL["batch"](0)


def training(model: nn.Module, forward_and_backward: Callable[[], object]) -> Step:
    # The fake backend returns no real sums, so learning from them would drift.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)

    def step() -> None:
        forward_and_backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def loss_of(logits: torch.Tensor, targets: torch.Tensor = TARGETS) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@contextmanager
def tensor_parallel() -> Iterator[Step]:
    with fake_world(2):
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        model = MODEL["apply_tp"](MODEL["LM"](), mesh, shard_logits=True)

        def forward_and_backward() -> None:
            logits = model(WORDS)
            with loss_parallel():
                loss_of(logits).backward()

        yield training(model, forward_and_backward)


@contextmanager
def fsdp() -> Iterator[Step]:
    with fake_world(2):
        model, mesh = MODEL["LM"](), init_device_mesh("cpu", (2,))
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh)
        yield training(model, lambda: loss_of(model(WORDS)).backward())


@contextmanager
def ddp() -> Iterator[Step]:
    """On one Gloo rank, since the fake backend gives DDP no result."""
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    model = nn.parallel.DistributedDataParallel(MODEL["LM"](), bucket_cap_mb=0.025)
    yield training(model, lambda: loss_of(model(WORDS)).backward())
    dist.destroy_process_group()


@contextmanager
def pipeline() -> Iterator[Step]:
    with fake_world(2):
        whole = MODEL["LM"]()
        part, words = nn.Sequential(whole.emb, whole.layers[0]), WORDS.chunk(MICROBATCHES)[0]
        # No peer would answer if the stage asked it for shapes.
        stage = PipelineStage(part, 0, 2, torch.device("cpu"), input_args=words, output_args=part(words))
        stage._warmup_backward_result = lambda *_, **__: torch.ones(1, dtype=torch.int32)
        schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=loss_of)
        yield training(part, lambda: schedule.step(WORDS))


@contextmanager
def compiled() -> Iterator[Step]:
    with fake_world(2):
        plan = {
            "*.up": ColwiseParallel(input_layouts=Shard(1)),
            "*.down": RowwiseParallel(output_layouts=Shard(1)),
        }
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        model = parallelize_module(nn.Sequential(MODEL["MLP"](), MODEL["MLP"]()), mesh, plan)
        run, x = torch.compile(model), torch.randn(MODEL["BATCH"], MODEL["SEQ"] // 2, MODEL["DIM"])
        yield training(model, lambda: (run(x) - x).square().mean().backward())


@contextmanager
def spmd() -> Iterator[Step]:
    job = workload("spmd_mlp")
    with fake_world(2):
        group = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)).get_group("tp")
        model = nn.Sequential(job["Block"](group), job["Block"](group))
        x = torch.randn(16, job["DIM"], requires_grad=True)
        yield training(model, lambda: model(x).square().mean().backward())


STEPS: dict[str, Callable[[], AbstractContextManager[Step]]] = {
    "Tensor parallel": tensor_parallel,
    "FSDP": fsdp,
    "DDP": ddp,
    "Pipeline": pipeline,
    "Compiled": compiled,
    **({"spmd_types": spmd} if importlib.util.find_spec("spmd_types") else {}),
}
