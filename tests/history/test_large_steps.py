"""Where a part holds too few steps to compare the ranks, their summaries do."""

from dataclasses import replace

import pytest

from tests.history.long_jobs import LOADER, Extra, LongJob
from tests.long_runs.support import as_journals, parts_of
from tests.long_runs.test_report import looping

JOB = LongJob(ranks=4, steps=14, kept_steps=14, calls=100)
EXTRAS = {
    "slightly slow": Extra("work", 0.06, (3,), slice(None)),
    "turns slow": Extra("work", 0.3, (1,), slice(7, None)),
    "slow loader": Extra("data", 0.08, (2,), slice(3, 12)),
    "one pause": Extra("work", 3, (2,), slice(9, 10)),
}


def in_parts(report, folder, steps_a_part, *selection):
    # Long steps make a part twice as large.
    with parts_of(int(JOB.ranks * JOB.calls * steps_a_part / 2)):
        return report(folder, *selection)


def named(report):
    return [(row["kind"], row["ranks"], row["step_ranges"]) for row in report["slowdowns"]]


@pytest.mark.parametrize(("name", "steps_a_part"), [*((name, 2.3) for name in EXTRAS), ("turns slow", 0.6)])
def test_the_slow_rank_is_named_with_its_steps(report, tmp_path, name, steps_a_part):
    extra = EXTRAS[name]
    folder = replace(JOB, extras=(extra,)).write(tmp_path, limited=False)
    cut, steps = in_parts(report, folder, steps_a_part), range(JOB.steps)[extra.steps]
    kind = "data_loading" if extra.place == "data" else "slow_rank"
    assert named(cut) == [(kind, list(extra.ranks), [[max(steps[0], 1), steps[-1]]])]
    (found,), (truth,) = cut["slowdowns"], report(folder)["slowdowns"]
    assert extra.place != "data" or found["source"] == LOADER
    # Without a replay or healthy steps to go by, the cost is a bound.
    most = 1.6 if "at most" in found["message"] else 1.15
    assert 0.85 * truth["lost_ns"] < found["lost_ns"] < most * truth["lost_ns"]


@pytest.mark.parametrize("selection", [["--steps", "9-13"], ["--from", "1.7", "--to", "2.3"]])
def test_a_selection_counts_only_its_own_steps(report, tmp_path, selection):
    folder = replace(JOB, extras=(EXTRAS["turns slow"],)).write(tmp_path, limited=False)
    ((kind, ranks, [[first, last]]),) = named(in_parts(report, folder, 1.2, *selection))
    ((_, _, [[true_first, true_last]]),) = named(report(folder, *selection))
    assert (kind, ranks) == ("slow_rank", [1])
    assert true_first <= first <= true_first + 1 and true_last - 1 <= last <= true_last


@pytest.mark.parametrize(("steps", "part_calls"), [("100-102", 20_000), ("100-109", 500)])
def test_a_block_that_reaches_beyond_the_selection_blames_nobody_in_it(report, tmp_path, steps, part_calls):
    later = Extra("work", 0.8, (2,), slice(112, 124))
    job = replace(JOB, steps=300, kept_steps=300, rows_per_width=4, extras=(later,))
    assert not set(job.blocks()) & set(range(101, 124))
    with parts_of(part_calls):
        assert report(job.write(tmp_path, limited=False), "--steps", steps)["stragglers"] == []


def test_no_healthy_step_is_added_where_half_of_the_ranks_turn_slow(report, tmp_path):
    extras = Extra("work", 0.5, (1,), slice(4, None)), Extra("work", 0.5, (2,), slice(12, None))
    folder = replace(JOB, steps=25, kept_steps=25, extras=extras).write(tmp_path, limited=False)
    stragglers = in_parts(report, folder, 4.5)["stragglers"]
    assert {row["rank"] for row in stragglers} == {1, 2}
    assert min(step for row in stragglers for step in row["steps"]) == 4


def test_a_healthy_job_blames_nobody(report, tmp_path):
    folder = JOB.write(tmp_path, limited=False)
    assert in_parts(report, folder, 2.3)["stragglers"] == []


def test_journals_without_summaries_say_what_can_be_missed(report, tmp_path):
    tables = looping(12).tables()
    folder = as_journals(tables, tmp_path)
    with parts_of(tables.collectives.height // 8):
        assert any("can be missed" in note for note in report(folder)["notes"])
    assert not any("can be missed" in note for note in report(folder)["notes"])
