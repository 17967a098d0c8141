"""A rank's work ratio, from its own calls alone, against simulated jobs whose work is known."""

import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.watch.metrics.ranks import work_ratio
from commtrace.watch.slowdowns import SlowdownFinder
from commtrace.watch.snapshot import RankSnapshot
from tests.support.generated_runs import MS, SECOND, Clock, Job


@pytest.mark.parametrize("host_lead", [0, SECOND], ids=["gloo", "nccl"])
@pytest.mark.parametrize("counts_steps", [True, False])
def test_it_shows_a_slow_rank_and_not_a_checkpoint(host_lead, counts_steps):
    job = Job(2, clocks=[Clock(), Clock(offset=500 * SECOND)], host_lead=host_lead)
    for turn in range(64):
        job.compute(30 * MS + 20 * SECOND * (turn == 62), [0])
        job.compute(90 * MS, [1])
        job.collective(transfer=10 * MS)
        if counts_steps:
            job.step()
    for rank, truth in enumerate([0.3, 0.9]):
        pace = SlowdownFinder(None, on_fault=pytest.fail).judge(join_ranks(job.tables(missing=[1 - rank])))
        snapshot = RankSnapshot(rank, None, "running", 0, False, step_time=pace.by_rank[rank])
        assert work_ratio(snapshot) == pytest.approx(truth, abs=0.02)
