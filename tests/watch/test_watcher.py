"""What a watch says, and when, of jobs whose story is known."""

import os
from pathlib import Path

import pytest
from rich.console import Console

from commtrace.watch import budget, problems, watcher
from commtrace.watch.view import draw
from tests.support.manual import blocks
from tests.watch.staged import FETCH, FORWARD, MS, SECOND, UPDATE, Stage

SLOW, STUCK = ("slow_rank", [1]), ("never_arrived", [1])


@pytest.fixture
def stage(tmp_path, monkeypatch):
    # How often an analysis runs must not depend on this machine's speed.
    monkeypatch.setattr(budget.Budget, "share_for_analyses", 1e9)
    stage = Stage(tmp_path / "not yet")
    yield stage
    assert stage.faults == []


def this_process():
    return f"{os.getpid()}:{Path('/proc/self/stat').read_text().rpartition(')')[2].split()[19]}"


def test_a_rank_turns_slow_then_is_stuck_and_the_job_is_killed(stage):
    assert stage.wait(2).state == "waiting"
    job = stage.start()
    now = stage.wait(6)
    assert (now.state, stage.events) == ("running", [])
    assert now.step_time.total_ns == pytest.approx(204 * MS, rel=0.02)

    job.delays[1] = 250 * MS
    now = stage.wait(7)
    assert stage.story == [("began", *SLOW)]
    assert f"between the optimizer's step at {UPDATE} and the forward pass at {FORWARD}" in stage.messages[0]
    assert "next_batch" in stage.messages[0]
    assert [rank.step_time.waiting_ns for rank in now.ranks] == pytest.approx([250 * MS, 0], abs=10 * MS)

    shown = draw(now, "runs/a", Console(width=100, height=24)).plain
    assert [shown.split()] == [block.split() for block in blocks("watch", "text")], shown

    job.hang(1)
    now = stage.wait(11)
    assert stage.story[1:] == [("began", *STUCK)]
    assert f"{FETCH} in next_batch" in stage.messages[1]
    assert [rank.in_call for rank in now.ranks] == [True, False]
    assert [trouble.kind for trouble in now.troubles] == ["never_arrived", "slow_rank"]

    job.kill()
    assert stage.wait(10).state == "ended"
    assert stage.story[2:] == [("ended", *SLOW), ("ended", *STUCK)]


def test_a_slowdown_is_told_once_though_it_outlasts_the_window_and_again_if_it_returns(stage, monkeypatch):
    monkeypatch.setattr(watcher, "_WINDOW_SECONDS", 8)
    job = stage.start(3, step_ns=100 * MS)
    for delay, seconds in ((0, 3), (100 * MS, 14), (0, 7), (100 * MS, 5)):
        job.delays[1] = delay
        stage.wait(seconds)
    assert stage.story == [("began", *SLOW), ("ended", *SLOW), ("began", *SLOW)]
    assert 17 < stage.events[1][0] <= 24


def test_a_step_that_is_larger_than_the_window_is_judged_by_its_summaries(stage):
    stage.watcher.cursor.calls = 600
    job = stage.start(3, small_calls=300)
    assert stage.wait(5).step_time.total_ns == pytest.approx(204 * MS, rel=0.02)
    job.delays[1] = 200 * MS
    now = stage.wait(7)
    assert stage.story == [("began", *SLOW)]
    assert [rank.step_time.compute_ns for rank in now.ranks] == pytest.approx(
        [202 * MS, 402 * MS, 202 * MS], rel=0.03
    )
    job.delays[1] = 0
    stage.wait(9)
    assert stage.story[1:] == [("ended", *SLOW)]


def test_a_slow_rank_is_named_while_the_calls_of_a_busy_job_await_their_turn(stage):
    stage.watcher.cursor.calls = 600
    job = stage.start(3, small_calls=300)
    stage.wait(5)
    stage.watcher._run.slowdowns_turn.cost = 60
    job.delays[1] = 200 * MS
    stage.wait(7)
    assert stage.story == [("began", *SLOW)]


