"""Where a stream was made to wait for a collective, which says how much of it held up the computation."""

import time

import pytest
import torch
import torch.distributed as dist

import commtrace
from commtrace.tables.reader import read
from tests.gpu import cases
from tests.gpu.cases import busy, large
from tests.gpu.worlds import BACKENDS
from tests.support.generated_runs import MS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", BACKENDS)]

PLACING_CALLS = 20


def calls_and_waits(folder):
    tables = read(folder)
    return (table.filter(rank=0).to_dicts() for table in (tables.collectives, tables.stream_waits))


def wait_in_each_way(folder):
    tensor, side = large(), torch.cuda.Stream()
    dist.barrier()
    with commtrace.trace(folder):
        # Records can be compared only once a few calls have placed the device's clock on the host's.
        for _ in range(PLACING_CALLS):
            dist.all_reduce(tensor[:1])
            torch.cuda.synchronize()
            time.sleep(0.002)
        # The host queues everything while this holds the stream, so the times are the device's alone.
        busy(500)
        dist.all_reduce(tensor, async_op=True).wait()
        hidden = dist.all_reduce(tensor, async_op=True)
        busy(100)
        hidden.wait()
        hidden.wait()
        with torch.cuda.stream(side):
            hidden.wait()
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True)
        torch.cuda.synchronize()


def test_each_stream_that_waits_has_one_record(nccl_ranks, backend, tmp_path):
    nccl_ranks.run(wait_in_each_way, tmp_path, backend=backend)
    calls, waits = calls_and_waits(tmp_path)
    exposed, hidden, blocking, _ = calls[PLACING_CALLS:]
    assert [wait["collective_id"] for wait in waits] == [exposed["id"], hidden["id"], hidden["id"]]
    at_once, later, on_the_side = waits
    assert at_once["stream"] == later["stream"] == blocking["_stream"]
    assert len({at_once["stream"], on_the_side["stream"], exposed["_stream"]}) == 3
    assert at_once["reached_ns"] <= exposed["start_ns"] + MS
    assert later["reached_ns"] > hidden["done_ns"]
    assert all(wait["issue_ns"] <= wait["reached_ns"] + MS for wait in waits)


def trace_training(case, folder):
    with commtrace.trace(folder):
        getattr(cases, case)()
        torch.cuda.synchronize()


@pytest.mark.parametrize(("case", "op"), [("ddp", "all_reduce"), ("fsdp", "all_gather")])
def test_waits_through_futures_and_events_are_recorded(nccl_ranks, backend, tmp_path, case, op):
    nccl_ranks.run(trace_training, case, tmp_path, backend=backend)
    calls, waits = calls_and_waits(tmp_path)
    needed = {call["id"] for call in calls if call["op"] == op and call["cause"] == case}
    assert len(needed) >= cases.ROUNDS
    assert needed <= {wait["collective_id"] for wait in waits if wait["reached_ns"] is not None}
