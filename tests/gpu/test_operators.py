"""Each kind of call on two NCCL ranks, against arithmetic on its shapes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import commtrace
from tests.capture.helpers import rows
from tests.causes.support import rows_of
from tests.support import gpus

pytestmark = pytest.mark.gpu


def ones(*shape):
    return torch.ones(shape, device="cuda")


def each_operator(async_op):
    rank, options = dist.get_rank(), {"async_op": async_op}
    pair = [ones(3), ones(3)]
    with commtrace.trace() as tracer:
        works = [
            dist.all_reduce(ones(4), **options),
            dist.broadcast(ones(5), 1, **options),
            dist.reduce(ones(6), 0, **options),
            dist.all_gather(pair, ones(3), **options),
            dist.all_gather([ones(1), ones(2)], ones(1 + rank), **options),
            dist.all_gather_into_tensor(ones(8), ones(4), **options),
            dist.reduce_scatter(ones(3), pair, **options),
            dist.reduce_scatter_tensor(ones(4), ones(8), **options),
            dist.all_to_all([ones(3), ones(3)], pair, **options),
            dist.all_to_all_single(ones(2 + 2 * rank), ones(3), [1 + rank] * 2, [1, 2], **options),
            dist.gather(ones(3), pair if rank == 1 else None, 1, **options),
            dist.scatter(ones(3), pair if rank == 1 else None, 1, **options),
            dist.barrier(**options),
        ]
        exchange = (dist.isend, dist.irecv) if async_op else (dist.send, dist.recv)
        works.append(exchange[rank](ones(7), 1 - rank))
        for work in works if async_op else ():
            work.wait()
        torch.cuda.synchronize()
    return rows(tracer)


@pytest.mark.parametrize("async_op", [False, True])
def test_each_operator_has_its_sizes_and_an_end(nccl_ranks, async_op):
    calls = nccl_ranks.run(each_operator, async_op)[1]
    assert [(call["op"], call["in_numel"], call["out_numel"]) for call in calls] == [
        ("all_reduce", 4, 4),
        ("broadcast", 5, 5),
        ("reduce", 6, 6),
        ("all_gather", 3, 6),
        ("all_gather", 2, 3),
        ("all_gather", 4, 8),
        ("reduce_scatter", 6, 3),
        ("reduce_scatter", 8, 4),
        ("all_to_all", 6, 6),
        ("all_to_all", 3, 4),
        ("gather", 3, 6),
        ("scatter", 6, 3),
        ("barrier", 0, 0),
        ("recv", 0, 7),
    ]
    assert all(call["status"] == "done" for call in calls)
    assert all(call["issue_ns"] <= call["start_ns"] <= call["done_ns"] for call in calls)


def coalesced(async_ops):
    tensors = [ones(2), ones(3)]
    with commtrace.trace() as tracer:
        with dist._coalescing_manager(device=tensors[0].device, async_ops=async_ops) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        torch.cuda.synchronize()
    return torch.cat(tensors).tolist(), rows(tracer)


@pytest.mark.parametrize("async_ops", [False, True])
def test_a_coalescing_managers_calls_end(nccl_ranks, async_ops):
    for values, (call,) in nccl_ranks.run(coalesced, async_ops):
        assert gpus.are_mocked() or values == [2] * 5
        assert (call["status"], call["in_numel"]) == ("done", 5)
        assert call["start_ns"] <= call["done_ns"]


def redistributions():
    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
    moves = (Shard(0), Replicate()), (Shard(0), Shard(1)), (Partial(), Replicate()), (Partial(), Shard(0))
    with commtrace.trace() as tracer:
        for src, dst in moves:
            DTensor.from_local(ones(4, 6), mesh, [src]).redistribute(mesh, [dst]).to_local().sum().item()
    return [
        (row["src"], row["dst"], row["op"], row["in_numel"], row["mesh_dim"]) for row in rows_of(tracer.run)
    ]


def test_redistributions_own_their_collectives(nccl_ranks):
    assert nccl_ranks.run(redistributions)[0] == [
        ("[S(0)]", "[R]", "all_gather", 24, "tp"),
        ("[S(0)]", "[S(1)]", "all_to_all", 24, "tp"),
        ("[P]", "[R]", "all_reduce", 24, "tp"),
        ("[P]", "[S(0)]", "reduce_scatter", 24, "tp"),
    ]
