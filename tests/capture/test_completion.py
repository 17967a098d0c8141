"""When calls end and fail, and the ways in which wrapping a Work could change the job."""

import gc
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._subclasses.fake_tensor import FakeTensorMode

import commtrace
from tests.capture.helpers import rows

DELAY = 0.3
DELAY_NS = DELAY * 1e9


def trace_late_peer():
    dist.barrier()
    with commtrace.trace() as tracer:
        dist.barrier()
        time.sleep(DELAY * dist.get_rank())
        dist.all_reduce(torch.ones(1))
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.get_future().wait()
        time.sleep(DELAY)
        work.wait()
    return rows(tracer)[1:]


def test_blocked_time_is_the_wait_and_an_early_end_is_exact(two_ranks):
    (held, overlapped), (late, _) = two_ranks.run(trace_late_peer)
    assert held["done_ns"] >= late["issue_ns"] - 1e6
    assert held["blocked_ns"] > DELAY_NS / 2
    assert overlapped["done_exact"]
    assert overlapped["blocked_ns"] < overlapped["done_ns"] - overlapped["issue_ns"] + DELAY_NS / 2


def trace_works_without_futures():
    with commtrace.trace() as tracer:
        dist.barrier()
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1)
            dist.barrier()
            dist.barrier()
            time.sleep(DELAY)
            dist.send(torch.ones(1), 1)
        else:
            work = dist.irecv(torch.ones(1), 0)
            dist.barrier()
            time.sleep(DELAY / 10)
            assert rows(tracer, "status", "done_ns", "wait_ns", op="recv") == [("pending", None, None)]
            work.wait()
            dist.barrier()
            dist.recv(torch.ones(1), 0)
    return rows(tracer, "status", "done_exact", op="recv")


def test_an_end_seen_only_by_a_late_wait_is_an_upper_bound(two_ranks):
    assert two_ranks.run(trace_works_without_futures)[1] == [("done", False), ("done", True)]


def outcome_of(action):
    try:
        return action()
    except Exception as error:
        return type(error), str(error).partition("\n")[0]


def probe_works():
    """What a caller can see of each kind of Work."""
    other = 1 - dist.get_rank()
    seen = []
    receive = dist.irecv(torch.ones(1), other)
    for work in (
        dist.isend(torch.ones(1), other),
        receive,
        dist.all_reduce(torch.ones(1), async_op=True),
        dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2), async_op=True),
    ):
        seen += [type(work), work.wait(), work.is_completed()]
        seen += [outcome_of(lambda: work.get_future().wait()[0].tolist()), outcome_of(work._source_rank)]  # noqa: B023
    return seen


def compare_works():
    untraced = probe_works()
    with commtrace.trace() as tracer:
        assert probe_works() == untraced
    return rows(tracer, "status")


def test_a_traced_work_answers_as_the_real_one_does(two_ranks):
    assert two_ranks.run(compare_works) == [[("done",)] * 4] * 2


def reject_on_one_rank():
    def bad_call():
        dist.all_gather_into_tensor(torch.ones(2, dtype=torch.int32), torch.ones(1))

    expected = outcome_of(bad_call)
    with commtrace.trace() as tracer:
        if dist.get_rank() == 0:
            assert outcome_of(bad_call) == expected
        dist.all_reduce(torch.ones(1))
    return rows(tracer, "op", "seq", "status"), rows(tracer)[0]["error"], expected[1]


def test_a_rejected_call_raises_the_same_and_takes_no_seq(two_ranks):
    (first, recorded, raised), (second, _, _) = two_ranks.run(reject_on_one_rank)
    assert first == [("all_gather", None, "failed"), ("all_reduce", 0, "done")]
    assert second == [("all_reduce", 0, "done")]
    assert recorded == raised


def time_out_then_succeed():
    signal = dist.new_group()
    with commtrace.trace() as tracer:
        if dist.get_rank() == 1:
            dist.barrier(signal)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="imed out"):
                work.wait(timedelta(milliseconds=20))
            dist.barrier(signal)
        work.wait()
    return rows(tracer, "status", "error", op="all_reduce")


def test_a_wait_can_time_out_and_later_succeed(two_ranks):
    assert two_ranks.run(time_out_then_succeed) == [[("done", None)]] * 2


def let_a_call_fail():
    doomed = [dist.new_group(timeout=timedelta(seconds=2)) for _ in range(2)]
    with commtrace.trace() as tracer:
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError):
                dist.irecv(torch.ones(1), 1, doomed[0]).wait(timedelta(milliseconds=20))
            options = dist.AllreduceOptions()
            options.timeout = timedelta(milliseconds=20)
            with pytest.raises(RuntimeError):
                doomed[1].allreduce([torch.ones(1)], options).wait()
    dist.barrier()
    for group in doomed:
        dist.destroy_process_group(group)
    return rows(tracer, "status", "seq", "error")


