"""Calls on a backend other than NCCL, whose launches cannot be seen. The mock GPU has no such backend."""

import os
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.capture.helpers import import_extension, rows
from tests.support.ranks import Pool

MS = 1_000_000
SUCCESS, TIMEOUT = 0, 1


@pytest.fixture(scope="module")
def pool():
    # A device cannot be unregistered, so it gets a process of its own.
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.fixture
def simulate(pool, extension_path):
    return lambda scenario: pool.run(run_scenario, extension_path, scenario)[0]


class Rig:
    def __init__(self, device):
        self.device = device
        self.group = device.simulated_group()
        self.tensor = device.simulated_tensor(8)
        device.set_collective_duration(20 * MS)

    def all_reduce(self, is_async=True):
        options = dist.AllreduceOptions()
        options.asyncOp = is_async
        return self.group.allreduce([self.tensor], options)


def run_scenario(extension_path, scenario):
    """Returns the rows, with each true start and end beside them."""
    rig = Rig(import_extension(extension_path))
    with commtrace.trace() as tracer:
        # Meets the group and the stack, so that the host is quick from here on, then puts it far ahead.
        rig.all_reduce(is_async=False)
        rig.device.compute(500 * MS)
        scenario(rig)
        rig.device.drain()
        time.sleep(0.05)
        rig.device.run_watchdog(SUCCESS)
    assert rig.device.misuses() == 0
    to_unix = time.time_ns() - time.monotonic_ns()
    truth = [(start + to_unix, end + to_unix) for start, end in rig.device.truth()]
    return rows(tracer)[1:], truth[1:]


def assert_bounded(row, truth):
    assert (row["status"], row["done_exact"], row["device_ns"]) == ("done", False, None)
    assert row["done_ns"] > truth[1] - MS


def synchronous(rig):
    assert rig.all_reduce(is_async=False) is None


def waited_at_once(rig):
    rig.all_reduce().wait()


def test_a_blocking_call_has_the_devices_times_and_not_the_enqueues(simulate):
    (row,), (truth,) = simulate(synchronous)
    assert (row["status"], row["done_exact"]) == ("done", True)
    assert row["device_ns"] == pytest.approx(truth[1] - truth[0], abs=10_000)
    assert (row["start_ns"], row["done_ns"]) == pytest.approx(truth, abs=10 * MS)
    assert row["issue_ns"] + row["blocked_ns"] < row["start_ns"]


def blocking_behind_an_asynchronous_one(rig):
    work = rig.all_reduce()
    synchronous(rig)
    work.wait()


def test_a_call_that_may_have_queued_behind_another_has_no_device_time(simulate):
    (_, row), _ = simulate(blocking_behind_an_asynchronous_one)
    assert (row["status"], row["done_exact"], row["device_ns"]) == ("done", True, None)


def hidden_behind_compute(rig):
    work = rig.all_reduce()
    rig.device.compute(60 * MS)
    work.wait()


def only_its_future_is_used(rig):
    rig.all_reduce().get_future().wait()


@pytest.mark.parametrize("scenario", [waited_at_once, hidden_behind_compute, only_its_future_is_used])
def test_an_asynchronous_calls_end_is_an_upper_bound(simulate, scenario):
    (row,), (truth,) = simulate(scenario)
    assert_bounded(row, truth)


def batched(rig):
    rig.group._start_coalescing(rig.tensor.device)
    assert rig.group.send([rig.tensor], 1, 0) is None
    assert rig.group.recv([rig.tensor], 1, 0) is None
    rig.group._end_coalescing(rig.tensor.device).wait()


def test_batched_sends_and_receives_end_with_their_batch(simulate):
    (send, recv), (truth,) = simulate(batched)
    for row in (send, recv):
        assert_bounded(row, truth)
        assert row["wait_ns"] is not None


def timed_out(rig):
    rig.all_reduce()
    rig.device.run_watchdog(TIMEOUT)


def test_the_watchdogs_timeout_fails_the_call(simulate):
    (row,), _ = simulate(timed_out)
    assert (row["status"], row["error"]) == ("failed", "the backend's watchdog timed out")


def captured(rig):
    rig.device.set_capturing(True)
    synchronous(rig)
    waited_at_once(rig)
    rig.device.set_capturing(False)


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="this torch cannot tell")
def test_a_capture_is_no_call_and_nothing_is_recorded_into_it(simulate):
    assert simulate(captured)[0] == []


def without_a_watchdog(rig):
    with mock.patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
        only_its_future_is_used(rig)
        waited_at_once(rig)


def test_a_call_whose_end_nothing_will_report_does_not_look_hung(simulate):
    (unwaited, waited), _ = simulate(without_a_watchdog)
    assert (unwaited["status"], unwaited["done_ns"]) == ("done", None)
    assert waited["done_ns"] is not None


def poll_late_and_then_promptly(extension_path):
    rig = Rig(import_extension(extension_path))
    rig.device.set_polling_lag(200 * MS)
    with commtrace.trace() as tracer:
        rig.device.compute(100 * MS)
        for _ in range(40):
            synchronous(rig)
        time.sleep(0.5)
        rig.device.set_polling_lag(0)
        rig.device.drain()
    return rows(tracer)[1:]


def test_calls_keep_their_order_when_the_estimate_of_the_devices_clock_improves(pool, extension_path):
    (calls,) = pool.run(poll_late_and_then_promptly, extension_path)
    assert [call["device_ns"] for call in calls] == pytest.approx([20 * MS] * 39, abs=10_000)
    assert all(earlier["done_ns"] <= later["start_ns"] for earlier, later in pairwise(calls))


def end_the_trace_during_another_threads_first_call(extension_path):
    """Returns the names of the process's threads afterwards."""
    rig = Rig(import_extension(extension_path))
    inside, ended = threading.Event(), threading.Event()

    def pause_in_the_tracer(frame, *_):
        if frame.f_code.co_filename.startswith(str(Path(commtrace.__file__).parent)):
            inside.set()
            ended.wait()

    def call():
        sys.setprofile(pause_in_the_tracer)
        rig.all_reduce(is_async=False)

    thread = threading.Thread(target=call)
    with commtrace.trace():
        thread.start()
        assert inside.wait(60)
    ended.set()
    thread.join()
    rig.device.drain()
    return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]


def test_a_call_that_outlasts_the_trace_leaves_no_polling_thread(pool, extension_path):
    (threads,) = pool.run(end_the_trace_during_another_threads_first_call, extension_path)
    assert "commtrace-gpu" not in threads
