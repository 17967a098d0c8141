"""The rules about DTensor. Each job takes `fixed`, which applies the advice."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import commtrace
from tests.findings.support import STEPS, as_json, bytes_of, calls_of, kinds, mesh, placed


def to(tensor, placement, **options):
    return tensor.redistribute(placements=[placement], **options)


def gathers_thrice(fixed):
    weight = placed(Shard(0))
    whole = weight.full_tensor() if fixed else None
    for _ in range(3):
        (weight.full_tensor() if whole is None else whole).sum()


def steps_adamw(fixed, foreach=False):
    weights = [torch.nn.Parameter(placed(Replicate())) for _ in range(2)]
    for weight in weights:
        weight.grad = to(placed(Partial()), Replicate()) if fixed else placed(Partial())
    torch.optim.AdamW(weights, foreach=foreach).step()


def gathers_and_shards(fixed):
    x = placed(Shard(0), requires_grad=True)
    if not fixed:
        x = to(x, Replicate())
        x = x.redistribute(placements=[Shard(0)])
    x.to_local().sum().backward()


def shards_there_and_back(fixed):
    x = placed(Shard(0))
    (x if fixed else to(to(x, Shard(1)), Shard(0))).to_local().sum()


def multiplies(fixed):
    x = placed(Shard(0))
    (x @ (placed(Replicate(), 8, 2) if fixed else placed(Shard(0), 4, 2))).to_local().sum()


def _keep_collectives(context, operator, *args, **kwargs):
    is_collective = operator.namespace == "_c10d_functional" and "all_" in operator.__name__
    return CheckpointPolicy.MUST_SAVE if is_collective else CheckpointPolicy.PREFER_RECOMPUTE


def checkpoints(fixed):
    policy = functools.partial(create_selective_checkpoint_contexts, _keep_collectives)
    options = {"context_fn": policy} if fixed else {}
    x = placed(Shard(0), requires_grad=True)
    checkpoint(lambda x: x.full_tensor().sin().sum(), x, use_reentrant=False, **options).backward()


def checkpoints_reentrant(fixed):
    x = placed(Shard(0), requires_grad=True)
    if fixed:
        checkpoint(lambda x: x.sin().sum(), x.full_tensor(), use_reentrant=True).backward()
    else:
        checkpoint(lambda x: x.full_tensor().sin().sum(), x, use_reentrant=True).backward()


def gathers_for_nothing(fixed):
    if not fixed:
        to(placed(Shard(0)), Replicate(), async_op=True)


@pytest.mark.parametrize(
    ("job", "kind", "calls", "saved", "words"),
    [
        (gathers_thrice, "repeated_redistribution", 9, 6, "float32[8, 8], is redistributed [S(0)] -> [R] 3"),
        (steps_adamw, "repeated_redistribution", 18, 12, "gradient 3 times a step"),
        (gathers_and_shards, "round_trip", 6, 6, "where it began"),
        (shards_there_and_back, "round_trip", 6, 6, "[S(0)] -> [S(1)], and at once to [S(0)]"),
        (multiplies, "implicit_redistribution", 3, 3, "argument 1 of aten.mm.default"),
        (checkpoints, "recomputed_communication", 3, 3, "repeats all_gather"),
        (checkpoints_reentrant, "recomputed_communication", 3, 3, "repeats all_gather"),
    ],
)
def test_the_advice_ends_the_finding_and_saves_what_it_predicts(job, kind, calls, saved, words, on_gloo):
    before, after = on_gloo(job, False), on_gloo(job, True)
    (finding,) = before["findings"]
    assert (finding["kind"], finding["calls"], finding["calls_saved"]) == (kind, calls, saved)
    assert words in finding["message"]
    assert finding["source"].startswith(__file__) and finding["time_saved_ns"] > 0
    assert after["findings"] == []
    assert calls_of(before) - calls_of(after) == finding["calls_saved"]
    assert bytes_of(before) - bytes_of(after) == finding["bytes_saved"]


def test_a_foreach_optimizer_gets_the_same_advice(on_fake):
    before, after = on_fake(steps_adamw, False, True), on_fake(steps_adamw, True, True)
    (finding,) = before["findings"]
    assert "p.grad.redistribute(placements=p.placements)" in finding["fix"]
    assert finding["calls_saved"] == calls_of(before) - calls_of(after) > 0
    assert "time_saved_ns" not in finding


def reduces_and_shards(fixed):
    x = placed(Partial(), 8)
    to(x if fixed else to(x, Replicate()), Shard(0)).to_local().sum()


def test_a_reduce_scatter_saves_the_bytes_that_a_rank_need_not_get(fake_world, traced, capsys):
    before, after = (traced(None, reduces_and_shards, fixed) for fixed in (False, True))
    (finding,) = as_json(capsys, "report", before)["findings"]
    assert (finding["kind"], finding["calls"], finding["calls_saved"]) == ("round_trip", STEPS, 0)
    assert "[P] -> [S(0)] directly" in finding["fix"]
    got_before, got_after = (commtrace.load(run).collectives["out_bytes"].sum() for run in (before, after))
    assert finding["bytes_saved"] == got_before - got_after
    assert as_json(capsys, "report", after)["findings"] == []


def test_an_operator_that_shards_a_gathered_tensor_is_named(on_fake):
    (finding,) = on_fake(lambda: to(placed(Shard(0)), Replicate()) * placed(Shard(0)))["findings"]
    assert finding["kind"] == "round_trip" and "argument 0 of aten.mul.Tensor" in finding["message"]


def test_a_forced_reduction_promises_no_saving(on_fake):
    (finding,) = on_fake(lambda: placed(Partial()).relu())["findings"]
    assert (finding["kind"], finding["calls_saved"], finding["bytes_saved"]) == (
        "implicit_redistribution",
        0,
        0,
    )


def test_a_result_that_is_never_used_can_go(on_gloo):
    (finding,) = on_gloo(gathers_for_nothing, False)["findings"]
    # The last step's result might still have been used, had the trace gone on.
    assert (finding["kind"], finding["calls_saved"]) == ("never_waited", STEPS - 1)
    assert on_gloo(gathers_for_nothing, True)["findings"] == []


def _step_sgd(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=1, foreach=True).step()


CHANGES = {
    "in place": lambda x: x.add_(1),
    "through the local tensor": lambda x: x.to_local().add_(1),
    "through data": lambda x: x.data.add_(1),
    "by a foreach operator": lambda x: torch._foreach_add_([x], 1),
    "by an optimizer": _step_sgd,
    "by a collective": lambda x: dist.all_reduce(x.to_local()),
    "in one element": lambda x: x.to_local()[1, 100:101].add_(1),
    "on the other rank alone": lambda x: x.to_local().data.add_(dist.get_rank()),
}


def gathers_around_a_change(name):
    x = placed(Shard(0), 64, 512)
    x.full_tensor()
    CHANGES[name](x)
    x.full_tensor()


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_changed_in_between_is_not_to_be_reused(change, on_gloo):
    assert on_gloo(gathers_around_a_change, change)["findings"] == []


def test_a_collective_counts_as_a_change_even_where_it_is_fake(on_fake):
    assert on_fake(gathers_around_a_change, "by a collective")["findings"] == []


def gathers_another_tensor_on_rank_1():
    x, y = placed(Shard(0)), placed(Shard(0))
    for tensor in (x, y if dist.get_rank() else x):
        tensor.full_tensor()


def test_a_repeat_must_be_one_on_every_member(on_gloo):
    assert on_gloo(gathers_another_tensor_on_rank_1)["findings"] == []


@functools.cache
def _grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "tp"))


def changes_in_a_parallel_group():
    x = placed(Shard(0), on=_grid()["tp"])
    for _ in range(2):
        x.full_tensor()
        x.to_local().data.add_(dist.get_rank() == 3)


def repeats_in_the_second_stage():
    first, second = (placed(Shard(0), on=_grid()["tp"]) for _ in range(2))
    for tensor in (first, first if dist.get_rank() >= 2 else second):
        tensor.full_tensor()


def test_a_change_in_a_parallel_group_rules_the_line_out(four_ranks, traced, capsys):
    assert as_json(capsys, "report", traced(four_ranks, changes_in_a_parallel_group))["findings"] == []


def test_what_only_other_ranks_do_is_found_and_follows_the_selection(four_ranks, traced, capsys):
    folder = traced(four_ranks, repeats_in_the_second_stage)

    def found(*options):
        findings = as_json(capsys, "report", folder, *options)["findings"]
        return [(row["rank"], row["calls"], row["calls_saved"]) for row in findings]

    assert found() == [(2, 6, 3)]
    assert found("--ranks=3", "--steps=1") == [(3, 2, 1)]
    assert found("--ranks=0-1") == []


def test_without_a_version_only_a_whole_digest_is_trusted(on_fake):
    @torch.inference_mode()
    def fills_a_cache(columns):
        cache = placed(Shard(0), 4, columns)
        for _ in range(2):
            cache.full_tensor()

    assert kinds(on_fake(fills_a_cache, 8)) == ["repeated_redistribution"]
    assert kinds(on_fake(fills_a_cache, 4096)) == []


def changes_the_whole(placement):
    to(to(placed(placement, 8), Replicate()).mul_(2), Shard(0))


def uses_the_whole():
    to(to(placed(Shard(0)), Replicate()).softmax(0), Shard(0))


def communicates_in_between():
    whole = to(placed(Shard(0)), Replicate())
    dist.all_reduce(whole.to_local().sum())
    to(whole, Shard(0))


def moves_little_implicitly():
    dist.all_reduce(torch.ones(10_000))
    placed(Shard(0)) @ placed(Shard(0), 1, 2)


def checkpoints_local_work():
    x = placed(Shard(0), requires_grad=True)
    checkpoint(torch.sin, x, use_reentrant=False).full_tensor().sum().backward()


@pytest.mark.parametrize(
    "job",
    [
        (changes_the_whole, Shard(0)),
        (changes_the_whole, Partial()),
        (uses_the_whole,),
        (communicates_in_between,),
        (moves_little_implicitly,),
        (checkpoints_local_work,),
    ],
    ids=lambda job: job[0].__name__,
)
def test_needed_communication_is_left_alone(job, on_fake):
    report = on_fake(*job)
    assert calls_of(report) >= STEPS and report["findings"] == []


def test_removing_a_call_comes_before_batching_it(on_fake):
    def reduces(times):
        for x in [DTensor.from_local(torch.randn(4), mesh(), [Partial()]) for _ in range(10)]:
            for _ in range(times):
                x.full_tensor()

    summary = [(row["kind"], row["calls"], row["calls_saved"]) for row in on_fake(reduces, 2)["findings"]]
    assert summary == [("repeated_redistribution", 60, 30)]
    summary = [(row["kind"], row["calls"], row["calls_saved"]) for row in on_fake(reduces, 1)["findings"]]
    assert summary == [("small_collectives", 30, 27)]
