"""The rules about direct calls. Each job takes `fixed`, which applies the advice."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import commtrace
from tests.findings.support import STEPS, as_json, bytes_of, calls_of, cli, kinds


def reduces_metrics(fixed):
    metrics = [torch.ones(4) for _ in range(12)]
    for tensor in [torch.cat(metrics)] if fixed else metrics:
        dist.all_reduce(tensor)


def test_small_calls_can_be_one(on_gloo):
    before, after = on_gloo(reduces_metrics, False), on_gloo(reduces_metrics, True)
    (finding,) = before["findings"]
    assert (finding["kind"], finding["calls"]) == ("small_collectives", 36)
    assert finding["code"] == "dist.all_reduce(tensor)"
    assert finding["calls_saved"] == calls_of(before) - calls_of(after) == 33
    assert finding["bytes_saved"] == bytes_of(before) - bytes_of(after) == 0
    assert after["findings"] == []


def test_gradients_reduced_one_by_one_in_hooks_can_be_batched(on_fake):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(5)))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
    (finding,) = on_fake(lambda: model(torch.ones(2)).sum().backward())["findings"]
    assert (finding["kind"], finding["calls"], finding["calls_saved"]) == ("small_collectives", 30, 27)


class Reduces(torch.nn.Module):
    def forward(self, x):
        dist.all_reduce(x)
        return x


def reduces_in_each_layer():
    torch.nn.Sequential(*(Reduces() for _ in range(12)))(torch.ones(4))


def reduces_large_tensors():
    for _ in range(12):
        dist.all_reduce(torch.ones(20_000))


def works_between_calls():
    for _ in range(8):
        dist.all_reduce(torch.ones(4))
        time.sleep(0.006)


@pytest.mark.parametrize("job", [reduces_in_each_layer, reduces_large_tensors, works_between_calls])
def test_calls_that_cannot_usefully_be_batched_are_left_alone(job, on_fake):
    report = on_fake(job)
    assert calls_of(report) >= 8 * STEPS and report["findings"] == []


def test_traffic_before_and_after_the_steps_is_left_alone(fake_world, tmp_path, capsys):
    with commtrace.trace(tmp_path):
        for _ in range(20):
            dist.broadcast(torch.ones(4), 0, async_op=True).wait()
        for _ in range(STEPS):
            commtrace.step()
        reduces_metrics(False)
    assert "Findings  none" in cli(capsys, "report", tmp_path)[1]


def waits(fixed):
    for _ in range(4):
        work = dist.all_reduce(torch.ones(4), async_op=True)
        if fixed:
            time.sleep(0.003)
        work.wait()


def test_a_wait_at_once_goes_away_with_work_before_it(on_gloo):
    (finding,) = on_gloo(waits, False)["findings"]
    assert (finding["kind"], finding["calls"], finding["calls_saved"]) == ("waited_at_once", 12, 0)
    assert finding["time_saved_ns"] > 0
    assert on_gloo(waits, True)["findings"] == []


def test_a_wait_on_the_same_line_shows_without_times(on_fake):
    report = on_fake(lambda: dist.broadcast(torch.ones(4), 0, async_op=True).wait())
    assert kinds(report) == ["waited_at_once"]


def drops_the_handle(fixed):
    work = dist.all_reduce(torch.ones(4), async_op=True)
    time.sleep(0.003)
    if fixed:
        work.wait()
    dist.all_reduce(torch.ones(1))


def test_a_dropped_handle_goes_away_with_a_wait(on_gloo):
    (finding,) = on_gloo(drops_the_handle, False)["findings"]
    assert (finding["kind"], finding["calls"], finding["calls_saved"]) == ("never_waited", STEPS, 0)
    assert on_gloo(drops_the_handle, True)["findings"] == []


def sends_plainly():
    dist.send(torch.ones(4), 1) if dist.get_rank() == 0 else dist.recv(torch.ones(4), 0)


def exchanges():
    peer = 1 - dist.get_rank()
    sent = dist.isend(torch.ones(4), peer)
    dist.irecv(torch.ones(4), peer).wait()
    sent.wait()


def waits_on_all():
    for work in [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(3)]:
        work.wait()


def waits_on_a_future():
    future = dist.all_reduce(torch.ones(4), async_op=True).get_future()
    time.sleep(0.003)
    future.wait()


def uses_a_functional_collective():
    funcol.all_reduce(torch.ones(4), "sum", dist.group.WORLD).sum()


@pytest.mark.parametrize(
    "job", [sends_plainly, exchanges, waits_on_all, waits_on_a_future, uses_a_functional_collective]
)
def test_proper_waits_are_left_alone(job, on_gloo):
    report = on_gloo(job)
    assert calls_of(report) >= STEPS and report["findings"] == []


def routes(sent):
    """`sent[i][j]` elements go from rank i to rank j."""
    rank = dist.get_rank()
    got = [row[rank] for row in sent]
    dist.all_to_all_single(torch.empty(sum(got)), torch.ones(sum(sent[rank])), got, sent[rank])


def test_even_splits_spare_the_busiest_rank_what_was_predicted(four_ranks, traced, capsys):
    before, after = (traced(four_ranks, routes, [row] * 4) for row in ([10, 10, 370, 10], [100] * 4))
    (finding,) = as_json(capsys, "report", before)["findings"]
    assert (finding["kind"], finding["calls"]) == ("imbalanced_all_to_all", STEPS)
    assert "rank 2 sends or receives 5,920 bytes" in finding["message"]
    got = [commtrace.load(run).collectives.filter(rank=2)["out_bytes"].sum() for run in (before, after)]
    assert finding["bytes_saved"] == got[0] - got[1]
    assert as_json(capsys, "report", after)["findings"] == []


def test_an_imbalance_shows_between_two_ranks(on_gloo):
    assert kinds(on_gloo(routes, [[10, 90]] * 2)) == ["imbalanced_all_to_all"]
    assert kinds(on_gloo(routes, [[40, 60]] * 2)) == []


def test_splits_that_are_uneven_on_each_rank_but_load_all_alike_are_left_alone(four_ranks, traced, capsys):
    ring = [[400 * (to == (rank + 1) % 4) for to in range(4)] for rank in range(4)]
    assert as_json(capsys, "report", traced(four_ranks, routes, ring))["findings"] == []
