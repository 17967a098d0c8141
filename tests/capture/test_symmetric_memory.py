"""torch's symm_mem:: operators, with CPU kernels behind their real schemas."""

import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.capture.helpers import named, next_line, profiler_events, rows

SIZES = ("op", "dtype", "in_numel", "out_numel", "reduce_op")


def cpu_kernels(**kernels):
    """They last as long as the result does."""
    library = torch.library.Library("symm_mem", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CPU")
    return library


def all_reduce(tensor, *_):
    result = tensor.clone()
    dist.all_reduce(result)
    return result


def fused_matmuls():
    rank, group = dist.get_rank(), dist.group.WORLD.group_name
    left, right = torch.full((4, 6), rank + 1.0), torch.ones(6, 10)
    with commtrace.trace() as tracer, torch.profiler.profile() as profile:
        # It defines these two operators, here perhaps after the trace has begun.
        import torch.distributed._symmetric_memory as symmetric

        library = cpu_kernels(
            fused_all_gather_matmul=symmetric._fused_all_gather_matmul_fallback,
            fused_matmul_reduce_scatter=symmetric._fused_matmul_reduce_scatter_fallback,
        )
        line = next_line()
        gathered, _ = torch.ops.symm_mem.fused_all_gather_matmul(left, [right], 0, group)
        scattered = torch.ops.symm_mem.fused_matmul_reduce_scatter(left, right, "sum", 0, group)
        dist.barrier()
    del library
    assert gathered[:, 0].tolist() == [1] * 4 + [2] * 4
    assert torch.equal(scattered, torch.full((2, 10), 18.0))
    assert rows(tracer, *SIZES, "seq", "done_exact") == [
        ("all_gather", "float32", left.numel(), gathered.numel(), None, 0, False),
        ("reduce_scatter", "float32", (left @ right).numel(), scattered.numel(), "sum", 1, False),
        ("barrier", None, 0, 0, None, 2, True),
    ]
    assert rows(tracer, "source", "operator")[0] == (line, "symm_mem::fused_all_gather_matmul")
    assert len(named(profiler_events(profile), "record_param_comms")) == 3


def test_a_fused_operator_is_one_call_and_its_fallback_is_none(two_ranks):
    two_ranks.run(fused_matmuls)


def plain_operators():
    group, part, whole = dist.group.WORLD.group_name, torch.ones(8, dtype=torch.bfloat16), torch.ones(16)
    operators = torch.ops.symm_mem
    library = cpu_kernels(
        one_shot_all_reduce=all_reduce,
        multimem_all_gather_out=lambda _, __, out: out,
        reduce_scatter_out=lambda *arguments: arguments[-1],
        nvshmem_broadcast=lambda tensor, *_: tensor,
        nvshmem_put=lambda *_: None,
        nvshmem_get=lambda *_: None,
        memset32_=lambda tensor, *_: tensor,
    )
    with commtrace.trace() as tracer:
        assert operators.one_shot_all_reduce(part, "sum", group).tolist() == [2] * 8
        operators.multimem_all_gather_out(whole[:8], group, whole)
        operators.reduce_scatter_out(whole, group, False, whole[:8])
        operators.nvshmem_broadcast(whole, 1, group)
        operators.memset32_(whole, 0, 0, 1)
        if dist.get_rank() == 0:
            operators.nvshmem_put(whole, 1)
            operators.nvshmem_get(whole, 1)
        dist.barrier()
    del library
    assert rows(tracer, *SIZES, "peer", "seq", status="done") == [
        ("all_reduce", "bfloat16", 8, 8, "sum", None, 0),
        ("all_gather", "float32", 8, 16, None, None, 1),
        ("reduce_scatter", "float32", 16, 8, None, None, 2),
        ("broadcast", "float32", 16, 16, None, 1, 3),
        *[("custom", "float32", 16, 0, None, None, None)] * (dist.get_rank() == 0),
        *[("custom", "float32", 0, 16, None, None, None)] * (dist.get_rank() == 0),
        ("barrier", None, 0, 0, None, None, 4),
    ]


def test_each_operator_that_communicates_gets_a_row(two_ranks):
    two_ranks.run(plain_operators)


def test_an_operator_that_raises_is_failed_and_later_calls_are_traced(fake_world):
    def refuse(*_):
        raise ValueError("not symmetric memory")

    library = cpu_kernels(one_shot_all_reduce=refuse)
    with commtrace.trace() as tracer:
        with pytest.raises(ValueError, match="not symmetric memory"):
            torch.ops.symm_mem.one_shot_all_reduce(torch.ones(2), "sum", dist.group.WORLD.group_name)
        dist.all_reduce(torch.ones(2))
    del library
    assert rows(tracer, "status") == [("failed",), ("done",)]


def test_direct_use_of_a_handle_gets_a_note():
    handle = torch._C._distributed_c10d._SymmetricMemory
    with commtrace.trace() as tracer, pytest.raises(TypeError):
        handle.barrier("no real handle can be had on a CPU")
    (note,) = tracer.run.notes
    assert "symmetric memory handle" in note


def test_a_library_with_kernels_of_its_own_gets_a_note():
    with mock.patch.dict(sys.modules, deep_ep=types.ModuleType("deep_ep")), commtrace.trace() as tracer:
        pass
    (note,) = tracer.run.notes
    assert "deep_ep" in note
