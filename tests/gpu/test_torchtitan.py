"""torchtitan 0.4.0, unmodified, on four ranks: FSDP, spmd_types, and steps replayed from a CUDA graph."""

import importlib.util
import linecache
import os
import re
from collections import Counter

import pytest
import torch

import commtrace
from commtrace.cli import main
from tests.analysis.test_real_jobs import output_of
from tests.causes.support import rows_of, tally
from tests.gpu.oracle import pair_up
from tests.mock_gpu.logs import logged_calls
from tests.support import gpus
from tests.support.manual import blocks, lines_not_printed
from tests.support.ranks import ROOT, command

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not importlib.util.find_spec("torchtitan"), reason="needs requirements-torchtitan.txt"
    ),
]

EXAMPLE = ROOT / "examples/torchtitan"
PAGE = ROOT / "docs/torchtitan.md"
LAYERS = 6
STEPS, REPLAYED_STEPS = range(6), range(2, 6)

# The modules at whose edges the sequence is gathered or scattered, each with the code that calls it.
GATHER_THEIR_INPUT = {"attention.qkv_linear.wqkv": "self.wqkv(", "feed_forward.w13": "self.w13("}
SCATTER_THEIR_OUTPUT = {"attention.wo": "self.wo(", "feed_forward.w2": "self.w2("}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if gpus.are_real() and torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    folder = tmp_path_factory.mktemp("torchtitan")
    settings = {
        **gpus.settings(folder / "mock"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(EXAMPLE)]),
        "HF_HOME": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
    }
    train = re.search(r"^python (-m commtrace run .*)", PAGE.read_text(encoding="utf-8"), re.MULTILINE)[1]
    for words in ([EXAMPLE / "make_assets.py"], train.split()):
        done = command(*words, cwd=folder, **settings)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture(scope="module")
def calls(folder):
    """Rank 0's."""
    return [row for row in rows_of(commtrace.load(folder / "runs/a")) if row["rank"] == 0]


def test_every_step_has_all_its_calls(calls):
    assert tally(calls, "step") == {0: 169, 1: 123, **dict.fromkeys(REPLAYED_STEPS, 122), 6: 3}
    assert {call["step"] for call in calls if call["replay_id"] is not None} == set(REPLAYED_STEPS)


@pytest.mark.mock_gpu
def test_rank_zero_has_exactly_the_calls_that_nccl_ran(folder, calls):
    logged = logged_calls(folder / "mock", 0)
    assert len(calls) == len(logged) == 783
    pairs = pair_up(calls, logged)
    for pair in pairs:
        row, kernel = pair.row, pair.kernel
        assert (row["replay_id"] is not None) == kernel["replayed"]
        if row["op"] != "barrier":
            assert (row["op"], row["in_bytes"]) == (kernel["op"], kernel["bytes"])
    timed = [pair for pair in pairs if pair.row["done_exact"] or not pair.kernel["replayed"]]
    assert [pair for pair in timed if not pair.is_within_tolerance()] == []


def transitions_of_a_step():
    """From the model's layout. Each backward is its forward's opposite."""
    gather, scatter = ("all_gather", "[S(0)]", "[R]"), ("reduce_scatter", "[P]", "[S(0)]")

    def in_each_layer(modules):
        return {f"layers.{n}.{name}": code for n in range(LAYERS) for name, code in modules.items()}

    gathering = in_each_layer(GATHER_THEIR_INPUT) | {"norm": "self.norm("}
    scattering = in_each_layer(SCATTER_THEIR_OUTPUT) | {"tok_embeddings": "self.tok_embeddings("}
    return {
        (module, phase, *transition): code
        for modules, forward, backward in ((gathering, gather, scatter), (scattering, scatter, gather))
        for module, code in modules.items()
        for phase, transition in (("forward", forward), ("backward", backward))
    }


@pytest.mark.parametrize("step", STEPS)
def test_each_tensor_parallel_gather_and_scatter_names_its_transition_module_and_line(calls, step):
    expected, found = transitions_of_a_step(), Counter()
    for call in calls:
        if (call["step"], call["mesh_dim"]) == (step, "tp") and call["op"] != "all_reduce":
            key = tuple(call[name] for name in ("module", "phase", "op", "src", "dst"))
            found[key] += 1
            path, number = call["source"].rsplit(":", 1)
            assert "/torchtitan/models/" in path
            assert expected[key] in linecache.getline(path, int(number))
    assert found == dict.fromkeys(expected, 1)


def test_the_run_is_whole_and_healthy(folder):
    run = commtrace.load(folder / "runs/a")
    assert run.notes == ()
    assert set(run.collectives["status"]) == {"done"}
    assert run.collectives["match_id"].null_count() == 0
    assert main(["diagnose", str(folder / "runs/a")]) == 0


def test_no_result_is_said_to_be_unused(folder, capsys):
    findings = output_of(capsys, "report", folder / "runs/a")[1]["findings"]
    assert "never_waited" not in [finding["kind"] for finding in findings]


def test_the_page_quotes_the_report(folder, monkeypatch, capsys):
    # Rows are ordered by their times, so which ones come first varies.
    monkeypatch.setattr("commtrace.report.sections.redistributions.SHOWN_ROWS", 1000)
    assert main(["report", str(folder / "runs/a"), "--steps", "3-5", "--all"]) == 0
    assert lines_not_printed(*blocks("torchtitan", "", "text"), capsys.readouterr().out) == []
