"""docs/needless-communication.md and docs/regressions.md, followed from top to bottom."""

import re
import shutil

import pytest
import torch.distributed as dist

from tests.findings.support import as_json, calls_of, cli, kinds
from tests.support.manual import blocks
from tests.support.ranks import ROOT, command


def follow(block, capsys):
    """Run a block's `run` and then its other command, and give the output of each."""
    run, read = (line.split() for line in block.splitlines())
    job = command("-m", *run, cwd=".")
    assert job.returncode == 0, job.stderr
    status, output = cli(capsys, *read[1:])
    assert status == 0, output
    return job.stdout, output


def without_times(text):
    return re.sub(r"(, about [\d.,]+ \w+)? \([\d.]+% of a step\)", "", text)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "workloads", tmp_path / "examples" / "workloads")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_report_gives_the_fix_and_diff_confirms_it(checkout, capsys):
    (first,), (shown,), (fix,) = (blocks("needless-communication", kind) for kind in ("sh", "text", "python"))
    loss_before, report = follow(first, capsys)
    assert without_times(shown) in without_times(report)
    before = as_json(capsys, "report", "runs/before")
    assert [(row["calls"], row["calls_saved"]) for row in before["findings"]] == [(90, 60)]

    script = checkout / "examples" / "workloads" / "tp_sp.py"
    step = "        opt.step()\n"
    script.write_text(script.read_text().replace(step, re.sub(r"(?m)^(?=.)", " " * 8, fix) + step))
    loss_after, comparison = follow(blocks("regressions", "sh")[0], capsys)
    assert comparison == blocks("regressions", "text")[0]
    after = as_json(capsys, "report", "runs/after")
    assert (calls_of(before), calls_of(after), loss_after) == (173, 113, loss_before)
    assert kinds(after) == ["small_collectives"]
    assert cli(capsys, "diff", "runs/after", "runs/before")[0] == 1


def test_the_budget_fails_as_shown():
    (example,) = blocks("regressions", "python")
    try:
        with pytest.raises(AssertionError) as raised:
            exec(compile(example, "test_plan.py", "exec"), {})
    finally:
        dist.destroy_process_group()
    assert f"{raised.value}\n" == blocks("regressions", "text")[1]


def test_the_fake_world_shows_ddp_on_512_ranks_with_nothing_to_change(checkout, capsys):
    _, fake = blocks("regressions", "sh")
    _, report = follow(fake, capsys)
    assert "all_reduce on group 0 (size 512)" in report and "Findings  none" in report
