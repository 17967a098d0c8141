"""The slowdown and the ranks at fault, against a simulation of the same job without its fault."""

import json
import os
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

from benchmarks import production_traces
from tests.accuracy.production_jobs import Job

PUBLISHED = os.environ.get("BYTEDANCE_TRACES")


def printed(folder, capsys):
    production_traces.main([str(folder)])
    return {line.pop("name"): line for line in map(json.loads, capsys.readouterr().out.splitlines())}


# A long stage's work is spread over the stages: 1.2 is the mean of 1, 1 and 1.6.
@pytest.mark.parametrize(
    ("job", "mended", "ranks", "kinds"),
    [
        (Job(replicas=4, tp=2, slowness={10: 2}), {}, [10], ["slow_rank"]),
        (Job(replicas=3, chunks=2, slowness={1: 1.5}), {}, [1], ["slow_rank"]),
        (Job(replicas=4, stages=1, slowness={3: 1.3}), {}, [3], ["slow_rank"]),
        (
            Job(stages=3, slowness={4: 1.6, 5: 1.6}),
            dict.fromkeys(range(6), 1.2),
            [4, 5],
            ["pipeline_imbalance"],
        ),
        (Job(replicas=8, unevenness=0.6), {}, [], ["uneven_work"]),
        (Job(replicas=3, chunks=2), {}, [], []),
    ],
)
def test_a_simulated_job(job, mended, ranks, kinds, tmp_path, capsys):
    recorded = job.write(tmp_path / "trace-job.parquet")
    ideal = replace(job, slowness=mended, unevenness=0).write(tmp_path / "ideal.parquet")
    slowdown = pytest.approx(recorded / ideal, rel=0.05)
    assert printed(tmp_path, capsys) == {"job": {"slowdown": slowdown, "ranks": ranks, "kinds": kinds}}


def test_ranks_that_stand_idle_in_an_untraced_call_are_not_at_fault(tmp_path, capsys):
    job, path = Job(replicas=4, stages=2, slowness={0: 2}), tmp_path / "trace-job.parquet"
    recorded, ideal = job.write(path), replace(job, slowness={}).write(tmp_path / "ideal.parquet")
    # The first stage's other replicas now wait for rank 0 in no operation, before their reduce-scatter.
    is_moved = (pl.col("optype") == "grads-reduce-scatter") & (pl.col("stage") == 0)
    start = pl.when(is_moved).then(pl.max("start_ts").over("step", "optype", "stage")).otherwise("start_ts")
    duration = pl.col("start_ts") + pl.col("duration") - start
    pl.read_parquet(path).with_columns(start_ts=start, duration=duration).write_parquet(path)
    found = printed(tmp_path, capsys)["job"]
    assert (found["slowdown"], found["ranks"]) == (pytest.approx(recorded / ideal, rel=0.05), [0])


@pytest.mark.skipif(not PUBLISHED, reason="BYTEDANCE_TRACES names no folder")
def test_the_published_jobs(capsys):
    found = printed(Path(PUBLISHED), capsys)
    for name, slowdown, ranks, kind in [
        ("AR", 1.973, [0], "slow_rank"),
        ("ST", 1.179, [6, 7], "pipeline_imbalance"),
    ]:
        assert found[name]["slowdown"] == pytest.approx(slowdown, rel=0.05)
        assert (found[name]["ranks"], found[name]["kinds"][0]) == (ranks, kind)


def test_a_folder_without_traces_is_named(tmp_path):
    with pytest.raises(SystemExit, match="holds no trace-NAME"):
        production_traces.main([str(tmp_path)])
