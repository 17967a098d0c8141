"""Training jobs on two NCCL ranks, against their untraced results, NCCL's tags and the same job on Gloo."""

import functools

import polars as pl
import pytest
import torch
import torch.distributed as dist

import commtrace
from commtrace.cli import main
from tests.causes.support import rows_of, tally
from tests.gpu.jobs import JOBS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", JOBS)]


def trace_job(name, device, folder):
    def losses():
        torch.manual_seed(0)
        result = JOBS[name](device)
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    untraced = losses()
    with commtrace.trace(folder / "run"), torch.profiler.profile(record_shapes=True) as profile:
        traced = losses()
    (folder / "profile").mkdir(exist_ok=True)
    profile.export_chrome_trace(str(folder / f"profile/{dist.get_rank()}.json"))
    return untraced, traced


@pytest.fixture(scope="module")
def traced(two_ranks, nccl_ranks, tmp_path_factory):
    @functools.cache
    def trace(name, device):
        folder = tmp_path_factory.mktemp(f"{name}-{device}")
        return folder, {"cpu": two_ranks, "cuda": nccl_ranks}[device].run(trace_job, name, device, folder)

    return trace


def test_results_are_unchanged_and_every_call_ends(traced, name):
    folder, losses = traced(name, "cuda")
    assert all(with_tracer == without for without, with_tracer in losses)
    calls = commtrace.load(folder / "run").collectives
    assert set(calls["status"]) == {"done"}
    assert calls["match_id"].null_count() == calls["done_ns"].null_count() == 0
    assert main(["diagnose", str(folder / "run")]) == 0


def test_causes_are_those_of_the_same_job_on_gloo(traced, name):
    columns = "rank", "step", "phase", "module", "source", "cause", "op", "src", "dst", "in_bytes"
    on_gpu, on_cpu = (
        tally(rows_of(commtrace.load(traced(name, device)[0] / "run")), *columns)
        for device in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu


def test_calls_are_those_that_nccl_tags(traced, name):
    ours, theirs = (commtrace.load(traced(name, "cuda")[0] / part).collectives for part in ("run", "profile"))
    columns = "rank", "op", "dtype", "in_numel", "out_numel"
    assert ours.select(columns).rows() == theirs.select(columns).rows()


def test_each_span_holds_nccls_kernel(traced, name):
    ours, theirs = (commtrace.load(traced(name, "cuda")[0] / part).collectives for part in ("run", "profile"))
    spans = ours.select(span=pl.col("done_ns") - pl.col("start_ns")).with_columns(kernel=theirs["device_ns"])
    assert spans.drop_nulls().height > 0
    assert spans.filter(pl.col("span") < 0.98 * pl.col("kernel") - 5_000).is_empty()
