"""The rows that come from a profiler's events."""

import json
import random
from pathlib import Path

import polars as pl
import pytest

from commtrace.analysis.graph.overlap import overlap
from commtrace.tables import schema
from commtrace.tables.reader import read
from tests.support.ranks import ROOT, command
from tests.tables.traces import BASE_NS, Trace, metadata

ODD = ("odd", [1, 3, 7])


@pytest.fixture
def load(tmp_path):
    return lambda trace: read(trace.write(tmp_path / "trace.json"))


def test_the_events_of_one_call_make_one_row_with_its_kernels_times(load):
    trace = Trace()
    trace.annotation("ProfilerStep#7", 0, 500)
    trace.nccl("allreduce_", 100.125, metadata("allreduce", 6, dtype="BFloat16", Seq=42), (600.001, 30.5))
    trace.span("nccl:all_reduce", 600, 31, cat="gpu_user_annotation", pid=0, tid=20)
    trace.span("record_param_comms", 200, 3, metadata("wait", 0))
    trace.span("c10d::check_for_nan", 210, 3)
    tables = load(trace)
    expected = {
        "op": "all_reduce",
        "operator": "c10d::allreduce_",
        "group": "0",
        "seq": 0,
        "dtype": "bfloat16",
        "in_bytes": 12,
        "out_bytes": 12,
        "issue_ns": BASE_NS + 100_125,
        "start_ns": BASE_NS + 600_001,
        "done_ns": BASE_NS + 630_501,
        "device_ns": 30_500,
        "done_exact": True,
        "status": "done",
        "device": "cuda:0",
        "step": 7,
        "cause": "unknown",
    }
    assert tables.collectives.select(*expected).to_dicts() == [expected]
    assert tables.group_starts.rows() == [(0, "0", 41)]
    assert tables.steps.rows() == [(0, 7, BASE_NS, BASE_NS + 500_000, True)]
    for name, table in vars(tables).items():
        if isinstance(table, pl.DataFrame):
            assert table.schema == getattr(schema, name.upper()), name


@pytest.mark.parametrize(
    ("operator", "record", "expected"),
    [
        ("send", metadata("send", 6, group=ODD, Rank=2), ("send", 6, 0, 7)),
        ("recv_", metadata("recv", 6, group=ODD, Rank=0), ("recv", 0, 6, 1)),
        ("send", {"Collective name": "send", "In msg nelems": 6, "Dst Rank": 5}, ("send", 6, 0, 5)),
        ("broadcast_", metadata("broadcast", 6, group=ODD, Rank=2), ("broadcast", 6, 6, 7)),
        ("allreduce_", metadata("allreduce", 6, group=ODD, Rank=1), ("all_reduce", 6, 6, None)),
        ("gather_", metadata("gather", 2, 6, group=ODD, Rank=1), ("gather", 2, 6, 3)),
        ("gather_", metadata("gather", 2, 6, group=ODD, Rank=0), ("gather", 2, 0, 1)),
        ("scatter_", metadata("scatter", 6, 2, group=ODD, Rank=0), ("scatter", 0, 2, 1)),
        ("scatter_", metadata("scatter", 6, 2, group=ODD), ("scatter", None, 2, None)),
        ("barrier", metadata("barrier", 1, group=ODD), ("barrier", 0, 0, None)),
        ("_reduce_scatter_base_", metadata("_reduce_scatter_base", "6", "2"), ("reduce_scatter", 6, 2, None)),
    ],
)
def test_sizes_and_peers_follow_the_contract_rather_than_nccl(load, operator, record, expected):
    trace = Trace(rank=3, world_size=8)
    trace.nccl(operator, 0, record, (20, 5))
    assert load(trace).collectives.select("op", "in_numel", "out_numel", "peer").rows() == [expected]


