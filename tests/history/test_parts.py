"""The history is the same when the calls that were kept are read in parts."""

from dataclasses import replace

import pytest

from commtrace.analysis import parts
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
