"""Eager jobs on two ranks. Most calls move 4 MiB, which takes 21 ms on the mock."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

ROUNDS = 3
NUMEL = 1 << 20


def busy(ms):
    """Holds the current stream. A real GPU counts cycles, so there it is shorter."""
    torch.cuda._sleep(ms * 1_000_000)


def large(numel=NUMEL):
    return torch.ones(numel, device="cuda")


def layers():
    model = nn.Sequential(*(nn.Linear(1024, 1024, device="cuda") for _ in range(4)))
    for layer in model:
        layer.register_forward_hook(lambda *_: busy(10))
        layer.register_full_backward_hook(lambda *_: busy(15))
    return model


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(ROUNDS):
        model(torch.ones(512, 1024, device="cuda", requires_grad=True)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    train(nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=4))


def fsdp():
    model, mesh = layers(), init_device_mesh("cuda", (2,))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    train(model)


def tensor_parallel():
    plan = {str(n): RowwiseParallel() if n % 2 else ColwiseParallel() for n in range(4)}
    train(parallelize_module(layers(), init_device_mesh("cuda", (2,)), plan))


def queued():
    """Blocking calls, each once alone and once behind an asynchronous one."""
    x, y = large(), large()
    for _ in range(ROUNDS):
        dist.all_reduce(x)
        work = dist.all_reduce(y, async_op=True)
        dist.all_reduce(x)
        work.wait()


def unwaited():
    """Calls that nobody waits on, and ones that are over before their stream comes to the wait."""
    x, y = large(), large()
    for _ in range(ROUNDS):
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(y, async_op=True)
        busy(50)
        result = funcol.all_reduce(x, "sum", dist.group.WORLD)
        busy(50)
        result.wait()


def two_groups():
    """Two communicators run side by side, so neither's call is queued behind the other's."""
    x, y, other = large(), large(2 * NUMEL), dist.new_group()
    for _ in range(ROUNDS):
        busy(10)
        works = [dist.all_reduce(y, async_op=True), dist.all_reduce(x, group=other, async_op=True)]
        dist.all_reduce(large(), group=other)
        for work in works:
            work.wait()


def coalesced():
    tensors = [large(), large(NUMEL // 2)]
    for is_async in (False, True) * ROUNDS:
        with dist._coalescing_manager(device=tensors[0].device, async_ops=is_async) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        busy(40)
        manager.wait()


def batches():
    x, y, peer = large(), large(), 1 - dist.get_rank()
    for pause in (0, 40) * ROUNDS:
        works = dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, y, peer)])
        busy(pause)
        for work in works:
            work.wait()


def messages():
    """Unbatched sends and receives, between calls of their group."""
    x, y, rank = large(), large(), dist.get_rank()
    for _ in range(ROUNDS):
        reduction = dist.all_reduce(y, async_op=True)
        message = (dist.isend, dist.irecv)[rank](x, 1 - rank)
        busy(60)
        message.wait()
        (dist.recv, dist.send)[rank](x, 1 - rank)
        reduction.wait()


def each_operator():
    rank, half = dist.get_rank(), NUMEL // 2
    for options in ({"async_op": False}, {"async_op": True}):
        busy(30)
        works = [
            dist.broadcast(large(half), 1, **options),
            dist.reduce(large(half), 0, **options),
            dist.all_gather([large(half), large(half)], large(half), **options),
            dist.all_gather_into_tensor(large(), large(half), **options),
            dist.reduce_scatter(large(half), [large(half), large(half)], **options),
            dist.reduce_scatter_tensor(large(half), large(), **options),
            dist.all_to_all([large(half), large(half)], [large(half), large(half)], **options),
            dist.all_to_all_single(large(), large(), **options),
            dist.gather(large(half), [large(half), large(half)] if rank else None, 1, **options),
            dist.scatter(large(half), [large(half), large(half)] if rank else None, 1, **options),
            dist.barrier(**options),
        ]
        for work in filter(None, works):
            work.wait()
