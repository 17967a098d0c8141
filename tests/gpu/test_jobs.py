"""Training jobs on two NCCL ranks, against their untraced selves, NCCL's tags and the same job on Gloo."""

import functools
import time

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

import commtrace
from commtrace.cli import main
from tests.causes.support import rows_of, tally
from tests.gpu.jobs import JOBS
from tests.mock_gpu.logs import calls_logged_since
from tests.support import gpus

# The first two send sizes that a kernel works out, and the last runs Triton.
NEED_A_REAL_GPU = "experts", "pipeline", "compiled"
NAMES = [pytest.param(name, marks=[pytest.mark.real_gpu] * (name in NEED_A_REAL_GPU)) for name in JOBS]

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", NAMES)]


def outcome(name):
    """The losses. The mock computes none, so there it is the calls that reached NCCL."""
    began = time.time_ns()
    torch.manual_seed(0)
    losses = JOBS[name]("cuda")
    torch.cuda.synchronize()
    return losses if gpus.are_real() else [(call["op"], call["bytes"]) for call in calls_logged_since(began)]


def trace_on_nccl(name, folder):
    untraced = outcome(name)
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * gpus.are_real()]
    profile = torch.profiler.profile(activities=activities, record_shapes=True)
    with commtrace.trace(folder / "run"), profile:
        traced = outcome(name)
    (folder / "profile").mkdir(exist_ok=True)
    profile.export_chrome_trace(str(folder / f"profile/{dist.get_rank()}.json"))
    return untraced, traced


def trace_on_gloo(name, folder):
    with commtrace.trace(folder):
        torch.manual_seed(0)
        JOBS[name]("cpu")


@pytest.fixture(scope="module")
def traced(nccl_ranks, tmp_path_factory):
    @functools.cache
    def trace(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, nccl_ranks.run(trace_on_nccl, name, folder)

    return trace


def test_results_are_unchanged_and_every_call_ends(traced, name):
    folder, outcomes = traced(name)
    for without_tracer, with_tracer in outcomes:
        assert with_tracer == without_tracer != []
    calls = commtrace.load(folder / "run").collectives
    assert set(calls["status"]) == {"done"}
    assert calls["match_id"].null_count() == calls["done_ns"].null_count() == 0
    assert main(["diagnose", str(folder / "run")]) == 0


def test_causes_are_those_of_the_same_job_on_gloo(traced, two_ranks, tmp_path, name):
    two_ranks.run(trace_on_gloo, name, tmp_path)
    columns = "rank", "step", "phase", "module", "source", "cause", "op", "src", "dst", "in_bytes"
    on_gpu, on_cpu = (
        tally(rows_of(commtrace.load(folder)), *columns) for folder in (traced(name)[0] / "run", tmp_path)
    )
    assert on_gpu == on_cpu


def test_a_profile_has_one_tag_for_each_call(traced, name):
    if name == "ddp" and torch.__version__ >= "2.15":
        pytest.xfail("the newer backend's tag of a list all_gather has its sizes swapped")
    ours, theirs = (commtrace.load(traced(name)[0] / part).collectives for part in ("run", "profile"))
    columns = "rank", "op", "dtype", "in_numel", "out_numel"
    assert ours.select(columns).rows() == theirs.select(columns).rows()


@pytest.mark.real_gpu
def test_each_span_holds_nccls_kernel(traced, name):
    ours, theirs = (commtrace.load(traced(name)[0] / part).collectives for part in ("run", "profile"))
    spans = ours.select(span=pl.col("done_ns") - pl.col("start_ns")).with_columns(kernel=theirs["device_ns"])
    assert spans.drop_nulls().height > 0
    assert spans.filter(pl.col("span") < 0.98 * pl.col("kernel") - 5_000).is_empty()
