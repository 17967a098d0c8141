"""Who is blamed, and for how much, on generated runs."""

import random
from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.slowdowns import find_slowdowns, stragglers_of
from tests.support.generated_runs import MS, SECOND, Clock, Job


def find_stragglers(tables, steps=None):
    return stragglers_of(find_slowdowns(build_graph(tables), steps))


def blamed(job, **options):
    found = find_stragglers(join_ranks(job.tables(**options)))
    return [(straggler["rank"], round(straggler["lost_ns"] / (10 * MS)) * 10) for straggler in found]


def train(job, delays, steps=6, work=20 * MS):
    """Tensor-parallel pairs, then data-parallel pairs. `delays` maps (step, rank) to a time."""
    for step in range(steps):
        for layer in range(2):
            job.compute(work)
            for (when, rank), delay in delays.items():
                job.compute(delay * (when == step and layer == 1), [rank])
            for pair in ([0, 1], [2, 3]):
                job.collective(group=job.group(pair), source=f"tp.py:{layer}", module=f"layers.{layer}")
        job.compute(25 * work)
        for pair in ([0, 2], [1, 3]):
            job.collective(group=job.group(pair), source="dp.py:9", phase="backward")
        job.step()
    return job


@pytest.mark.parametrize("host_lead", [0, 2 * SECOND])
@pytest.mark.parametrize("clocks", [None, [Clock(rank * 3 * SECOND, rank * 1e-5) for rank in range(4)]])
def test_chain_across_groups_ends_at_the_rank_that_began_it(host_lead, clocks):
    job = train(Job(4, clocks=clocks, host_lead=host_lead), {(3, 2): 300 * MS})
    tables = job.tables()
    # It is the host that ends a step.
    tables = replace(tables, steps=tables.steps.with_columns(pl.col("start_ns", "end_ns") - host_lead))
    (straggler,) = find_stragglers(join_ranks(tables))
    assert straggler["lost_ns"] == pytest.approx(300 * MS, abs=MS)
    expected = {"rank": 2, "steps": [3], "module": "layers.1", "phase": "forward", "source": "tp.py:1"}
    assert straggler.items() >= {**expected, "previous_source": "tp.py:0"}.items()


def test_worst_comes_first():
    assert blamed(train(Job(4), {(1, 0): 200 * MS, (4, 3): 700 * MS})) == [(3, 700), (0, 200)]


def test_steps_narrow_the_blame():
    tables = join_ranks(train(Job(4), {(1, 0): 200 * MS, (4, 3): 700 * MS}).tables())
    assert [straggler["rank"] for straggler in find_stragglers(tables, steps=[0, 1])] == [0]


def test_small_delays_add_up_when_they_recur():
    job = train(Job(4), {(step, 1): 30 * MS for step in range(20)}, steps=20)
    assert blamed(job) == [(1, pytest.approx(19 * 30, abs=10))]  # all but the warm-up


def test_ranks_that_are_late_together_are_all_named():
    job = Job(4)
    job.collective()
    job.compute(400 * MS, [3])
    job.compute(300 * MS, [1])
    job.collective()
    assert blamed(job) == [(3, 400), (1, 300)]


@pytest.mark.parametrize(("steps", "delay"), [(1, 500), (3, 100)])
def test_delay_before_the_first_call_counts(steps, delay):
    job = Job(2)
    for _ in range(steps):
        job.compute(delay * MS, [1])
        job.collective()
        job.step()
    assert blamed(job) == [(1, steps * delay)]


def test_start_up_that_is_long_on_every_rank_may_differ():
    job = Job(2)
    job.compute(2 * SECOND)
    job.compute(SECOND, [1])
    job.collective()
    assert blamed(job) == []


def test_long_start_up_hides_no_delay_after_the_first_call():
    job = Job(3)
    job.compute(2 * SECOND)
    job.collective("barrier")
    job.compute(300 * MS, [2])
    job.collective(group=job.group([1, 2]))
    assert blamed(job) == [(2, 200)]  # as a mean over the ranks, of which one has ended


def test_stages_that_warm_up_before_and_after_their_first_call_name_nobody():
    job = Job(2)
    for step in range(3):
        job.compute(2 * SECOND * (step == 0), [0])
        job.message(0, 1)
        job.compute(2 * SECOND * (step == 0), [1])
        job.message(1, 0)
        job.step()
    assert blamed(job) == []


