"""The split of a step and its critical path, on jobs whose answers can be worked out by hand."""

import polars as pl
import pytest

from commtrace.analysis.graph.critical_path import critical_path
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.step_time import PARTS
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, select
from commtrace.report.sections import ReportedRun, step_time
from commtrace.report.sections import critical_path as critical_path_section
from tests.support import generated_runs
from tests.support.generated_runs import MS
from tests.support.simulated_jobs import Fault, Job


def reported(job, **selection):
    whole = join_ranks(job.tables())
    return ReportedRun(select(whole, **{key: Numbers.parse(text) for key, text in selection.items()}), whole)


def step_of(job, **selection):
    return step_time.summarise(reported(job, **selection))["step_time"]


def the_manuals_example(pause=0):
    job = generated_runs.Job(2, jitter=0)
    for step in range(9):
        job.compute(100 * MS + pause * (step in (0, 4)))
        job.compute(20 * MS, [1])
        job.collective(transfer=30 * MS, mesh_dim="dp", source="train.py:7")
        job.step()
    return job


@pytest.mark.parametrize("pause", [0, 5000 * MS])
def test_a_typical_step_ignores_warm_up_and_a_rare_pause(pause):
    step = step_of(the_manuals_example(pause))
    assert [step[key] for key in ("total_ns", *PARTS)] == [150 * MS, 110 * MS, 30 * MS, 10 * MS]
    held = {"compute_ns": None, "exposed_transfer_ns": 30 * MS, "waiting_ns": 10 * MS}
    assert step["by_mesh_dim"] == [{"mesh_dim": "dp", **held}]
    assert step["by_source"] == [{"source": "train.py:7", **held}]


def test_a_selection_narrows_the_means_and_still_sees_the_peers():
    step = step_of(the_manuals_example(5000 * MS), ranks="0", steps="4")
    assert [step[key] for key in PARTS] == [5100 * MS, 30 * MS, 20 * MS]
    path = critical_path_section.summarise(reported(the_manuals_example(), ranks="0"))["critical_path"]
    assert (path["compute_ns"], path["call_sites"][0]["time_ns"]) == (120 * MS, 30 * MS)


def test_the_path_runs_through_the_late_rank():
    graph = build_graph(join_ranks(the_manuals_example().tables()))
    path = critical_path(graph, graph.steady_steps)
    assert (path["start_ns"][1:] == path["end_ns"][:-1]).all()
    work = path.filter(pl.col("call").is_null())
    assert work.select("rank", pl.col("end_ns") - pl.col("start_ns")).rows() == [(1, 120 * MS)] * 8


@pytest.mark.parametrize("style", ["ddp", "fsdp", "plain"])
def test_every_split_adds_up_to_the_simulated_step(style):
    job = Job(replicas=2, tensor=2, stages=2, microbatches=2, style=style, steps=4, noise=0)
    step = step_of(job)
    assert step["total_ns"] == pytest.approx(sorted(job.step_ns()[1:])[1], abs=5)
    for key in ("by_phase", "by_module", "by_mesh_dim", "by_source"):
        for part in PARTS[key in ("by_mesh_dim", "by_source") :]:
            assert sum(row[part] for row in step[key]) == pytest.approx(step[part], abs=10)
    phases = {row["phase"]: row["compute_ns"] for row in step["by_phase"]}
    assert phases["backward"] == pytest.approx(2 * phases["forward"], rel=0.001)
    assert phases["optimizer"] == pytest.approx(0.04 * job.work_ns, rel=0.001)
    path = critical_path_section.summarise(reported(job))["critical_path"]
    assert path["compute_ns"] + path["transfer_ns"] == pytest.approx(step["total_ns"], rel=0.01)


@pytest.mark.parametrize("detailed", [True, False])
def test_waiting_behind_ddps_buckets_is_the_late_ranks_delay(detailed):
    late = Fault.on("slow_rank", 0.3, [1], range(12), at_once=True)
    step = step_of(Job(transfer=1.2, noise=0, faults=(late,), detailed=detailed))
    assert step["waiting_ns"] == pytest.approx(0.3 * 200 * MS * 3 / 4, rel=0.05)


def test_a_stages_bubble_is_what_the_schedule_implies():
    job = Job(replicas=1, stages=4, microbatches=8, transfer=0, noise=0, steps=4)
    stages = step_of(job)["by_stage"]
    assert [(row["stage"], row["ranks"]) for row in stages] == [(n, [n]) for n in range(4)]
    for row in stages:
        assert row["bubble_ns"] == pytest.approx(0.95 * job.work_ns * 3 / 8, rel=0.08)


def test_hidden_calls_are_not_on_the_path_however_long_they_take():
    job = generated_runs.Job(2, jitter=0)
    for _ in range(3):
        job.collective(transfer=2 * MS, source="exposed.py:1")
        job.overlapped(1, spacing=0, transfer=50 * MS, source="hidden.py:1")
        for rank, rows in enumerate(job.rows):
            job.now[rank] += 10 * MS
            rows[-1].update(wait_ns=rows[-1]["done_ns"] + 10 * MS, blocked_ns=0)
        job.step()
    sites = [(row["source"], row["critical_path_ns"]) for row in reported(job).call_sites]
    assert sites == [("exposed.py:1", 2 * MS), ("hidden.py:1", 0)]


def test_a_background_threads_calls_do_not_hold_the_rank():
    job = generated_runs.Job(2, jitter=0)
    for _ in range(3):
        for _ in range(2):
            job.collective(transfer=MS, thread=1, phase="backward")
        job.collective(transfer=50 * MS, thread=999_999, phase="other")
        job.step()
    assert [step_of(job)[key] for key in PARTS] == [50 * MS, 2 * MS, 0]