def test_pauses_of_one_rank_raise_nothing_and_a_good_end_ends_the_watch_at_once(stage):
    stage.wait(1)
    job = stage.start()
    for rank in (0, 0, 1, 0):
        stage.wait(4)
        job.pause[rank] = 2 * SECOND
    stage.wait(4)
    job.close()
    assert (stage.wait(1).state, stage.events) == ("ended", [])


def test_a_rank_that_dies_is_named_while_the_rest_wait(stage):
    job = stage.start(3)
    stage.wait(3)
    job.hang(2)
    job.kill(2)
    now = stage.wait(9)
    assert stage.story == [("began", "dead", [2])]
    assert [rank.state for rank in now.ranks] == ["running", "running", "dead"]


def test_a_pause_in_the_heartbeats_is_no_death(stage):
    job = stage.start()
    stage.wait(3)
    job.alive.remove(1)
    stage.wait(5)
    job.alive.add(1)
    assert (stage.wait(4).state, stage.events) == ("running", [])


def test_a_restart_that_comes_at_once_still_tells_why(stage):
    first = stage.start(launcher="agent")
    stage.wait(3)
    first.close("raised", "ValueError: bad sample", [1])
    first.kill()
    stage.wait(1)
    stage.start(launcher="agent", attempt=1)
    now = stage.wait(3)
    assert stage.story == [("began", "raised", [1]), ("ended", "raised", [1])]
    assert "bad sample" in stage.messages[0] and "restarted" in stage.messages[1]
    assert (now.state, now.attempt, now.troubles) == ("running", 1, ())


@pytest.mark.parametrize(
    ("launcher", "state"),
    [
        ({"agent": this_process(), "max_restarts": 0}, "restarting"),
        ({"agent": "1:elsewhere", "max_restarts": 1}, "restarting"),
        ({"agent": "1:elsewhere", "max_restarts": 1, "attempt": 1}, "ended"),
        ({}, "ended"),
    ],
)
def test_after_a_failure_it_waits_only_if_a_restart_can_come(stage, launcher, state):
    job = stage.start(**launcher)
    stage.wait(2)
    job.kill()
    assert stage.wait(10).state == state
    assert stage.story[0] == ("began", "dead", [0, 1])


def failed_run(stage):
    job = stage.start()
    job.advance(job.clock + 2 * SECOND)
    job.close("raised", "ValueError: long ago", [1])
    job.kill()
    stage.now += 100


def test_an_older_run_is_passed_over_for_the_job_that_follows(stage):
    failed_run(stage)
    assert stage.wait(10).state == "waiting"
    job = stage.start()
    assert stage.wait(2).state == "running"
    job.close()
    assert (stage.wait(1).state, stage.events) == ("ended", [])


def test_a_finished_run_is_told_if_no_other_follows(stage):
    failed_run(stage)
    assert stage.wait(25).state == "ended"
    assert stage.story == [("began", "raised", [1]), ("ended", "raised", [1])]
    assert len(stage.told) == 1


@pytest.mark.parametrize(("culprit", "story"), [(3, []), (1, [("began", *STUCK)])])
def test_with_one_hosts_ranks_only_a_local_culprit_is_named(stage, culprit, story):
    job = stage.start(4, seen=[0, 1])
    job.delays[2] = 200 * MS
    stage.wait(5)
    job.hang(culprit)
    now = stage.wait(11)
    assert stage.story == story
    assert "This folder has no journal of ranks 2-3." in now.notes


def test_a_fault_in_one_analysis_leaves_the_other_and_the_next_round(stage, monkeypatch):
    job = stage.start()
    job.delays[1] = 300 * MS
    with monkeypatch.context() as patch:
        patch.setattr(problems.Diagnosis, "of", lambda *_: 1 / 0)
        stage.wait(7)
    assert stage.story == [("began", *SLOW)]
    assert {type(fault) for fault in stage.faults} == {ZeroDivisionError}
    stage.faults.clear()
    assert len(stage.wait(6).ranks) == 2
