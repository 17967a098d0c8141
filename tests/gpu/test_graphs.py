"""CUDA graphs: a capture is no call, and each replay has the rows that the same step has in eager mode."""

import functools
import threading
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import commtrace
from commtrace.cli import main
from tests.capture.helpers import rows
from tests.causes.support import line, rows_of
from tests.gpu.cases import busy, large
from tests.gpu.oracle import pair_up
from tests.gpu.worlds import BACKENDS
from tests.mock_gpu.logs import calls_logged_since, cuda_calls_so_far
from tests.support import gpus
from tests.support.generated_runs import MS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", [b for b in BACKENDS if b != "nccl-lazy"])]

REPLAYS = 4
each_way_to_capture = pytest.mark.parametrize("way", ["graph", "make_graphed_callables"])


class SequenceParallelLayer(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.scale = nn.Parameter(large(1024))

    def forward(self, x):
        whole = DTensor.from_local(x, self.mesh, [Shard(0)]).redistribute(placements=[Replicate()])  # gathers
        partial = whole.to_local(grad_placements=[Partial()]) * self.scale
        busy(5)
        part = DTensor.from_local(partial, self.mesh, [Partial()]).redistribute(placements=[Shard(0)])  # sums
        return part.to_local()


def graphed_step(way, model, x):
    """Captures the model's forward and backward, and returns what replays them."""
    if way == "make_graphed_callables":
        graphed = torch.cuda.make_graphed_callables(model, (x,), num_warmup_iters=1)
        return lambda: graphed(x).sum().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x).sum().backward()
    return graph.replay


def train(way, folder):
    """Step 0 is eager, step 1 captures, and each later one replays and then makes an eager call."""
    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
    model = nn.Sequential(SequenceParallelLayer(mesh), SequenceParallelLayer(mesh))
    x = torch.ones(512, 1024, device="cuda", requires_grad=True)
    began = time.time_ns()
    with commtrace.trace(folder) as tracer:
        with torch.cuda.stream(torch.cuda.Stream()):
            model(x).sum().backward()
        commtrace.step()
        replay = graphed_step(way, model, x)
        commtrace.step()
        for _ in range(REPLAYS):
            replay()
            dist.all_reduce(large())
            # The next replay would overwrite the times of this one's calls.
            torch.cuda.synchronize()
            rows(tracer)
            commtrace.step()
    return rows(tracer), calls_logged_since(began) if gpus.are_mocked() else None


@pytest.fixture(scope="module")
def trained(nccl_ranks, tmp_path_factory):
    @functools.cache
    def run(backend, way):
        folder = tmp_path_factory.mktemp(way)
        return folder, nccl_ranks.run(train, way, folder, backend=backend)

    return run


@each_way_to_capture
def test_a_replay_has_the_rows_of_an_eager_step(trained, backend, way):
    calls = rows_of(commtrace.load(trained(backend, way)[0]))
    columns = (
        "rank",
        "op",
        "in_bytes",
        "out_bytes",
        "mesh_dim",
        "module",
        "phase",
        "source",
        "src",
        "dst",
        "shape",
    )

    def described(chosen):
        return [{name: call[name] for name in columns} for call in chosen]

    eager = described(call for call in calls if call["step"] == 0)
    assert Counter(
        (call["phase"], call["src"], call["dst"], call["source"])
        for call in eager
        if call["phase"] == "forward"
    ) == {
        ("forward", "[S(0)]", "[R]", line(SequenceParallelLayer, "gathers")): 4,
        ("forward", "[P]", "[S(0)]", line(SequenceParallelLayer, "sums")): 4,
    }
    assert len(eager) == 16
    for step in range(2, 2 + REPLAYS):
        replayed = [call for call in calls if call["step"] == step and call["replay_id"] is not None]
        assert described(replayed) == eager


@each_way_to_capture
def test_a_capture_has_no_rows(trained, backend, way):
    calls = commtrace.load(trained(backend, way)[0]).collectives
    # make_graphed_callables first runs the step once, for real.
    assert calls.filter(rank=0, step=1).height == (8 if way == "make_graphed_callables" else 0)


@each_way_to_capture
def test_replayed_calls_match_across_ranks_and_end(trained, backend, way):
    folder, _ = trained(backend, way)
    calls = commtrace.load(folder).collectives
    first, second = (calls.filter(rank=rank).select("seq", "op", "match_id").rows() for rank in (0, 1))
    assert first == second
    assert len(first) > 8 * REPLAYS
    assert [seq for seq, _, _ in first] == list(range(len(first)))
    assert calls["match_id"].null_count() == 0
    assert set(calls["status"]) == {"done"}
    assert main(["diagnose", str(folder)]) == 0


@each_way_to_capture
def test_each_replay_has_a_span_that_holds_its_calls(trained, backend, way):
    run = commtrace.load(trained(backend, way)[0])
    replays = {(replay["rank"], replay["id"]): replay for replay in run.replays.to_dicts()}
    # make_graphed_callables has one graph for the forward, and one for the backward.
    assert len(replays) == 2 * REPLAYS * (2 if way == "make_graphed_callables" else 1)
    for call in run.collectives.drop_nulls("replay_id").to_dicts():
        replay = replays[call["rank"], call["replay_id"]]
        assert replay["step"] == call["step"]
        assert replay["start_ns"] - MS <= call["start_ns"] <= call["done_ns"] <= replay["done_ns"] + MS


