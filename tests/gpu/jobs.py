"""Two-rank training jobs that run alike on either device. Each returns its losses."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from examples.workloads import _model as example


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def train(model, device, loss_of, replica=0):
    # The default differs between the devices, and with it the optimizer's collectives.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    losses = []
    for step in range(3):
        loss = loss_of(*(tensor.to(device) for tensor in example.batch(step, replica)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


def with_backward(loss):
    loss.backward()
    return loss


def tensor_parallel(device):
    mesh = init_device_mesh(device, (2,), mesh_dim_names=("tp",))
    model = example.apply_tp(example.LM().to(device), mesh, shard_logits=True)

    def loss_of(words, targets):
        logits = model(words)
        with loss_parallel():
            return with_backward(cross_entropy(logits, targets)).to_local()

    return train(model, device, loss_of)


def ddp(device):
    model = DistributedDataParallel(example.LM().to(device), bucket_cap_mb=0.025)
    return train(model, device, lambda x, y: with_backward(cross_entropy(model(x), y)), dist.get_rank())


def fsdp(device):
    mesh = init_device_mesh(device, (2,), mesh_dim_names=("dp",))
    model = example.LM()
    model.layers[1] = checkpoint_wrapper(model.layers[1])
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return train(model, device, lambda x, y: with_backward(cross_entropy(model(x), y)), dist.get_rank())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(example.VOCAB, example.DIM)
        self.expert = example.MLP()

    def forward(self, words):
        choice, order = (words.flatten() % 3 == 0).long().sort(stable=True)
        send = torch.bincount(choice, minlength=2)
        receive = torch.empty_like(send)
        dist.all_to_all_single(receive, send)
        send, receive, world = send.tolist(), receive.tolist(), dist.group.WORLD
        tokens = funcol.all_to_all_single_autograd(
            self.embedding(words.flatten()[order]), receive, send, world
        )
        return funcol.all_to_all_single_autograd(self.expert(tokens), send, receive, world)


def experts(device):
    model = Experts().to(device)
    return train(model, device, lambda x, _: with_backward(model(x).square().mean()), dist.get_rank())


def pipeline(device):
    rank, lm = dist.get_rank(), example.LM().to(device)
    part = nn.Sequential(lm.emb, lm.layers[0]) if rank == 0 else nn.Sequential(lm.layers[1], lm.norm, lm.head)
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, lm.emb.weight.device), 4, loss_fn=cross_entropy)

    def loss_of(words, targets):
        losses = [torch.zeros((), device=device)]
        if rank == 0:
            schedule.step(words)
        else:
            schedule.step(target=targets, losses=losses)
        return sum(losses)

    return train(part, device, loss_of)


def compiled(device):
    torch.compiler.reset()
    mesh = init_device_mesh(device, (2,), mesh_dim_names=("tp",))
    plan = {
        "*.up": ColwiseParallel(input_layouts=Shard(1)),
        "*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallelize_module(nn.Sequential(example.MLP(), example.MLP()).to(device), mesh, plan)
    fast = torch.compile(model, fullgraph=True)

    def loss_of(words, _):
        x = F.one_hot(words % example.DIM, example.DIM).float()
        return with_backward((fast(x) - x).square().mean())

    return train(model, device, loss_of, dist.get_rank())


JOBS = {job.__name__: job for job in (tensor_parallel, ddp, fsdp, experts, pipeline, compiled)}