def test_a_call_that_fails_in_the_backend_keeps_its_seq_and_error(two_ranks):
    failures = two_ranks.run(let_a_call_fail)[0]
    assert [failure[:2] for failure in failures] == [("failed", 0)] * 2
    assert all("Timed out" in failure[2] for failure in failures)


def dies_soon(reference):
    # Gloo's worker lets go of a Work just after it has completed it.
    deadline = time.monotonic() + 10
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
        gc.collect()
    return reference() is None


def check_lifetimes():
    with commtrace.trace() as tracer:
        for use in (
            dist.all_reduce,
            lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
            lambda tensor: dist.reduce_scatter_tensor(torch.ones(2), tensor),
            lambda tensor: funcol.all_gather_tensor(tensor, 0, dist.group.WORLD).wait(),
        ):
            tensor = torch.ones(4)
            storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
            use(tensor)
            del tensor
            assert dies_soon(lambda: None if storage.expired() else storage)  # noqa: B023

        with funcol.allow_inflight_collective_as_graph_input_ctx():
            registered = torch._C._distributed_c10d._get_work_registry_size
            work = dist.all_reduce(torch.ones(1), async_op=True)
            assert registered() == 1
            work.wait()
            assert registered() == 0

        group = dist.new_group()
        dist.barrier(group)
        dist.destroy_process_group(group)
        group = weakref.ref(group)
        assert dies_soon(group)
    return len(rows(tracer, status="done"))


def test_no_tensor_work_or_group_lives_longer(two_ranks):
    assert two_ranks.run(check_lifetimes) == [6, 6]


def outlive_the_tracer():
    signal = dist.new_group()
    tensor = torch.ones(1)
    if dist.get_rank() == 1:
        dist.barrier(signal)
    with commtrace.trace() as tracer:
        work = dist.all_reduce(tensor, async_op=True)
    statuses = rows(tracer, "status")
    del tracer
    gc.collect()
    if dist.get_rank() == 0:
        dist.barrier(signal)
    work.wait()
    return statuses, tensor.item()


def test_a_work_may_outlive_its_tracer(two_ranks):
    assert two_ranks.run(outlive_the_tracer)[0] == ([("pending",)], 2)


def test_fake_work_keeps_its_type(fake_world):
    untraced = dist.all_reduce(torch.ones(1), async_op=True)
    with commtrace.trace() as tracer:
        assert type(dist.all_reduce(torch.ones(1), async_op=True)) is type(untraced)
    assert rows(tracer, "status") == [("done",)]


def test_fake_and_meta_tensors_are_not_recorded(fake_world):
    import torch.distributed._tools.fake_collectives

    with commtrace.trace() as tracer:
        dist.all_reduce(torch.ones(1, device="meta"))
        with FakeTensorMode():
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(3))
    assert rows(tracer, "in_numel", "seq") == [(3, 0)]


def test_a_group_without_a_backend_raises_what_it_would(fake_world):
    def call():
        dist.ProcessGroup(0, 1).allreduce([torch.ones(1)])

    expected = outcome_of(call)
    with commtrace.trace() as tracer:
        assert outcome_of(call) == expected
        dist.all_reduce(torch.ones(1))
    assert rows(tracer, "status") == [("failed",), ("done",)]


def test_a_group_made_again_is_another_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with commtrace.trace() as tracer:
        for _ in range(2):
            dist.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
            dist.barrier()
            dist.destroy_process_group()
    first, second = rows(tracer, "group", "rank", "seq")
    assert first[0] != second[0]
    assert first[1:] == second[1:] == (3, 0)


def test_tracing_can_be_switched_while_threads_communicate(fake_world):
    stop = threading.Event()
    errors = []

    def communicate():
        module = torch.nn.Identity()
        try:
            while not stop.is_set():
                dist.all_reduce(module(torch.ones(1)))
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=communicate) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(20):
            with commtrace.trace() as tracer:
                dist.barrier()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not errors
    seqs = [seq for (seq,) in rows(tracer, "seq")]
    assert seqs == list(range(len(seqs))) != []


def leave_works_unused():
    with commtrace.trace() as tracer:
        dist.all_reduce(torch.ones(1), async_op=True)
        kept = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
        kept[1].get_future()
        kept[2].wait()
        dist.barrier()
    return tracer.run._tables.collectives["_abandoned"].to_list()


def test_a_work_that_nobody_uses_is_marked_whether_dropped_or_kept(two_ranks):
    assert two_ranks.run(leave_works_unused)[0] == [True, True, False, False, False]
