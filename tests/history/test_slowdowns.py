"""When a rank became slow, from summaries alone."""

from dataclasses import replace

import pytest

import commtrace
from commtrace.api import Run
from tests.history.forgetting import forget
from tests.history.long_jobs import LOADER, REDUCE, Extra, LongJob
from tests.support.simulated_jobs import Fault, Job

ALL = slice(None)
KINDS = {"work": "slow_rank", "data": "data_loading", "gc": "garbage_collection"}
ROUTINES = {
    "none": (),
    "checkpoints on rank 0": (Extra("work", 8, (0,), slice(50, None, 50)),),
    "checkpoints on all": (
        Extra("work", 10, ALL, slice(100, None, 100)),
        Extra("work", 2, (1,), slice(100, None, 100)),
    ),
    "evaluation": (
        Extra("work", 10, ALL, slice(70, None, 70)),
        Extra("transfer", 2, ALL, slice(70, None, 70)),
    ),
}


def reported(job, folder):
    return commtrace.load(job.write(folder)).report()


def lost_ns(job, fault):
    healthy = replace(job, extras=tuple(extra for extra in job.extras if extra is not fault))
    return job.lengths.sum() - healthy.lengths.sum()


@pytest.mark.parametrize(
    ("place", "ranks", "routine"),
    [("work", 2, "checkpoints on rank 0"), ("data", 4, "evaluation"), ("gc", 3, "none")],
)
def test_a_delay_that_has_ended_has_its_kind_steps_and_cost(tmp_path, place, ranks, routine):
    fault = Extra(place, 0.5, (1,), slice(777, 1903))
    job = LongJob(ranks=ranks, extras=(*ROUTINES[routine], fault))
    report = reported(job, tmp_path)
    (slowdown,) = (row for row in report["slowdowns"] if row["kind"] != "one_rank_work")
    assert (slowdown["kind"], slowdown["ranks"]) == (KINDS[place], [1])
    assert slowdown["step_ranges"] == [pytest.approx([777, 1902], abs=16)]
    assert slowdown["steps"] == list(range(slowdown["steps"][0], slowdown["steps"][-1] + 1))
    assert slowdown["lost_ns"] == pytest.approx(lost_ns(job, fault), rel=0.05)
    assert slowdown["source"] == (LOADER if place == "data" else None)
    assert [(row["rank"], row["lost_ns"]) for row in report["stragglers"]] == [(1, slowdown["lost_ns"])]
    assert report["history"]["shared_slowdowns"] == []


@pytest.mark.parametrize("first", [1, 1234])
def test_a_delay_that_goes_on_is_one_slowdown_with_its_true_start_and_its_line(tmp_path, first):
    fault = Extra("work", 0.3, (2,), slice(first, None))
    job = LongJob(extras=(fault,))
    report = reported(job, tmp_path)
    (slowdown,), (straggler,) = report["slowdowns"], report["stragglers"]
    for row in (slowdown, straggler):
        assert (row["source"], row["step_ranges"]) == (REDUCE, [pytest.approx([first, 2999], abs=2)])
        assert row["lost_ns"] == pytest.approx(lost_ns(job, fault), rel=0.05)


def test_one_pause_in_a_thinned_stretch_has_its_own_step(tmp_path):
    fault = Extra("work", 6, (3,), slice(333, 334))
    job = LongJob(extras=(fault,))
    (slowdown,) = reported(job, tmp_path)["slowdowns"]
    assert (slowdown["kind"], slowdown["ranks"], slowdown["steps"]) == ("slow_rank", [3], [333])
    assert slowdown["lost_ns"] == pytest.approx(lost_ns(job, fault), rel=0.05)


def test_two_ranks_delays_in_one_stretch_are_no_slowdown_of_all(tmp_path):
    extras = Extra("work", 8, (0,), slice(20, None, 20)), Extra("work", 3, (1,), slice(1079, 1609))
    report = reported(LongJob(ranks=2, extras=extras), tmp_path)
    assert [row["rank"] for row in report["stragglers"]] == [1]
    assert report["history"]["shared_slowdowns"] == []


