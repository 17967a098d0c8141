"""Waits that pass the Work by. Rank 1 is late by a planted sleep, and the job reads the clock itself."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.checkpoint import checkpoint

import commtrace
from tests.capture.helpers import rows

DELAY = 0.3
DELAY_NS = DELAY * 1e9
# The journal's Unix times come from two readings of different clocks.
SLACK_NS = 5e6

WAITS = {
    "own": lambda future: future.wait(),
    "chained": lambda future: future.then(lambda done: done.wait()).then(lambda done: 0).wait(),
    "all": lambda future: torch.futures.wait_all([future]),
}


def trace_python_wait(how):
    with commtrace.trace() as tracer:
        dist.barrier()
        time.sleep(2 * DELAY * dist.get_rank())
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        time.sleep(DELAY / 3)
        before = time.time_ns()
        WAITS[how](future)
        after = time.time_ns()
        other = torch.futures.Future()
        threading.Timer(DELAY, other.set_result, [1]).start()
        other.wait()
    return rows(tracer, op="all_reduce")[0], before, after


@pytest.mark.parametrize("how", WAITS)
def test_a_wait_on_a_future_is_the_calls(two_ranks, how):
    results = two_ranks.run(trace_python_wait, how)
    for call, before, after in results:
        assert before - SLACK_NS < call["wait_ns"] < after + SLACK_NS
        assert call["blocked_ns"] < after - call["issue_ns"] - DELAY_NS / 4
    (held, _, _), (late, _, _) = results
    assert held["wait_ns"] + held["blocked_ns"] > late["issue_ns"] - SLACK_NS


class Layers(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(3))
        self.checkpointed = checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if self.checkpointed else layer(x)
            if layer is self.layers[0] and dist.get_rank() == 1:
                x.register_hook(lambda _: time.sleep(DELAY))
        return x


def trace_ddp(variant):
    options = {"static_graph": variant == "static", "find_unused_parameters": variant == "unused"}
    model = nn.parallel.DistributedDataParallel(
        Layers(variant == "checkpointed"), bucket_cap_mb=0.01, **options
    )
    if variant == "hook":
        model.register_comm_hook(None, fp16_compress_hook)
    ends = []
    with commtrace.trace() as tracer:
        for _ in range(3):
            loss = model(torch.ones(1, 64, requires_grad=True)).sum()
            dist.barrier()
            loss.backward()
            ends.append(time.time_ns())
            commtrace.step()
    calls = rows(tracer, op="all_reduce")
    return [([call for call in calls if call["step"] == step], end) for step, end in enumerate(ends)]


@pytest.mark.parametrize("variant", ["plain", "hook", "checkpointed", "static", "unused"])
def test_ddps_wait_for_a_late_peer_is_counted_once(two_ranks, variant):
    for (calls, end), (late_calls, _) in zip(*two_ranks.run(trace_ddp, variant), strict=True):
        last_issue = max(call["issue_ns"] for call in calls)
        assert all(last_issue < call["wait_ns"] < end + SLACK_NS for call in calls)
        first_wait = min(call["wait_ns"] for call in calls)
        blocked = sum(call["blocked_ns"] for call in calls)
        assert blocked > (late_calls[-1]["issue_ns"] - first_wait) / 2
        assert blocked < end - calls[0]["issue_ns"] + SLACK_NS
    # Only the last bucket is late.
    buckets = [call for call in calls if call["bucket"] is not None]
    assert len(buckets) > 1
    assert (
        buckets[-1]["wait_ns"] + buckets[-1]["blocked_ns"]
        > late_calls[len(buckets) - 1]["issue_ns"] - SLACK_NS
    )


def trace_ddp_held():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    loss, seen = model(torch.ones(1, 2)).sum(), []
    signal = dist.new_group()

    def watch():
        deadline = time.monotonic() + 60
        while not seen and time.monotonic() < deadline:
            calls = tracer.run._tables.collectives.filter(op="all_reduce", _waiting=True)
            seen.extend(calls.drop_nulls("wait_ns")["status"])
        dist.barrier(signal)

    with commtrace.trace() as tracer:
        watcher = threading.Thread(target=watch if dist.get_rank() == 0 else lambda: dist.barrier(signal))
        watcher.start()
        if dist.get_rank() == 1:
            watcher.join()
        loss.backward()
        watcher.join()
    dist.destroy_process_group(signal)
    return seen


def test_a_rank_that_ddp_holds_is_seen_waiting(two_ranks):
    assert two_ranks.run(trace_ddp_held)[0] == ["pending"]


def test_the_methods_are_put_back(fake_world):
    def methods():
        return vars(torch._C.Future)["wait"], vars(dist.Work)["get_future"], torch._C._collect_all

    before = methods()
    with commtrace.trace():
        future = torch.futures.Future()
        future.set_exception(KeyError("mine"))
        with pytest.raises(KeyError, match="mine"):
            future.wait()
    assert methods() == before
