"""A report from parts against the report from one piece."""

import json
import statistics
from dataclasses import replace
from unittest.mock import ANY

import pytest

from commtrace.analysis import parts
from commtrace.analysis.join.ranks import join_ranks
from commtrace.report import long_run
from commtrace.tables.part import Part
from commtrace.tables.reader import open_run
from tests.long_runs.support import as_journals, both, parts_of, printed
from tests.support import generated_runs
from tests.support.generated_runs import MS
from tests.support.journal_writer import T0, JournalWriter
from tests.support.random_journals import RandomJob
from tests.support.simulated_jobs import Fault, Job

TOTALS = (
    *("ranks", "steps", "all_ranks", "by_op", "by_group", "by_cause", "by_mesh_dim", "traffic"),
    *("by_step", "set_up", "after_last_step", "call_sites", "redistributions"),
)
STEPS = 120
DDP, FSDP = Job(steps=STEPS), Job(replicas=2, tensor=2, style="fsdp", steps=STEPS)
PIPELINE = Job(replicas=2, stages=2, microbatches=2, steps=STEPS)


def totals(report):
    """Without the critical path, which is that of a sample, and the order that it gives."""

    def rows(value):
        if not isinstance(value, list):
            return value
        kept = ({key: row[key] for key in row if key != "critical_path_ns"} for row in value)
        return sorted(kept, key=str)

    return {key: rows(report.get(key)) for key in TOTALS}


