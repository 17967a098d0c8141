"""Predictions and slow links, against simulated jobs that were really run again on the other network."""

import statistics
from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.prediction import predict
from commtrace.analysis.graph.replay import Change
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.network.call_times import call_times
from commtrace.analysis.network.curves import Measurement, curves_of
from commtrace.analysis.network.measured import measurements_of
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.shortfall import slower_than
from commtrace.bench.network import partitions
from commtrace.errors import CommtraceError
from tests.network.support import ring
from tests.support.simulated_jobs import Fault, Job


def graph_of(job):
    return build_graph(join_ranks(job.tables()))


def network_of(job):
    return Network("measured", curves_of(measurements_of(graph_of(job))))


@pytest.mark.parametrize("bandwidth", [0.05, 4])
@pytest.mark.parametrize("style", ["ddp", "fsdp", "plain"])
def test_a_run_is_replayed_on_another_runs_network(style, bandwidth):
    job = Job(style=style, steps=6, tensor=2, ranks_per_host=2)
    other, graph = replace(job, bandwidth=bandwidth), graph_of(job)
    times = call_times(graph.tables, network_of(other))
    prediction = predict(graph, Change(), graph.steady_steps, times.time_ns)
    assert prediction["predicted_step_ns"] == pytest.approx(statistics.median(other.step_ns()[1:]), rel=0.03)


def test_a_link_that_was_always_slow_is_found_and_costed():
    well = Job(replicas=2, stages=2, style="plain", steps=6)
    slow = replace(well, faults=(Fault.on("slow_link", 2, [3], range(6)),))
    network = network_of(well)
    assert slower_than(graph_of(replace(well, seed=1)), network) == []
    (found,) = slower_than(graph_of(slow), network)
    assert (found.kind, found.ranks, found.steps) == ("slow_link", [3], [1, 2, 3, 4, 5])
    assert found.lost_ns == pytest.approx(slow.lost_ns(), rel=0.15)


def test_groups_across_hosts_need_a_link():
    tables, network = join_ranks(Job(steps=2).tables()), Network("one", ring(["all_reduce"], [(8, 1)]))
    with pytest.raises(CommtraceError, match="--link"):
        call_times(tables, network)


def test_a_call_without_a_size_has_no_time():
    tables = Job(steps=2, ranks_per_host=4).tables()
    unsized = tables.collectives.with_columns(
        pl.lit(None, pl.Int64).alias(n) for n in ("in_bytes", "out_bytes")
    )
    network = Network("one", curves_of([Measurement("all_reduce", 4, 1, 1024, 9000)]))
    times = call_times(replace(tables, collectives=unsized), network)
    assert pl.Series(times.time_ns).is_nan().all() and "could not be predicted" in times.notes[-1]


def test_bench_measures_groups_within_and_across_hosts():
    assert partitions(["a", "b", "a", "b"]) == [[[0, 2], [1, 3]], [[0, 1], [2, 3]], [[0, 1, 2, 3]]]
    assert [len(each[0]) for each in partitions(["a"] * 8)] == [2, 4, 8]
    assert partitions(["a", "b", "c"]) == [[[0, 1]], [[0, 1, 2]]]
