"""What tests/capture/test_device.py shows on a simulated device, on a real one."""

import time

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.capture.helpers import named, profiler_events, rows

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 500_000_000  # a few tenths of a second


@pytest.fixture
def tensor():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore(), device_id=device)
    tensor = torch.ones(1 << 24, device=device)
    dist.all_gather_into_tensor(torch.empty_like(tensor), tensor)
    torch.cuda.synchronize()
    yield tensor
    dist.destroy_process_group()


@pytest.mark.parametrize("is_async", [False, True])
def test_times_are_the_devices_and_the_host_is_not_held(tensor, is_async):
    output = torch.empty_like(tensor)
    with commtrace.trace() as tracer:
        torch.cuda._sleep(BUSY_CYCLES)
        work = dist.all_gather_into_tensor(output, tensor, async_op=is_async)
        if is_async:
            work.wait()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    (row,) = rows(tracer)
    assert row["status"] == "done"
    assert row["issue_ns"] + row["blocked_ns"] < row["start_ns"] <= row["done_ns"]
    assert is_async or row["device_ns"] == row["done_ns"] - row["start_ns"] > 0
    assert torch.equal(output, tensor)


def test_batched_sends_and_receives_complete(tensor):
    received = torch.empty_like(tensor)
    with commtrace.trace() as tracer:
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, tensor, 0), dist.P2POp(dist.irecv, received, 0)]
        ):
            work.wait()
        torch.cuda.synchronize()
    assert rows(tracer, "op", "status") == [("send", "done"), ("recv", "done")]
    assert torch.equal(received, tensor)


def test_graph_capture_is_unharmed(tensor):
    output, graph = torch.zeros_like(tensor), torch.cuda.CUDAGraph()
    with commtrace.trace() as tracer:
        dist.all_reduce(tensor)
        with torch.cuda.graph(graph):
            dist.all_gather_into_tensor(output, tensor)
        graph.replay()
        torch.cuda.synchronize()
    assert torch.equal(output, tensor)
    assert rows(tracer, "status", "done_ns", op="all_gather") == [("done", None)]


def test_nccls_own_profiler_tag_is_not_doubled(tensor):
    with commtrace.trace(), torch.profiler.profile() as profile:
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
    tags = named(profiler_events(profile), "record_param_comms")
    assert [tag["args"]["Collective name"] for tag in tags].count("allreduce") == 1


def test_a_capture_is_unharmed_while_an_earlier_call_is_still_polled(tensor):
    output, graph = torch.zeros_like(tensor), torch.cuda.CUDAGraph()
    with commtrace.trace() as tracer:
        torch.cuda._sleep(BUSY_CYCLES)
        dist.all_gather_into_tensor(output, tensor)
        # Not torch.cuda.graph(), which would first wait for the device.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            output.add_(1)
            time.sleep(0.5)
            graph.capture_end()
        torch.cuda.synchronize()
    graph.replay()
    assert torch.equal(output, tensor + 1)
    assert rows(tracer)[0]["device_ns"] > 0
