"""A diagnosis from parts against the diagnosis from one piece."""

import re
from dataclasses import replace
from unittest import mock

import polars as pl
import pytest

from commtrace.analysis.problems import excerpt
from commtrace.analysis.problems.liveness import Liveness
from tests.long_runs.support import as_journals, both, parts_of, printed
from tests.problems.support import STEP, call, played
from tests.support.generated_runs import MS, SECOND, Job
from tests.support.simulated_jobs import Fault
from tests.support.simulated_jobs import Job as TrainingJob

RANKS, ROUNDS, PART = range(4), 120, 300
LOSS, GRADIENTS, NORM = (call(f"train.py:{line}", cause="user") for line in (10, 20, 30))


@pytest.fixture(autouse=True)
def alive_with_little_context():
    def everyone(tables):
        return Liveness(set(tables.ranks.filter(state="open")["rank"]), set(), False)

    with (
        mock.patch("commtrace.cli.diagnose.watch", everyone),
        mock.patch("commtrace.report.long_run.glance", everyone),
        mock.patch.multiple(excerpt, _CONTEXT_CALLS=0, _FEWEST_CONTEXT_CALLS_A_RANK=16),
    ):
        yield


def loop(odd=None, usual=(LOSS, GRADIENTS, NORM, STEP), rounds=ROUNDS):
    """`odd` has, by rank and round, what is done instead."""
    scripts = [[(odd or {}).get((rank, n), usual) for n in range(rounds)] for rank in RANKS]
    return played([[item for turn in script for item in turn] for script in scripts])


def written(job, folder, after=20 * SECOND):
    return as_journals(job.tables(ends=dict.fromkeys(job.world, max(job.now) + after)), folder)


def found(job, folder, **options):
    """The kinds and ranks, once both readings have been seen to give the same words."""
    whole, folded = both(PART, "diagnose", written(job, folder, **options))

    def without_rounds(output):
        return re.sub(r"After (at least )?\d+ rounds", "", str(output))

    assert without_rounds(folded) == without_rounds(whole)
    return [(row["kind"], row["ranks"]) for row in folded["problems"] + folded["suspicions"]]


def test_a_healthy_job_has_no_problems_and_all_its_calls_are_counted(tmp_path):
    assert found(loop(), tmp_path) == []
    with parts_of(PART):
        assert printed("diagnose", tmp_path).startswith("No problems in 4 ranks and 1,440 calls.")


@pytest.mark.parametrize("step", [0, 23, 24, 25, 26, 70, ROUNDS - 1])
def test_the_earliest_silent_mismatch_is_found_wherever_it_lies(step, tmp_path):
    job = loop()
    job.rows[1][-1]["dtype"] = "float16"
    job.rows[2][3 * step]["in_numel"] = 255
    assert found(job, tmp_path) == [("size_mismatch", [2])]


def test_calls_that_were_swapped_once_are_a_suspicion(tmp_path):
    assert found(loop({(3, 40): (GRADIENTS, LOSS, NORM, STEP)}), tmp_path) == [("call_site_mismatch", [3])]


@pytest.mark.parametrize(
    "usual", [(LOSS, GRADIENTS, NORM, STEP), (LOSS, LOSS, LOSS, STEP)], ids=["3 lines", "1"]
)
def test_a_hang_is_traced_back_to_a_slip_many_parts_earlier(usual, tmp_path):
    (problem,) = found(loop({(1, 30): usual[1:]}, usual), tmp_path)
    assert problem[1] == [1]
    with parts_of(PART):
        assert "in step 30" in printed("diagnose", tmp_path)


def test_a_rank_with_fewer_batches_is_not_said_to_have_had_few(tmp_path):
    assert found(loop({(2, ROUNDS - 1): ()}), tmp_path) == [("never_arrived", [2])]
    with parts_of(PART):
        assert "After at least " in printed("diagnose", tmp_path, "--json")


def test_a_call_that_has_hung_for_many_parts_is_found(tmp_path):
    job = Job(4)
    pair, others = job.group([0, 1]), job.group([1, 2, 3])
    for number in range(400):
        if number == 30:
            job.enter(0, group=pair, source="train.py:5")
        job.compute(SECOND, [1, 2, 3])
        job.collective(group=others if number >= 30 else "world", source="train.py:7")
    assert found(job, tmp_path) == [("call_site_mismatch", [0])]


@pytest.mark.parametrize(("earlier", "expected"), [(15 * SECOND, []), (MS, [("never_arrived", [0])])])
def test_a_long_wait_in_an_early_part_excuses_one_now(earlier, expected, tmp_path):
    job = Job(3)
    for number in range(400):
        job.compute(MS)
        job.collective(source="train.py:7")
        if number == 40:
            job.compute(earlier, [0])
            job.collective("barrier", source="train.py:9")
    job.states[0] = "open"
    for rank in (1, 2):
        job.enter(rank, "barrier", source="train.py:9")
    assert found(job, tmp_path) == expected


def test_dropped_handles_are_counted_in_every_part(tmp_path):
    job = loop()
    for row in job.rows[1][30::3]:
        row.update(is_async=True, wait_ns=None, _abandoned=True)
    assert found(job, tmp_path) == [("never_waited", [1])]


@pytest.mark.parametrize(("is_lost", "expected"), [(False, []), (True, [("unmatched_send", [0, 2])])])
def test_a_send_is_lost_only_if_no_part_has_its_receive(is_lost, expected, tmp_path):
    job = Job(3, host_lead=MS)
    for number in range(300):
        job.compute(MS)
        job.message(0, 1, source="pipeline.py:5")
        job.message(1, 2, source="pipeline.py:5")
        if number == 50:
            job.message(0, 2, buffered=True, source="train.py:9")
            del job.rows[2][len(job.rows[2]) - is_lost :]
    assert found(job, tmp_path) == expected


def test_a_selection_still_shows_how_the_job_ended(tmp_path):
    job = loop({(2, ROUNDS - 1): ()})
    job.rows[1][3 * 70]["in_numel"] = 255
    _, folded = both(PART // 2, "report", written(job, tmp_path), "--steps=10-11")
    assert [(row["kind"], row["ranks"]) for row in folded["problems"]] == [("never_arrived", [2])]
    assert any("`commtrace diagnose` checks all" in note for note in folded["notes"])


@pytest.mark.parametrize(
    ("steps", "headline"), [(range(40, 60), "No hang or failure"), (range(9), "No problems")]
)
def test_a_running_job_with_a_slow_rank_is_not_called_well(steps, headline, tmp_path):
    tables = TrainingJob(steps=60, faults=(Fault.on("data_loading", 2, [1], steps),)).tables()
    tables = replace(tables, ranks=tables.ranks.with_columns(state=pl.lit("open")))
    text = printed("diagnose", as_journals(tables, tmp_path))
    assert text.startswith(headline)
    assert ("Rank 1 waits for data" in text) == ("commtrace watch" in text) == (headline != "No problems")
