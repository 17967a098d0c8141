"""--run, --ranks, --steps, --from and --to, and the advice to use them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import polars as pl
import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, Period, select
from commtrace.export import formats
from commtrace.report.document import summarise
from commtrace.report.sections import ReportedRun
from tests.export.runs import write_job
from tests.support.generated_runs import MS, US, Job
from tests.support.journal_writer import T0
from tests.support.perfetto import imported
from tests.support.ranks import environment


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path / "job", ranks=8, steps=5)


def test_lists_and_ranges_pick_the_rows_of_every_table(cli, job, tmp_path):
    for table in ("collectives", "redistributions"):
        options = ["--table", table, "--ranks", "0, 2-3,6-", "--steps", "1-2,99"]
        status, _, errors = cli("export", job, "-o", tmp_path / "a.parquet", *options)
        rows = pl.read_parquet(tmp_path / "a.parquet").select("rank", "step").rows()
        assert (status, rows) == (0, [(rank, step) for rank in (0, 2, 3, 6, 7) for step in (1, 2)])
        assert "Only ranks 0,2-3,6-7 are included." in errors
        assert "Only steps 1-2 are included. No step matches 99." in errors


def test_a_wait_for_a_rank_that_is_left_out_is_still_known(cli, job):
    report = json.loads(cli("report", job, "--json", "--ranks", "0", "--steps", "3-")[1])
    (row,) = report["by_op"]
    assert (report["ranks"], report["steps"], row["calls"], row["wait_for_peers_ns"]) == (1, 2, 2, 4_000_000)
    assert cli("report", job, "--ranks", "0")[1].endswith(" --ranks=0\n")


@pytest.mark.parametrize("suffix", ["pftrace", "json"])
def test_arrows_join_the_members_that_remain(cli, job, tmp_path, suffix):
    cli("export", job, "-o", tmp_path / f"a.{suffix}", "--ranks", "2,7", "--steps", "4")
    slices, arrows, _ = imported(tmp_path / f"a.{suffix}")
    names = [piece["name"] for piece in slices if piece["track"] != "critical path"]
    assert sorted(names) == sorted(["step 4", "forward", "layers.0", "[S(0)] -> [R]", "all_gather"] * 2)
    assert {piece["rank"] for piece in slices} == {2, 7}
    assert [(source["rank"], target["rank"]) for source, target in arrows] == [(2, 7)]


@pytest.mark.parametrize("command", [["report"], ["view"], ["export", "-o", "a.csv"]])
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ranks=8", "no rank matches 8; choose among 0-7"),
        ("--steps=5-99999999999999", "no step matches 5-99999999999999; choose among 0-4"),
        ("--ranks=3-1", "--ranks: the range 3-1 is empty"),
        ("--steps=-1", "--steps: '-1' is not a list"),
        ("--ranks=", "--ranks: '' is not a list"),
        ("--from=soon", "--from: 'soon' is not a number of seconds"),
        ("--from=-1", "--from: '-1' is not a number of seconds"),
        ("--to=nan", "--to: 'nan' is not a number of seconds"),
        ("--to=0", "the period is empty"),
        ("--from=1e300", "no call starts from 1e+300 s on; they start from 0.0"),
        ("--run=1", "holds 1 run"),
    ],
)
def test_a_selection_of_nothing_is_an_error(cli, job, command, option, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("commtrace.export.timeline.serve.TraceServer", lambda *_: pytest.fail("it served"))
    status, output, errors = cli(*command, job, option)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_seconds_pick_the_rows_of_every_table_and_cut_the_steps(cli, job, tmp_path):
    options = ["--from", "0.01", "--to", "0.0395", "--ranks", "0"]
    for table in ("collectives", "redistributions"):
        errors = cli("export", job, "-o", tmp_path / "a.parquet", "--table", table, *options)[2]
        assert pl.read_parquet(tmp_path / "a.parquet")["step"].to_list() == [1, 2, 3]
        assert "Only what starts from 0.01 s to 0.0395 s is included." in errors
    report = json.loads(cli("report", job, "--json", *options)[1])
    assert (report["steps"], report["all_ranks"]["calls"]) == (2, 3)
    assert [row["duration_ns"] for row in report["by_step"]] == [10 * MS, 10 * MS, 9500 * US]
    assert cli("report", job, *options)[1].split()[-2:] == ["--from=0.01", "--to=0.0395"]
    cli("export", job, "-o", tmp_path / "a.pftrace", "--from", "0.04", "--ranks", "0")
    names = [
        piece["name"] for piece in imported(tmp_path / "a.pftrace")[0] if piece["track"] != "critical path"
    ]
    assert sorted(names) == ["[S(0)] -> [R]", "all_gather", "forward", "layers.0", "step 4"]


def test_seconds_narrow_the_findings_and_stragglers_of_a_job_without_steps():
    job = Job(2)
    for turn in range(30):
        job.compute(100 * MS)
        job.compute(900 * MS * (turn == 20), [1])
        job.collective(stack="serve.py:1")
        job.collective("barrier", stack="serve.py:2")
    whole = join_ranks(job.tables())

    def summary(first, last):
        period = Period.of(whole, first, last)
        report = summarise(ReportedRun(select(whole, period=period), whole, period))
        return [row["calls"] for row in report["findings"]], [row["rank"] for row in report["stragglers"]]

    assert summary(None, 1.05) == ([10], [])
    assert summary(1.05, None) == ([20], [1])


def test_selected_steps_whose_calls_were_dropped_are_named():
    job = Job(2)
    for _ in range(6):
        job.collective()
        job.collective()
        job.step()
    tables = job.tables(dropped={1: 5})
    assert select(tables, steps=Numbers.parse("1-4")).notes[-1].endswith("incomplete or empty: 1-2.")
    assert select(tables, steps=Numbers.parse("3-4")).notes == ("Only steps 3-4 are included.",)


def test_run_picks_an_earlier_run(cli, job):
    write_job(job, ranks=8, steps=1, start_ns=2 * T0)
    steps = [json.loads(cli("report", job, "--json", *run)[1])["steps"] for run in ([], ["--run", "0"])]
    assert steps == [1, 5]


def test_a_timeline_too_large_for_the_ui_is_written_with_filters_that_fit(cli, job, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MOST_SLICES", 35)
    status, _, errors = cli("export", job, "-o", tmp_path / "a.json")
    assert status == 0 and (tmp_path / "a.json").exists()
    assert "80 slices is too large" in errors and "--ranks 0-2 or --steps 0-1." in errors
    for words in (["a.json", "--ranks", "0-2"], ["a.json", "--steps", "0-1"], ["a.csv"]):
        assert "too large" not in cli("export", job, "-o", tmp_path / words[0], *words[1:])[2]


def test_progress_goes_to_a_terminals_stderr_and_leaves_json_alone(job):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "commtrace", "report", job, "--json", "--ranks=0"]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=theirs, env=environment(TERM="xterm")
    ) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        assert json.load(child.stdout)["ranks"] == 1
    assert b"Reading" in shown


def test_no_numbers_hold_none_of_a_frame_that_polars_splits_among_threads():
    steps = pl.select(step=pl.int_range(800_000))
    assert steps.filter(~Numbers(()).holds("step").fill_null(False)).height == steps.height


def test_ranges_can_be_taken_away_and_widened():
    assert str(Numbers.parse("0-9,20-") - Numbers.parse("22,0-2,8-20")) == "3-7,21,23-"
    assert Numbers.parse("3-5") - Numbers(()) == Numbers.parse("3-5")
    assert (Numbers.parse("3-5") - Numbers.parse("0-")).ranges == ()
    assert str(Numbers.parse("1,5-6,20").widened(2)) == "0-8,18-22"
