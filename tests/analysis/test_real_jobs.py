"""Faults planted in real Gloo processes. The answer must name the planted rank and line."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

import commtrace
from commtrace.cli import main
from commtrace.cli.diagnose import examine
from tests.support.generated_runs import MS, SECOND
from tests.support.ranks import TIMEOUT, launch, started

PLANTED = Path(__file__).with_name("planted.py")

# The job, its size, the kind of problem, the ranks at fault, and other words that the message must have.
FAULTS = {
    "absent": (3, "never_arrived", [1], "is alive"),
    "holds_the_gil": (2, "never_arrived", [1], "is alive"),
    "briefly_hung": (2, "never_arrived", [0], "is idle"),
    "long_then_absent": (2, "never_arrived", [1], "is alive"),
    "killed": (3, "dead", [2], "Rank 2 died"),
    "suspended": (2, "dead", [1], "process is still there"),
    "raises": (3, "raised", [1], "bad batch"),
    "timed_out": (2, "never_arrived", [1], "is alive"),
    "operation": (3, "operation_mismatch", [1], "broadcast"),
    "order": (3, "order_mismatch", [2], "order"),
    "dtype": (3, "dtype_mismatch", [0], "int32"),
    "size": (3, "size_mismatch", [2], "4,000 float32"),
    "root": (3, "root_mismatch", [1], "root 1"),
    "splits": (3, "split_mismatch", [0, 2], "rank 2 sends 2 elements to rank 0, which expects 5"),
    "no_recv": (2, "unmatched_send", [0, 1], "has no recv"),
    "forgotten_send": (2, "unmatched_send", [0, 1], "without a recv"),
    "cycle": (3, "wait_cycle", [0, 1, 2], "cycle"),
}
HEALTHY_WORKLOADS = ["ddp-2", "pipeline-2", "tp_sp-2", "compiled_tp-2", "moe-4", "hsdp-4"]


def marked_lines(job, planted=PLANTED):
    lines = enumerate(planted.read_text().splitlines(), 1)
    return [f"planted.py:{number}" for number, line in lines if f"  # {job}: " in line]


def problems_in(folder):
    # A journal is empty for a moment after its rank has created it.
    if not any(file.stat().st_size for file in folder.glob("*.ctj")):
        return []
    return examine(argparse.Namespace(path=str(folder), run=None))[1].problems


def until(function):
    deadline = time.monotonic() + TIMEOUT / 3
    while not (result := function()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return result


def output_of(capsys, *words):
    status = main([*map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """The folder, and each job's problems while it ran and after SIGKILL."""
    folder = tmp_path_factory.mktemp("faults")
    ranks = 3 + sum(size for size, *_ in FAULTS.values())
    with ThreadPoolExecutor(len(FAULTS) + 1) as threads:
        with started(1, "-m", "tests.analysis.planted", folder, "together", "running", *FAULTS) as (parent,):
            assert until(lambda: len(list(folder.glob("*.began*"))) == ranks or parent.poll() is not None)
            healthy = threads.submit(lambda: [p for _ in range(4) for p in problems_in(folder / "running")])
            found = threads.map(lambda job: until(lambda: problems_in(folder / job)), FAULTS)
            alive = dict(zip(FAULTS, found, strict=True), running=healthy.result())
            shutil.copytree(folder / "running", folder / "copy")
            alive["copy"] = problems_in(folder / "copy")
            os.killpg(parent.pid, signal.SIGKILL)
        killed = dict(zip(FAULTS, threads.map(lambda job: problems_in(folder / job), FAULTS), strict=True))
    return folder, {"alive": alive, "killed": killed}


@pytest.mark.parametrize("when", ["alive", "killed"])
@pytest.mark.parametrize("job", FAULTS)
def test_planted_fault_is_named_with_its_rank_and_line(faults, job, when):
    _, kind, ranks, words = FAULTS[job]
    (problem,) = faults[1][when][job]
    assert (problem.kind, problem.ranks) == (kind, ranks), problem.message
    assert marked_lines(job) and all(line in problem.message for line in marked_lines(job)), problem.message
    if when == "alive":
        assert words in problem.message


def test_running_job_and_a_copy_of_its_journals_have_no_problems(faults):
    assert faults[1]["alive"]["running"] == faults[1]["alive"]["copy"] == []


