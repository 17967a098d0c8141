"""What tracing adds to a job on the device, and what it must leave alone."""

import threading
import time
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

import commtrace
from tests.capture.helpers import named, profiler_events, rows
from tests.gpu.cases import busy, large
from tests.gpu.worlds import BACKENDS
from tests.mock_gpu.logs import cuda_calls_so_far

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", BACKENDS)]

CALLS = 50
# torch tags these too.
NO_CALLS = "wait", "init", "broadcastUniqueNCCLID"
# Each of these can hold the host, or a stream, until the device has caught up.
SYNCHRONISING = {
    "cudaDeviceSynchronize",
    "cudaEventSynchronize",
    "cudaStreamSynchronize",
    "cudaMalloc",
    "cudaFree",
    "cudaHostAlloc",
    "cudaEventDestroy",
    "cudaLaunchHostFunc",
}
# These send nothing to the device, and the backend's own number of them depends on timing.
ON_THE_HOST = {
    "cudaGetDevice",
    "cudaGetLastError",
    "cuDevicePrimaryCtxGetState",
    "cudaEventQuery",
    "cudaEventCreateWithFlags",
}
# An event on each side of the kernel, and one where a stream waits for it.
ADDED_TO_EACH = {
    "blocking": {"cudaEventRecord": 2, "cudaStreamGetCaptureInfo": 1},
    "waited": {"cudaEventRecord": 3, "cudaStreamGetCaptureInfo": 2},
    "unwaited": {"cudaEventRecord": 2, "cudaStreamGetCaptureInfo": 1},
}


def blocking(tensor):
    dist.all_reduce(tensor)


def waited(tensor):
    dist.all_reduce(tensor, async_op=True).wait()


def unwaited(tensor):
    dist.all_reduce(tensor, async_op=True)


def cuda_calls_of(call, tensor):
    """Those of this thread and those of the others, while CALLS calls stand in the stream's queue."""
    before, began = cuda_calls_so_far(), time.monotonic()
    busy(200)
    for _ in range(CALLS):
        call(tensor)
    torch.cuda.synchronize()
    own, others = Counter(), Counter()
    for (thread, name), count in (cuda_calls_so_far() - before).items():
        (own if thread == threading.get_native_id() else others)[name] += count
    return own, others, time.monotonic() - began


def cuda_calls_with_and_without_tracing():
    tensor, counts = large(8), {}
    blocking(tensor)
    for call in (blocking, waited, unwaited):
        untraced = cuda_calls_of(call, tensor)
        with commtrace.trace() as tracer:
            cuda_calls_of(call, tensor)
            # Reading the rows collects the finished calls, which hands their events back to the pool.
            rows(tracer)
            counts[call.__name__] = untraced, cuda_calls_of(call, tensor)
    return counts


@pytest.mark.mock_gpu
def test_cuda_calls_added_to_a_collective(nccl_ranks, backend):
    counts = nccl_ranks.run(cuda_calls_with_and_without_tracing, backend=backend)[0]
    for call, ((own, others, _), (traced_own, traced_others, seconds)) in counts.items():
        added_here, added_elsewhere = traced_own - own, traced_others - others
        added = {name: count / CALLS for name, count in added_here.items() if name not in ON_THE_HOST}
        assert added == ADDED_TO_EACH[call]
        assert SYNCHRONISING.isdisjoint(added_here + added_elsewhere), call
        # Polling every call in flight would take CALLS queries a millisecond.
        assert added_elsewhere["cudaEventQuery"] < 5 * 1000 * seconds + 10 * CALLS, call


def gather_behind_a_kernel(is_async):
    part, whole = torch.full((4,), dist.get_rank()).cuda(), torch.empty(8, dtype=torch.int64, device="cuda")
    dist.barrier()
    with commtrace.trace() as tracer:
        busy(1000)
        work = dist.all_gather_into_tensor(whole, part, async_op=is_async)
        if is_async:
            work.wait()
        was_still_busy = not torch.cuda.current_stream().query()
        values = whole.tolist()
    return was_still_busy, values, rows(tracer)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_host_runs_ahead_and_the_data_arrives(nccl_ranks, backend, is_async):
    for was_still_busy, values, (row,) in nccl_ranks.run(gather_behind_a_kernel, is_async, backend=backend):
        assert was_still_busy
        assert values == [0] * 4 + [1] * 4
        assert row["issue_ns"] + row["blocked_ns"] < row["start_ns"] <= row["done_ns"]


def memory_held_by_calls_in_flight(is_traced):
    dist.barrier()
    with commtrace.trace() if is_traced else nullcontext():
        # The newer backend lets go of tensors as it finds calls finished, so none may finish meanwhile.
        busy(500)
        before = torch.cuda.memory_allocated()
        dist.all_gather_into_tensor(large(2 << 20), large(1 << 20))
        dist.all_gather_into_tensor(large(2 << 20), large(1 << 20), async_op=True).wait()
        return (torch.cuda.memory_allocated() - before) >> 20


def test_tracing_holds_no_device_memory(nccl_ranks, backend):
    untraced, traced = (
        nccl_ranks.run(memory_held_by_calls_in_flight, on, backend=backend) for on in (False, True)
    )
    assert traced == untraced


def tags_in_a_profile(is_traced):
    """The profile's calls, each with the tags inside it, and all its tags."""
    x, y, rank = large(8), large(8), dist.get_rank()
    profile = torch.profiler.profile(activities=[ProfilerActivity.CPU])
    with commtrace.trace() if is_traced else nullcontext(), profile:
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
        dist.all_gather([large(8), large(8)], x)
        dist.reduce_scatter_tensor(x, large(16), async_op=True).wait()
        dist.all_to_all_single(y, x)
        (dist.send, dist.recv)[rank](x, 1 - rank)
        dist.barrier()
        batch = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    events = profiler_events(profile)
    tags = [(tag["ts"], tag["args"]["Collective name"]) for tag in named(events, "record_param_comms")]
    tags = [(start, name) for start, name in tags if name not in NO_CALLS]
    inside_each = [
        [name for start, name in tags if 0 <= start - call["ts"] <= call["dur"]]
        for call in named(events, "c10d::")
    ]
    return inside_each, [name for _, name in tags]


def test_a_profile_has_one_tag_for_each_call(nccl_ranks, backend):
    (_, untraced), (inside_each, traced) = (
        nccl_ranks.run(tags_in_a_profile, is_traced, backend=backend)[0] for is_traced in (False, True)
    )
    assert traced == untraced
    # The older backend tags each call of a batch, and the newer one the batch as a whole.
    in_the_batch = 0 if "batch_op_issue" in untraced else 1
    assert [len(tags) for tags in inside_each] == [1] * 7 + [in_the_batch] * 2, inside_each
