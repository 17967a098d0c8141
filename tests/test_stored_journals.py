"""A journal of each format version opens whole. The values follow from the job in journals/record.py."""

import re
from pathlib import Path

import pytest

import commtrace
from tests.support.ranks import ROOT

VERSIONS = sorted((Path(__file__).parent / "journals").glob("v*"))


def test_the_current_version_has_a_fixture():
    (current,) = re.findall(r"kVersion = (\d+)", (ROOT / "csrc/journal/format.h").read_text())
    assert {folder.name for folder in VERSIONS} == {f"v{version + 1}" for version in range(int(current))}


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_every_kind_of_record_reads_back(folder):
    run = commtrace.load(folder)
    assert run.notes == ()
    assert run.groups.select("group", "backend", "ranks").rows() == [("0", "gloo", [0, 1])]
    calls = run.collectives.filter(rank=1)
    assert calls.select("op", "seq", "step", "in_bytes", "out_bytes", "status", "source").rows() == [
        ("all_gather", 0, 0, 24, 48, "done", "train.py:8"),
        ("all_reduce", 1, 0, 4, 4, "done", "train.py:15"),
        ("all_to_all", 2, 1, 24, 32, "done", "train.py:17"),
        ("all_reduce", 3, 1, 36, 36, "done", "train.py:18"),
        ("recv", 0, 1, 0, 20, "done", "train.py:19"),
        ("custom", 0, 1, 0, 0, "failed", "train.py:20"),
    ]
    gather, _, exchange, _, receive, custom = calls.to_dicts()
    assert (gather["module"], gather["phase"], gather["mesh_dim"]) == ("0", "forward", "tp")
    assert gather["stack"][:2] == ["train.py:8", "train.py:14"]
    assert gather["issue_ns"] <= gather["wait_ns"] <= exchange["issue_ns"] <= exchange["done_ns"]
    assert (exchange["in_splits"], exchange["out_splits"]) == ([2, 4], [4, 4])
    assert (receive["peer"], receive["tag"]) == (0, 9)
    assert (custom["operator"], custom["error"]) == ("swäp", "an exception ended the block")
    assert run.redistributions.filter(rank=1).select("src", "dst", "aten_op", "shape").rows() == [
        ("[S(0)]", "[R]", None, [4, 3]),
        ("[P]", "[R]", "aten.exp.default", [1] * 7),
    ]
    assert "train.py:22" in run._tables.stall_frames["source"].to_list()
