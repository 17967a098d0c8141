"""A limited journal gives the totals that an unlimited one of the same job does."""

import json
from dataclasses import replace

import polars as pl
import pytest

import commtrace
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, select
from commtrace.analysis.totals import sums
from commtrace.analysis.totals.ledger import Ledger
from tests.history.long_jobs import CALL_BYTES, MS, REDUCE, SECOND, LongJob
from tests.support.journal_writer import T0, JournalWriter
from tests.support.simulated_jobs import Job

JOB = LongJob(ranks=2, steps=600, kept_steps=20, rows_per_width=32)
TOTALS = ("by_op", "by_group", "by_cause", "by_mesh_dim", "call_sites")


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    return JOB.write(tmp_path_factory.mktemp("limited"))


@pytest.fixture(scope="module")
def unlimited(tmp_path_factory):
    return JOB.write(tmp_path_factory.mktemp("unlimited"), limited=False)


def without_peers(rows):
    return [row | {"wait_for_peers_ns": None, "critical_path_ns": None} for row in rows]


@pytest.mark.parametrize("selection", [[], ["--ranks", "1"], ["--steps", "0-"], ["--from", "0"]])
def test_every_total_counts_the_dropped_calls(report, limited, unlimited, selection):
    got, truth = report(limited, *selection), report(unlimited, *selection)
    for key in ("steps", "ranks", "all_ranks", "traffic"):
        assert got[key] == truth[key]
    for key in TOTALS:
        assert without_peers(got[key]) == without_peers(truth[key])
        assert [row["wait_for_peers_ns"] for row in got[key]] == [None]
    assert truth["history"] is None
    assert any(note.startswith("Steps 0-579 have summaries only") for note in got["notes"])


@pytest.mark.parametrize("steps", ["1-", "0", "64-127", "570-589", "579", "590-595", "0,32-47,598"])
def test_a_selection_counts_its_own_calls_whether_or_not_they_were_kept(report, limited, unlimited, steps):
    got, truth = report(limited, "--steps", steps), report(unlimited, "--steps", steps)
    assert (got["steps"], got["all_ranks"]) == (truth["steps"], truth["all_ranks"])
    assert sum(row["calls"] for row in got["by_op"]) == truth["by_op"][0]["calls"]
    assert (got["history"] is None) == (steps == "590-595")


def test_a_selection_within_a_thinned_summary_says_how_far_it_reaches(report, limited):
    got = report(limited, "--steps", "70-73")
    assert (got["steps"], got["all_ranks"]["calls"]) == (16, 16 * JOB.calls * JOB.ranks)
    assert any("The summaries of steps 64-79 count whole" in note for note in got["notes"])
    assert [row["op"] for row in got["by_op"]] == [None]
    assert got["step_time"] is None
    assert got["history"]["mean_step_ns"] == pytest.approx(JOB.lengths[64:80].mean(), abs=1)


# Steps 512-527 are one block, in which rank 0's calls begin with step 514 and rank 1's with step 519.
UNEVEN = LongJob(ranks=2, steps=600, kept_steps=80, kept_by_rank_0=5, rows_per_width=4)


@pytest.mark.parametrize(
    ("selection", "steps", "ranks"),
    [
        (["--steps", "523"], 1, 2),
        (["--steps", "0,521-540"], 21, 2),
        (["--steps", "517"], 8, 2),
        (["--steps", "0-513"], 520, 2),
        (["--steps", "517", "--ranks", "0"], 8, 1),
    ],
)
def test_steps_and_calls_agree_in_the_block_where_the_calls_begin(report, tmp_path, selection, steps, ranks):
    got = report(UNEVEN.write(tmp_path), *selection)
    assert (got["steps"], got["all_ranks"]["calls"]) == (steps, steps * ranks * UNEVEN.calls)


def test_a_period_after_the_dropped_calls_has_no_history(report, tmp_path):
    begin, end = (UNEVEN.lengths[:step].sum() / SECOND for step in (522, 525))
    got = report(UNEVEN.write(tmp_path), "--from", begin - 0.001, "--to", end + 0.001)
    assert (got["steps"], got["history"]) == (3, None)


@pytest.mark.parametrize(("selection", "steps"), [([], 600), (["--steps", "582-595"], 14)])
def test_steps_count_when_their_records_went_before_their_calls(report, tmp_path, selection, steps):
    assert report(replace(JOB, older_records=-8).write(tmp_path), *selection)["steps"] == steps