def reports(job, folder, *words, parts=4):
    tables = job.tables()
    whole, folded = both(tables.collectives.height // parts, "report", as_journals(tables, folder), *words)
    return whole, folded


def slowdowns(report):
    return [(row["kind"], row["ranks"], row["steps"]) for row in report["slowdowns"]]


@pytest.mark.parametrize("job", [DDP, FSDP, PIPELINE], ids=["ddp", "fsdp", "pipeline"])
def test_a_healthy_job_has_the_same_totals_and_nothing_wrong(job, tmp_path):
    whole, folded = reports(job, tmp_path)
    assert any("read in 4 parts" in note for note in folded["notes"]), folded["notes"]
    assert totals(folded) == totals(whole)
    assert (folded["problems"], folded["suspicions"], slowdowns(folded)) == ([], [], slowdowns(whole))
    for key in ("total_ns", "compute_ns", "exposed_transfer_ns"):
        assert folded["step_time"][key] == pytest.approx(whole["step_time"][key], rel=0.02)
    paths = (report["critical_path"]["transfer_ns"] for report in (folded, whole))
    assert next(paths) == pytest.approx(next(paths), rel=0.1)


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (DDP, Fault.on("slow_rank", 0.5, [2], range(20, 100))),
        (FSDP, Fault.on("slow_rank", 3, [1], [7, 61], at_once=True)),
        (DDP, Fault.on("data_loading", 0.5, [3], range(1, STEPS))),
        (DDP, Fault.on("slow_link", 3, [1], range(45, STEPS))),
        (DDP, Fault("garbage_collection", 1, frozenset((step // 30, step) for step in range(1, STEPS, 3)))),
        (DDP, Fault.on("one_rank_work", 2, [0], range(25, STEPS, 25))),
        (PIPELINE, Fault.on("pipeline_imbalance", 0.5, [2, 3], range(STEPS))),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_slowdown_over_several_parts_is_one_and_costs_the_same(job, fault, tmp_path):
    whole, folded = reports(replace(job, faults=(fault,)), tmp_path)
    assert slowdowns(whole)[0][0] == fault.kind
    assert slowdowns(folded) == slowdowns(whole)
    for key in ("slowdowns", "stragglers"):
        lost = [row["lost_ns"] for row in whole[key]]
        assert [row["lost_ns"] for row in folded[key]] == pytest.approx(lost, rel=0.05)
    ours, theirs = (report["slowdowns"][0] for report in (folded, whole))
    assert ours["step_share"] == pytest.approx(theirs["step_share"], rel=0.05)
    assert ours["message"].rpartition("%")[2] == theirs["message"].rpartition("%")[2]
    assert [row["steps"] for row in folded["stragglers"]] == [row["steps"] for row in whole["stragglers"]]


def test_the_steps_split_is_from_a_part_of_middling_pace(tmp_path):
    _, folded = reports(
        replace(DDP, faults=(Fault.on("slow_rank", 1, [2], range(48, 72)),)), tmp_path, parts=5
    )
    assert folded["step_time"]["total_ns"] == pytest.approx(statistics.median(DDP.step_ns()), rel=0.02)


def looping(rounds, steps=True, pause_in=None):
    """Ten small calls in a row, which are a finding. Rank 1 may pause after the last of a round."""
    job = generated_runs.Job(3)
    for number in range(rounds):
        job.compute(10 * MS)
        for _ in range(10):
            job.collective(source="train.py:9", cause="user", phase="other")
        job.compute(500 * MS * (number == pause_in), [1])
        if steps:
            job.step()
            for rows in job.rows:
                for row in rows[-10:]:
                    row["step"] = number
    return job


@pytest.mark.parametrize("steps", [True, False], ids=["steps", "no steps"])
def test_a_findings_figures_are_those_of_the_whole_run(steps, tmp_path):
    whole, folded = reports(looping(100, steps), tmp_path)
    (ours,), (theirs,) = folded["findings"], whole["findings"]
    assert ours["calls"] == theirs["calls"] == 1000
    # A run of small calls that never ends is counted within a part.
    assert ours == theirs | {"message": theirs["message"] if steps else ANY} | {
        key: pytest.approx(theirs[key], rel=0.05) for key in ("time_saved_ns", "step_share", "calls_saved")
    }


def test_a_job_without_steps_adds_up_to_the_whole_run(tmp_path):
    whole, folded = reports(looping(100, steps=False, pause_in=60), tmp_path)
    assert totals(folded) == totals(whole)
    # Each part's times are rounded, and the work before its first call has no known phase.
    split = json.loads(json.dumps(whole["step_time"]), parse_int=lambda text: pytest.approx(int(text), 1e-7))
    assert folded["step_time"] == split | {"by_phase": ANY}
    assert slowdowns(folded) == slowdowns(whole) == [("slow_rank", [1], [0])]
    assert folded["slowdowns"][0]["lost_ns"] == pytest.approx(500 * MS, rel=0.05)


def test_a_redistribution_that_a_cut_divides_keeps_its_calls(tmp_path):
    for rank in range(2):
        with JournalWriter(tmp_path, rank, 2, chunk_size=4096) as journal:
            site = journal.site("all_gather", group=journal.group("0", [0, 1], backend_seq=0))
            for number in range(600):
                # One follows the other without a gap, so every cut divides one.
                start = T0 + (number + 1) * MS
                cause = journal.redistribution(
                    layout=journal.layout("[S(0)]", "[R]"), start_ns=start, end_ns=start + MS
                )
                for seq, issue in enumerate((start + MS // 2, start + MS - 1), 2 * number):
                    journal.collective(
                        site=site,
                        seq=seq,
                        in_numel=8,
                        issue_ns=issue,
                        done_ns=issue + 1,
                        redistribution_id=cause,
                    )
    whole, folded = both(500, "report", tmp_path)
    assert any(" parts. " in note for note in folded["notes"])
    assert [(row["count"], row["calls"]) for row in folded["redistributions"]] == [(600, 1200)]
    assert totals(folded)["redistributions"] == totals(whole)["redistributions"]


def test_a_pause_at_the_very_end_of_a_part_is_found(tmp_path):
    with parts_of(750):
        border = parts.parts_of(open_run(as_journals(looping(100).tables(), tmp_path / "probe")))[1].steps[0][
            1
        ]
    whole, folded = reports(looping(100, pause_in=border), tmp_path / "run")
    assert slowdowns(folded) == slowdowns(whole) == [("slow_rank", [1], [border])]


@pytest.mark.parametrize("seed", range(6))
def test_awkward_jobs_have_the_same_totals_and_problems(seed, tmp_path):
    RandomJob(tmp_path, seed, set(RandomJob(tmp_path, seed).features) - {"hosts"}).run(60).close()
    whole, folded = both(700, "report", tmp_path)
    assert any(" parts. " in note for note in folded["notes"])
    assert totals(folded) == totals(whole)
    assert (folded["problems"], folded["suspicions"]) == (whole["problems"], whole["suspicions"])


@pytest.mark.parametrize(
    "words",
    [["--steps=50-54"], ["--steps=3,40-100", "--ranks=1-2"], ["--from=10", "--to=25"], ["--ranks=0"]],
    ids=" ".join,
)
def test_a_selection_has_the_same_rows_and_says_what_was_not_checked(words, tmp_path):
    job = replace(DDP, faults=(Fault.on("slow_rank", 0.5, [2], range(52, 70)),))
    whole, folded = reports(job, tmp_path, *words)
    assert totals(folded) == totals(whole)
    assert slowdowns(folded) == slowdowns(whole) != []
    assert set(whole["notes"]) <= set(folded["notes"])
    assert any("checked for problems" in note for note in folded["notes"]) == (words != ["--ranks=0"])


def test_parts_are_smaller_where_calls_take_more_of_the_journal(tmp_path, monkeypatch):
    stored = open_run(as_journals(DDP.tables(), tmp_path))
    with parts_of(10**6, context=10):
        assert len(parts.parts_of(stored)) == 1
        monkeypatch.setattr(parts, "PART_BYTES", sum(file.stat().st_size for file in tmp_path.iterdir()) // 3)
        assert len(parts.parts_of(stored)) in (3, 4)


def test_a_wide_job_has_larger_parts_but_not_in_a_short_selection(tmp_path, monkeypatch):
    stored, ten = open_run(as_journals(looping(40).tables(), tmp_path)), Part(steps=((20, 29),))
    monkeypatch.setattr(parts, "_WIDE_RANKS", 0)
    monkeypatch.setattr(parts, "_RANKS_A_SHARE", 0.2)
    with parts_of(100, context=10):
        assert len(parts.parts_of(stored)) == 1
        pieces = parts.parts_of(stored, ten)
        assert len(pieces) >= 3 and all(stored.calls_in(piece) <= 100 and not piece.times for piece in pieces)
        assert len(parts.parts_of(stored, Part(steps=((5, 39),)))) == 1
        monkeypatch.setattr(parts, "_MOST_READS", 3)
        assert parts.parts_of(stored, ten) == [ten]


def test_ten_steps_are_read_without_the_rest(tmp_path, monkeypatch):
    tables, read = DDP.tables(), []
    monkeypatch.setattr(long_run, "join_ranks", lambda part: read.append(part) or join_ranks(part))
    with parts_of(500, context=250):
        printed("report", as_journals(tables, tmp_path), "--steps=50-59")
    assert 0 < sum(part.collectives.height for part in read) < tables.collectives.height / 2


def test_the_page_charts_every_part_and_a_network_is_compared_with_every_part(tmp_path):
    folder = as_journals(DDP.tables(), tmp_path / "run")
    whole, folded = both(500, "report", folder, "--network=h100", f"--html={tmp_path / 'page.html'}")
    assert slowdowns(folded) == slowdowns(whole) != []
    assert folded["slowdowns"][0]["lost_ns"] == pytest.approx(whole["slowdowns"][0]["lost_ns"], rel=0.05)
    assert json.dumps([str(step) for step in range(STEPS)]) in (tmp_path / "page.html").read_text()


def test_other_commands_give_the_same_for_a_selection(tmp_path):
    folder = as_journals(DDP.tables(), tmp_path / "run")
    whole, folded = both(500, "predict", folder, "--steps=50-59", "--bandwidth=2")
    assert folded == whole
    printed("export", folder, "--steps=50-59", "--ranks=1", "-o", tmp_path / "whole.csv")
    with parts_of(500):
        printed("export", folder, "--steps=50-59", "--ranks=1", "-o", tmp_path / "part.csv")
    assert (tmp_path / "part.csv").read_text() == (tmp_path / "whole.csv").read_text()
