"""What outlives a journal's records. The oracle is an outer trace of the same calls, with no size limit."""

import itertools
import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import polars as pl
import pytest
import torch
import torch.distributed as dist
from polars.testing import assert_frame_equal
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import commtrace
from commtrace.tables.reader import read
from tests.capture.helpers import communicate, in_forked_child, rows
from tests.sanitizers.runtimes import FORKED_THREADS, skip_if_sanitized
from tests.support.history_oracle import assert_true_summaries, assert_true_totals, call_totals

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
MS = 10**6


@pytest.fixture(params=[True, False], ids=["mapped", "unmapped"])
def mapped(request, monkeypatch):
    monkeypatch.setenv("COMMTRACE_MMAP", str(int(request.param)))
    return request.param


@contextmanager
def traced_twice(folder, limit):
    with commtrace.trace(folder / "whole"), commtrace.trace(folder / "limited", max_size=limit):
        yield


def both(folder, limit):
    assert all(path.stat().st_size <= limit for path in (folder / "limited").iterdir())
    return read(folder / "limited"), read(folder / "whole")


def assert_true(folder, limit):
    limited, whole = both(folder, limit)
    assert_true_totals(limited, whole)
    assert_true_summaries(limited, whole)
    assert_true_summaries(whole, whole)
    return limited, whole


@pytest.mark.parametrize("limit", [64 << 10, 300_000])
def test_retained_and_dropped_add_up_to_the_truth(mesh, tmp_path, mapped, limit):
    chance, late = random.Random(limit), []
    shards, sums = (DTensor.from_local(torch.ones(8, 8), mesh, [form]) for form in (Shard(0), Partial()))
    actions = [
        lambda: communicate(chance.randrange(20)),
        lambda: dist.all_to_all_single(torch.ones(16), torch.ones(16)),
        lambda: dist.all_reduce(torch.ones(chance.randrange(1, 9)).to_sparse()),
        lambda: dist.send(torch.ones(3), chance.randrange(1, 4)),
        lambda: shards.redistribute(mesh, [Replicate()]),
        lambda: sums.redistribute(mesh, [Shard(0)]),
        lambda: late.append(dist.all_reduce(torch.ones(5), async_op=True)),
        commtrace.step,
    ]
    with traced_twice(tmp_path, limit):
        for number in range(2500):
            chance.choice(actions)()
            while late and number % 10 == 9:
                late.pop().wait()
    limited, _ = assert_true(tmp_path, limit)
    assert limited.ranks["dropped_redistributions"][0] > 0


def test_totals_hold_in_a_journal_that_keeps_checkpoints(fake_world, tmp_path, mapped):
    with traced_twice(tmp_path, 3 << 20):
        for _ in range(70):
            communicate(1000)
            commtrace.step()
    assert_true(tmp_path, 3 << 20)


