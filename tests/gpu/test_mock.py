"""The mock is the other tests' oracle, so here it is held to arithmetic, without the tracer."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.mock_gpu.logs import calls_logged_since, cuda_calls_so_far
from tests.support.generated_runs import MS

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


def gather_with_a_late_rank():
    began = time.time_ns()
    dist.barrier()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    part, whole = torch.tensor([dist.get_rank()] * 1000).cuda(), torch.empty(2000, dtype=int, device="cuda")
    torch.cuda._sleep((500 + 300 * dist.get_rank()) * MS)
    start.record()
    dist.all_gather_into_tensor(whole, part)
    end.record()
    values = whole.tolist()
    return values, start.elapsed_time(end) * MS, calls_logged_since(began)[-1]


def test_a_collective_waits_for_its_members_and_events_agree_with_the_log(nccl_ranks):
    results = nccl_ranks.run(gather_with_a_late_rank)
    last_start = max(call["start_ns"] for _, _, call in results)
    for values, elapsed_ns, call in results:
        assert values == [0] * 1000 + [1] * 1000
        assert (call["op"], call["bytes"]) == ("all_gather", 8000)
        assert call["end_ns"] - last_start == 8000 / 0.2
        assert elapsed_ns == pytest.approx(call["end_ns"] - call["start_ns"], abs=1000)


def calls_of_three_records():
    event = torch.cuda.Event()
    before = cuda_calls_so_far()
    for _ in range(3):
        event.record()
    return (cuda_calls_so_far() - before)[threading.get_native_id(), "cudaEventRecordWithFlags"]


def test_the_tally_counts_a_threads_calls(nccl_ranks):
    assert nccl_ranks.run(calls_of_three_records) == [3, 3]
