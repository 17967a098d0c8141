"""Real calls whose spans say little of what they cost."""

import time

import polars as pl
import torch
import torch.distributed as dist

import commtrace


def wait_at_once(folder):
    whole, part = torch.ones(4_000_000), torch.empty(2_000_000)
    with commtrace.trace(folder):
        for _ in range(6):
            dist.reduce_scatter_tensor(part, whole, async_op=True).wait()
            commtrace.step()


def test_a_call_that_is_waited_on_at_once_overlaps_nothing(two_ranks, tmp_path):
    two_ranks.run(wait_at_once, tmp_path)
    run = commtrace.load(tmp_path)
    assert run.steps.select((pl.col("overlapped_ns") / pl.col("communication_ns")).median()).item() < 0.05
    (finding,) = run.report()["findings"]
    assert finding["time_saved_ns"] <= run.steps.group_by("rank").sum()["communication_ns"].max()


def burst(folder):
    buffers = [torch.ones(1_000_000) for _ in range(12)]
    with commtrace.trace(folder):
        for work in [dist.all_reduce(buffer, async_op=True) for buffer in buffers]:
            work.wait()


def test_time_in_gloos_queue_is_not_transfer(two_ranks, tmp_path):
    two_ranks.run(burst, tmp_path)
    calls = commtrace.load(tmp_path).collectives.filter(rank=0)
    # Two workers can be busy for twice the burst's length at most.
    assert calls["transfer_ns"].sum() <= 2 * (calls["done_ns"].max() - calls["start_ns"].min())
    assert calls["transfer_ns"].min() > 0


def sends_that_are_waited_on_late(folder):
    rank, message = dist.get_rank(), torch.ones(1000)
    with commtrace.trace(folder):
        for _ in range(4):
            sends = []
            for _ in range(4):
                if rank == 0:
                    time.sleep(0.02)
                    sends.append(dist.isend(message, 1))
                else:
                    dist.recv(message, 0)
                    time.sleep(0.01)
            dist.all_reduce(torch.ones(4_000_000))
            for send in sends:
                send.wait()
            commtrace.step()


def test_a_send_is_not_charged_with_the_time_until_its_wait(two_ranks, tmp_path):
    two_ranks.run(sends_that_are_waited_on_late, tmp_path)
    report = commtrace.load(tmp_path).report()
    sites = {row["op"]: row for row in report["call_sites"]}
    assert sites["send"]["time_ns"] > sites["all_reduce"]["time_ns"]
    assert sites["send"]["critical_path_ns"] < report["step_time"]["total_ns"] / 2
    assert report["call_sites"][0]["op"] != "send"
