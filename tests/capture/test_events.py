"""What is recorded for the diagnosis of hangs: group creations, missing gradients and stall samples."""

import contextlib
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import commtrace
from commtrace.tables import schema
from commtrace.tables.reader import read
from tests.capture.helpers import line_with, next_line
from tests.support.ranks import started


def make_groups():
    with commtrace.trace() as tracer:
        groups = [dist.new_group(), dist.new_group([1]), dist.new_group(ranks=iter([1, 0]))]
        with pytest.raises(ValueError, match="world"):
            dist.new_group((1, 5, 0), timedelta(seconds=9), None, None, True)
    names = [getattr(group, "group_name", None) for group in groups]
    return schema.public(tracer.run._tables.group_creations).to_dicts(), names


def test_members_and_others_record_each_new_group(two_ranks):
    for rank, (rows, names) in enumerate(two_ranks.run(make_groups)):
        assert (names[1] is None) == (rank == 0)
        assert [
            (row["id"], row["ranks"], row["members_only"], row["status"], row["name"]) for row in rows
        ] == [
            (0, None, False, "done", names[0]),
            (1, [1], False, "done", names[1]),
            (2, [], False, "done", names[2]),
            (3, [0, 1, 5], True, "failed", None),
        ]
        assert rows[0]["stack"][0] == rows[0]["source"] == line_with("groups = [", make_groups)
        assert rows[3]["error"].startswith("ValueError: ")
        times = [row[name] for row in rows for name in ("start_ns", "end_ns")]
        assert times == sorted(times)


def test_a_split_is_recorded_with_this_ranks_part_as_global_ranks(fake_world):
    parent = dist.new_group([0, 2, 4, 6])
    # Only later releases of torch can split a fake group.
    with commtrace.trace() as tracer, contextlib.suppress(RuntimeError):
        dist.split_group(parent, [[1, 2], [0, 3]])
    creations = tracer.run._tables.group_creations
    assert creations.select("function", "ranks").rows() == [("split_group", [0, 6])]


def test_a_rank_that_hangs_in_init_process_group_has_said_what_it_asked_for(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import torch.distributed as dist\ndist.init_process_group('gloo', world_size=3)\n")
    with started(1, "-m", "commtrace", "run", "-o", tmp_path / "out", script) as (process,):
        creations = schema.GROUP_CREATIONS.to_frame()
        while creations.is_empty():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.2)
            if any(path.stat().st_size > 4096 for path in tmp_path.glob("out/*.ctj")):
                creations = read(tmp_path / "out").group_creations
    columns = ("function", "world_size", "launched_size", "status", "end_ns", "source")
    assert creations.select(columns).rows() == [("init_process_group", 3, 1, "pending", None, f"{script}:2")]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.experts[2].bias.requires_grad_(False)

    def forward(self, x):
        return sum(self.experts[index](x) for index in self.route)


def test_parameters_without_a_gradient_are_named_when_the_set_changes(fake_world):
    from torch.distributed.device_mesh import init_device_mesh

    mesh, model = init_device_mesh("cpu", (8,)), nn.Sequential(nn.Linear(8, 8), Experts())
    fully_shard(model[1], mesh=mesh)
    optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters())
    without = []
    with commtrace.trace() as tracer:
        for model[1].route in ([0, 1, 2], [0, 2], [0, 2], [1, 2], [0, 1, 2]):
            model(torch.ones(1, 8)).sum().backward()
            trained = [(name, value) for name, value in model.named_parameters() if value.requires_grad]
            without.append([name for name, value in trained if value.grad is None])
            optimizer.step()
            optimizer.zero_grad()
    missing = tracer.run._tables.missing_gradients
    assert without[1] == ["1.experts.1.weight", "1.experts.1.bias"]
    assert missing.select("step", "module", "parameters").rows() == [(n, "1", without[n]) for n in (1, 3, 4)]
    reductions = tracer.run.collectives.filter(op="reduce_scatter", module="1")
    assert (missing["time_ns"] < reductions["issue_ns"].gather([1, 3, 4])).all()


def samples_during(action, tracer):
    """How much the process's and the main thread's counts rise between samples while `action` is repeated."""
    began = time.time_ns() + 10**7
    while True:
        for _ in range(20):
            action()
        samples = tracer.run._tables.stall_samples
        samples = samples.filter(samples["time_ns"] > began)
        if samples.height >= 6:
            counts = ("cpu_ns", "written_bytes")
            return [part.select(counts) for part in samples.partition_by("thread")]
        assert time.time_ns() < began + 60e9


def test_samples_tell_writing_from_sleeping_and_only_the_latest_are_kept(fake_world, tmp_path):
    with commtrace.trace(stall_after=0.02) as tracer, (tmp_path / "file").open("wb", buffering=0) as file:
        writing = samples_during(lambda: (file.write(bytes(1 << 16)), time.sleep(0.002)), tracer)
        dist.barrier()
        asleep_from, cpu_before = time.time_ns(), time.thread_time_ns()
        source = next_line()
        time.sleep(2)
        asleep_until, cpu_after = time.time_ns(), time.thread_time_ns()
    for counts in writing:
        assert counts["written_bytes"][-1] - counts["written_bytes"][0] >= 1 << 16
    tables = tracer.run._tables
    assert tables.stall_samples.height <= 64
    asleep = tables.stall_samples.filter(
        tables.stall_samples["time_ns"].is_between(asleep_from, asleep_until)
    )
    assert asleep["time_ns"].max() > asleep_until - 1e9
    assert asleep.filter(asleep["thread"].is_null())["written_bytes"].n_unique() == 1
    main = asleep.filter(thread=os.getpid())
    assert main["cpu_ns"].is_between(cpu_before, cpu_after + 10**7).all()
    assert main.height > 1
    assert source in tables.stall_frames["source"]


def test_stacks_are_saved_early_in_a_stall_that_has_long_to_go(fake_world):
    with commtrace.trace(stall_after=600) as tracer:
        began = time.monotonic()
        while tracer.run._tables.stall_frames.is_empty():
            assert time.monotonic() < began + 60
            time.sleep(0.3)
    tables = tracer.run._tables
    assert tables.stall_frames["time_ns"].min() - tables.ranks["start_ns"][0] >= 2e9