def test_splits_count_elements_and_shortened_lists_are_null(load):
    trace = Trace(world_size=64)
    cut = f"[{'1, ' * 29}..., 1]"
    wide = {"Process_Group_Ranks": cut, "In_split_size": cut, "Out_split_size": cut}
    records = [
        metadata("all_to_allv", 40, 50, In_split_size="[1, 3]", Out_split_size="[0, 5]"),
        metadata("all_to_all", 40),
        metadata("all_to_allv", 32, group=("a", range(32)), **wide),
        metadata(
            "all_to_allv", 32, group=("b", range(32)), Global_rank_start=1, Global_rank_stride=2, **wide
        ),
    ]
    for number, record in enumerate(records):
        trace.nccl("alltoall_base_", 20 * number, record)
    tables = load(trace)
    assert tables.collectives.select("in_splits", "out_splits").rows() == [
        ([10, 30], [0, 50]),
        ([20, 20], [20, 20]),
        (None, None),
        (None, None),
    ]
    assert tables.groups.select("size", "ranks").rows()[1:] == [(32, None), (32, list(range(1, 64, 2)))]


def test_a_barriers_inner_all_reduce_is_not_counted(load):
    trace = Trace()
    trace.nccl("barrier", 0, metadata("barrier", 0), (20, 5))
    trace.span("record_param_comms", 1.5, 7, metadata("allreduce", 1))
    assert load(trace).collectives.select("op", "device_ns").rows() == [("barrier", 5000)]


def test_batched_sends_and_receives_share_the_kernel_that_follows_them(load):
    trace = Trace()
    trace.nccl("allreduce_", 0, metadata("allreduce", 1), (15, 2))
    for ts, op in [(20, "send"), (40, "recv"), (60, "send")]:
        trace.nccl(op, ts, metadata(op, 4, Rank=1))
    trace.annotation("nccl:coalesced", 75, 10)
    trace.kernel("ncclDevKernel_SendRecv(args)", 100, 9, launched=80)
    tables = load(trace)
    assert tables.collectives.select("op", "seq", "device_ns").rows() == [
        ("all_reduce", 0, 2000),
        ("send", 0, 9000),
        ("recv", 0, 9000),
        ("send", 1, 9000),
    ]
    assert overlap(tables)["kernel_ns"].item() == 11_000


def test_a_kernel_is_joined_by_its_launch_and_failing_that_by_its_external_id(load):
    trace = Trace()
    for ts, tid in [(0, 10), (1, 11), (30, 10), (50, 10)]:
        trace.nccl("allreduce_", ts, metadata("allreduce", 1), tid=tid)
    ids = [event["args"]["External id"] for event in trace.events if event["name"] == "record_param_comms"]
    trace.kernel("ncclKernel_A", 100, 1, launched=5, tid=10, arguments={"External id": ids[1]})
    trace.kernel("ncclKernel_B", 90, 2, launched=6, tid=11, by="cuLaunchKernelEx")
    trace.kernel("ncclKernel_C", 110, 3, arguments={"External id": ids[2]})
    trace.kernel("ncclKernel_D", 120, 4, launched=55, tid=-123456)
    assert load(trace).collectives["device_ns"].to_list() == [1000, 2000, 3000, 4000]


def test_graph_replays_are_rows_and_kernels_from_before_the_trace_are_noted(load):
    trace = Trace()
    trace.kernel("ncclDevKernel_Broadcast_RING_LL(args)", 0, 5)
    trace.nccl("allreduce_", 10, metadata("allreduce", 1))  # captured, so it runs nothing
    trace.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)", 50, 5, launched=40, by="cudaGraphLaunch")
    tables = load(trace)
    assert tables.collectives.select("op", "device_ns", "status").rows() == [
        ("all_reduce", None, None),
        ("all_reduce", 5000, "done"),
    ]
    assert "The trace holds no call or launch for 1 communication kernel." in tables.notes


