"""Predictions, against a simulator in which the change is really made."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from commtrace.analysis.findings import find_findings
from commtrace.analysis.graph import sample
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.prediction import calls_from, predict
from commtrace.analysis.graph.replay import Change, Replayer
from commtrace.analysis.join.ranks import join_ranks
from tests.support import generated_runs
from tests.support.generated_runs import MS, US, Clock
from tests.support.simulated_jobs import BUCKET, GATHER, TENSOR, Job

JOBS = {
    "ddp": Job(steps=5),
    "ddp without recorded waits": Job(steps=5, detailed=False),
    "ddp on slow links": Job(steps=5, transfer=1.5),
    "fsdp": Job(steps=5, style="fsdp", transfer=0.8, noise=0.05),
    "tensor": Job(steps=5, replicas=1, tensor=4),
    "all three": Job(steps=4, replicas=2, tensor=2, stages=2, microbatches=3),
}


def graph_of(job):
    return build_graph(join_ranks(job.tables()))


def true_step(job):
    return np.mean(job.step_ns()[1:])


def predicted_step(graph, change):
    return predict(graph, change, graph.steady_steps)["predicted_mean_step_ns"]


@pytest.mark.parametrize("name", JOBS)
def test_another_bandwidth(name):
    job = JOBS[name]
    graph = graph_of(job)
    for factor in (1, 2, 0.5):
        truth = true_step(replace(job, bandwidth=factor))
        assert predicted_step(graph, Change(bandwidth=factor)) == pytest.approx(
            truth, rel=1e-6 if factor == 1 else 0.02
        )


@pytest.mark.parametrize(
    ("name", "line"), [("ddp on slow links", BUCKET), ("fsdp", GATHER), ("all three", TENSOR)]
)
def test_without_a_line(name, line):
    graph, truth = graph_of(JOBS[name]), true_step(replace(JOBS[name], without=line))
    assert truth < 0.95 * true_step(JOBS[name])
    assert predicted_step(graph, Change(removed=calls_from(graph.tables, [line]))) == pytest.approx(
        truth, rel=0.01
    )


def test_a_long_run_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(sample, "MOST_POINTS", 600)
    job = Job(steps=100, transfer=1.5)
    graph = graph_of(job)
    steps = Replayer(graph).steps
    assert len(steps) < 20 and steps[0] < 25 and steps[-1] > 75
    truth = true_step(replace(job, bandwidth=2))
    assert predicted_step(graph, Change(bandwidth=2)) == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize("name", JOBS)
def test_a_step_that_fills_the_sample_needs_only_the_end_of_the_one_before(monkeypatch, name):
    job = JOBS[name]
    graph = graph_of(job)
    points = graph.step_sizes["points"].max()
    monkeypatch.setattr(sample, "MOST_POINTS", 1.5 * points)
    replayer = Replayer(graph)
    assert points < replayer.edges.points.height < 1.4 * points
    (step,), faster = replayer.steps, replace(job, bandwidth=2)
    predicted = replayer.run(Change(bandwidth=2))["predicted_ns"].item()
    assert predicted == pytest.approx(faster.step_ns()[step], rel=0.02)


def test_the_beginning_of_a_run_without_steps_stands_for_the_rest(monkeypatch):
    monkeypatch.setattr(sample, "_LONGEST_STEP_POINTS", 100)
    job = generated_runs.Job(2, jitter=0)
    for _ in range(400):
        job.compute(MS)
        job.collective(numel=10**6, transfer=2 * MS)
    graph = graph_of(job)
    assert Replayer(graph).edges.points.height == 200
    assert predicted_step(graph, Change(bandwidth=2)) == pytest.approx(400 * 2 * MS, rel=0.01)


def test_latency_does_not_fall_with_bandwidth():
    job = generated_runs.Job(2, jitter=0)
    for _ in range(3):
        job.collective(numel=1, transfer=MS)
        job.collective(numel=10**6, transfer=9 * MS)
        job.step()
    graph = graph_of(job)
    prediction = predict(graph, Change(bandwidth=2), graph.steady_steps)
    assert (prediction["predicted_step_ns"], prediction["transfer_ns"]) == (6 * MS, 6 * MS)


def test_a_rank_that_leaves_a_broadcast_early_still_needs_its_root():
    job = generated_runs.Job(3, jitter=0)
    for _ in range(3):
        job.compute(10 * MS, [0])
        job.compute(20 * MS, [2])
        job.collective("broadcast", root=0, transfer=MS)
        job.compute(30 * MS, [1])
        job.collective(transfer=MS)
        job.step()
    graph = graph_of(job)
    on_root = graph.points.select(pl.col("work_ns") * (pl.col("rank") == 0)).to_series().to_numpy()
    assert predicted_step(graph, Change()) == 42 * MS
    assert predicted_step(graph, Change(less_work=on_root)) == 32 * MS


def test_hosts_with_clocks_of_their_own():
    job = generated_runs.Job(2, clocks=[Clock(), Clock(3000 * MS)])
    for _ in range(6):
        job.compute(10 * MS)
        job.compute(5 * MS, [1])
        job.collective(numel=10**6, transfer=10 * MS)
        job.step()
    assert predicted_step(graph_of(job), Change(bandwidth=2)) == pytest.approx(20 * MS, rel=0.01)


def test_calls_that_depend_on_each_other_in_a_circle_are_replayed_all_the_same():
    job = generated_runs.Job(2, jitter=0)
    for _ in range(3):
        for _ in range(2):
            job.compute(MS)
            job.collective(transfer=MS)
        job.step()
    job.rows[1][2]["group"] = job.rows[0][3]["group"] = job.group([0, 1])
    assert predicted_step(graph_of(job), Change()) == pytest.approx(4 * MS, rel=0.3)


@pytest.mark.parametrize(("work", "share"), [(0, 9 / 11), (100 * MS, 0)])
def test_a_finding_gains_only_what_was_exposed(work, share):
    job = generated_runs.Job(2, jitter=0)
    for _ in range(4):
        job.compute(100 * US)
        for _ in range(10):
            job.collective(transfer=100 * US, source="metrics.py:1")
        job.step()
    tables = job.tables()
    if work:
        # The same calls, issued at the start of a long step that waits for them at its end.
        late = pl.col("step").cast(pl.Int64) * work
        calls = tables.collectives.with_columns(
            pl.col("issue_ns", "start_ns", "done_ns") + late,
            is_async=True,
            blocked_ns=0,
            wait_ns=pl.col("done_ns") + late + work // 2,
        )
        steps = tables.steps.with_columns(pl.col("start_ns") + late, pl.col("end_ns") + late + work)
        tables = replace(tables, collectives=calls, steps=steps)
    (finding,) = find_findings(join_ranks(tables))
    assert finding.calls_saved == 36
    assert finding.step_share == pytest.approx(share, abs=0.001)
    assert finding.time_saved_ns == pytest.approx(4 * 1100 * US * share, abs=US)


def test_a_step_that_took_no_time_keeps_its_length():
    graph = graph_of(JOBS["ddp"])
    times = pl.col("work_ns", "held_ns", "waiting_ns")
    graph = replace(graph, points=graph.points.with_columns(times * (pl.col("step") != 2)))
    more_work = Change(less_work=np.full(graph.points.height, -float(MS)))
    steps = Replayer(graph, graph.steady_steps).run(more_work)
    assert steps.filter(step=2)["predicted_ns"].to_list() == [0]
