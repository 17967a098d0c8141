"""Faults in making groups."""

from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import Diagnosis
from tests.problems.support import call, diagnosed, is_silent, kinds, played
from tests.problems.test_watchdog import samples
from tests.support.generated_runs import EPOCH, SECOND, Job


def init(rank, world_size, status="done", **columns):
    times = {"start_ns": EPOCH, "end_ns": None if status == "pending" else EPOCH}
    named = {"function": "init_process_group", "source": "train.py:5", "status": status}
    return {"rank": rank, "world_size": world_size, **times, **named, **columns}


def made(*asked, **columns):
    """Each argument is the groups that one rank asked for, in order."""
    rows = []
    for rank, groups in enumerate(asked):
        rows.append(init(rank, len(asked)))
        for number, ranks in enumerate(groups, 1):
            new = {"function": "new_group", "ranks": ranks, "source": f"train.py:{10 + rank}"}
            rows.append(rows[-1] | new | {"name": str(number) if rank in ranks else None} | columns)
    return rows


def finished(size):
    return played([[call("train.py:20")]] * size)


A, B = [0, 3], [1, 2]


def test_ranks_that_make_only_their_own_groups_are_shown_with_both_calls():
    (problem,) = diagnosed(finished(4), group_creations=made([A], [B], [B], [A])).problems
    assert (problem.kind, problem.ranks) == ("group_mismatch", [0, 1, 2, 3])
    assert "for ranks 0, 3 at train.py:10" in problem.message
    assert "for ranks 1-2 at train.py:11" in problem.message


def test_rank_that_makes_the_groups_in_another_order_is_at_fault_for_the_hang():
    job = played([[call("train.py:20")]] * 3 + [[]])
    (problem,) = diagnosed(job, group_creations=made([A, B], [B, A], [A, B], [A, B])).problems
    assert (problem.kind, problem.ranks, "As a consequence" in problem.message) == (
        "group_mismatch",
        [1],
        True,
    )


@pytest.mark.parametrize(
    "rows",
    [
        made(*[[A, B]] * 4),
        made([A], [A], [A], [A[::-1]]),
        made([A], [], [], [A]),
        made([A], [B], [B], [A], members_only=True, name="5f3a"),
    ],
)
def test_groups_that_are_made_rightly_are_silent(rows):
    assert is_silent(diagnosed(finished(4), group_creations=rows))


@pytest.mark.parametrize(("other_name", "expected"), [("1", [("group_mismatch", [0, 1, 2, 3])]), ("2", [])])
def test_old_journals_show_it_by_two_groups_of_one_name(other_name, expected):
    job = played([[call("train.py:20", group="g0_3" if r in A else "g1_2")] for r in range(4)], [A, B])
    tables = job.tables()
    groups = tables.groups.with_columns(name=pl.Series(["0", "1", other_name], dtype=pl.Categorical))
    assert kinds(Diagnosis.of(join_ranks(replace(tables, groups=groups))).problems) == expected


def test_call_that_ended_without_a_member_is_not_trusted_unless_its_trace_had_ended():
    job = played([[call("train.py:20"), call("train.py:21")]] * 3)
    del job.rows[2][-1]
    (problem,) = diagnosed(job).problems
    assert problem.kind == "group_mismatch" and "rank 2 never entered it" in problem.message
    tables = job.tables(ends={2: job.rows[2][-1]["done_ns"]})
    assert is_silent(Diagnosis.of(join_ranks(tables)))


def starting(size):
    job = Job(size)
    job.states = ["open"] * size
    return job


def test_rank_without_a_journal_is_suspected_first_and_at_fault_after_stall_after_or_the_end():
    rows = {"group_creations": [init(rank, 3, "pending") for rank in range(2)]}
    expected = [("never_joined", [2])]
    assert is_silent(diagnosed(starting(2), after=SECOND, **rows))
    early = diagnosed(starting(2), **rows)
    assert (early.problems, kinds(early.suspicions)) == ([], expected)
    assert kinds(diagnosed(starting(2), dead=[0, 1], **rows).problems) == expected
    (problem,) = diagnosed(starting(2), after=61 * SECOND, **rows).problems
    assert "rank 2 was never started" in problem.message and "train.py:5" in problem.message


def test_rank_that_never_reached_init_is_named_unless_it_raised():
    job, rows = starting(3), [init(rank, 3, "pending") for rank in range(2)]
    assert kinds(diagnosed(job, 61 * SECOND, group_creations=rows).problems) == [("never_joined", [2])]
    job.states[2] = "raised"
    assert kinds(diagnosed(job, 61 * SECOND, group_creations=rows).problems) == [("raised", [2])]


def test_launcher_that_started_fewer_leaves_no_doubt_even_where_the_first_call_is_what_waits():
    job, expected = starting(3), [("never_joined", [2])]
    rows = [init(rank, 3, "pending", launched_size=2) for rank in range(2)]
    assert kinds(diagnosed(job, options={"missing": [2]}, group_creations=rows).problems) == expected
    for rank in range(2):
        job.enter(rank)
    rows = [init(rank, 3, launched_size=2) for rank in range(2)]
    assert kinds(diagnosed(job, options={"missing": [2]}, group_creations=rows).problems) == expected


def test_init_that_fails_at_once_blames_no_absent_rank():
    job = starting(1)
    job.states[0] = "raised"
    rows = [init(0, 2, "failed", error="address already in use")]
    assert kinds(diagnosed(job, group_creations=rows).problems) == [("raised", [0])]


def test_different_world_sizes_are_a_mismatch():
    rows = [init(rank, 3 + (rank == 1), "pending") for rank in range(3)]
    assert kinds(diagnosed(starting(3), group_creations=rows).problems) == [("group_mismatch", [1])]


def test_member_that_goes_on_without_new_group_is_at_fault_and_not_the_rank_that_waits_there():
    job = played([[], [call("train.py:20", "barrier")]])
    job.states[0] = "open"
    rows = made([[0, 1]], [], status="pending", end_ns=None, name=None)
    assert kinds(diagnosed(job, group_creations=rows).problems) == [("never_joined", [1])]


def test_member_that_is_still_working_before_new_group_is_not_suspected_nor_are_those_that_wait():
    job = played([[], [call("train.py:20", "barrier")], []])
    job.states = ["open"] * 3
    rows = {"group_creations": made([[0, 2]], [], [], status="pending", end_ns=None, name=None)}
    working = diagnosed(job, stall_samples=samples(20, rate=10**6), **rows)
    assert is_silent(working) and [line[:6] for line in working.working] == ["Rank 2"]
    assert kinds(diagnosed(job, stall_samples=samples(20), **rows).problems) == [("never_joined", [2])]
