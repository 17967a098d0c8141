"""Each cause is named with its ranks, steps and line, at the cost that the simulator gives it."""

import random
from dataclasses import replace
from itertools import islice

import polars as pl
import pytest

from benchmarks.slowdowns import FIRST_SEED, blames_a_rank, costly_jobs, judge, slowdowns_of
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.replay import replay
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.slowdowns import find_slowdowns, stragglers_of, without_stragglers
from commtrace.tables.schema import STEPS
from tests.support.simulated_jobs import ALLOCATION, BUCKET, LOADER, MS, SECOND, TENSOR, Fault, Job
from tests.support.simulated_jobs_random import healthy_job

ALL = range(12)
PIPELINE = Job(replicas=2, stages=2, microbatches=4)


def graph_of(tables):
    return build_graph(join_ranks(tables))


def only_slowdown(job, *faults):
    job = replace(job, faults=faults)
    (slowdown,) = slowdowns_of(job)
    assert slowdown.kind == faults[0].kind
    assert slowdown.lost_ns == pytest.approx(job.lost_ns(), rel=0.15)
    return slowdown


def at_fault(*slowdowns):
    return [row["rank"] for row in stragglers_of(list(slowdowns))]


@pytest.mark.parametrize("work_ns", [MS, 10 * SECOND])
@pytest.mark.parametrize("detailed", [True, False])
def test_slow_one_of_two_ranks_is_found_at_any_scale_and_without_spans(work_ns, detailed):
    job = Job(replicas=2, work_ns=work_ns, detailed=detailed)
    slowdown = only_slowdown(job, Fault.on("slow_rank", 0.2, [1], ALL, at_once=True))
    assert (slowdown.ranks, slowdown.steps, at_fault(slowdown)) == ([1], list(range(1, 12)), [1])


def test_slow_rank_is_found_inside_its_tensor_parallel_group_with_the_layer():
    slowdown = only_slowdown(Job(replicas=2, tensor=4), Fault.on("slow_rank", 0.1, [6], ALL, at_once=True))
    assert (slowdown.ranks, slowdown.source, slowdown.stragglers[0]["module"]) == ([6], TENSOR, "layers.2")


@pytest.mark.parametrize("factor", [0.1, 0.3])
def test_slow_rank_is_found_inside_its_tensor_parallel_group_without_recorded_waits(factor):
    job = Job(replicas=2, tensor=2, detailed=False)
    assert only_slowdown(job, Fault.on("slow_rank", factor, [3], ALL)).ranks == [3]


@pytest.mark.parametrize("stages", [1, 2])
def test_slow_one_of_three_peers_is_found(stages):
    job = Job(replicas=3, stages=stages, microbatches=2, noise=0)
    assert only_slowdown(job, Fault.on("slow_rank", 0.5, [1], ALL)).ranks == [1]


def test_transfers_of_cpu_tensors_within_a_host_are_no_link():
    tables = Job(faults=(Fault.on("slow_link", 3, [2], range(7, 12)),)).tables()
    ranks = tables.ranks.with_columns(host=pl.lit("one", pl.Categorical))
    assert find_slowdowns(graph_of(replace(tables, ranks=ranks))) == []


def test_rank_that_slows_late_costs_a_share_of_those_steps():
    slowdown = only_slowdown(Job(steps=60, transfer=0), Fault.on("slow_rank", 0.11, [2], range(54, 60)))
    assert slowdown.steps == list(range(54, 60))
    assert slowdown.step_share == pytest.approx(0.1, abs=0.02)


def test_slow_rank_that_changes_is_named_for_its_own_steps():
    turns = {0: range(1, 9), 3: range(9, 17), 1: range(17, 25)}
    faults = tuple(Fault.on("slow_rank", 1, [rank], steps) for rank, steps in turns.items())
    found = slowdowns_of(Job(steps=25, faults=faults))
    assert {each.ranks[0]: each.steps for each in found} == {
        rank: list(steps) for rank, steps in turns.items()
    }


