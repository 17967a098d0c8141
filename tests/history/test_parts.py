"""The history is the same when the calls that were kept are read in parts."""

from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis import parts
from commtrace.tables.journal import decode
from commtrace.tables.reader import open_run
from tests.history.long_jobs import Extra, LongJob

JOB = LongJob(
    ranks=2, steps=600, kept_steps=60, calls=100, extras=(Extra("work", 0.5, (1,), slice(200, None)),)
)


# The first parts of the second have the calls of only one rank.
@pytest.fixture(scope="module", params=[0, 150])
def folder(tmp_path_factory, request):
    return replace(JOB, kept_by_rank_0=request.param).write(tmp_path_factory.mktemp("parts"))


@pytest.mark.parametrize(
    "selection", [[], ["--steps", "256-383"], ["--steps", "500-"], ["--from", "30", "--to", "50"]]
)
def test_reading_in_parts_changes_no_figure_of_the_whole_run(report, monkeypatch, folder, selection):
    whole = report(folder, *selection)
    monkeypatch.setattr(parts, "PART_CALLS", 5000)
    monkeypatch.setattr(parts, "CONTEXT_CALLS", 1000)
    folded = report(folder, *selection)
    assert selection or any("read in" in note for note in folded["notes"])
    for key in ("steps", "all_ranks", "history"):
        assert folded[key] == whole[key]
    (got,), (truth,) = folded["slowdowns"], whole["slowdowns"]
    assert (got["ranks"], got["step_ranges"]) == (truth["ranks"], truth["step_ranges"])
    assert got["lost_ns"] == pytest.approx(truth["lost_ns"], rel=0.02)


@pytest.mark.parametrize(
    "steps", ["560-569", "541-545,590-", "599", "540-549", "100-109", "580-589", "575-577,595-"]
)
def test_merging_the_summaries_of_other_steps_changes_nothing(report, monkeypatch, folder, steps):
    monkeypatch.setattr(parts, "CONTEXT_CALLS", 1000)
    merged = report(folder, "--steps", steps)
    monkeypatch.setattr(decode, "merged_outside", lambda rows, steps: rows)
    assert merged == report(folder, "--steps", steps)


def test_steps_that_have_their_calls_need_few_summaries(folder):
    every = open_run(folder).outline.step_summaries
    few = open_run(folder, steps=((560, 569),)).outline.step_summaries
    assert few.filter(rank=1)["steps"].to_list() == [560, *[1] * 10, 30]
    assert few.filter(steps=1).equals(every.filter(pl.col("first_step").is_between(560, 569)))
    figures = (
        pl.sum("steps", "calls", "bytes", "held_ns"),
        pl.min("start_ns"),
        pl.max("end_ns", "most_work_ns"),
    )
    assert few.select(*figures).equals(every.select(*figures))
    assert open_run(folder, steps=((100, 109),)).outline.step_summaries.equals(every)
