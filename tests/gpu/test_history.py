"""Totals and summaries of calls that the device times, and of replayed ones."""

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import commtrace
from commtrace.tables.reader import read
from tests.gpu.cases import busy, large
from tests.gpu.worlds import BACKENDS
from tests.support.history_oracle import assert_true_summaries, assert_true_totals

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", [b for b in BACKENDS if b != "nccl-lazy"])]


def replay_and_call(folder):
    mesh, x, graph = init_device_mesh("cuda", (2,)), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(x)
    with commtrace.trace(folder / "whole"), commtrace.trace(folder / "limited", max_size="64KiB"):
        with torch.cuda.graph(graph):
            DTensor.from_local(x, mesh, [Shard(0)]).full_tensor()
            dist.all_reduce(x)
        for step in range(300):
            graph.replay()
            dist.all_reduce(x, async_op=True).wait()
            dist.broadcast(x, 0)
            if step % 10 == 0:
                torch.cuda.synchronize()
            commtrace.step()
        torch.cuda.synchronize()


def test_replayed_calls_are_in_the_totals_and_the_summaries(nccl_ranks, backend, tmp_path):
    nccl_ranks.run(replay_and_call, tmp_path, backend=backend)
    limited, whole = read(tmp_path / "limited"), read(tmp_path / "whole")
    assert_true_totals(limited, whole, sums=("calls", "bytes", "in_bytes"))
    assert_true_summaries(whole, whole)
    assert limited.step_summaries["calls"].sum() == len(whole.collectives) == 2 * 300 * 4
    assert whole.step_summaries["replay_ns"].sum() == whole.replays["device_ns"].sum()
    assert whole.step_summaries["untimed_calls"].sum() == whole.collectives["_bounded"].sum()


def hold_in_each_way(folder):
    """One step each: a blocking call, one that is waited for at once, and one that the computation hides."""
    tensor = large()
    dist.barrier()
    with commtrace.trace(folder):
        busy(500)
        dist.all_reduce(tensor)
        commtrace.step()
        dist.all_reduce(tensor, async_op=True).wait()
        commtrace.step()
        hidden = dist.all_reduce(tensor, async_op=True)
        busy(100)
        hidden.wait()
        commtrace.step()
        torch.cuda.synchronize()


def test_a_rank_is_held_while_its_compute_stream_is(nccl_ranks, backend, tmp_path):
    nccl_ranks.run(hold_in_each_way, tmp_path, backend=backend)
    tables = read(tmp_path)
    calls, waits = tables.collectives.filter(rank=0), tables.stream_waits.filter(rank=0)
    held = tables.step_summaries.filter(pl.col("steps") > 0, rank=0)["held_ns"].to_list()
    exposed = (calls["done_ns"][1:] - waits["reached_ns"]).clip(lower_bound=0).to_list()
    assert held == [calls["device_ns"][0], *exposed]
    assert held[0] > 0 and held[1] > 0
