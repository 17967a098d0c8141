"""Models for four ranks whose computation is a pause, so that their times stay steady on few cores.

Each layout returns its model, and a function that runs one step's forward and backward.
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

_FORWARD_SECONDS = 0.012


class Pace:
    """Spends time in place of computation: on the host, or in the mock GPU's current stream."""

    def __init__(self, device):
        self.device = device
        self.slowness = 1.0

    def spend(self, seconds):
        if self.device == "cuda":
            torch.cuda._sleep(int(seconds * 1e9))
        else:
            time.sleep(seconds)


class _Computation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, pace):
        ctx.pace = pace
        pace.spend(pace.slowness * _FORWARD_SECONDS)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.pace.spend(ctx.pace.slowness * 2 * _FORWARD_SECONDS)
        return gradient, None


class _Block(nn.Module):
    def __init__(self, pace, width, hidden):
        super().__init__()
        self.pace = pace
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        # FSDP warns of an output that is a view, as that of a tensor-parallel layer is.
        return self.down(_Computation.apply(self.up(x), self.pace)).clone()


def _blocks(pace, count, width, hidden):
    return nn.Sequential(*(_Block(pace, width, hidden) for _ in range(count))).to(pace.device)


def _mesh(pace, **sizes):
    return init_device_mesh(pace.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _shard(model, mesh):
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)


def _split(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def _whole_batch(pace, model, rows, width):
    batch = torch.ones(rows, width, device=pace.device)
    return model, lambda: model(batch).sum().backward()


class _StageOfKnownShapes(PipelineStage):
    def _warmup_backward_result(self, received_result=None):
        # The stages vote on whether all know their shapes, and the mock GPU cannot multiply the votes.
        super()._warmup_backward_result(received_result)
        return torch.tensor(1)


def _microbatches(pace, model, mesh, rows, width):
    count, index, device = 6, mesh.get_local_rank(), torch.device(pace.device)
    shapes = {
        "input_args": torch.empty(rows, width, device=device, requires_grad=index > 0),
        "output_args": torch.empty(rows, width, device=device, requires_grad=True),
    }
    stage = _StageOfKnownShapes(model, index, mesh.size(), device, group=mesh.get_group(), **shapes)
    schedule = Schedule1F1B(stage, count, loss_fn=lambda output, target: output.sum())
    batch = torch.ones(count * rows, width, device=pace.device)
    inputs = (batch,) if stage.is_first else ()
    return model, lambda: schedule.step(*inputs, target=batch if stage.is_last else None)


def ddp(pace):
    model = nn.parallel.DistributedDataParallel(_blocks(pace, 6, 512, 256), bucket_cap_mb=1)
    return _whole_batch(pace, model, 2, 512)


def fsdp(pace):
    model = _blocks(pace, 6, 512, 256)
    _shard(model, _mesh(pace, dp=dist.get_world_size()))
    return _whole_batch(pace, model, 2, 512)


def tp(pace):
    model = _blocks(pace, 6, 64, 16)
    _split(model, _mesh(pace, tp=dist.get_world_size()))
    return _whole_batch(pace, model, 2048, 64)


def fsdp_tp(pace):
    model, mesh = _blocks(pace, 6, 1024, 64), _mesh(pace, dp=2, tp=2)
    _split(model, mesh["tp"])
    _shard(model, mesh["dp"])
    return _whole_batch(pace, model, 96, 1024)


def pp(pace):
    return _microbatches(pace, _blocks(pace, 1, 64, 4), _mesh(pace, pp=dist.get_world_size()), 2048, 64)


def pp_fsdp(pace):
    model, mesh = _blocks(pace, 1, 2048, 64), _mesh(pace, pp=2, dp=2)
    _shard(model, mesh["dp"])
    return _microbatches(pace, model, mesh["pp"], 48, 2048)


LAYOUTS = {layout.__name__: layout for layout in (ddp, fsdp, tp, fsdp_tp, pp, pp_fsdp)}
