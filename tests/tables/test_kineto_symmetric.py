"""Symmetric memory's operators and kernels in a profiler's trace."""

import pytest

from commtrace.analysis.graph.overlap import overlap
from commtrace.tables.reader import read
from tests.tables.traces import BASE_NS, Trace, metadata

MULTIMEM = "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)"
BARRIER = "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)"
MATMUL = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNN"
ONE_GROUP = {"backend": "nccl", "rank": 0, "world_size": 4, "pg_config": [{"pg_name": "0", "pg_size": 4}]}


def operator(trace, name, ts, dur, *arguments, **where):
    """Lists among the `arguments` are the shapes of bfloat16 tensors. Kineto leaves strings empty."""
    recorded = {
        "Input Dims": [a if isinstance(a, list) else [] for a in arguments],
        "Input type": ["c10::BFloat16" if isinstance(a, list) else "" for a in arguments],
        "Concrete Inputs": [str(a) if isinstance(a, int) else "" for a in arguments],
    }
    trace.span(f"symm_mem::{name}", ts, dur, recorded, **where)


@pytest.fixture
def trace():
    return Trace(distributedInfo=ONE_GROUP)


@pytest.fixture
def tables(trace, tmp_path):
    return lambda: read(trace.write(tmp_path / "trace.json"))


def times(calls):
    rows = calls.select("start_ns", "done_ns", "done_exact", "device_ns").rows()
    return [((start - BASE_NS) // 1000, (done - BASE_NS) // 1000, *rest) for start, done, *rest in rows]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("multimem_all_reduce_", ([2, 4], "sum", "0"), ("all_reduce", 16, 16, None, 0)),
        ("one_shot_all_reduce_copy_out", ([8], [8], "sum", "0", [8]), ("all_reduce", 16, 16, None, 0)),
        ("multimem_all_gather_out", ([8], "0", [32]), ("all_gather", 16, 64, None, 0)),
        ("_low_contention_all_gather", ([8], "0"), ("all_gather", 16, 64, None, 0)),
        ("_low_contention_reduce_scatter", ([8], "sum", "0"), ("reduce_scatter", 16, 4, None, 0)),
        ("reduce_scatter_out", ([8], "0", "", [2]), ("reduce_scatter", 16, 4, None, 0)),
        ("fused_all_gather_matmul", ([2, 4], [[4, 6]], 0, "0"), ("all_gather", 16, 64, None, 0)),
        ("fused_matmul_reduce_scatter", ([8, 3], [3, 5], "sum", 0, "0"), ("reduce_scatter", 80, 20, None, 0)),
        ("nvshmem_all_to_all", ([8], [8], "0"), ("all_to_all", 16, 16, None, 0)),
        ("all_to_all_vdev", ([99], [99], [4], [2, 4], "0"), ("all_to_all", None, None, None, 0)),
        ("nvshmem_broadcast", ([8], 3, "0"), ("broadcast", 16, 16, 3, 0)),
        ("tile_reduce", ([8], [8], 2, "0"), ("reduce", 16, 16, 2, 0)),
        ("nvshmem_put_with_signal", ([8], [1], 1, 1), ("custom", 16, 0, None, None)),
        ("nccl_get", ([8], 1), ("custom", 0, 16, None, None)),
    ],
)
def test_an_operator_that_communicates_is_a_row(trace, tables, name, arguments, expected):
    operator(trace, name, 100, 20, *arguments)
    calls = tables().collectives
    assert calls.select("op", "in_bytes", "out_bytes", "peer", "seq").rows() == [expected]
    assert calls.select("operator", "group", "done_ns").row(0) == (f"symm_mem::{name}", "0", None)


@pytest.mark.parametrize(
    "name", ["_async_input_mm", "_rendezvous", "memset32_", "stream_write_value32_", "get_remote_tensors"]
)
def test_the_other_operators_are_computation(trace, tables, name):
    operator(trace, name, 100, 20, [8])
    trace.kernel(MATMUL, 200, 50, launched=105)
    result = tables()
    assert result.collectives.is_empty()
    assert result.kernels["is_communication"].to_list() == [False]


