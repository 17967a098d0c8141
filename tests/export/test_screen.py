"""The report of one screen, and the verdict that heads it."""

import io
import json

import pytest
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from commtrace.report.document import render_screen
from commtrace.report.screen import print_within
from commtrace.report.sections.verdict import verdict
from tests.export.runs import AWKWARD, call, tables, write_job
from tests.export.test_report import report_of
from tests.support.simulated_jobs import Fault, Job

PATH = "/very/long" * 30 + "/" + "name" * 40 + ".py:7"
SPEECH = f"{AWKWARD} {PATH} " + "and so on, " * 100


@pytest.fixture(scope="module")
def crowded():
    """A report in which every section has too much to say."""
    job = Job(
        replicas=2, tensor=2, stages=2, microbatches=2, faults=(Fault.on("slow_rank", 0.5, [3], range(12)),)
    )
    report = report_of(job.tables())
    scattered = list(range(0, 1000, 3))
    finding = {"calls": 9, "calls_saved": 6, "bytes_saved": 7, "rank": 0, "step_share": 0.12, "source": PATH}
    finding |= dict.fromkeys(("message", "fix", "code"), SPEECH)
    problem = {"kind": "never_issued", "ranks": scattered, "message": f"{SPEECH}\n{SPEECH}"}
    for row in report["critical_path"]["call_sites"]:
        row.update(source=PATH, module=SPEECH)
    return report | {
        "notes": [SPEECH] * 30,
        "findings": [finding] * 30,
        "problems": [problem] * 30,
        "suspicions": [problem] * 30,
        "slowdowns": [report["slowdowns"][0] | {"ranks": scattered, "message": SPEECH, "source": PATH}] * 30,
    }


@pytest.mark.parametrize("width", [80, 91, 100])
def test_every_section_keeps_a_place_on_a_crowded_screen(crowded, width):
    console = Console(file=io.StringIO(), width=width)
    render_screen(crowded, console)
    lines = console.file.getvalue().splitlines()
    assert 40 < len(lines) <= 45 and max(map(cell_len, lines)) <= width
    starts = [
        "The job has 30 problems",
        "Note: ",
        "Step time",
        "Problems",
        "Slowdowns",
        "Findings",
        "Critical path",
    ]
    places = [next(n for n, line in enumerate(lines) if line.startswith(start)) for start in starts]
    assert places == sorted(places)
    assert not any(lines[place + 1].startswith("... more") for place in places[2:])


@pytest.mark.parametrize(("columns", "folders"), [(80, 1), (200, 1), (80, 2), (80, 15)])
def test_the_command_counts_towards_a_terminals_45_lines(
    crowded, cli, tmp_path, monkeypatch, columns, folders
):
    job = write_job(tmp_path.joinpath(*["folder " * 30] * folders))
    monkeypatch.setattr("commtrace.cli.report.summarise", lambda *_: crowded)
    for name, value in {"COLUMNS": str(columns), "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    lines = Text.from_ansi(cli("report", job)[1]).plain.splitlines()
    assert len(lines) <= 45 and max(map(cell_len, lines)) <= columns
    assert any(line.startswith("  commtrace diagnose") for line in lines)


def test_a_short_block_leaves_its_room_to_a_long_one_which_is_cut_between_pieces():
    console = Console(file=io.StringIO(), width=80)
    print_within(console, [[f"{n}a\n{n}b\n{n}c" for n in range(5)], [], ["short"]], 10)
    lines = console.file.getvalue().splitlines()
    assert lines == ["0a", "0b", "0c", "1a", "1b", "1c", "... more with --all", "short"]


def test_all_gives_the_rest_and_json_is_the_same_either_way(cli, job):
    screen, everything = cli("report", job)[1], cli("report", job, "--all")[1]
    for heading in ("Totals", "Costliest redistributions", "Communication by step", "Traffic"):
        assert f"\n{heading}  " in everything and heading not in screen
    assert json.loads(cli("report", job, "--json")[1]) == json.loads(cli("report", job, "--json", "--all")[1])


def test_the_verdict_gives_the_share_of_the_step_and_where():
    calls = [
        call(rank, 1000 * step + start, 1000 * step + end, step=step, mesh_dim=dim, seq=2 * step + seq)
        for rank in range(2)
        for step in range(4)
        for seq, (dim, start, end) in enumerate([("tp", 100, 400), ("dp", 700 + 200 * rank, 980)])
    ]
    steps = [(rank, step, 1000 * step, 1000 * step + 1000) for rank in range(2) for step in range(4)]
    assert verdict(report_of(tables(calls, steps=steps))) == (
        "38% of the 1.00 us step is exposed communication, mostly on tp, "
        "and 10% is waiting for other ranks; the worst slowdown is a slow rank (rank 1)."
    )


def test_the_verdict_names_a_slowdown_and_a_suspicion(crowded):
    slowdown, suspicion = {"kind": "slow_rank", "ranks": [3]}, {"kind": "never_waited", "ranks": [0]}
    sentence = verdict(crowded | {"problems": [], "slowdowns": [slowdown], "suspicions": [suspicion]})
    assert sentence.endswith(
        "; the worst slowdown is a slow rank (rank 3); something looks wrong (never waited)."
    )


def test_a_run_without_steps_is_judged_whole():
    calls = [
        call(rank, start, start + 100, seq=seq) for rank in range(2) for seq, start in enumerate((0, 300))
    ]
    assert verdict(report_of(tables(calls))) == "50% of the 400 ns run is exposed communication."


def test_a_fake_world_shows_what_moves_in_place_of_times(cli, tmp_path):
    text = cli("report", write_job(tmp_path, backend="fake"))[1]
    assert "A rank makes 3 calls and moves 12.0 kB in this run, all on tp." in text
    assert "all_gather on group 0" in text and "/job/train.py:7" in text
