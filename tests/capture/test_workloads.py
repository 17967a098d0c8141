"""The example jobs on real Gloo ranks, against their own untraced results and the profiler's events."""

import collections
import contextlib
import importlib
import io
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.capture.helpers import named, profiler_events
from tests.support.ranks import ROOT

# Calls on rank 0, as torch 2.13 makes them. On any version, the profiler's events must agree with ours.
WORKLOADS = {
    "tp_sp": (2, {"all_reduce": 99, "all_gather": 30, "reduce_scatter": 30, "scatter": 14}),
    "ddp": (2, {"all_reduce": 9, "broadcast": 4, "all_gather": 1}),
    "hsdp": (4, {"all_gather": 15, "reduce_scatter": 9, "all_reduce": 9}),
    "moe": (4, {"all_to_all": 15, "all_reduce": 4}),
    "pipeline": (2, {"send": 15, "recv": 15, "broadcast": 1}),
    "compiled_tp": (2, {"all_gather": 12, "reduce_scatter": 9, "scatter": 4}),
    "spmd_mlp": (2, {"all_gather": 12, "reduce_scatter": 12}),
}


def result_of(name):
    """Runs a job on the pool's own default group."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "path", [str(ROOT / "examples/workloads"), *sys.path]),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        # Inductor has tests of its own.
        mock.patch.dict("os.environ", BACKEND="aot_eager"),
        contextlib.redirect_stdout(output),
    ):
        importlib.import_module(name).main()
    return output.getvalue()


def trace_workload(name, folder):
    untraced = result_of(name)
    with commtrace.trace(folder), torch.profiler.profile() as profile:
        assert result_of(name) == untraced
    events = profiler_events(profile)
    return (
        untraced,
        [event["name"] for event in named(events, "c10d::")],
        len(named(events, "record_param_comms")),
    )


@pytest.fixture(scope="module")
def traced(two_ranks, four_ranks, tmp_path_factory):
    runs = {}

    def trace(name):
        if name not in runs:
            folder = tmp_path_factory.mktemp(name)
            outcomes = {2: two_ranks, 4: four_ranks}[WORKLOADS[name][0]].run(trace_workload, name, folder)
            runs[name] = commtrace.load(folder), outcomes
        return runs[name]

    return trace


@pytest.mark.parametrize("name", WORKLOADS)
def test_results_are_unchanged_and_every_call_is_counted(traced, name):
    run, outcomes = traced(name)
    assert outcomes[0][0].startswith("RESULT")
    for rank, (_, operators, tags) in enumerate(outcomes):
        calls = run.collectives.filter(rank=rank)
        assert tags == calls.height
        assert calls["operator"].to_list() == operators
        assert set(calls["status"]) == {"done"}
    if torch.__version__.startswith("2.13"):
        assert collections.Counter(run.collectives.filter(rank=0)["op"]) == WORKLOADS[name][1]


def test_the_optimizer_is_caught_reducing_partial_gradients(traced):
    run, _ = traced("tp_sp")
    caused = run.collectives.join(
        run.redistributions, left_on=["rank", "redistribution_id"], right_on=["rank", "id"]
    )
    hidden = caused.filter(op="all_reduce", kind="implicit", src="[P]", dst="[R]", phase="optimizer")
    assert sorted(hidden.group_by("rank", "step").len().rows()) == [
        (rank, step, 30) for rank in (0, 1) for step in range(3)
    ]


def test_backward_mirrors_forward_in_module_and_line(traced):
    calls = traced("tp_sp")[0].collectives.filter(rank=0, step=1)
    forward, backward = (
        calls.filter(phase=phase).select("module", "source").rows() for phase in ("forward", "backward")
    )
    assert len(forward) == 10
    assert backward == forward[::-1]


def test_what_one_expert_sends_is_what_the_other_receives(traced):
    exchanges = traced("moe")[0].collectives.filter(op="all_to_all").sort("rank").partition_by("seq")
    assert len(exchanges) == 15
    for exchange in exchanges:
        sent, received = exchange["in_splits"].to_list(), exchange["out_splits"].to_list()
        assert sent == [list(column) for column in zip(*received, strict=True)]
    assert any(0 in splits for exchange in exchanges for splits in exchange["in_splits"].to_list())
