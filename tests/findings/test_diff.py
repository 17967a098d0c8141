import runpy
from fractions import Fraction

import pytest

import commtrace
from commtrace.analysis.totals.diff import ComparedRun, compare
from tests.findings.support import as_json, cli
from tests.support.generated_runs import US, Job

SCRIPT = """\
import torch, torch.distributed as dist, commtrace

def train(steps):
    for _ in range(5):
        dist.broadcast(torch.ones(100), 0)
    for step in range(steps):
        dist.all_reduce(torch.ones(SIZE))
        dist.broadcast(torch.ones(10), 0)
        if step == 1 or step % 4 == 0:
            dist.barrier()
        commtrace.step()
    dist.all_reduce(torch.ones(7))

SIZE = 90
"""
BROADCAST = "        dist.broadcast(torch.ones(10), 0)\n"


@pytest.fixture
def run(fake_world, tmp_path):
    def make(name, script=SCRIPT, steps=3):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        path = folder / f"{name}.py"
        path.write_text(script)
        with commtrace.trace(folder):
            runpy.run_path(str(path))["train"](steps)
        return folder

    return make


def changes(comparison):
    return [(row["change"], row["op"], *row["difference"].values()) for row in comparison["changes"]]


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        (SCRIPT, 9),
        (SCRIPT, 2),
        (SCRIPT, 1),
        ("\n\n\n" + SCRIPT, 3),
        (SCRIPT.replace("SIZE", "LENGTH"), 3),
        (SCRIPT.replace("range(5)", "range(9)"), 3),
        (SCRIPT.replace(BROADCAST, "        share()\n") + f"def share():\n{BROADCAST}", 3),
    ],
    ids=["longer", "shorter", "one step", "moved", "reworded", "more set-up", "in another function"],
)
def test_what_is_no_change(script, steps, run, capsys):
    a, b = run("a"), run("b", script, steps)
    status, output = cli(capsys, "diff", a, b)
    assert status == 0 and "Changes  none" in output and "the totals are the same" in output


def test_what_appeared_vanished_grew_and_shrank(run, capsys):
    script = SCRIPT.replace("90", "190").replace(BROADCAST, "        dist.reduce(torch.ones(20), 0)\n")
    a, b = run("a"), run("b", script, 5)
    comparison = as_json(capsys, "diff", a, b)
    assert changes(comparison) == [
        ("grew", "all_reduce", 0, 400),
        ("appeared", "reduce", 1, 80),
        ("vanished", "broadcast", -1, -40),
    ]
    assert comparison["changes"][1]["source"].endswith("b.py:8")
    assert (comparison["difference"], comparison["regressions"]) == ({"calls": 0, "bytes": 440}, ["bytes"])
    assert changes(as_json(capsys, "diff", b, a))[0] == ("shrank", "all_reduce", 0, -400)
    assert [cli(capsys, "diff", *pair)[0] for pair in ((a, b), (b, a))] == [1, 0]


def test_more_calls_fail_even_with_fewer_bytes(run, capsys):
    status, output = cli(
        capsys, "diff", run("a"), run("b", SCRIPT.replace(BROADCAST, "        dist.barrier()\n" * 2))
    )
    assert status == 1 and "Regression in calls: B has 1 more call and 40 B less data a step." in output


def test_the_tolerance_is_a_share_of_the_total_and_includes_its_edge(run, capsys):
    a, b = run("a"), run("b", SCRIPT.replace("90", "100"))
    tolerances = ("0", "9.9%", "10%", "0.1", "5", "-1", "nan")
    statuses = [cli(capsys, "diff", a, b, f"--tolerance={text}")[0] for text in tolerances]
    assert statuses == [1, 1, 0, 0, 2, 2, 2]


def test_two_runs_in_one_folder_can_be_compared(run, capsys):
    run("a")
    folder = run("a", SCRIPT.replace("90", "100"))
    assert cli(capsys, "diff", folder, folder, "--run", 0, 1)[0] == 1


def test_runs_without_steps_are_compared_whole_and_only_with_their_like(run, capsys):
    script = SCRIPT.replace("commtrace.step()", "pass")
    a, b = run("a", script, 2), run("b", script, 3)
    assert as_json(capsys, "diff", a, b)["difference"] == {"calls": 2, "bytes": 400}
    status, output = cli(capsys, "diff", run("c"), b)
    assert status == 2 and f"{b} finished no step" in output


def test_bad_input_is_no_regression(run, tmp_path, capsys):
    a = run("a")
    status, output = cli(capsys, "diff", a, a, "--time")
    assert status == 2 and "leave out --time" in output
    assert cli(capsys, "diff", a, tmp_path / "absent")[0] == 2


def simulated(transfer=100 * US, extra=False, steps=4, **options):
    job = Job(4, jitter=0)
    for _ in range(steps):
        for _ in range(2):
            job.collective(transfer=transfer)
        if extra:
            job.message(2, 3, source="train.py:2")
        job.step()
    return ComparedRun("run", job.tables(**options))


def test_time_counts_only_when_asked():
    a, b = simulated(), simulated(150 * US)
    assert compare(a, b, Fraction(0), False)["regressions"] == []
    timed = compare(a, b, Fraction(1, 4), True)
    assert timed["regressions"] == ["time_ns"] and changes(timed) == [("grew", "all_reduce", 0, 0, 100 * US)]
    assert compare(a, b, Fraction(1, 2), True)["regressions"] == []


def test_a_change_on_some_ranks_counts_in_proportion():
    comparison = compare(simulated(), simulated(extra=True), Fraction(0), False)
    assert comparison["difference"]["calls"] == 0.5 and comparison["regressions"] == ["calls", "bytes"]


@pytest.mark.parametrize("options", [{"missing": [1, 2]}, {"dropped": {3: 7}, "steps": 9}])
def test_lost_journals_and_dropped_records_are_no_change(options):
    comparison = compare(simulated(extra=True, **options), simulated(extra=True), Fraction(0), False)
    assert comparison["changes"] == [] and comparison["regressions"] == []
