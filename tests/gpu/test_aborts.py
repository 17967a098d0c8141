"""An abort ends a hung kernel, and the events behind it then fire as if it had succeeded."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group, _get_default_store

import commtrace
from tests.capture.helpers import rows
from tests.gpu.cases import large
from tests.gpu.worlds import BACKENDS

pytestmark = pytest.mark.gpu


def abort_a_call_that_rank_one_skips(is_async):
    tensor, store = large(8), _get_default_store()
    with commtrace.trace() as tracer:
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        if dist.get_rank() == 0:
            dist.all_reduce(tensor, async_op=is_async)
            time.sleep(0.2)
            hung = rows(tracer, "status")
            store.set("hung", "")
        else:
            hung = store.wait(["hung"])
        _abort_process_group()
        torch.cuda.synchronize()
    return hung, rows(tracer)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_an_abort_ended_has_failed(nccl_ranks, backend, is_async):
    hung, (healthy, aborted) = nccl_ranks.run(abort_a_call_that_rank_one_skips, is_async, backend=backend)[0]
    assert hung == [("done",), ("pending",)]
    assert (healthy["status"], aborted["status"]) == ("done", "failed")
    assert aborted["error"]
    assert aborted["device_ns"] is None
