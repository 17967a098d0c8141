"""A slice of the real jobs that benchmarks/hangs.py generates, and what the commands say of one."""

import json

import pytest

from benchmarks._fault_plans import FAULTS, HABITS, Plan
from benchmarks.hangs import run_jobs
from commtrace.cli import main

# The faults that planted.py lacks, and the habits that take no time.
NEW_FAULTS = [
    "all_stall",
    "extra_batch",
    "swapped_calls",
    "unused_parameters",
    "dropped_handle",
    "group_order",
    "world_size",
]
PLANS = {name: Plan.draw(list(FAULTS).index(name), is_faulty=True) for name in NEW_FAULTS}
PLANS |= {name: Plan.draw(HABITS.index(name), is_faulty=False) for name in ("root_branch", "join")}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    return folder, dict(zip(PLANS, run_jobs(list(PLANS.values()), folder, at_once=3), strict=True))


@pytest.mark.parametrize("name", PLANS)
def test_root_cause_is_named_and_no_healthy_job_is_accused(jobs, name):
    assert jobs[1][name].is_right, str(jobs[1][name])


def test_report_and_diagnose_agree_and_a_suspicion_leaves_the_status_0(jobs, capsys):
    folder, outputs = str(next(path for path in jobs[0].glob("swapped_calls-*") if path.is_dir())), []
    for command in ("report", "diagnose"):
        assert main([command, folder, "--json"]) == 0
        output = json.loads(capsys.readouterr().out)
        outputs.append((output["problems"], output["suspicions"]))
        assert main([command, folder]) == 0
        text = capsys.readouterr().out
        assert "Call site mismatch" in text and "No problems" not in text
    assert outputs[0] == outputs[1] == ([], jobs[1]["swapped_calls"].verdicts[-1])
