"""Jobs in which the obvious fix would change the result. It must be a question, or no finding at all."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import Replicate, Shard

from tests.findings.support import STEPS, as_json, calls_of, cli, kinds, placed
from tests.findings.test_redistribution_rules import gathers_thrice, steps_adamw, to


def reads_the_whole():
    whole = to(placed(Shard(0)), Replicate())
    norm = whole.to_local().norm()
    return to(whole, Shard(0)).to_local() / norm


def changes_one_row():
    table = placed(Shard(0), 2048, 16)
    before = table.full_tensor()
    table.to_local().data[100] += 1
    return table.full_tensor() - before


def changes_between_turns():
    x = placed(Shard(0))
    for turn in range(4):
        x.full_tensor()
        if turn == 1:
            x.add_(1)


def normalises_again_and_again():
    x = torch.ones(4)
    for _ in range(10):
        square = (x * x).sum()
        dist.all_reduce(square)
        x = x / square.sqrt() + 0.1


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (reads_the_whole, "round_trip"),
        (changes_one_row, "repeated_redistribution"),
        (changes_between_turns, "repeated_redistribution"),
        (normalises_again_and_again, "small_collectives"),
    ],
)
def test_what_the_trace_cannot_show_is_asked(job, kind, on_gloo):
    (finding,) = on_gloo(job)["findings"]
    assert (finding["kind"], finding["certain"]) == (kind, False)
    assert finding["message"].endswith("?") and finding["fix"].startswith("Check that ")


def reduces_all_at_once():
    for work in [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(10)]:
        work.wait()


@pytest.mark.parametrize("job", [(gathers_thrice, False), (steps_adamw, False), (reduces_all_at_once,)])
def test_what_the_trace_shows_is_stated(job, on_gloo):
    (finding,) = on_gloo(*job)["findings"]
    assert finding["certain"] and "?" not in finding["message"] and "Check" not in finding["fix"]


def makes_both_kinds():
    for _ in range(10):
        normalises_again_and_again()
    gathers_thrice(False)


def test_a_question_comes_last_however_much_it_would_save(on_gloo):
    assert [row["certain"] for row in on_gloo(makes_both_kinds)["findings"]] == [True, False]


def rank_1_reads_the_result():
    logged = to(placed(Shard(0)), Replicate(), async_op=True)
    if dist.get_rank() == 1:
        logged.to_local().sum().item()


def rank_1_changes_the_whole():
    whole = to(placed(Shard(0)), Replicate())
    if dist.get_rank() == 1:
        whole.to_local().mul_(2)
    to(whole, Shard(0))


def rank_1_keeps_the_whole():
    whole = to(placed(Shard(0)), Replicate())
    return whole if dist.get_rank() == 1 else to(whole, Shard(0))


def changes_in_one_step(steps):
    x = placed(Shard(0))
    x.full_tensor()
    if next(steps) == 1:
        x.add_(1)
    x.full_tensor()


def reduce(op=dist.ReduceOp.SUM):
    dist.all_reduce(torch.ones(1), op)


def logs_another_metric_on_rank_1():
    for _ in range(10):
        reduce()
    if dist.get_rank() == 0:
        reduce()
    else:
        reduce()


def takes_the_maximum_on_rank_1():
    for _ in range(10):
        reduce(dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)


def logs_at_another_pace_on_rank_1(steps):
    for _ in range(10 + dist.get_rank() * (next(steps) - 1)):
        reduce()


@pytest.mark.parametrize(
    "job",
    [
        (rank_1_reads_the_result,),
        (rank_1_changes_the_whole,),
        (rank_1_keeps_the_whole,),
        (changes_in_one_step, iter(range(STEPS))),
        (logs_another_metric_on_rank_1,),
        (takes_the_maximum_on_rank_1,),
        (logs_at_another_pace_on_rank_1, iter(range(STEPS))),
    ],
    ids=lambda job: job[0].__name__,
)
def test_what_any_rank_or_step_refutes_is_dropped(job, two_ranks, traced, capsys):
    folder = traced(two_ranks, *job)
    assert kinds(as_json(capsys, "report", folder)) == []
    assert "Findings  none" in cli(capsys, "report", folder, "--ranks=0", "--steps=2")[1]


def loss_of(x):
    x = x - funcol.all_reduce(x.amax(-1, keepdim=True), "max", dist.group.WORLD)
    x = x - funcol.all_reduce(x.exp().sum(-1, keepdim=True), "sum", dist.group.WORLD).log()
    return funcol.all_reduce(x[:, :1].contiguous(), "sum", dist.group.WORLD).sum()


def computes_a_loss(chunks):
    return sum(map(loss_of, torch.randn(128, 32).chunk(chunks)))


def test_sums_that_feed_each_other_are_batched_across_chunks_only(on_fake):
    before, after = on_fake(computes_a_loss, 8), on_fake(computes_a_loss, 1)
    (finding,) = before["findings"]
    assert finding["calls_saved"] == calls_of(before) - calls_of(after) == 21 * STEPS
    assert "Keep the lines apart" in finding["fix"] and not finding["certain"]
