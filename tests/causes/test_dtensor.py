import gc

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.experimental._context_parallel import _attention
from torch.distributed.tensor.parallel import loss_parallel

import commtrace
from tests.causes.support import MLP, rows_of, sequence_parallel, tally, world_mesh


def traced(work):
    with commtrace.trace() as tracer:
        work()
    return set(tally(rows_of(tracer.run), "cause", "cause_detail", "mesh_dim"))


def outside_redistributions():
    # Both meshes stand on the default group, so only the call itself can say which is meant.
    _other, mesh = world_mesh("dp"), world_mesh("tp")
    logits = distribute_tensor(torch.randn(4, 6), mesh, [Shard(1)])
    image = DTensor.from_local(torch.randn(1, 1, 4, 4), mesh, [Shard(3)])
    convolution = distribute_module(nn.Conv2d(1, 1, 3, padding=1), mesh)

    def loss():
        with loss_parallel():
            F.cross_entropy(logits, torch.zeros(4, dtype=torch.long))

    def attend(query, key, value, **_):
        return query, query.sum(-1)

    def ring_attention():
        query = torch.randn(1, 1, 4, 4)
        _attention._templated_ring_attention(mesh.get_group(), 2, attend, query, query, query, is_causal=True)

    works = {
        "distribute": lambda: distribute_tensor(torch.ones(4), mesh, [Shard(0)]),
        "parallelize": lambda: sequence_parallel(MLP(), mesh),
        "from_local": lambda: DTensor.from_local(torch.ones(4), mesh, [Replicate()], run_check=True),
        "loss": loss,
        "argmax": lambda: logits.argmax(1),
        "equal": lambda: torch.equal(logits, logits),
        "convolution": lambda: convolution(image),
        "ring": ring_attention,
        "unshard": lambda: _attention.context_parallel_unshard(mesh, [torch.ones(4, 4)], [1]),
        "plain": logits.full_tensor,
    }
    return {name: traced(work) for name, work in works.items()}


def test_what_dtensor_sends_outside_redistributions_is_named_with_its_own_mesh(two_ranks):
    found = two_ranks.run(outside_redistributions)[0]
    # Only some releases exchange the edges of a sharded image.
    assert found.pop("convolution") <= {("dtensor", "aten.convolution.default", "tp")}
    assert found == {
        "distribute": {("distribute", "distribute_tensor", "tp")},
        "parallelize": {("distribute", "parallelize_module", "tp")},
        "from_local": {("distribute", "from_local", "tp")},
        "loss": {("loss_parallel", "log_softmax", "tp"), ("loss_parallel", "nll_loss", "tp")},
        "argmax": {("dtensor", "aten.argmax.default", "tp")},
        "equal": {("dtensor", "aten.equal.default", "tp")},
        "ring": {("context_parallel", "ring attention", None)},
        "unshard": {("context_parallel", "unshard", "tp")},
        "plain": {("redistribution", None, "tp")},
    }


def make_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line = init_device_mesh("cpu", (4,), mesh_dim_names=("all",))
    own = dist.new_subgroups(2)[0]
    return [
        mesh["dp"],
        mesh["tp"],
        mesh._flatten("flat"),
        line._unflatten(0, (2, 2), ("outer", "inner"))["inner"],
        DeviceMesh.from_group(own, "cpu", mesh_dim_names=("own",)),
    ]


def use_meshes(made_before):
    gc.collect()
    meshes = make_meshes() if made_before else None
    with commtrace.trace() as tracer:
        for mesh in meshes or make_meshes():
            distribute_tensor(torch.ones(4), mesh, [Shard(0)]).full_tensor()
            if mesh.get_group() is not dist.group.WORLD:
                dist.barrier(mesh.get_group())
    return rows_of(tracer.run)


def test_mesh_dim_is_right_for_every_kind_of_mesh_whenever_it_was_made(four_ranks):
    names = ["dp", "tp", "flat", "inner", "own"]
    for made_before in (True, False):
        rows = four_ranks.run(use_meshes, made_before)[0]
        for cause in ("distribute", "redistribution"):
            assert [row["mesh_dim"] for row in rows if row["cause"] == cause] == names
        assert [row["mesh_dim"] for row in rows if row["cause"] == "user"] == ["dp", "tp", "inner", "own"]
