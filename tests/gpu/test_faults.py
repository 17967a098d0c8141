"""Faults planted in two NCCL ranks. The answer must name the planted rank and line."""

from pathlib import Path

import pytest

import commtrace
from tests.analysis.test_real_jobs import marked_lines, output_of, problems_in, until
from tests.support import gpus
from tests.support.generated_runs import MS
from tests.support.ranks import TIMEOUT, launch, started

pytestmark = pytest.mark.gpu

PLANTED = "-m", "tests.gpu.planted"
SOURCE = Path(__file__).with_name("planted.py")


@pytest.fixture
def settings(tmp_path_factory):
    return gpus.settings(tmp_path_factory.mktemp("gpus"))


def assert_named(problems, job, kind, ranks):
    (problem,) = problems
    assert (problem.kind, problem.ranks) == (kind, ranks), problem.message
    assert all(line in problem.message for line in marked_lines(job, SOURCE)), problem.message


@pytest.mark.parametrize(
    ("job", "kind", "ranks"),
    [
        ("absent", "never_arrived", [1]),
        ("absent_and_asynchronous", "never_arrived", [1]),
        ("host_runs_ahead", "never_arrived", [1]),
        ("absent_from_a_replay", "never_arrived", [1]),
        ("operation", "operation_mismatch", [0, 1]),
    ],
)
def test_hang_is_named_with_its_rank_and_line(tmp_path, settings, job, kind, ranks):
    with started(2, *PLANTED, tmp_path, job, **settings) as processes:
        until(lambda: len(list(tmp_path.iterdir())) == 2 or processes[0].poll() is not None)
        assert_named(until(lambda: problems_in(tmp_path)), job, kind, ranks)


def test_rank_that_the_watchdog_kills_is_not_the_one_blamed(tmp_path, settings):
    # The watchdog aborts the kernel, as under torchrun, and does not wait for its flight recorder's dump.
    settings |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    with started(2, *PLANTED, tmp_path, "timed_out", **settings) as processes:
        assert "timeout" in processes[0].communicate(timeout=TIMEOUT)[0]
    assert_named(problems_in(tmp_path), "timed_out", "never_arrived", [1])
    assert commtrace.load(tmp_path).collectives.filter(rank=0)["status"][-1] != "done"


@pytest.mark.parametrize("job", ["late_host", "late_device"])
def test_late_rank_is_blamed(tmp_path, settings, capsys, job):
    launch(2, *PLANTED, tmp_path, job, **settings)
    # The other steps take microseconds, so a rank that the scheduler holds up is really late in them.
    straggler, *others = output_of(capsys, "report", tmp_path)[1]["stragglers"]
    assert (straggler["rank"], 4 in straggler["steps"]) == (1, True)
    assert sum(other["lost_ns"] for other in others) < straggler["lost_ns"] / 10
    assert straggler["source"].endswith(marked_lines(job, SOURCE)[0])
    assert straggler["lost_ns"] > 300 * MS
