"""Objects, barriers and metrics in every step."""

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.findings.support import STEPS, as_json, calls_of, kinds
from tests.findings.test_data_parallel import trace
from tests.findings.test_tables import findings_of
from tests.support.generated_runs import Job


def shares_a_plan(fixed):
    if fixed:
        dist.broadcast(torch.tensor([8, 0]), 0)
    else:
        dist.broadcast_object_list([{"sequences": 8}], 0)


def gathers_losses(fixed):
    if fixed:
        dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
    else:
        dist.all_gather_object([None, None], 1.0)


def waits_for_all(fixed):
    dist.all_reduce(torch.ones(4))
    if not fixed:
        dist.barrier()


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (shares_a_plan, "object_collective_in_loop"),
        (gathers_losses, "object_collective_in_loop"),
        (waits_for_all, "barrier_in_loop"),
    ],
)
def test_the_fix_saves_what_was_promised(job, kind, on_gloo):
    before, after = on_gloo(job, False), on_gloo(job, True)
    (finding,) = before["findings"]
    assert (finding["kind"], finding["certain"]) == (kind, False)
    assert finding["calls_saved"] == calls_of(before) - calls_of(after) == STEPS
    assert after["findings"] == []


def serves(tokens):
    for _ in range(12):
        dist.barrier()
    for _ in range(tokens):
        shares_a_plan(False)
        dist.all_reduce(torch.ones(4))


def checkpoints_now_and_then():
    for step in range(8):
        dist.all_reduce(torch.ones(4))
        if step % 2:
            shares_a_plan(False)
            dist.barrier()
        commtrace.step()


@pytest.mark.parametrize(
    ("job", "expected"),
    [((serves, 20), ["object_collective_in_loop"]), ((serves, 3), []), ((checkpoints_now_and_then,), [])],
)
def test_only_the_main_loop_counts_with_or_without_steps(job, expected, two_ranks, tmp_path, capsys):
    two_ranks.run(trace, tmp_path, *job)
    assert kinds(as_json(capsys, "report", tmp_path)) == expected


def in_each_step(*calls, every=1):
    job = Job(2)
    for step in range(6):
        job.collective(cause="ddp", cause_detail="bucket 0", bucket=0, phase="backward", source="model.py:1")
        for columns in calls * (step % every == 0):
            job.collective(**{"numel": 1, "stack": "train.py:1", **columns})
        job.step()
    return findings_of(job.tables())


@pytest.mark.parametrize(
    ("barrier", "value"),
    [
        ({"cause": "lightning", "cause_detail": "metric sync"},) * 2,
        (
            {"cause": "lightning", "cause_detail": "barrier"},
            {"cause": "lightning", "cause_detail": "metric sync"},
        ),
        ({"_function": "_sync_ddp"},) * 2,
    ],
)
def test_lightnings_metrics_are_reduced_together_if_they_are_many_and_frequent(barrier, value):
    metric = {"op": "barrier", **barrier}, value
    (finding,) = in_each_step(*metric * 10)
    assert (finding["kind"], finding["calls"], finding["calls_saved"]) == ("metrics_one_by_one", 120, 108)
    assert "`self.log`" in finding["fix"] and finding["certain"]
    assert in_each_step(*metric) == in_each_step(*metric * 10, every=3) == []
    microbatch = {"op": "broadcast", "root": 0, "cause": "lightning"}, *metric
    assert in_each_step(*microbatch * 4) == []


def test_metrics_with_different_reductions_are_not_stacked():
    def logged(*reductions):
        sync = {"cause": "lightning", "cause_detail": "metric sync"}
        pairs = [({"op": "barrier", **sync}, {"reduce_op": each, **sync}) for each in reductions]
        return [row["calls_saved"] for row in in_each_step(*(call for pair in pairs for call in pair))]

    assert logged("max", "sum", "min") == []
    assert logged("max", "sum", "max", "sum", "max", "sum") == [6 * 2 * 4]


def test_an_evaluation_may_gather_each_batch():
    gather = {"op": "all_gather", "cause": "accelerate", "cause_detail": "metric sync"}
    gathers = [gather | {"_code": "accelerator.gather_for_metrics(results)"}] * 10
    assert in_each_step(*gathers, every=3) == []
    assert [row["kind"] for row in in_each_step(*gathers)] == ["small_collectives"]


def test_a_frameworks_call_is_the_users_if_their_line_asks_for_it():
    def found(code):
        gather = {"op": "all_gather", "cause": "accelerate", "_code": code}
        return sorted(row["kind"] for row in in_each_step(*[gather] * 10, gather | {"op": "barrier"}))

    assert found("accelerator.gather(loss)") == ["small_collectives"]
    assert found("accelerator.gather(loss); accelerator.wait_for_everyone()") == [
        "barrier_in_loop",
        "small_collectives",
    ]
    assert found("trainer.train()") == []


def updates_a_metric(synchronised):
    import torchmetrics

    torchmetrics.SumMetric(dist_sync_on_step=synchronised)(torch.ones(1))


def test_torchmetrics_need_not_synchronise_in_every_step(on_gloo):
    pytest.importorskip("torchmetrics")
    before, after = on_gloo(updates_a_metric, True), on_gloo(updates_a_metric, False)
    (finding,) = before["findings"]
    assert "dist_sync_on_step" in finding["fix"]
    assert finding["calls_saved"] == calls_of(before) - calls_of(after) > 0