def test_command_gives_problems_as_json_and_status_1(faults, capsys):
    status, output = output_of(capsys, "diagnose", faults[0] / "long_then_absent")
    assert (status, [set(problem) for problem in output["problems"]]) == (1, [{"kind", "ranks", "message"}])
    assert any("dropped the oldest" in note for note in output["notes"])


def test_command_says_it_in_words(faults, capsys):
    assert main(["diagnose", str(faults[0] / "dtype")]) == 1
    text = capsys.readouterr().out
    assert "at fault: rank 0" in text and marked_lines("dtype")[0] in text


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    launch(
        1, "-m", "tests.analysis.planted", folder, "in_turn", "varied", "chain", "ddp-2-1", *HEALTHY_WORKLOADS
    )
    return folder


@pytest.mark.parametrize("workload", HEALTHY_WORKLOADS)
def test_healthy_workload_names_nobody(finished, capsys, workload):
    # A busy host really does hold a rank up for a few time slices now and then.
    stragglers = output_of(capsys, "report", finished / workload)[1]["stragglers"]
    assert [row for row in stragglers if len(row["steps"]) > 1 or row["lost_ns"] > 30 * MS] == []
    assert output_of(capsys, "diagnose", finished / workload) == (
        0,
        {"problems": [], "suspicions": [], "notes": []},
    )
    assert commtrace.load(finished / workload).collectives["match_id"].null_count() == 0


def test_late_ddp_rank_is_blamed_for_its_delay(finished, capsys):
    (straggler,) = output_of(capsys, "report", finished / "ddp-2-1")[1]["stragglers"]
    assert (straggler["rank"], straggler["steps"], straggler["phase"]) == (1, [2], "backward")
    assert straggler["lost_ns"] == pytest.approx(300 * MS, rel=0.35)


def test_rank_that_only_passed_a_delay_on_is_not_blamed(finished, capsys):
    (straggler,) = output_of(capsys, "report", finished / "chain", "--ranks", "2")[1]["stragglers"]
    assert straggler["rank"] == 0 and straggler["source"].endswith(marked_lines("chain")[0])
    assert output_of(capsys, "report", finished / "chain", "--steps", "3")[1]["stragglers"] == []
    main(["report", str(finished / "chain")])
    assert "in step 2" in capsys.readouterr().out


def test_calls_match_across_late_starts_remade_groups_batches_tags_and_any_source(finished):
    calls = commtrace.load(finished / "varied").collectives.filter(pl.col("op") != "barrier")
    size = pl.max_horizontal("in_numel", "out_numel")
    matches = calls.group_by("match_id").agg(size.unique().sort().alias("sizes"), pl.len()).sort("sizes")
    collectives = [([2], 2), ([3], 3), ([5], 3), ([6, 7, 8], 3), ([40], 3), ([1], 2)]
    messages = [([count], 2) for count in (10, 11, 12, 20, 21, 30)]
    assert matches.select("sizes", "len").rows() == sorted(collectives + messages)
    assert problems_in(finished / "varied") == []


SHIFTED = ["unshare", "--time", "--monotonic", "5000", "--fork", "env", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
SHIFTED += ["faketime", "-f", "+3s"]
ALWAYS_LATE = """
import select, sys, torch, torch.distributed as dist, commtrace
dist.init_process_group("gloo")
with commtrace.trace(sys.argv[1]):
    for _ in range(30):
        select.select([], [], [], 0.1 * dist.get_rank())  # faketime breaks time.sleep
        dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
"""


def test_clock_seconds_ahead_is_found_within_a_millisecond_although_its_rank_is_always_late(tmp_path, capsys):
    if not shutil.which("unshare") or subprocess.run([*SHIFTED, "true"], capture_output=True).returncode:
        pytest.skip("needs faketime, and the right to make a time namespace")
    launch(2, "-c", ALWAYS_LATE, tmp_path, prefix=lambda rank: SHIFTED * rank)
    report = output_of(capsys, "report", tmp_path)[1]
    assert [clock["offset_ns"] for clock in report["clocks"]] == [0, pytest.approx(3 * SECOND, abs=MS)]
    assert [straggler["rank"] for straggler in report["stragglers"]] == [1]
    main(["report", str(tmp_path), "--all"])
    assert "3.00 s" in capsys.readouterr().out.split("Clocks")[1]