def test_slow_rank_is_found_without_steps():
    job = Job(steps=30, faults=(Fault.on("slow_rank", 0.3, [3], range(30)),))
    tables = job.tables()
    calls, spans = (
        table.with_columns(step=pl.lit(None, pl.Int32)) for table in (tables.collectives, tables.spans)
    )
    (slowdown,) = find_slowdowns(
        graph_of(replace(tables, collectives=calls, spans=spans, steps=STEPS.to_frame()))
    )
    assert (slowdown.kind, slowdown.ranks) == ("slow_rank", [3])
    assert slowdown.lost_ns == pytest.approx(job.lost_ns(), rel=0.15)


def test_delay_that_is_hidden_in_a_bubble_costs_nothing():
    # The last stage has nothing to do at the start of a step.
    job = Job(replicas=3, stages=4, microbatches=4, noise=0.002)
    job = replace(job, faults=(Fault.on("one_rank_work", 0.1, [11], ALL),))
    assert job.lost_ns() == 0
    assert slowdowns_of(job) == []


def test_equal_ranks_with_long_steps_lose_nothing():
    assert slowdowns_of(Job(replicas=8, work_ns=10 * SECOND, noise=0.01, steps=30)) == []


@pytest.mark.parametrize(("replicas", "kinds"), [(4, []), (16, ["uneven_work"])])
def test_five_steps_show_uneven_work_only_among_many_ranks(replicas, kinds):
    job = Job(replicas=replicas, steps=6, faults=(Fault("uneven_work", 0.15),))
    assert [each.kind for each in slowdowns_of(job)] == kinds


def test_uneven_work_blames_nobody():
    job = Job(replicas=8, work_ns=SECOND, transfer=0, steps=40)
    slowdown = only_slowdown(job, Fault("uneven_work", 0.15))
    assert (slowdown.ranks, at_fault(slowdown)) == ([], [])
    assert slowdown.step_share == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("rate", [0.03, 0.2])
@pytest.mark.parametrize(("detailed", "kind"), [(True, "garbage_collection"), (False, "uneven_work")])
def test_random_pauses_blame_nobody(rate, detailed, kind):
    chance = random.Random(0)
    cells = frozenset((rank, step) for rank in range(8) for step in range(40) if chance.random() < rate)
    job = Job(replicas=8, steps=40, detailed=detailed, faults=(Fault("garbage_collection", 0.5, cells),))
    found = slowdowns_of(job)
    assert (found[0].kind, at_fault(*found)) == (kind, [])
    assert found[0].lost_ns == pytest.approx(job.lost_ns(), rel=0.25)


def test_collections_that_are_always_on_one_rank_make_it_a_straggler():
    slowdown = only_slowdown(Job(), Fault.on("garbage_collection", 0.5, [2], [2, 5, 9]))
    assert (slowdown.steps, slowdown.source, at_fault(slowdown)) == ([2, 5, 9], ALLOCATION, [2])


def test_collections_in_the_same_step_on_all_ranks_are_no_slowdown():
    assert slowdowns_of(Job(faults=(Fault.on("garbage_collection", 0.5, range(4), [3, 6, 9]),))) == []


@pytest.mark.parametrize(("ranks", "named"), [([1], [1]), (range(4), [])])
def test_slow_loader_is_named_with_its_line(ranks, named):
    slowdown = only_slowdown(Job(), Fault.on("data_loading", 0.4, ranks, ALL))
    assert (slowdown.source, slowdown.ranks, at_fault(slowdown)) == (LOADER, named, named)


def test_slow_loader_of_a_lone_first_stage_is_named():
    job = Job(replicas=1, stages=2, microbatches=4)
    assert at_fault(only_slowdown(job, Fault.on("data_loading", 0.2, [0], ALL))) == [0]


