"""A journal of each format version opens whole. The values follow from the job in journals/record.py."""

import re
from pathlib import Path

import pytest

import commtrace
from tests.support.history_oracle import call_totals, redistribution_totals
from tests.support.ranks import ROOT

VERSIONS = sorted((Path(__file__).parent / "journals").glob("v*"))
CUDA_VERSIONS = sorted((Path(__file__).parent / "journals").glob("cuda-v*"))
FULL_VERSIONS = sorted((Path(__file__).parent / "journals").glob("full-v*"))


def test_the_current_version_has_a_fixture():
    (current,) = re.findall(r"kVersion = (\d+)", (ROOT / "csrc/journal/format.h").read_text())
    assert {folder.name for folder in VERSIONS} == {f"v{version + 1}" for version in range(int(current))}
    assert f"cuda-v{current}" in {folder.name for folder in CUDA_VERSIONS}
    assert f"full-v{current}" in {folder.name for folder in FULL_VERSIONS}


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


@pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda folder: folder.name)
def test_spans_samples_and_events_read_back(folder):
    tables = commtrace.load(folder)._tables
    assert tables.spans.filter(kind="forward").select("rank", "step", "source").rows() == [
        (rank, 0, "train.py:14") for rank in (0, 1)
    ]
    assert tables.group_creations.select("rank", "ranks", "name", "step", "source").rows() == [
        (0, [1], None, 1, "train.py:23"),
        (1, [1], "1", 1, "train.py:23"),
    ]
    samples = tables.stall_samples.filter(rank=1).drop_nulls("thread")
    assert samples["time_ns"].max() - samples["time_ns"].min() > 2e9
    assert samples["cpu_ns"].is_sorted()


@pytest.mark.parametrize("folder", CUDA_VERSIONS, ids=lambda folder: folder.name)
def test_replays_stream_waits_and_notes_read_back(folder):
    run = commtrace.load(folder)
    (note,) = run.notes
    assert "captured before tracing began" in note
    calls = run.collectives.filter(rank=1, status="done")
    assert calls.select(
        "op", "seq", "step", "replay_id", "redistribution_id", "in_splits", "source"
    ).rows() == [
        ("all_reduce", 0, 0, None, None, None, "train.py:13"),
        ("all_gather", 1, 1, 0, 0, None, "train.py:15"),
        ("all_to_all", 2, 1, 0, None, [3, 3], "train.py:16"),
        ("all_gather", 3, 2, 1, 1, None, "train.py:15"),
        ("all_to_all", 4, 2, 1, None, [3, 3], "train.py:16"),
    ]
    assert calls["device_ns"][-2:].null_count() == 0
    assert run.replays.filter(rank=1).select("calls", "step", "done_exact", "source").rows() == [
        (2, step, True, "train.py:19") for step in (1, 2)
    ]
    assert (
        run.redistributions.filter(rank=1).select("src", "dst", "shape").rows()
        == [("[S(0)]", "[R]", [4, 3])] * 2
    )
    (wait,) = run._tables.stream_waits.filter(rank=1).to_dicts()
    assert wait["collective_id"] == 0
    assert calls["issue_ns"][0] < wait["issue_ns"] < calls["issue_ns"][1]


@pytest.mark.parametrize("folder", FULL_VERSIONS, ids=lambda folder: folder.name)
def test_totals_and_summaries_of_dropped_calls_read_back(folder):
    tables = commtrace.load(folder)._tables
    assert tables.ranks["dropped_collectives"].min() > 500
    assert call_totals(tables, ["op", "source"]).filter(rank="1").drop("rank").rows() == [
        ("all_gather", "train.py:10", 500, 500 * 48, 500 * 24),
        ("all_reduce", "train.py:11", 500, 500 * 20, 500 * 20),
    ]
    assert redistribution_totals(tables).row(1) == ("1", "[S(0)]", "[R]", "explicit", 500, 500, 500 * 48)
    summaries = tables.step_summaries.filter(rank=1)
    assert summaries["steps"].sum() == 500 and (summaries["bytes"] == 68 * summaries["steps"]).all()
