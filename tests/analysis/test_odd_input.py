"""No analysis may fail on tables that are incomplete or damaged."""

import json
import random
from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.graph.critical_path import critical_path
from commtrace.analysis.graph.exposure import exposure_by_step
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.prediction import predict
from commtrace.analysis.graph.replay import Change
from commtrace.analysis.graph.step_time import step_time
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import diagnose
from commtrace.analysis.slowdowns import find_slowdowns, stragglers_of
from commtrace.analysis.totals.traffic import traffic_matrix
from tests.analysis.test_join import hosts, mixed_calls
from tests.support.generated_runs import SECOND, Job


@pytest.fixture(scope="module")
def tables():
    job = Job(4, clocks=hosts(0, 2) * 2)
    mixed_calls(job, random.Random(0), 5)
    job.begin_tracing(1)
    mixed_calls(job, random.Random(1), 20)
    job.collective("all_to_all", in_splits=[256] * 4, out_splits=[256] * 4)
    job.compute(SECOND, [2])
    job.collective()
    job.enter(0, "send", peer=3)
    job.enter(1, "all_to_all", in_splits=[256] * 4)
    job.enter(2, "all_to_all", status="failed", error="closed", done_ns=job.now[2] + SECOND)
    return job.tables()


def assert_analysed(tables):
    joined = join_ranks(tables)
    assert joined.collectives.height == tables.collectives.height
    graph = build_graph(joined)
    answers = [
        stragglers_of(find_slowdowns(graph)),
        predict(graph, Change(bandwidth=2), graph.steady_steps),
        step_time(graph, graph.steady_steps, joined.ranks["rank"].drop_nulls().to_list()),
        critical_path(graph).rows(),
    ]
    assert json.dumps(answers, allow_nan=False)
    assert (exposure_by_step(joined)["exposed_ns"] >= 0).all()
    assert len(traffic_matrix(joined).known) <= 1024
    assert all(problem.ranks and problem.message for problem in diagnose(joined, running=[3]))


def with_changes(tables, chance, change):
    changed = {}
    for name in ("collectives", "groups", "ranks", "group_starts", "steps"):
        table = getattr(tables, name)
        columns = [
            column for column in table.columns if column not in ("rank", "id") and chance.random() < 0.2
        ]
        changed[name] = table.with_columns(change(table[column]) for column in columns)
    return replace(tables, **changed)


@pytest.mark.parametrize("seed", range(12))
def test_any_columns_may_be_unknown(tables, seed):
    assert_analysed(with_changes(tables, random.Random(seed), lambda column: column.clear(len(column))))


@pytest.mark.parametrize("seed", range(12))
def test_any_values_may_be_wrong(tables, seed):
    chance = random.Random(seed)

    def garbled(column):
        values = column.to_list()
        for index in chance.choices(range(len(values)), k=3):
            wild = [None, chance.choice(values)]
            wild += {pl.Int64: [0, -1, 2**61], pl.Int32: [0, -1, 2**31 - 1]}.get(column.dtype, [])
            values[index] = chance.choice(wild)
        return pl.Series(column.name, values, column.dtype)

    assert_analysed(with_changes(tables, chance, garbled))