def train_with_one_slow_rank(folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            for step in range(120):
                time.sleep(0.05 * (dist.get_rank() == 1 and 32 <= step < 48))
                yield torch.ones(4)

    with traced_twice(folder, 128 << 10):
        for batch in torch.utils.data.DataLoader(Data()):
            model(batch).sum().backward()
            communicate(20)
            optimizer.step()


def test_a_slow_rank_shows_in_the_summaries_of_dropped_steps(two_ranks, tmp_path):
    two_ranks.run(train_with_one_slow_rank, tmp_path)
    limited, whole = both(tmp_path, 128 << 10)
    # Gloo's thread can report an end after the inner trace has stored its totals.
    assert_true_totals(limited, whole, sums=("calls", "bytes", "blocked_ns"))
    assert limited.collectives["step"].min() > 48
    slow = limited.step_summaries.filter(pl.col("first_step").is_between(32, 47))
    waiter, culprit = (slow.filter(rank=rank) for rank in (0, 1))
    assert culprit["steps"].sum() == 16 > len(culprit)
    assert culprit["data_ns"].sum() >= 800 * MS and culprit["least_work_ns"].min() >= 50 * MS
    calls = whole.collectives.filter(pl.col("step").is_between(32, 47), rank=0)
    assert waiter["held_ns"].sum() == calls["blocked_ns"].sum() > 0
    spans = whole.spans.filter(rank=1).group_by("kind").agg((pl.col("end_ns") - pl.col("start_ns")).sum())
    for kind, length in spans.iter_rows():
        assert limited.step_summaries.filter(rank=1)[f"{kind}_ns"].sum() == length


def test_old_steps_merge_into_aligned_blocks_and_keep_their_extremes(fake_world, tmp_path):
    with commtrace.trace(tmp_path, max_size="1MiB") as tracer:
        for step in range(5000):
            time.sleep(0.05 * (step == 1234))
            communicate(1)
            commtrace.step()
    tables = tracer.run._tables
    blocks = tables.step_summaries.filter(pl.col("steps") > 0)
    assert blocks["steps"].sum() == 5000 and 256 < len(blocks) <= 512
    assert blocks["steps"][0] == 1 and set(blocks["steps"][-20:]) == {1} and blocks["steps"].max() <= 64
    steps = tables.steps.filter("complete")
    lengths = steps["end_ns"] - steps["start_ns"]
    work = lengths - tables.collectives["blocked_ns"]
    for row in blocks.iter_rows(named=True):
        first, after = row["first_step"], row["first_step"] + row["steps"]
        width = after if first == 1 else row["steps"]
        assert width.bit_count() == 1 and after % width == 0
        assert (row["start_ns"], row["end_ns"]) == (steps["start_ns"][first], steps["end_ns"][after - 1])
        assert row["longest_step_ns"] == lengths[first:after].max() == lengths[row["longest_step"]]
        assert (row["least_work_ns"], row["most_work_ns"]) == (
            work[first:after].min(),
            work[first:after].max(),
        )


def test_a_job_without_steps_is_summarised_by_time(fake_world, tmp_path):
    with traced_twice(tmp_path, 64 << 10):
        for _ in range(12):
            communicate(200)
            time.sleep(0.1)
    limited, whole = assert_true(tmp_path, 64 << 10)
    slices = whole.step_summaries
    assert len(limited.step_summaries) >= 5 and set(slices["steps"]) == {0}
    for start, end, calls in slices.select("start_ns", "end_ns", "calls").iter_rows():
        assert calls == whole.collectives["issue_ns"].is_between(start, end, "right").sum()
    assert set(slices["end_ns"][:-1] % (250 * MS)) == {0}


@pytest.mark.parametrize("turns_explicit", [False, True])
def test_steps_in_parts_and_explicit_steps_count_as_in_the_tables(fake_world, tmp_path, turns_explicit):
    parameters = [nn.Parameter(torch.ones(1)) for _ in range(3)]
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_post_hook(lambda *_: dist.barrier())
    with traced_twice(tmp_path, 64 << 10):
        for step in range(200):
            for parameter in parameters:
                communicate(2)
                optimizer.param_groups[0]["params"] = [parameter]
                optimizer.step()
            if turns_explicit and step >= 100:
                commtrace.step()
    limited, _ = assert_true(tmp_path, 64 << 10)
    assert limited.step_summaries["steps"].sum() == (100 if turns_explicit else 200)


def test_a_call_counts_in_the_step_that_issued_it_and_one_that_outlasts_its_record_has_no_time(
    fake_world, tmp_path
):
    with traced_twice(tmp_path, 128 << 10), commtrace.record_param_comms(name="long", in_numel=7):
        commtrace.step()
        communicate(3000)
    limited, whole = both(tmp_path, 128 << 10)
    assert_true_totals(limited, whole, sums=("calls", "bytes"))
    columns = ("calls", "untimed_calls", "time_ns")
    assert whole.step_summaries.select(columns).row(0) == (1, 0, whole.collectives["blocked_ns"][0])
    assert limited.step_summaries.select(columns).row(0) == (1, 1, 0)
    long = limited.dropped_totals.filter(operator="long")
    assert long.select("calls", "time_ns", "time_exact").rows() == [(1, None, False)]


def test_a_background_thread_does_not_hold_the_rank(fake_world):
    def save():
        with commtrace.record_param_comms(name="checkpoint"):
            time.sleep(0.05)

    with commtrace.trace() as tracer:
        communicate(5)
        thread = threading.Thread(target=save)
        thread.start()
        thread.join()
        commtrace.step()
    step = tracer.run._tables.step_summaries.row(0, named=True)
    assert step["held_ns"] == sum(blocked for (blocked,) in rows(tracer, "blocked_ns", op="all_reduce"))
    assert step["blocked_ns"] >= step["held_ns"] + 50 * MS


def test_more_sites_than_fit_get_coarser_keys_and_the_same_sums(mesh, tmp_path):
    tensor, shards = torch.ones(8), DTensor.from_local(torch.ones(8), mesh, [Shard(0)])
    with traced_twice(tmp_path, 256 << 10):
        for turn, line in itertools.product(range(12), range(200)):
            if turn == 0 or line % 3:
                call = ["dist.all_reduce(tensor)", "dist.broadcast(tensor, 0)", "shards.full_tensor()"][
                    line % 3
                ]
                exec(
                    compile("\n" * line + call, "job.py", "exec"),
                    {"dist": dist, "tensor": tensor, "shards": shards},
                )
            dist.send(tensor, 1 + line % 7)
            with commtrace.record_param_comms(name=f"name {line}", in_numel=line):
                pass
    limited, whole = both(tmp_path, 256 << 10)
    sums = ("calls", "bytes", "time_ns", "blocked_ns")
    assert_frame_equal(call_totals(limited, ["op"], sums), call_totals(whole, ["op"], sums))
    dropped = limited.dropped_totals
    assert dropped["source"].count() and dropped["group"].null_count() and len(dropped) < 400
    assert dropped["redistributions"].sum() + len(limited.redistributions) == len(whole.redistributions)
    named = call_totals(limited).filter(pl.col("source").str.starts_with("job.py"))
    compared = named.join(call_totals(whole), named.columns[:-3], nulls_equal=True)
    assert len(compared) == len(named) and (compared["calls"] <= compared["calls_right"]).all()


def call_for_ever(folder, started):
    """The n-th call has n % 7 elements."""
    tensors = [torch.ones(size) for size in range(7)]
    with commtrace.trace(folder, max_size="64KiB"):
        for number in itertools.count():
            dist.all_reduce(tensors[number % 7])
            if number % 5 == 4:
                commtrace.step()
            if number == 2000:
                time.sleep(0.1)
                started()


def assert_counts_a_whole_prefix(folder):
    tables = read(folder)
    ((_, calls, size),) = call_totals(tables, [], ("calls", "bytes")).rows()
    assert calls > max(tables.collectives["id"], default=-1)
    assert size == 4 * (calls // 7 * 21 + sum(range(calls % 7)))
    return tables, calls


@pytest.mark.parametrize("seed", range(4))
def test_totals_hold_after_a_kill_at_any_moment(fake_world, tmp_path, mapped, seed):
    def die_soon():
        # Python 3.13 cannot start a thread that was made before the fork.
        threading.Timer(random.Random(seed).uniform(0, 0.1), signal.raise_signal, [signal.SIGKILL]).start()

    assert in_forked_child(lambda: call_for_ever(tmp_path, die_soon)) == -signal.SIGKILL
    tables, calls = assert_counts_a_whole_prefix(tmp_path)
    if mapped:
        assert calls == tables.collectives["id"].max() + 1 > 2000
    whole_steps = tables.step_summaries.filter("complete", pl.col("steps") > 0)
    assert (whole_steps["calls"] == 5 * whole_steps["steps"]).all()


def test_totals_hold_for_a_reader_of_a_live_file(fake_world, tmp_path, mapped):
    skip_if_sanitized(FORKED_THREADS, ["thread"])
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            call_for_ever(tmp_path, lambda: os.write(writing, b"."))
        finally:
            os._exit(1)
    try:
        os.close(writing)
        assert os.read(reading, 1)
        counts = [assert_counts_a_whole_prefix(tmp_path)[1] for _ in range(12)]
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(reading)
    assert counts == sorted(counts)


@pytest.mark.parametrize(("uneven", "most_bytes"), [(False, 150), (True, 150 + 2 * 2 * 1024)])
def test_splits_of_a_thousand_ranks_are_small(tmp_path, uneven, most_bytes):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    chance, calls = random.Random(0), 300
    given, taken = ([chance.randrange(400) if uneven else 2 for _ in range(1024)] for _ in range(2))
    tensors = [torch.empty(sum(counts), 3) for counts in (taken, given)]
    dist.init_process_group("fake", rank=0, world_size=1024, store=FakeStore())
    try:
        with commtrace.trace(tmp_path) as tracer:
            for _ in range(calls):
                dist.all_to_all_single(*tensors, taken, given)
    finally:
        dist.destroy_process_group()
    assert next(tmp_path.iterdir()).stat().st_size < calls * most_bytes + (128 << 10)
    splits = tracer.run.collectives.select("in_splits", "out_splits").unique().rows()
    assert splits == [([3 * count for count in given], [3 * count for count in taken])]


def test_the_creation_of_a_group_outlasts_the_size_limit(fake_world, tmp_path, mapped):
    with commtrace.trace(tmp_path, max_size="128KiB") as tracer:
        names = [dist.new_group(ranks).group_name for ranks in ([0, 1], [0, 2])]
        for _ in range(4000):
            dist.all_to_all_single(torch.ones(8), torch.ones(8))
    tables = tracer.run._tables
    assert tables.ranks["dropped_collectives"][0] > 2000
    assert tables.group_creations.select("ranks", "name").rows() == [([0, 1], names[0]), ([0, 2], names[1])]


@pytest.mark.parametrize("column", ["operator", "group"])
def test_ever_new_names_do_not_fill_the_journal(fake_world, tmp_path, column):
    with commtrace.trace(tmp_path, max_size="128KiB") as tracer:
        for number in range(5000):
            name, group = (f"name {number}", "own")[:: 1 if column == "operator" else -1]
            with commtrace.record_param_comms(name=name, group=group, in_numel=1, dtype=torch.int8):
                pass
    tables = tracer.run._tables
    assert call_totals(tables, [], ("calls", "bytes")).rows() == [("0", 5000, 5000)]
    assert tables.ranks["state"][0] == "closed" and tables.collectives[column][-1] == "other"
    assert any("more names" in note for note in tables.notes)


def test_a_journal_that_needs_every_chunk_gives_up_its_history(fake_world, tmp_path, mapped):
    with commtrace.trace(tmp_path, max_size="64KiB") as tracer:
        communicate(2000)
        for number in range(60):
            exec(compile("dist.barrier()", f"{number:01000}.py", "exec"))
            if number > 30 and tracer.run._tables.dropped_totals.is_empty():
                break
        communicate(100)
    tables = tracer.run._tables
    assert tables.ranks["state"][0] == "closed" and tables.collectives["id"][-1] == 2100 + number
    assert tables.dropped_totals.is_empty() and tables.step_summaries.is_empty()
