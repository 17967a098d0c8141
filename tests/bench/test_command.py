import json
from unittest import mock

import polars as pl
import pytest

from commtrace.bench import ranks
from commtrace.cli import main
from commtrace.errors import CommtraceError
from tests.support.ranks import TIMEOUT, command, started

ONE_CASE = ["--src", "S0", "--dst", "R", "--sizes", "4x4", "--dtypes", "int32", "--rounds", "2"]

# Spoils rank 1's results, and prints to stdout as backends do.
SPOILED = """
import os, sys
from torch.distributed.tensor import DTensor
from commtrace.cli import main

redistribute = DTensor.redistribute
def spoiled(*arguments):
    os.write(1, b"noise\\n")
    result = redistribute(*arguments)
    result.to_local().add_(int(os.environ["RANK"]))
    return result

DTensor.redistribute = spoiled
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--src", "Q"], "--src: cannot read 'Q' as placements"),
        (["--dst", "S2"], "--dst [S(2)] fits no case"),
        (["--mesh", "2", "--src", "[R,R]"], "--src [R, R] fits no case"),
        (["--mesh", "2x2"], "--mesh 2x2 needs 4 ranks, and there are 2"),
        (["--mesh", "1x1x2"], "as a mesh"),
        (["--sizes", "0"], "as a size"),
        (["--sizes", "1MiB,"], "as a size"),
        (["--dtypes", "float33"], "choose from float64"),
        (["--rounds", "0"], "at least 1"),
        (["--backend", "nccl", "--device", "cpu"], "NCCL does not run on the CPU"),
        (["-o", "a.txt"], "end the name in .csv or .parquet"),
        (["-o", "missing/a.csv"], "its folder does not exist"),
        (["-o", "a.csv", "--plot", "a.gif"], "end the name in .png or .svg or .pdf"),
        (["--plot", "folder.png"], "cannot write folder.png: Is a directory"),
    ],
)
def test_bad_usage_is_refused_before_any_rank_starts(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.distributed.run.main", lambda words: pytest.fail("ranks were started"))
    (tmp_path / "folder.png").mkdir()
    assert main(["bench", "--nproc-per-node", "2", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["folder.png"]


def test_without_ranks_it_says_how_to_start_them(capsys):
    assert main(["bench"]) == 2
    assert "add --nproc-per-node 2, or run: torchrun" in capsys.readouterr().err


def test_nccl_is_chosen_where_each_rank_has_a_gpu():
    with (
        mock.patch.multiple("torch.cuda", is_available=lambda: True, device_count=lambda: 2),
        mock.patch.multiple(
            ranks.dist, is_nccl_available=lambda: True, is_backend_available=lambda name: True
        ),
    ):
        assert ranks.choose(None, None, 2) == ("nccl", "cuda")
        assert ranks.choose("gloo", None, 4) == ranks.choose(None, "cpu", 4) == ("gloo", "cpu")
        assert ranks.choose("gloo", "cuda", 4) == ("gloo", "cuda")
        with pytest.raises(CommtraceError, match="a GPU for each of this host's 4 ranks"):
            ranks.choose(None, None, 4)
    with mock.patch("torch.cuda.is_available", lambda: False):
        assert ranks.choose(None, None, 2) == ("gloo", "cpu")
        with pytest.raises(CommtraceError, match="finds no CUDA device"):
            ranks.choose("nccl", None, 1)


def test_it_starts_its_ranks_and_prints_and_writes_the_same_rows(tmp_path):
    outputs = ["--json", "-o", "a.parquet", "--plot", "a.svg"]
    done = command(
        "-m", "commtrace", "bench", "--nproc-per-node=2", "--device=cpu", *ONE_CASE, *outputs, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["world_size"], report["backend"], report["device"]) == (2, "gloo", "cpu")
    (row,) = report["cases"]
    assert (row["collectives"], row["bytes"], row["rounds"], row["correct"]) == (["all_gather"], 64, 2, True)
    assert pl.read_parquet(tmp_path / "a.parquet").to_dicts() == [row]
    assert "<svg" in (tmp_path / "a.svg").read_text()
    assert done.stderr.count("Timing: 1 of 1 cases") == 1


def test_a_wrong_result_sets_the_status_and_only_rank_0_prints():
    with started(2, "-c", SPOILED, "bench", "--device=cpu", "--json", *ONE_CASE) as processes:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    assert [process.returncode for process in processes] == [1, 0]
    assert json.loads(outputs[0][outputs[0].index("{") :])["cases"][0]["correct"] is False
    assert "noise" not in outputs[0] + outputs[1]
    assert "cases" not in outputs[1]


@pytest.mark.gpu
def test_it_runs_on_nccl():
    done = command("-m", "commtrace", "bench", "--nproc-per-node=gpu", "--sizes=4KiB", "--rounds=1", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["backend"] == "nccl"
    assert all(row["raw_ns"] is not None for row in report["cases"])
