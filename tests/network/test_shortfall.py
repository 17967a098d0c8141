"""What a report says of a run's groups, given a network."""

from dataclasses import replace

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.network.curves import Measurement, curves_of
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.shortfall import slower_than
from commtrace.report.document import summarise
from commtrace.report.sections import ReportedRun
from commtrace.report.sections.network import with_network
from tests.network.test_runs import graph_of, network_of
from tests.support.simulated_jobs import Fault, Job

WELL = Job(replicas=2, stages=2, style="plain", steps=6)


def report_of(job, network):
    tables = join_ranks(job.tables())
    reported = ReportedRun(tables, tables)
    return with_network(summarise(reported, lambda *_: None), reported, network)


def test_a_network_measured_on_busy_hosts_still_shows_a_slow_link():
    """Its small calls took half as long as the job's large ones."""
    well = Job(style="plain", steps=6)
    slow = replace(well, faults=(Fault.on("slow_link", 2, [3], range(6)),))
    curve = max(network_of(well).curves, key=lambda curve: curve.bytes[-1])
    size, time = curve.bytes[-1], curve.time_ns[-1]
    points = [(1024, time / 2), (size, time)]
    busy = Network("busy", curves_of(Measurement(curve.op, *curve.shape, *point) for point in points))
    assert slower_than(graph_of(well), busy) == []
    assert [found.ranks for found in slower_than(graph_of(slow), busy)] == [[0, 1, 2, 3]]


def test_a_report_says_whether_anything_was_compared():
    network = network_of(WELL)
    assert "none falls short of measured" in report_of(WELL, network)["notes"][-1]
    assert (
        "No group has enough large" in report_of(Job(style="plain", layers=1, steps=2), network)["notes"][-1]
    )


def test_a_link_that_the_run_itself_shows_is_listed_once():
    well = Job(replicas=4, tensor=2, style="plain", steps=6)
    slow = replace(well, faults=(Fault.on("slow_link", 3, [3], range(6)),))
    tables, network = join_ranks(slow.tables()), network_of(well)
    for found in (ReportedRun(tables, tables).slowdowns, slower_than(graph_of(slow), network)):
        assert [each.ranks for each in found if each.kind == "slow_link"] == [[3]]
    assert [row["ranks"] for row in report_of(slow, network)["slowdowns"]] == [[3]]