def test_a_trace_from_before_c10d_operators_is_read_from_the_backends_spans(load):
    trace = Trace()
    trace.span("record_param_comms", 0, 10, cat="Operator")
    trace.span("nccl:all_reduce", 1, 8, {"Input Dims": [[3, 4]], "Input type": ["c10::Half"]}, cat="Operator")
    trace.span("record_param_comms", 20, 2, cat="Operator")
    trace.kernel("ncclKernel_AllReduce_RING_LL_Sum_half", 30, 5, launched=3)["cat"] = "Kernel"
    table = load(trace).collectives
    assert table.select("op", "dtype", "in_bytes", "device_ns").rows() == [
        ("all_reduce", "float16", 24, 5000)
    ]


def test_causes_come_from_the_spans_around_a_call_on_its_own_thread(load):
    trace = Trace()
    node = "autograd::engine::evaluate_function: "
    around = [
        [node + "MmBackward0", "redistribute [S(0), P(max)] -> [R, R]"],
        ["FSDP::pre_forward (layers.1)", "FSDP::all_gather (layers.1)"],
        ["Optimizer.step#SGD.step"],
        ["Torch-Compiled Region: 0/0"],
        [node + "torch::autograd::AccumulateGrad"],
        [node + "MyFunctionBackward"],
    ]
    for number, names in enumerate(around):
        for depth, name in enumerate(names):
            trace.annotation(name, 100 * number + depth, 50 - 2 * depth)
        trace.nccl("allreduce_", 100 * number + 10, metadata("allreduce", 1))
    trace.span("torch::distributed::reducer::mul_out", 402, 3)
    trace.annotation("redistribute [R] -> [S(1)]", 500, 50, tid=11)
    tables = load(trace)
    assert tables.collectives.select("cause", "phase", "module", "redistribution_id").rows() == [
        ("redistribution", "backward", None, 0),
        ("fsdp", "forward", "layers.1", None),
        ("unknown", "optimizer", None, None),
        ("compiled", None, None, None),
        ("ddp", "backward", None, None),
        ("unknown", "backward", None, None),
    ]
    assert tables.collectives["cause_detail"].drop_nulls().to_list() == ["unshard"]
    assert tables.redistributions.select("id", "src", "dst", "autograd_node", "start_ns").rows() == [
        (0, "[S(0), P(max)]", "[R, R]", "MmBackward0", BASE_NS + 1000),
        (1, "[R]", "[S(1)]", None, BASE_NS + 500_000),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_overlap_equals_a_count_of_microseconds(load, seed):
    draw, trace = random.Random(seed), Trace()
    trace.annotation("ProfilerStep#1", 0, 600)
    trace.annotation("ProfilerStep#2", 600, 600)
    busy = {
        (kind, early): set() for kind in ("ncclKernel_X", "gemm", "Memcpy DtoD") for early in (True, False)
    }
    for _ in range(60):
        name, start, length = draw.choice(list(busy))[0], draw.randrange(50, 1000), draw.randrange(1, 40)
        trace.kernel(name, start, length, launched=start - 50)
        busy[name, start - 50 < 600].update(range(start, start + length))

    def percent(*parts):
        talking, computing = (
            {t for part in parts for t in busy[name, part]} for name in ("ncclKernel_X", "gemm")
        )
        return pytest.approx(100 * len(talking & computing) / len(talking))

    assert overlap(load(trace)).row(0)[2:] == (percent(True), percent(True, False))


def public_traces(name):
    folder = ROOT.parent / "shared" / "traces" / name
    if not folder.is_dir():
        pytest.skip("the public traces are not beside this checkout")
    return folder


def test_reference_values_of_a_trace_with_metadata():
    tables = read(public_traces("hta_nccl"))
    table = tables.collectives
    assert dict(table["op"].value_counts().rows()) == {"all_reduce": 15, "broadcast": 6}
    assert table["device_ns"].sum() == overlap(tables)["kernel_ns"].item() == 46_876_493
    longest = table.sort("device_ns").select("device_ns", "op", "in_numel", "dtype").row(-1)
    assert longest == (5_993_392, "all_reduce", 2_049_000, "float32")
    assert round(overlap(tables)["overlap_percent"].item(), 2) == 14.31


def test_reference_values_of_a_gloo_trace():
    tables = read(public_traces("hta_gloo"))
    assert tables.collectives.select("rank", "op").rows() == [(34, "all_reduce")] * 10
    assert tables.world_size == 300


def test_reference_values_of_old_traces_through_the_report():
    folder = public_traces("param_dlrm")
    kernel_ns = [1000 * time for time in (5798, 11336, 3492, 9774, 6587, 6251, 3558, 1746)]
    ranks = read(folder).collectives.group_by("rank", maintain_order=True)
    counts = ranks.agg(pl.len(), (pl.col("op") == "all_to_all").sum(), pl.col("device_ns").sum())
    assert counts.rows() == [(rank, 8, 5, time) for rank, time in enumerate(kernel_ns)]
    rows = json.loads(command("-m", "commtrace", "report", folder, "--json").stdout)["overlap"]
    assert [row["kernel_ns"] for row in rows] == kernel_ns
    assert [row["overlap_percent"] for row in rows] == [4.5, 2.47, 7.88, 3.31, 0.56, 0.64, 7.56, 9.51]


def _profile_each_operation(folder, record_shapes):
    import torch
    import torch.distributed as dist

    rank, block = dist.get_rank(), torch.ones(4, 3)
    pair = [block.clone(), block.clone()]
    with torch.profiler.profile(record_shapes=record_shapes) as profiler:
        dist.all_reduce(block.double(), async_op=True).wait()
        dist.broadcast(block, 1)
        dist.all_gather(pair, block)
        dist.reduce_scatter(block, pair)
        dist.all_to_all_single(torch.ones(2 + 4 * rank, 3), block, [1 + 2 * rank] * 2, [1, 3])
        dist.gather(block, pair if rank else None, 1)
        dist.scatter(block, pair if rank else None, 1)
        dist.recv(block, 0, tag=7) if rank else dist.send(block, 1, tag=7)
        dist.monitored_barrier()
        dist.barrier()
    path = Path(folder) / f"{rank}.json"
    profiler.export_chrome_trace(str(path))
    # Other tests have left their groups in this process.
    trace = json.loads(path.read_text())
    del trace["distributedInfo"]["pg_config"][1:]
    path.write_text(json.dumps(trace))


@pytest.mark.parametrize("record_shapes", [True, False])
def test_a_real_gloo_profile_has_one_finished_row_for_each_call(two_ranks, tmp_path, record_shapes):
    two_ranks.run(_profile_each_operation, str(tmp_path), record_shapes)
    table = read(tmp_path).collectives
    expected = [
        ("all_reduce", 96, 96, None),
        ("broadcast", 48, 48, 1),
        ("all_gather", 48, 96, None),
        ("reduce_scatter", 96, 48, None),
        ("all_to_all", 48, 24, None),
        ("gather", 48, 0, 1),
        ("scatter", 0, None, 1),  # only the root's events give the element type
        ("send", 48, 0, 1),
        ("barrier", 0, 0, None),
        ("barrier", 0, 0, None),
    ]
    assert table["op"].to_list()[:10] == [row[0] for row in expected]
    assert table.height == 20
    assert table.select((pl.col("done_ns") > pl.col("issue_ns")).fill_null(False).all()).item()
    if record_shapes:
        assert table.filter(rank=0).select("op", "in_bytes", "out_bytes", "peer").rows() == expected
        assert table.filter(op="all_to_all")["out_splits"].to_list() == [[3, 3], [9, 9]]
        assert table.filter(op="recv").select("rank", "peer", "tag", "in_bytes").rows() == [(1, 0, 7, 0)]
    else:
        assert table.filter(op="all_reduce")["in_bytes"].to_list() == [None, None]