@pytest.mark.mock_gpu
@each_way_to_capture
def test_replayed_rows_are_the_kernels_that_ran(trained, backend, way):
    for its_rows, logged in trained(backend, way)[1]:
        pairs = pair_up(its_rows, logged)
        for pair in pairs:
            assert pair.row["op"] == pair.kernel["op"]
            assert (pair.row["replay_id"] is not None) == pair.kernel["replayed"]
        assert [pair for pair in pairs if not pair.is_within_tolerance()] == []


def captured_all_reduces(count, tensor):
    dist.all_reduce(tensor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            dist.all_reduce(tensor)
    return graph


def replay_back_to_back():
    began = time.time_ns()
    with commtrace.trace() as tracer:
        graph, tensor = torch.cuda.CUDAGraph(), large()
        dist.all_reduce(tensor)
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
            dist.all_reduce(tensor[: len(tensor) // 2], async_op=True).wait()
        for number in range(6):
            # Each replay's first call waits a different time for rank 1, so a neighbour's times would show.
            busy(10 * number * dist.get_rank())
            graph.replay()
        torch.cuda.synchronize()
    return rows(tracer), calls_logged_since(began)


@pytest.mark.mock_gpu
def test_a_replay_never_gets_the_times_of_another(nccl_ranks, backend):
    for its_rows, logged in nccl_ranks.run(replay_back_to_back, backend=backend):
        pairs = pair_up(its_rows, logged)
        assert len(pairs) == 1 + 6 * 2
        exact = [pair for pair in pairs if pair.row["done_exact"]]
        assert [pair for pair in exact if not pair.is_within_tolerance()] == []
        for pair in pairs:
            assert pair.row["done_ns"] - pair.row["start_ns"] >= pair.true_ns - pair.tolerance_ns


def cuda_calls_of_a_replay(count):
    tensor = large(8)
    with commtrace.trace() as tracer:
        graph = captured_all_reduces(count, tensor)
        graph.replay()
        torch.cuda.synchronize()
        rows(tracer)
        before = cuda_calls_so_far()
        graph.replay()
        added = cuda_calls_so_far() - before
        torch.cuda.synchronize()
    return {name: calls for (thread, name), calls in added.items() if thread == threading.get_native_id()}


@pytest.mark.mock_gpu
def test_a_replay_makes_the_same_cuda_calls_however_many_collectives_it_has(nccl_ranks, backend):
    few, many = (nccl_ranks.run(cuda_calls_of_a_replay, count, backend=backend)[0] for count in (1, 50))
    assert few["cudaGraphLaunch"] == 1
    assert many == few


def replay_a_graph_from_before_the_trace():
    tensor = large(8)
    graph = captured_all_reduces(2, tensor)
    with commtrace.trace() as tracer:
        graph.replay()
        graph.replay()
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
    return rows(tracer, "op", "status"), tracer.run.notes


def test_a_graph_from_before_the_trace_gets_a_note(nccl_ranks, backend):
    calls, notes = nccl_ranks.run(replay_a_graph_from_before_the_trace, backend=backend)[0]
    assert calls == [("all_reduce", "done")]
    assert sum("graph" in note and "before" in note for note in notes) == 1


def replay_after_the_trace():
    part, whole = torch.tensor([dist.get_rank()]).cuda(), torch.tensor([7, 7]).cuda()
    dist.barrier()
    graph = torch.cuda.CUDAGraph()
    with commtrace.trace() as tracer, torch.cuda.graph(graph):
        dist.all_gather_into_tensor(whole, part)
    after_capture = whole.tolist()
    graph.replay()
    return after_capture, whole.tolist(), rows(tracer)


def test_a_graph_outlives_the_trace_that_saw_its_capture(nccl_ranks, backend):
    assert nccl_ranks.run(replay_after_the_trace, backend=backend) == [([7, 7], [0, 1], [])] * 2


def capture_while_a_call_is_in_flight():
    tensor, source, copy = large(), torch.tensor([1, 2]).cuda(), torch.tensor([0, 0]).cuda()
    dist.barrier()
    graph = torch.cuda.CUDAGraph()
    with commtrace.trace() as tracer:
        busy(100)
        dist.all_reduce(tensor)
        # Not torch.cuda.graph(), which would first wait for the device.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            copy.copy_(source)
            time.sleep(0.3)
            graph.capture_end()
        torch.cuda.synchronize()
        graph.replay()
        return copy.tolist(), rows(tracer), tracer.run.notes


def test_a_capture_is_unharmed_while_an_earlier_call_is_polled(nccl_ranks, backend):
    for values, (row,), notes in nccl_ranks.run(capture_while_a_call_is_in_flight, backend=backend):
        assert values == [1, 2]
        assert row["device_ns"] > 0
        assert [note for note in notes if "graph" in note] == []
