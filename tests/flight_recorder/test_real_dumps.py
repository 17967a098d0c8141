"""Dumps that torch itself wrote: on Gloo, on NCCL, and of two large jobs that hung on real GPUs."""

import shutil
from pathlib import Path

import polars as pl
import pytest
import torch

import commtrace
from tests.flight_recorder import job
from tests.flight_recorder.written import examined, verdict
from tests.support import gpus
from tests.support.ranks import ROOT, launch

FORMS = "pickle", "json", "unfinished"
GLOO_RECORDS_MESSAGES_AND_ENDS = torch.__version__ >= "2.16"
SOURCE = Path(job.__file__)


class JobChecks:
    """What holds on every backend. tests/gpu runs these on NCCL."""

    @pytest.fixture(scope="class")
    @classmethod
    def dumps(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp(cls.backend)
        settings = gpus.settings(tmp_path_factory.mktemp("gpus")) if cls.backend == "nccl" else {}
        launch(3, "-m", job.__name__, cls.backend, folder, TORCH_FR_BUFFER_SIZE=str(job.RING), **settings)
        return folder

    @pytest.mark.parametrize("form", ["pickle", "json"])
    def test_rows_are_the_calls_that_the_job_made(self, dumps, form):
        run = commtrace.load(dumps / "healthy" / form)
        messages = [("send", 0, 2, 8, 0), ("recv", 0, 0, 0, 8), ("send", 0, 2, 7, 0)] * (
            self.backend == "nccl" or GLOO_RECORDS_MESSAGES_AND_ENDS
        )
        calls = run.collectives.filter(rank=1)
        assert calls.select("op", "seq", "peer", "in_numel", "out_numel").rows() == [
            ("all_reduce", 0, None, 4, 4),
            ("broadcast", 1, None, 5, 5),
            ("reduce", 2, None, 6, 6),
            ("all_gather", 3, None, 4, 12),
            ("all_to_all", 4, None, 6, 6),
            ("gather", 5, None, 4, 12),
            ("scatter", 6, None, 12, 4),
            ("barrier", 7, None, 0, 0),
            *messages,
            ("all_reduce", 0, None, 9, 9),
        ]
        assert calls["in_bytes"].to_list() == (calls["in_numel"] * 4).to_list()
        assert set(run.collectives["status"]) == {"done"}
        assert run.groups.select("description", "ranks").rows() == [
            ("default_pg", [0, 1, 2]),
            ("pair", [1, 2]),
        ]
        members = run.collectives.group_by("match_id").len()["len"].value_counts()
        assert dict(members.rows()) == {3: 8, 2: 5 if messages else 1}
        line = SOURCE.read_text().splitlines().index("    dist.broadcast(tensor(5), 1)") + 1
        assert calls["source"][1] == (f"{SOURCE}:{line}" if form == "pickle" else None)

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("moment", ["healthy", "wrapped"])
    def test_a_healthy_job_is_not_accused(self, dumps, moment, form):
        assert verdict(dumps / moment / form) == []

    def test_a_wrapped_ring_keeps_its_calls_matched(self, dumps):
        tables = examined(dumps / "wrapped" / "pickle")[0]
        assert any("only the latest calls" in note for note in tables.notes)
        sums = tables.collectives.filter(op="all_reduce", group="0")
        assert sums.group_by("rank").agg(pl.min("seq"))["seq"].n_unique() > 1
        assert sums.group_by("match_id").agg(pl.n_unique("in_numel"))["in_numel"].max() == 1
        assert sums.filter(in_numel=job.ROUNDS - 1)["match_id"].unique_counts().to_list() == [3]

    @pytest.mark.parametrize("form", FORMS)
    def test_the_rank_that_never_came_is_named(self, dumps, form):
        problems = examined(dumps / "hung" / form)[1].problems
        assert {(problem.kind, *problem.ranks) for problem in problems} == {("never_arrived", 2)}
        assert form == "json" or f"{SOURCE}:" in problems[0].message

    def test_a_rank_that_left_no_dump_is_named(self, dumps, tmp_path):
        for rank in (0, 1):
            shutil.copy(dumps / "hung" / "pickle" / f"trace_{rank}", tmp_path)
        assert verdict(tmp_path) == [("missing", [2])]


class TestGloo(JobChecks):
    backend = "gloo"

    def test_a_call_that_timed_out_on_gloo_is_not_taken_for_done(self, dumps):
        assert verdict(dumps / "timed_out" / "pickle") == [("never_arrived", [2])]
        run = commtrace.load(dumps / "timed_out" / "pickle")
        assert any("no sends or receives" in note for note in run.notes) != GLOO_RECORDS_MESSAGES_AND_ENDS
        calls = run.collectives.filter(rank=1)
        assert calls["status"][-1] == ("pending" if GLOO_RECORDS_MESSAGES_AND_ENDS else "failed")


# NVIDIA planted these faults, and published the dumps with nvidia-resiliency-ext.
PLANTED = {"gpu_error_1st": ("stuck", {12, 14}), "lock_gil_2nd": ("never_arrived", {10, 15})}


@pytest.fixture(params=PLANTED)
def published(request):
    folder = ROOT.parent / "shared" / "traces" / "flight_recorder" / request.param
    if not folder.is_dir():
        pytest.skip("needs the published dumps")
    return folder, *PLANTED[request.param]


def blamed(path):
    return {(kind, rank) for kind, ranks in verdict(path) for rank in ranks}


def test_exactly_the_planted_ranks_are_named(published):
    folder, kind, ranks = published
    assert blamed(folder) == {(kind, rank) for rank in ranks}


@pytest.mark.parametrize("lost", [0, 6, 9, 13])
def test_losing_the_dump_of_a_waiting_rank_changes_no_blame(published, lost, tmp_path):
    folder, _, ranks = published
    shutil.copytree(folder, tmp_path / "dumps", ignore=lambda *_: [f"_dump_{lost}"])
    assert {rank for _, rank in blamed(tmp_path / "dumps")} == ranks
