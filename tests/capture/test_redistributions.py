import os
import sys
import traceback
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.distributed.tensor.placement_types import _StridedShard

import commtrace
from commtrace.capture.context.placements import format_placements
from commtrace.capture.describer import Describer
from tests.capture.helpers import next_line, rows


def sharded(mesh, *shape, requires_grad=False):
    local = torch.ones(shape[0] // mesh.size(), *shape[1:])
    return DTensor.from_local(local, mesh, [Shard(0)]).requires_grad_(requires_grad)


def moves(tracer, *columns):
    return tracer.run.redistributions.select(columns).rows()


def test_an_explicit_one_is_a_row_that_its_collective_points_to(mesh):
    x = sharded(mesh, 16, 3)
    with commtrace.trace() as tracer:
        line = next_line()
        x.redistribute(placements=[Replicate()])
    (row,) = tracer.run.redistributions.to_dicts()
    (call,) = rows(tracer)
    expected = {"src": "[S(0)]", "dst": "[R]", "kind": "explicit", "aten_op": None, "arg_index": None}
    expected |= {"shape": [16, 3], "dtype": "float32", "mesh": "tp=8", "mesh_shape": [8], "source": line}
    assert {key: row[key] for key in expected} == expected
    assert (call["redistribution_id"], call["mesh_dim"], call["source"]) == (row["id"], "tp", line)
    assert (call["op"], call["in_numel"], call["out_numel"]) == ("all_gather", 6, 48)
    assert row["start_ns"] <= call["issue_ns"] <= row["end_ns"]


def test_an_implicit_one_names_the_operator_and_argument(mesh):
    x, y = sharded(mesh, 8, 8), sharded(mesh, 8, 32)
    with commtrace.trace() as tracer:
        torch.mm(x, y)
    assert moves(tracer, "kind", "aten_op", "arg_index", "shape") == [
        ("implicit", "aten.mm.default", 1, [8, 32])
    ]
    assert rows(tracer, "redistribution_id") == [(0,)]


def test_one_that_moves_no_data_is_a_row_too(mesh):
    x = DTensor.from_local(torch.ones(8), mesh, [Replicate()])
    with commtrace.trace() as tracer:
        x.redistribute(placements=[Shard(0)])
        dist.barrier()
    assert moves(tracer, "src", "dst") == [("[R]", "[S(0)]")]
    assert rows(tracer, "redistribution_id") == [(None,)]


def test_each_dimension_of_a_mesh_has_its_collective(fake_world):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    x = DTensor.from_local(torch.ones(4, 4), mesh, [Partial("max"), Replicate(), Shard(1)])
    with commtrace.trace() as tracer:
        x.full_tensor()
    assert moves(tracer, "src", "dst", "mesh") == [("[P(max), R, S(1)]", "[R, R, R]", "pp=2, dp=2, tp=2")]
    assert sorted(rows(tracer, "op", "mesh_dim", "reduce_op", "redistribution_id"), key=str) == [
        ("all_gather", "tp", None, 0),
        ("all_reduce", "pp", "max", 0),
    ]


def test_layouts_that_differ_in_one_detail_are_told_apart(fake_world):
    first, second = (init_device_mesh("cpu", (8,), mesh_dim_names=(name,)) for name in ("a", "b"))
    cases = [
        (first, Shard(0)),
        (first, Shard(1)),
        (second, Shard(1)),
        (first, Partial()),
        (first, Partial("avg")),
    ]
    with commtrace.trace() as tracer:
        for mesh, placement in cases * 2:
            DTensor.from_local(torch.ones(2, 2), mesh, [placement]).full_tensor()
    expected = [("[S(0)]", "a=8"), ("[S(1)]", "a=8"), ("[S(1)]", "b=8"), ("[P]", "a=8"), ("[P(avg)]", "a=8")]
    assert moves(tracer, "src", "mesh") == expected * 2
    assert [name for (name,) in rows(tracer, "mesh_dim")] == list("aabaa") * 2


@pytest.mark.parametrize("shape", [(), (1,) * 6, (1, 2, 1, 2, 1, 2, 3), (0, 1 << 33)])
def test_any_shape_is_kept(mesh, shape):
    with commtrace.trace() as tracer:
        DTensor.from_local(torch.ones(shape), mesh, [Partial()]).full_tensor()
    assert moves(tracer, "shape") == [(list(shape),)]


def test_every_kind_of_placement_has_a_short_name():
    from torch.distributed.tensor._ops._embedding_ops import _MaskPartial
    from torch.distributed.tensor._ops._math_ops import _NormPartial

    placements = [_StridedShard(0, split_factor=2), _MaskPartial(), _NormPartial(norm_type=2), Partial("min")]
    assert format_placements(placements) == "[SS(0, 2), MaskP, NormP(2), P(min)]"


def test_backward_points_at_the_forward_line(mesh):
    local = torch.ones(8, 2, requires_grad=True)
    with commtrace.trace() as tracer:
        x = DTensor.from_local(local, mesh, [Replicate()])
        first = next_line()
        y = x.redistribute(placements=[Shard(0)])
        second = next_line()
        z = (y * 2).redistribute(placements=[Shard(0)])
        z.to_local().sum().backward()
    backward = tracer.run.redistributions.filter(phase="backward")
    assert backward.select("source", "autograd_node").rows() == [
        (second, "RedistributeBackward"),
        (first, "RedistributeBackward"),
    ]
    assert rows(tracer, "op", "phase", "source") == [("all_gather", "backward", first)]


def test_an_implicit_one_in_backward_points_at_its_operators_forward_line(mesh):
    x, y = sharded(mesh, 8, 8, requires_grad=True), sharded(mesh, 8, 32, requires_grad=True)
    with commtrace.trace() as tracer:
        line = next_line()
        product = torch.mm(x, y)
        product.to_local().sum().backward()
    backward = tracer.run.redistributions.filter(phase="backward", autograd_node="MmBackward0")
    assert set(backward.select("kind", "source").rows()) == {("implicit", line)}


def test_ids_follow_the_data_and_are_never_reused(mesh):
    x = sharded(mesh, 8, 2)
    with commtrace.trace() as tracer:
        x.redistribute(placements=[Replicate()], async_op=True).redistribute(placements=[Shard(0)])
        x.full_tensor()
        for _ in range(200):
            sharded(mesh, 8, 2).full_tensor()
    gather, back, again, *fresh = moves(tracer, "input_id", "output_id")
    assert (back[0], again[0]) == (gather[1], gather[0])
    assert len({tensor for pair in [gather, *fresh] for tensor in pair}) == 2 * 201


def test_versions_and_digests_show_changes_in_place(mesh):
    x, y = sharded(mesh, 8, 8), sharded(mesh, 8, 32)
    changes = [
        lambda: None,
        lambda: None,
        lambda: y.add_(1),
        lambda: y.to_local().add_(1),
        lambda: y.data.add_(1),
    ]
    with commtrace.trace() as tracer:
        for change in changes:
            change()
            y.full_tensor()
            torch.mm(x, y)
    table = tracer.run._tables.redistributions
    assert table["input_id"].n_unique() == 1
    assert table["input_version"].rle_id().to_list()[:8] == [0, 0, 0, 0, 1, 1, 2, 2]
    assert table["_input_digest"].rle_id().to_list() == [0, 0, 0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("size", [1, 7, 63, 64, 65, 1000, 1024, 1025, 70_001])
def test_a_digest_reads_all_of_a_small_input_and_both_ends_of_a_large_one(mesh, size):
    local = torch.zeros(size, dtype=torch.uint8)
    x = DTensor.from_local(local, mesh, [Shard(0)])
    places = range(size) if size <= 1024 else (0, size - 1)
    with commtrace.trace() as tracer:
        x.full_tensor()
        for place in places:
            local.data[place] = 1
            x.full_tensor()
    assert tracer.run._tables.redistributions["_input_digest"].n_unique() == len(places) + 1


def test_inference_tensors_have_no_version(mesh):
    with commtrace.trace() as tracer, torch.inference_mode():
        sharded(mesh, 8, 2).full_tensor()
    assert moves(tracer, "input_version", "status") == [(None, "done")]


def test_tensors_are_not_held_and_can_still_be_swapped(mesh):
    module = torch.nn.Linear(8, 8, bias=False)
    module.weight = torch.nn.Parameter(sharded(mesh, 8, 8))
    with commtrace.trace(), torch.no_grad():
        module(sharded(mesh, 8, 8))
        gathered = module.weight.redistribute(placements=[Replicate()])
        references = [weakref.ref(gathered), weakref.ref(gathered._local_tensor.untyped_storage())]
        del gathered
        assert [reference() for reference in references] == [None, None]
        assert module.to(torch.float64).weight.dtype == torch.float64


def test_a_failure_is_marked_and_its_traceback_is_the_same(mesh):
    x = DTensor.from_local(torch.ones(8), mesh, [Partial("no such reduction")])

    class Gather(torch.nn.Module):
        def forward(self):
            return x.full_tensor()

    def failure():
        with pytest.raises(Exception) as caught:
            Gather()()
        return str(caught.value), [
            (frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)
        ]

    expected = failure()
    with commtrace.trace() as tracer:
        assert failure() == expected
        dist.barrier()
    assert moves(tracer, "status") == [("failed",)]
    assert rows(tracer, "redistribution_id", "module") == [(None, None)]


def redistribute_unevenly():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(35.0).reshape(5, 7)
    x = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    with commtrace.trace() as tracer:
        assert torch.equal(x.full_tensor(), whole)
    return moves(tracer, "shape"), rows(tracer, "mesh_dim", "in_numel", "redistribution_id")


def test_uneven_shards_on_real_ranks_count_their_padding(four_ranks):
    for rank, (shapes, calls) in enumerate(four_ranks.run(redistribute_unevenly)):
        assert shapes == [([5, 7],)]
        assert calls == [("tp", (3, 2)[rank // 2] * 4, 0), ("dp", 3 * 7, 0)]


def test_a_repeated_redistribution_runs_none_of_our_python(mesh):
    local, weight = torch.ones(1, 8, requires_grad=True), sharded(mesh, 8, 32)
    with commtrace.trace():
        for files in ([], []):
            sys.setprofile(lambda frame, event, _, files=files: files.append(frame.f_code.co_filename))
            torch.mm(DTensor.from_local(local, mesh, [Shard(0)]), weight).full_tensor().sum().backward()
            sys.setprofile(None)
            local.grad = None
    assert files
    assert not [name for name in files if name.startswith(os.path.dirname(commtrace.__file__))]


def test_warming_up_makes_no_stack_new_to_python(mesh):
    """The interpreter moves a call's offset when it specialises it."""
    x, described = sharded(mesh, 8, 8), []
    with (
        mock.patch.object(Describer, "stack", autospec=True, side_effect=Describer.stack) as describe,
        commtrace.trace(),
    ):
        for _ in range(200):
            torch.mm(x, x).full_tensor()
            described.append(describe.call_count)
    assert described[0] == described[-1] > 0


def test_each_mesh_of_loss_parallel_is_asked_about_once_and_names_its_own_calls(fake_world):
    names = [f"tp{number}" for number in range(6)]
    with (
        mock.patch.object(Describer, "refine", autospec=True, side_effect=Describer.refine) as refine,
        commtrace.trace() as tracer,
    ):
        for name in names:
            logits = DTensor.from_local(
                torch.ones(2, 2), init_device_mesh("cpu", (8,), mesh_dim_names=(name,)), [Shard(1)]
            )
            for _ in range(2):
                with loss_parallel():
                    torch.nn.functional.cross_entropy(logits, torch.zeros(2, dtype=torch.long))
    assert rows(tracer, "mesh_dim", cause="loss_parallel") == [(name,) for name in names for _ in range(6)]
    assert refine.call_count <= 3 * len(names)


def test_an_unnamed_mesh_borrows_no_name(mesh):
    with commtrace.trace() as tracer:
        sharded(init_device_mesh("cpu", (8,)), 8, 2).full_tensor()
        sharded(mesh, 8, 2).full_tensor()
    assert rows(tracer, "mesh_dim") == [(None,), ("tp",)]