@pytest.mark.parametrize("barrier", [True, False])
@pytest.mark.parametrize("detailed", [True, False])
def test_checkpoint_is_planned_work_beside_a_slow_rank(barrier, detailed):
    checkpoint = Fault.on("one_rank_work", 4, [0], [4, 8], barrier=barrier)
    found = slowdowns_of(Job(detailed=detailed, faults=(checkpoint, Fault.on("slow_rank", 0.2, [2], ALL))))
    assert [(each.kind, each.ranks) for each in found] == [("one_rank_work", [0]), ("slow_rank", [2])]
    assert (found[0].steps, at_fault(*found)) == ([4, 8], [2])


def test_pause_of_rank_0_inside_the_model_is_not_planned():
    assert only_slowdown(Job(), Fault.on("slow_rank", 2, [0], [4, 8], at_once=True)).steps == [4, 8]


@pytest.mark.parametrize("labelled", [True, False])
def test_heavy_stage_is_named_whether_or_not_calls_say_their_stage(labelled):
    job = replace(PIPELINE, faults=(Fault.on("pipeline_imbalance", 0.2, [2, 3], ALL),))
    tables = job.tables()
    calls = tables.collectives.with_columns(stage=pl.when(labelled).then("stage"))
    (slowdown,) = find_slowdowns(graph_of(replace(tables, collectives=calls)))
    assert (slowdown.kind, sorted(at_fault(slowdown))) == ("pipeline_imbalance", [2, 3])
    assert slowdown.lost_ns == pytest.approx(job.lost_ns(), rel=0.2)


def test_lone_stage_that_is_late_at_one_place_is_a_slow_rank():
    job = Job(replicas=1, stages=4, microbatches=8)
    assert only_slowdown(job, Fault.on("slow_rank", 0.4, [1], ALL, at_once=True)).ranks == [1]


def test_slow_link_is_traced_to_the_host_that_the_slow_groups_share():
    slowdown = only_slowdown(PIPELINE, Fault.on("slow_link", 3, [1], ALL))
    assert (slowdown.ranks, slowdown.source, at_fault(slowdown)) == ([1], BUCKET, [])
    assert "host1" in slowdown.message


def test_link_that_slows_in_the_only_group_names_the_group():
    slowdown = only_slowdown(Job(), Fault.on("slow_link", 3, [2], range(7, 12)))
    assert (slowdown.ranks, slowdown.steps) == ([0, 1, 2, 3], [7, 8, 9, 10, 11])


@pytest.mark.parametrize("lag", [0.02, 0.4])
def test_member_that_always_ends_far_later_shows_a_slow_link_in_the_only_group(lag):
    tables = join_ranks(Job(style="plain").tables())
    early = (pl.col("transfer_ns") * lag * (pl.col("rank") != 1)).cast(pl.Int64)
    calls = tables.collectives.with_columns(pl.col("done_ns", "blocked_ns", "transfer_ns") - early)
    found = [
        each
        for each in find_slowdowns(build_graph(replace(tables, collectives=calls)))
        if each.kind == "slow_link"
    ]
    assert [(each.ranks, "rank 1 on host1" in each.message) for each in found] == [([0, 1, 2, 3], True)] * (
        lag > 0.1
    )


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (Job(style="fsdp"), Fault.on("slow_rank", 0.5, [1], ALL)),
        (Job(replicas=1, tensor=4), Fault.on("slow_rank", 0.5, [1], ALL, at_once=True)),
        (PIPELINE, Fault.on("slow_rank", 0.5, [0], ALL)),
        (PIPELINE, Fault.on("pipeline_imbalance", 0.3, [2, 3], ALL)),
    ],
)
def test_replay_without_stragglers_gives_the_healthy_jobs_step(job, fault):
    graph = graph_of(replace(job, faults=(fault,)).tables())
    (steps,) = replay(graph, [without_stragglers(graph)])
    assert steps["predicted_ns"].sum() == pytest.approx(sum(job.step_ns()[1:]), rel=0.03)


def test_slice_of_the_benchmark():
    jobs = islice(costly_jobs(FIRST_SEED), 20)
    assert sum(judge(job, slowdowns_of(job)).is_right for job in jobs) >= 19
    assert not any(blames_a_rank(slowdowns_of(healthy_job(FIRST_SEED + number))) for number in range(12))