def test_collections_are_told_from_the_same_ranks_checkpoints(tmp_path):
    fault = Extra("gc", 0.5, (0,), slice(500, 1500, 5))
    job = LongJob(extras=(Extra("work", 15, (0,), slice(50, None, 50)), fault))
    (slowdown,) = (row for row in reported(job, tmp_path)["slowdowns"] if row["kind"] != "one_rank_work")
    assert (slowdown["kind"], slowdown["ranks"]) == ("garbage_collection", [0])
    assert slowdown["lost_ns"] == pytest.approx(lost_ns(job, fault), rel=0.2)


def test_a_selection_counts_only_what_was_lost_in_it(report, tmp_path):
    job = LongJob(extras=(Extra("work", 0.5, (1,), slice(500, None)),))
    (slowdown,) = report(job.write(tmp_path), "--steps", "1024-1535", "--ranks", "0")["slowdowns"]
    assert (slowdown["ranks"], slowdown["step_ranges"]) == ([1], [[1024, 1535]])
    assert slowdown["lost_ns"] == pytest.approx(512 * 0.5 * job.work_ns, rel=0.05)
    assert report(tmp_path, "--steps", "32-255")["slowdowns"] == []


@pytest.mark.parametrize("routine", ROUTINES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_routine_work_blames_nobody(tmp_path, routine, ranks):
    report = reported(LongJob(ranks=ranks, noise=0.02, extras=ROUTINES[routine]), tmp_path)
    assert report["stragglers"] == report["history"]["shared_slowdowns"] == []


@pytest.mark.parametrize(
    ("place", "words"),
    [("work", "work longer"), ("data", "wait longer for data"), ("transfer", "longer in their calls")],
)
def test_ranks_that_slow_down_together_are_said_to(tmp_path, place, words):
    fault = Extra(place, 0.6, ALL, slice(1000, 2000))
    job = LongJob(extras=(fault,))
    report = reported(job, tmp_path)
    (rise,) = report["history"]["shared_slowdowns"]
    assert [rise["first_step"], rise["last_step"]] == pytest.approx([1000, 1999], abs=16)
    assert rise["lost_ns"] == pytest.approx(lost_ns(job, fault), rel=0.05)
    assert words in rise["message"]
    assert report["stragglers"] == []


def test_two_slowdowns_of_all_ranks_share_no_step(tmp_path):
    extras = Extra("transfer", 0.4, ALL, slice(1000, 2000)), Extra("transfer", -0.13, ALL, slice(1490, 1540))
    rises = reported(LongJob(extras=extras, rows_per_width=3000), tmp_path)["history"]["shared_slowdowns"]
    assert sum(rise["last_step"] - rise["first_step"] + 1 for rise in rises) == pytest.approx(1000, abs=2)


@pytest.mark.parametrize(
    ("replicas", "fault"),
    [
        (1, Fault.on("slow_rank", 0.5, [1], range(60, 120))),
        (2, Fault.on("data_loading", 0.5, [1], range(30, 80))),
        (1, Fault.on("pipeline_imbalance", 0.4, [2], range(120))),
    ],
)
def test_a_pipeline_has_the_slowdowns_that_all_its_calls_show(replicas, fault):
    tables = Job(replicas=replicas, stages=3, microbatches=3, layers=1, steps=120, faults=(fault,)).tables()
    (truth,) = Run(tables).report()["slowdowns"]
    (slowdown,) = Run(forget(tables, kept_steps=15, rows_per_width=16)).report()["slowdowns"]
    assert (slowdown["kind"], slowdown["ranks"]) == (truth["kind"], truth["ranks"])
    if fault.kind != "pipeline_imbalance":
        assert slowdown["step_ranges"] == [pytest.approx(truth["step_ranges"][0], abs=1)]
        assert slowdown["lost_ns"] == pytest.approx(truth["lost_ns"], rel=0.1)