def test_rank_that_began_tracing_late_is_not_late_for_that():
    job = Job(2)
    job.compute(SECOND, [1])
    job.begin_tracing(1)
    job.collective()
    assert blamed(job) == []


@pytest.mark.parametrize("steps", [1, 4])
def test_sender_that_pauses_in_the_first_step_is_named(steps):
    job = Job(2)
    job.collective("barrier")
    job.compute(400 * MS, [1])
    for _ in range(steps):
        job.message(1, 0)
        job.step()
    assert blamed(job) == [(1, 400)]


def test_late_rank_is_found_without_another_ranks_journal_or_its_oldest_records():
    job = Job(4)
    for step in range(9):
        job.compute(300 * MS * (step == 6), [1])
        job.collective()
    assert blamed(job, missing=[3], dropped={0: 2, 1: 4}) == [(1, 300)]


@pytest.mark.parametrize("waits", [True, False])
def test_delay_counts_once_however_many_calls_in_flight_it_holds_up(waits):
    job = Job(2)
    for step in range(4):
        job.compute(300 * MS * (step > 0), [1])
        job.overlapped(3, spacing=MS, waits=waits)
        job.step()
    ((rank, lost),) = blamed(job)
    assert (rank, lost) == (1, pytest.approx(900, abs=10))


def test_lateness_that_nobody_waited_for_costs_nothing():
    job = Job(2)
    job.collective()
    job.compute(300 * MS, [1])
    job.overlapped(1, spacing=400 * MS)
    assert blamed(job) == []


@pytest.mark.parametrize("seed", range(8))
def test_start_up_compilation_and_noise_name_nobody(seed):
    job, chance = Job(2 + seed % 3, seed, jitter=3 * MS), random.Random(seed)
    job.compute(4 * SECOND, [1])
    job.collective("broadcast", root=1, source="load.py:1")
    for step in range(40):
        for rank in job.world:
            compiling = chance.randrange(5 * SECOND, 9 * SECOND) * (step in (0, 7))
            job.compute(compiling + round(chance.expovariate(1 / (10 * MS))), [rank])
        job.collective()
        job.step()
    assert blamed(job) == []


@pytest.mark.parametrize(("jitter", "expected"), [(MS // 10, [1]), (40 * MS, [])])
def test_busy_machine_needs_a_longer_delay_to_name_a_rank(jitter, expected):
    job = Job(2, jitter=jitter)
    for step in range(20):
        job.compute(0, [0])
        job.compute(60 * MS * (step == 9), [1])
        job.collective()
    assert [rank for rank, _ in blamed(job)] == expected


def pipeline(delays, steps=5, stages=(100 * MS, 100 * MS, 100 * MS)):
    job = Job(3)
    for step in range(steps):
        for order in ([0, 1, 2], [2, 1, 0]):
            for microbatch in range(4):
                for rank, following in zip(order, [*order[1:], None], strict=True):
                    first = microbatch == 0 and order[0] == 0
                    warm_up = 2 * SECOND * (step == 0 and rank != 1 and steps > 1)
                    job.compute(stages[rank] + first * (warm_up + delays.get((step, rank), 0)), [rank])
                    if following is not None:
                        job.message(rank, following, buffered=True)
        job.step()
    return job


@pytest.mark.parametrize("steps", [1, 5])
def test_pipeline_bubbles_name_nobody(steps):
    assert blamed(pipeline({}, steps)) == []


@pytest.mark.parametrize("rank", range(3))
def test_delay_in_a_pipeline_is_blamed_on_its_stage(rank):
    assert blamed(pipeline({(3, rank): 300 * MS})) == [(rank, 300)]


@pytest.mark.parametrize("rounds", [1, 20])
def test_chain_of_messages_without_steps_ends_at_the_first_sender(rounds):
    job = Job(3)
    job.collective("barrier")
    for number in range(rounds):
        job.compute(30 * MS)
        job.compute(300 * MS * (number == rounds // 2), [0])
        job.message(0, 1)
        job.message(1, 2)
    assert blamed(job) == [(0, 300)]


def test_stage_with_far_more_work_is_named():
    assert [rank for rank, _ in blamed(pipeline({}, stages=(20 * MS, 90 * MS, 20 * MS)))] == [1]
