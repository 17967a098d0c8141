"""Every eager call's device time, on each backend, against the mock's log."""

import functools
import statistics
import time

import pytest
import torch

import commtrace
from commtrace.cli import main
from tests.capture.helpers import rows
from tests.gpu import cases
from tests.gpu.oracle import pair_up
from tests.gpu.worlds import BACKENDS
from tests.mock_gpu.logs import calls_logged_since
from tests.support import gpus
from tests.support.generated_runs import MS

TRAINING = "ddp", "fsdp", "tensor_parallel"
CALLS = "queued", "unwaited", "two_groups", "coalesced", "batches", "messages", "each_operator"


def variants(backend):
    # The lazy backend wraps the newer one, and differs only in its sends and receives.
    if backend == "nccl-lazy":
        return [("queued", False), ("batches", False), ("messages", False), ("messages", True)]
    bound = "ddp", "queued", "two_groups", "batches", "messages"
    return [(case, False) for case in (*TRAINING, *CALLS)] + [(case, True) for case in bound]


JOBS = [
    pytest.param((backend, case, with_device_id), id=f"{backend}-{case}{'-device_id' * with_device_id}")
    for backend in BACKENDS
    for case, with_device_id in variants(backend)
]

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("job", JOBS)]


def trace_case(case, folder):
    began = time.time_ns()
    with commtrace.trace(folder) as tracer:
        getattr(cases, case)()
        torch.cuda.synchronize()
    return rows(tracer), calls_logged_since(began) if gpus.are_mocked() else None


@pytest.fixture(scope="module")
def traced(nccl_ranks, tmp_path_factory):
    """A job's folder, and each rank's rows and log."""

    @functools.cache
    def trace(job):
        backend, case, with_device_id = job
        folder = tmp_path_factory.mktemp(case)
        return folder, nccl_ranks.run(
            trace_case, case, folder, backend=backend, with_device_id=with_device_id
        )

    return trace


def test_every_call_ends_and_has_an_exact_time(traced, job):
    folder, _ = traced(job)
    calls = commtrace.load(folder).collectives
    assert set(calls["rank"]) == {0, 1}
    assert set(calls["status"]) == {"done"}
    assert set(calls["done_exact"]) == {True}
    assert calls["match_id"].null_count() == calls["device_ns"].null_count() == 0
    assert main(["diagnose", str(folder)]) == 0


@pytest.mark.mock_gpu
def test_device_times_are_the_kernels(traced, job):
    for its_rows, logged in traced(job)[1]:
        pairs = pair_up(its_rows, logged)
        assert [pair for pair in pairs if not pair.is_within_tolerance()] == []
        # The allowance for a busy host must not be what passes the job.
        assert statistics.median(abs(pair.error_ns) - pair.tolerance_ns for pair in pairs) <= 0
        # The device's clock is placed by when events are seen, so a busy host can make it late.
        lateness = [pair.row["done_ns"] - pair.kernel["end_ns"] for pair in pairs]
        assert -2 * MS < statistics.median(lateness) < 20 * MS