def test_what_an_operator_launches_is_communication_whatever_its_name(trace, tables):
    operator(trace, "multimem_all_reduce_", 100, 20, [8])
    trace.kernel(MULTIMEM, 200, 40, launched=105)
    trace.nccl("allreduce_", 130, metadata("allreduce", 8, group=("0", [0, 1, 2, 3])), (300, 10))
    operator(trace, "nvshmem_all_to_all", 150, 20, [8], [8])
    trace.kernel("exchange(void*)", 400, 50, launched=155)
    trace.kernel(MATMUL, 425, 100, launched=156, tid=11)
    result = tables()
    assert times(result.collectives) == [
        (200, 240, True, 40_000),
        (300, 310, True, 10_000),
        (400, 450, True, 50_000),
    ]
    assert result.collectives["seq"].to_list() == [0, 1, 2]
    assert overlap(result).select("kernel_ns", "exact_overlap_percent").row(0) == (100_000, 25)
    assert result.notes == ()


def test_a_fused_product_is_one_row_whose_time_is_a_bound(trace, tables):
    operator(trace, "fused_all_gather_matmul", 100, 50, [2, 4], [[4, 6]])
    operator(trace, "multimem_all_gather_out", 105, 10, [2, 4], "0", [8, 4])
    trace.kernel(BARRIER, 200, 5, launched=107)
    trace.kernel(MATMUL, 205, 90, launched=120)
    trace.kernel(BARRIER, 295, 5, launched=140)
    result = tables()
    assert result.collectives.select("operator", "device").rows() == [
        ("symm_mem::fused_all_gather_matmul", "cuda:0")
    ]
    assert times(result.collectives) == [(200, 300, False, None)]
    assert result.kernels["is_communication"].to_list() == [True, False, True]
    assert result.notes == ()


def test_a_fallback_gives_its_group_and_times_and_is_not_counted_twice(trace, tables):
    operator(trace, "fused_all_gather_matmul", 100, 50, [2, 4], [[4, 6]])
    trace.nccl("_allgather_base_", 105, metadata("_allgather_base", 8, 16, group=("5", [0, 2])), (200, 30))
    trace.kernel(MATMUL, 230, 90, launched=130)
    trace.nccl("allreduce_", 110, metadata("allreduce", 8, group=("6", [0, 1])), (400, 10), tid=11)
    result = tables()
    assert result.collectives.select("operator", "group", "out_numel").rows() == [
        ("symm_mem::fused_all_gather_matmul", "5", 16),
        ("c10d::allreduce_", "6", 8),
    ]
    assert times(result.collectives)[0] == (200, 230, True, 30_000)
    assert result.kernels["is_communication"].to_list() == [True, False, True]


def test_kernels_with_no_operator_are_rows_if_each_is_a_collective_and_are_noted_if_not(trace, tables):
    trace.nccl("allreduce_", 50, metadata("allreduce", 8))
    trace.kernel(MULTIMEM, 200, 40, launched=100, by="cudaGraphLaunch")
    trace.kernel(MULTIMEM, 250, 40, launched=105)
    trace.kernel(BARRIER, 300, 5, launched=110, by="cudaGraphLaunch")
    for start in (400, 500):
        trace.kernel(
            "void vllm::cross_device_reduce_1stage<half, 4>(vllm::RankData*)", start, 5, launched=120
        )
    result = tables()
    assert result.collectives.select("op", "device_ns").rows() == [
        ("all_reduce", None),
        *[("all_reduce", 40_000)] * 2,
    ]
    assert result.kernels["is_communication"].all()
    assert result.notes[-1].endswith(
        "for 3 kernels of other libraries, such as vllm::cross_device_reduce_1stage."
    )
