"""What torch.profiler's own trace gains while commtrace is active."""

import contextlib
import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import commtrace
from tests.capture.helpers import named, profiler_events

COLUMNS = ("Collective name", "In msg nelems", "Out msg nelems", "In split size", "Out split size")


def tags_of(profile):
    return [event["args"] for event in named(profiler_events(profile), "record_param_comms")]


def profile_conventions(tracer_first):
    rank = dist.get_rank()
    odd = dist.new_group([1, 3])
    profile = torch.profiler.profile(record_shapes=True)
    with contextlib.ExitStack() as stack:
        for context in [commtrace.trace(), profile][:: 1 if tracer_first else -1]:
            stack.enter_context(context)
        dist.all_reduce(torch.ones(6, dtype=torch.bfloat16))
        dist.all_gather(list(torch.ones(4, 2)), torch.ones(2))
        dist.all_gather_into_tensor(torch.ones(8), torch.ones(2))
        dist.reduce_scatter_tensor(torch.ones(2), torch.ones(8))
        dist.all_to_all_single(torch.ones(4 * rank, 5), torch.ones(6, 5), [rank] * 4, [0, 1, 2, 3])
        dist.scatter(torch.ones(2), list(torch.ones(4, 2)) if rank == 0 else None, src=0)
        dist.barrier()
        if rank == 1:
            dist.send(torch.ones(3), 3, odd)
        elif rank == 3:
            dist.recv(torch.ones(3), 1, odd)
    return tags_of(profile)


@pytest.mark.parametrize("tracer_first", [True, False])
def test_each_call_has_one_tag_with_nccls_conventions(four_ranks, tracer_first):
    tags = four_ranks.run(profile_conventions, tracer_first)[1]
    assert [tuple(tag[column] for column in COLUMNS) for tag in tags] == [
        ("allreduce", 6, 6, "[]", "[]"),
        ("all_gather", 2, 8, "[]", "[]"),
        ("_allgather_base", 2, 8, "[]", "[]"),
        ("_reduce_scatter_base", 8, 2, "[]", "[]"),
        ("all_to_allv", 30, 20, "[0, 1, 2, 3]", "[1, 1, 1, 1]"),
        ("scatter", 8, 2, "[]", "[]"),
        ("barrier", 0, 0, "[]", "[]"),
        ("send", 3, 3, "[]", "[]"),
    ]
    first, send = tags[0], tags[-1]
    assert (first["dtype"], first["Group size"], first["Process Group Name"]) == ("BFloat16", 4, "0")
    assert (send["Process Group Ranks"], send["Dst Rank"]) == ("[1, 3]", 3)
    if torch.__version__ >= "2.13":
        assert [tag["Seq"] for tag in tags] == [1, 2, 3, 4, 5, 6, 7, 1]


def profile_a_redistribution(path):
    x = DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with commtrace.trace(), torch.profiler.profile(record_shapes=True) as profile:
        x.full_tensor()
    profile.export_chrome_trace(f"{path}/{dist.get_rank()}.json")


def test_the_tag_lies_in_a_span_that_names_the_redistribution(two_ranks, tmp_path):
    two_ranks.run(profile_a_redistribution, tmp_path)
    events = [
        event for event in json.loads((tmp_path / "0.json").read_text())["traceEvents"] if "dur" in event
    ]
    (span,) = named(events, "redistribute [S(0)] -> [R]")
    (tag,) = named(events, "record_param_comms")
    assert span["tid"] == tag["tid"]
    assert span["ts"] <= tag["ts"] and tag["ts"] + tag["dur"] <= span["ts"] + span["dur"]

    validator = pytest.importorskip("torch.profiler._trace_validator")
    assert validator.validate_trace(str(tmp_path / "0.json")) == (True, [])


def test_a_schedule_tags_only_its_active_steps(fake_world):
    cycles = []
    with (
        commtrace.trace() as tracer,
        torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2),
            on_trace_ready=lambda profile: cycles.append([tag["In msg nelems"] for tag in tags_of(profile)]),
        ) as profile,
    ):
        for step in range(9):
            dist.all_reduce(torch.ones(step + 1))
            profile.step()
    assert cycles == [[3, 4], [7, 8]]
    assert tracer.run.collectives.height == 9


def test_nested_traces_tag_once_and_a_finished_one_not_at_all(fake_world):
    with torch.profiler.profile() as profile:
        with commtrace.trace(), commtrace.trace():
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(2))
    assert [tag["In msg nelems"] for tag in tags_of(profile)] == [1]
