"""World size 2. TP/SP block under torch.compile (CPU/Gloo). BACKEND=inductor|aot_eager|none, FULLGRAPH=1."""

import os

import torch
import torch.distributed as dist
import torch.nn as nn
from _model import BATCH, DIM, MLP, SEQ, STEPS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model = parallelize_module(
        nn.Sequential(MLP(), MLP()),
        mesh,
        {
            "*.up": ColwiseParallel(input_layouts=Shard(1)),
            "*.down": RowwiseParallel(output_layouts=Shard(1)),
        },
    )
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    backend = os.environ.get("BACKEND", "inductor")
    if backend != "none":
        model = torch.compile(model, backend=backend, fullgraph=os.environ.get("FULLGRAPH") == "1")
    for step in range(STEPS):
        x = torch.randn(BATCH, SEQ // 2, DIM, generator=torch.Generator().manual_seed(10 * step + rank))
        loss = (model(x) - x).square().mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
    checksum = sum(p.to_local().double().abs().sum().item() for p in model.parameters())
    if rank == 0:
        print(f"RESULT loss={loss.item():.9f} checksum={checksum:.12f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
