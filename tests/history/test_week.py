"""A week at 2,000 calls a second, in each form of the report."""

import json

import pytest

from tests.history.long_jobs import CALL_BYTES, MS, Extra, LongJob
from tests.support import manual

WEEK = LongJob(
    steps=550_000,
    kept_steps=12,
    rows_per_width=1024,
    work_ns=800 * MS,
    calls=2200,
    extras=(
        Extra("data", 0.5, (1,), slice(400_000, None)),
        Extra("transfer", 0.5, slice(None), slice(100_000, 150_000)),
    ),
)


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return WEEK.write(tmp_path_factory.mktemp("week"))


def test_the_json_is_true_and_small(printed, week):
    text = printed("report", week, "--json")
    assert len(text) < 100_000
    report, calls = json.loads(text), WEEK.ranks * WEEK.steps * WEEK.calls
    assert report["steps"] == WEEK.steps
    assert (report["all_ranks"]["calls"], report["all_ranks"]["bytes"]) == (calls, calls * CALL_BYTES)
    assert report["by_op"][0]["bytes"] * WEEK.ranks == calls * CALL_BYTES
    (slowdown,) = report["slowdowns"]
    assert slowdown["steps"] == slowdown["step_ranges"][0] == pytest.approx([400_000, 549_999], abs=3)
    history = report["history"]
    assert history["summaries_only"] == [[0, 549_987]]
    assert history["mean_step_ns"] == pytest.approx(WEEK.lengths[1:].mean(), abs=2)
    following = 1
    for period in history["periods"]:
        assert period["first_step"] == following
        following = period["last_step"] + 1
        lengths = WEEK.lengths[period["first_step"] : following]
        assert (period["mean_ns"], period["longest_ns"]) == pytest.approx(
            (lengths.mean(), lengths.max()), abs=1
        )
        assert period["summaries_only"] == (following <= 549_988)
    assert following == WEEK.steps


def test_one_screen_shows_what_the_manual_quotes(printed, week):
    screen = printed("report", week)
    assert len(screen.splitlines()) <= 45
    (quoted,) = manual.blocks("history", "text")
    assert set(quoted.splitlines()) <= {line.rstrip() for line in screen.splitlines()}


def test_the_page_marks_the_steps_that_have_summaries_only(printed, week, tmp_path):
    printed("report", week, "--html", tmp_path / "week.html")
    page = (tmp_path / "week.html").read_text()
    charts = json.loads(page.split('<script id="charts" type="application/json">')[1].split("</script>")[0])
    for name in ("history", "history_map"):
        layout = charts[name]["layout"]
        assert layout["xaxis"]["range"] == [1, WEEK.steps]
        assert [(note["x"], note["text"][2:]) for note in layout["annotations"]] == [
            (549_988, "summaries only")
        ]
