"""The simulator is an oracle for other tests, so its times are checked against sums worked out on paper."""

from dataclasses import replace

import pytest

from commtrace.analysis.join.ranks import join_ranks
from tests.support.simulated_jobs import BUCKET, Fault, Job

QUIET = Job(noise=0, steps=4, style="plain")


def step_in_work(job):
    return job.step_ns()[-1] / job.work_ns


def test_blocking_transfers_add_to_the_work():
    assert step_in_work(QUIET) == pytest.approx(1.3, abs=0.01)
    assert step_in_work(replace(QUIET, bandwidth=2)) == pytest.approx(1.15, abs=0.01)
    assert step_in_work(replace(QUIET, without=BUCKET)) == pytest.approx(1, abs=0.01)


def test_only_the_last_bucket_of_ddp_is_exposed():
    assert step_in_work(replace(QUIET, style="ddp")) == pytest.approx(1.1, abs=0.01)


def test_pipeline_has_its_bubble():
    job = replace(QUIET, replicas=1, stages=4, microbatches=8, transfer=0)
    assert step_in_work(job) == pytest.approx(0.95 * (8 + 3) / 8 + 0.05, abs=0.02)


def test_fault_costs_what_it_adds():
    job = replace(QUIET, faults=(Fault.on("slow_rank", 0.5, [1], [2], at_once=True),))
    assert job.lost_ns() == pytest.approx(0.5 * job.work_ns, rel=0.03)


def test_every_call_of_a_mixed_layout_is_matched():
    job = Job(replicas=2, tensor=2, stages=2, microbatches=2, style="fsdp", steps=2)
    calls = join_ranks(job.tables()).collectives
    assert set(calls["mesh_dim"]) == {"dp", "tp", "pp", None}
    assert calls["transfer_ns"].null_count() == 0
