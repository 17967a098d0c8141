"""The examples of CONTRIBUTING.md work when they are plugged in as it says."""

import json
import shutil
from types import ModuleType

import numpy as np
import pytest

from commtrace import CommtraceError, load
from commtrace.analysis import findings
from commtrace.tables.stored import StoredRun
from tests.findings.support import as_json, cli
from tests.support.journal_writer import T0, JournalWriter
from tests.support.manual import blocks
from tests.support.ranks import ROOT, command

FERRY = """\
import torch.distributed as dist

def sync_weights(weights):
    dist.broadcast(weights, 0)
"""
FERRY_JOB = """\
import torch, ferry.sync
torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
ferry.sync.sync_weights(torch.ones(4))
"""


def example(function):
    (code,) = (block for block in blocks("CONTRIBUTING", "python") if f"def {function}(" in block)
    module = ModuleType("example")
    exec(code, vars(module))
    return module


def test_the_frameworks_calls_get_its_cause_and_the_users_line(tmp_path):
    for folder in ("commtrace", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    entry, module = (block for block in blocks("CONTRIBUTING", "python") if "Ferry" in block)
    manifest = tmp_path / "commtrace/capture/compat/manifest.py"
    manifest.write_text(manifest.read_text().replace("class Required:", f"{entry}\nclass Required:"))
    frameworks = tmp_path / "commtrace/capture/causes/frameworks"
    (frameworks / "ferry.py").write_text(module)
    listing = frameworks / "__init__.py"
    text = listing.read_text().replace("    deepspeed,", "    deepspeed, ferry,")
    listing.write_text(text.replace("(deepspeed,", "(deepspeed, ferry,"))
    (tmp_path / "ferry").mkdir()
    (tmp_path / "ferry/__init__.py").touch()
    (tmp_path / "ferry/sync.py").write_text(FERRY)
    (tmp_path / "job.py").write_text(FERRY_JOB)

    done = command("-m", "commtrace", "run", "-o", "run", "job.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    (call,) = load(tmp_path / "run").collectives.to_dicts()
    assert (call["cause"], call["cause_detail"]) == ("ferry", "parameter sync")
    assert call["source"].endswith("job.py:3")


def test_the_finding_reaches_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(findings, "_RULES", (*findings._RULES, example("find")))
    with JournalWriter(tmp_path, 0, 1) as journal:
        site = journal.site("all_reduce", group=journal.group("0", [0]), dtype="float64", element_size=8)
        for line, steps in (("set_up.py:1", np.arange(1)), ("train.py:2", np.arange(3))):
            context = journal.context(stack=[line])
            times = T0 + 100 * steps + len(steps)
            journal.collectives(site=site, context=context, issue_ns=times, step=steps, in_numel=10)
        for step in range(3):
            journal.step(step, T0 + 100 * step, T0 + 100 * step + 99)
    (finding,) = as_json(capsys, "report", tmp_path)["findings"]
    assert (finding["kind"], finding["source"], finding["bytes_saved"]) == (
        "double_precision",
        "train.py:2",
        120,
    )
    assert not finding["certain"]


def test_the_readers_tables_serve_every_command(tmp_path, monkeypatch, capsys):
    read_calls, path = example("read_calls").read_calls, tmp_path / "calls.jsonl"
    calls = [{"rank": rank, "op": "all_reduce", "start_ns": T0, "done_ns": T0 + 500} for rank in (1, 0)]
    path.write_text("\n".join(map(json.dumps, calls)))
    monkeypatch.setattr("commtrace.cli._runs.open_run", lambda *_, **__: StoredRun(read_calls(path)))
    (row,) = as_json(capsys, "report", path)["by_op"]
    assert (row["op"], row["ranks"], row["calls"], row["time_ns"]) == ("all_reduce", 2, 1, 500)
    assert cli(capsys, "diagnose", path)[0] == 0
    assert cli(capsys, "export", path, "-o", tmp_path / "calls.pftrace")[0] == 0

    path.write_text('{"rank": 0}')
    with pytest.raises(CommtraceError, match="is not a log of calls"):
        read_calls(path)