@pytest.mark.parametrize("selection", [["--steps", "64-127"], ["--from", "10", "--to", "12"]])
def test_only_the_report_takes_a_selection_without_calls(printed, limited, tmp_path, selection):
    for command in (["predict"], ["export", "-o", tmp_path / "empty.json"]):
        refusal = " ".join(printed(*command, limited, *selection, status=2).split())
        assert "the selected calls were dropped" in refusal
        assert "after step 579" in refusal
    assert not list(tmp_path.iterdir())
    assert selection[0] not in printed("report", limited, *selection).partition("Next")[2]


def test_seconds_count_from_the_true_start(report, limited):
    begin, end = (JOB.lengths[:step].sum() / SECOND for step in (64, 128))
    got = report(limited, "--from", begin + 0.01, "--to", end - 0.01)
    assert got["history"]["summaries_only"] == [[64, 127]]
    assert got["all_ranks"]["bytes"] == 64 * JOB.calls * JOB.ranks * CALL_BYTES


def test_steps_that_the_run_never_had_are_an_error(printed, limited):
    assert "choose among 0-599" in printed("report", limited, "--steps", "900", status=2)


def test_the_table_of_steps_has_no_false_zeros(limited, unlimited):
    got, truth = commtrace.load(limited).steps, commtrace.load(unlimited).steps
    known = ["rank", "step", "start_ns", "end_ns", "duration_ns", "calls", "bytes"]
    assert got.select(known).equals(truth.join(got, ["rank", "step"], "semi").select(known))
    assert set(range(570, 600)) <= set(got["step"])
    assert got.filter(pl.col("exposed_ns").is_not_null())["step"].min() == 580


def test_diff_compares_steps_that_both_runs_have(printed, limited, unlimited):
    comparison = json.loads(printed("diff", unlimited, limited, "--time", "--json"))
    assert comparison["a"]["steps"] == comparison["b"]["steps"] == list(range(580, 600))
    assert (comparison["changes"], comparison["b"]["calls"]) == ([], JOB.calls)


def without_steps(folder, dropped, kept):
    folder.mkdir()
    with JournalWriter(folder, 0, 1) as journal:
        site = journal.site("all_reduce", group=journal.group("0", [0]))
        context = journal.context(stack=[REDUCE])
        if dropped:
            journal.dropped_calls(dropped, site=site, context=context, bytes=4 * dropped)
        journal.collectives(
            issue_ns=[T0 + n * MS for n in range(kept)], site=site, context=context, in_numel=1
        )
    return folder


def test_runs_without_steps_are_compared_with_their_dropped_calls(printed, tmp_path):
    a, b = without_steps(tmp_path / "a", 0, 100), without_steps(tmp_path / "b", 95, 10)
    comparison = json.loads(printed("diff", a, b, "--json", status=1))
    assert comparison["difference"] == {"calls": 5, "bytes": 20}


def test_a_run_without_steps_does_not_pass_its_kept_calls_off_as_the_whole(printed, tmp_path):
    screen = printed("report", without_steps(tmp_path / "a", 95, 10))
    assert "105 calls" in screen
    assert "the time whose calls were kept" in screen
    assert "whole run" not in screen


def test_a_journal_without_totals_says_that_they_are_short(report, tmp_path):
    with JournalWriter(tmp_path, 0, 1, chunk_size=4096) as journal:
        site = journal.site("all_reduce", group=journal.group("0", [0]))
        journal.collectives(issue_ns=[T0 + n * MS for n in range(200)], site=site)
        journal.drop_oldest(2)
    assert "The totals leave out the calls that rank 0 dropped." in report(tmp_path)["notes"]


def test_the_ledgers_of_parts_add_up_to_that_of_the_whole():
    tables = join_ranks(Job(replicas=2, tensor=2, style="fsdp", steps=6).tables())
    first, second = (Ledger.of(select(tables, steps=Numbers.parse(steps)), tables) for steps in ("0-2", "3-"))
    folded, whole = first + second, Ledger.of(tables, tables)
    sites = [sorted(map(str, sums.totals_by(each.calls, "op", "source").rows())) for each in (folded, whole)]
    assert sites[0] == sites[1]
    assert (folded.traffic.bytes == whole.traffic.bytes).all()
