"""Which of the report's slowdowns become events, as a window moves over simulated jobs."""

import re
from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.network.model import Network
from commtrace.watch.events import Alerts
from commtrace.watch.slowdowns import SlowdownFinder
from tests.network.support import ring
from tests.network.test_runs import network_of
from tests.support.simulated_jobs import LOADER, Fault, Job

STEPS, WINDOW, STRIDE = 70, 20, 5
MIDDLE, EVERYONE = range(15, 45), range(4)


def events_of(job, network=None, on_fault=pytest.fail, window=WINDOW):
    """Each with the step at which the window ended."""
    tables, finder, alerts, events = job.tables(), SlowdownFinder(network, on_fault), Alerts(), []
    for last in range(2 * STRIDE, job.steps + 1, STRIDE):
        kept = pl.col("step").is_between(last - window, last - 1)
        seen = replace(
            tables,
            **{name: getattr(tables, name).filter(kept) for name in ("collectives", "steps", "spans")},
            ranks=tables.ranks.with_columns(dropped_collectives=pl.lit(int(last > window), pl.Int64)),
        )
        sightings = finder.judge(join_ranks(seen)).sightings
        events += (
            (last, event) for event in alerts.update(list(sightings), sum(job.step_ns()[1:last]) / 1e9)
        )
    return events


def job_with(*faults, **shape):
    return Job(steps=STEPS, layers=1, work_ns=500 * 10**6, faults=faults, **shape)


@pytest.mark.parametrize(
    ("fault", "shape", "ranks"),
    [
        (Fault.on("slow_rank", 0.5, [2], MIDDLE), {"style": "fsdp"}, (2,)),
        (Fault.on("slow_rank", 1, [1], MIDDLE), {"replicas": 1, "stages": 3, "microbatches": 2}, (1,)),
        (Fault.on("data_loading", 0.5, [3], MIDDLE), {}, (3,)),
        (Fault.on("data_loading", 0.5, EVERYONE, MIDDLE), {}, ()),
        (Fault.on("garbage_collection", 2, [1], MIDDLE[::3]), {}, (1,)),
        (Fault.on("slow_link", 4, [1], MIDDLE), {"style": "plain"}, (0, 1, 2, 3)),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_one_that_outlasts_the_window_begins_once_and_ends_when_it_does(fault, shape, ranks):
    (began_at, began), (ended_at, ended) = events_of(job_with(fault, **shape))
    assert (began.state, ended.state) == ("began", "ended")
    assert (began.trouble.kind, began.trouble.ranks) == (fault.kind, ranks)
    assert 15 < began_at <= 30 and 45 < ended_at <= 65
    assert (LOADER in began.message) == (fault.kind == "data_loading")


@pytest.mark.parametrize("first", ["slow_rank", "data_loading"])
@pytest.mark.parametrize("second", ["slow_rank", "data_loading"])
def test_a_ranks_second_slowdown_has_its_own_kind_and_size(first, second):
    job = job_with(Fault.on(first, 2, [2], range(10, 25)), Fault.on(second, 0.5, [2], range(35, 55)))
    alone = job_with(job.faults[1])
    (*_, later), (expected,) = (
        [event for _, event in events_of(each, window=40) if event.state == "began"] for each in (job, alone)
    )
    assert (later.trouble.kind, later.trouble.ranks) == (second, (2,))
    lag, expected_lag = (float(re.search(r"([\d.]+) ms", each.message)[1]) for each in (later, expected))
    assert lag == pytest.approx(expected_lag, rel=0.05)


@pytest.mark.parametrize(
    "fault",
    [
        Fault.on("one_rank_work", 5, [0], range(6, STEPS, 7)),
        Fault.on("uneven_work", 0.4, [], []),
        Fault.on("slow_rank", 0.05, [1], MIDDLE),
        Fault.on("slow_rank", 20, [2], [30, 31], at_once=True),
        Fault.on("data_loading", 0.5, EVERYONE, range(STEPS)),
    ],
    ids=["checkpoints", "uneven", "slight", "two pauses", "always loads as long"],
)
def test_what_is_planned_slight_brief_or_the_jobs_nature_is_no_event(fault):
    assert events_of(job_with(fault)) == []


def test_only_a_network_shows_a_link_that_was_never_well():
    well = Job(replicas=2, stages=2, style="plain", steps=20, layers=1, work_ns=500 * 10**6)
    slow, network = replace(well, faults=(Fault.on("slow_link", 2, [3], range(20)),)), network_of(well)
    assert events_of(replace(well, seed=1), network) == []
    (_, event), *repeats = events_of(slow, network)
    assert (event.trouble.kind, event.trouble.ranks, repeats) == ("slow_link", (3,), [])


def test_a_network_that_does_not_cover_the_job_hides_no_slow_rank():
    job, faults = replace(job_with(Fault.on("slow_rank", 1, [2], range(10))), steps=10), []
    ((_, event),) = events_of(job, Network("one host", ring(["all_reduce"], [(8, 1)])), faults.append)
    assert event.trouble.ranks == (2,) and "--link" in str(faults[0])
