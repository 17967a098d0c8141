"""Faults planted in plain loops, alone and together. The truth is the same loop without the fault."""

import numpy as np
import pytest

from commtrace import load
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.step_time import step_time
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Period
from commtrace.analysis.slowdowns import find_slowdowns
from commtrace.report.sections.verdict import verdict
from commtrace.tables.reader import read
from tests.slowdowns.loops import MS, write_loop
from tests.support.generated_runs import Job

STEP, STEPS = 1000 * MS, 40


def steady(ranks=8, steps=STEPS):
    return STEP * (1 + np.random.default_rng(0).normal(0, 0.005, (ranks, steps)))


def graph_of(folder, work, **options):
    write_loop(folder, work.astype(np.int64), **options)
    return build_graph(join_ranks(read(folder)))


def named(slowdowns):
    return [(slowdown.kind, slowdown.ranks) for slowdown in slowdowns]


def lost(work, without):
    return pytest.approx((work.max(0) - without.max(0))[1:].sum(), rel=0.1)


@pytest.mark.parametrize("slow", [0, 3])
@pytest.mark.parametrize("counts_steps", [True, False])
def test_long_checkpoints_neither_hide_a_slow_rank_nor_count_against_it(tmp_path, slow, counts_steps):
    planned = steady()
    planned[0, 5::10] += 60 * STEP
    work = planned.copy()
    work[slow] += STEP / 10
    found = find_slowdowns(graph_of(tmp_path, work, counts_steps=counts_steps))
    assert named(found) == [("one_rank_work", [0]), ("slow_rank", [slow])]
    assert [each.lost_ns for each in found] == [lost(planned, steady()), lost(work, planned)]
    assert not found[0].stragglers
    if counts_steps:
        assert found[0].steps == [5, 15, 25, 35]
        assert found[1].step_share == pytest.approx(0.1 / 1.1, abs=0.02)


def test_checkpoints_and_evaluations_with_periods_of_their_own_are_planned(tmp_path):
    work = steady(steps=100)
    work[0, 10::10] += 3 * STEP
    work[0, 51] += 2 * STEP
    assert named(find_slowdowns(graph_of(tmp_path, work))) == [("one_rank_work", [0])]


def test_single_checkpoint_after_a_steps_last_call_is_planned():
    job = Job(4)
    for step in range(10):
        job.compute(STEP)
        job.collective()
        job.compute(5 * STEP * (step == 4), [0])
        job.step()
    assert named(find_slowdowns(build_graph(join_ranks(job.tables())))) == [("one_rank_work", [0])]


def test_pause_of_one_rank_is_no_part_of_anothers_slowness(tmp_path):
    work = steady()
    work[1] += STEP / 10
    work[2, 7] += 6 * STEP
    found = find_slowdowns(graph_of(tmp_path, work))
    assert (named(found), found[0].steps) == ([("slow_rank", [2]), ("slow_rank", [1])], [7])


def test_long_pause_is_not_blurred_by_steps_that_lose_next_to_nothing(tmp_path):
    work = steady(steps=8)
    work[1] += STEP / 10
    work[1, 4] += 500 * STEP
    (found,) = find_slowdowns(graph_of(tmp_path, work))
    assert found.steps == found.stragglers[0]["steps"] == [4]
    assert "works 500.1 s longer" in found.message


@pytest.mark.parametrize("ranks", [2, 8])
def test_random_pauses_cost_all_of_their_time(tmp_path, ranks):
    work = steady(ranks, 100) + STEP / 2 * (np.random.default_rng(1).random((ranks, 100)) < 0.1)
    (found,) = find_slowdowns(graph_of(tmp_path, work))
    assert (found.kind, found.lost_ns) == ("uneven_work", lost(work, steady(ranks, 100)))


def test_uneven_work_costs_what_sharing_it_out_would_gain(tmp_path):
    work = STEP * np.random.default_rng(0).uniform(0.85, 1.15, (8, STEPS))
    (found,) = find_slowdowns(graph_of(tmp_path, work))
    assert (found.kind, found.lost_ns) == ("uneven_work", lost(work, work.mean(0, keepdims=True)))


def test_slow_rank_inside_a_tensor_parallel_group_is_named_alone(tmp_path):
    work = steady()
    work[5] *= 1.1
    (found,) = find_slowdowns(graph_of(tmp_path, work, tensor=4, layers=4))
    assert (found.ranks, found.source, found.lost_ns) == ([5], "layer.py:3", lost(work, steady()))


@pytest.mark.parametrize(("pause", "expected"), [(0, []), (300, [("slow_rank", [1])])])
def test_pause_is_found_in_two_steps_on_a_busy_machine(pause, expected):
    job = Job(2)
    noisy, paused = [(90, 50), (60, 10), (50, 60), (60, 40)], [(40, 50 + pause), (30, 20), (50, 60)]
    for step in [[(50, 50)], noisy, paused]:
        for pieces in step:
            for rank, piece in enumerate(pieces):
                job.compute(piece * MS, [rank])
            job.collective()
        job.step()
    assert named(find_slowdowns(build_graph(join_ranks(job.tables())))) == expected


def test_period_narrows_a_run_without_steps(tmp_path):
    work = steady(4)
    work[3, 20:] += STEP / 2
    graph = graph_of(tmp_path, work, counts_steps=False)
    # The last eight turns, of 1.5 s each.
    period = Period(graph.points["at_ns"].max(), -11.5, None)
    (found,) = find_slowdowns(graph, None, period)
    assert (found.ranks, found.lost_ns) == ([3], pytest.approx(8 * STEP / 2, rel=0.05))
    assert step_time(graph, [0], range(4), period)["total_ns"] == pytest.approx(12 * STEP, rel=0.05)


@pytest.mark.parametrize("is_missing", [False, True])
def test_wait_for_a_rank_without_a_journal_is_not_claimed_as_transfer(tmp_path, is_missing):
    work = steady(4)
    work[3] += STEP / 2
    write_loop(tmp_path, work.astype(np.int64))
    if is_missing:
        next(tmp_path.glob("rank3-*")).unlink()
    report = load(tmp_path).report()
    assert report["step_time"]["undivided_ns"] == pytest.approx(STEP / 2 * is_missing, rel=0.05)
    assert verdict(report).startswith("Up to") == is_missing


def test_verdict_names_the_slow_rank_beside_a_longer_checkpoint(tmp_path):
    work = steady(4)
    work[0, 5::10] += 5 * STEP
    work[2] += STEP / 10
    write_loop(tmp_path, work.astype(np.int64))
    assert verdict(load(tmp_path).report()).endswith("the worst slowdown is a slow rank (rank 2).")
