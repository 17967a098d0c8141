import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import commtrace
from tests.causes.support import WIDTH, Model, line, rows_of, tally


def wrapped(**options):
    # After the first step, each of the five parameters has a bucket to itself.
    return DistributedDataParallel(Model(), bucket_cap_mb=1e-4, **options)


def train(model, steps=1):
    for _ in range(steps):
        loss = model(torch.ones(4, WIDTH)).sum()
        loss.backward()  # the backward pass


def twice(state, bucket):
    def again(future):
        dist.all_reduce(future.value()[0], group=state)
        return future.value()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)


def with_hook(name):
    model = wrapped()
    if name == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name == "own":
        model.register_comm_hook(None, lambda state, bucket: default_hooks.allreduce_hook(state, bucket))
    train(model, 2)
    with commtrace.trace() as tracer:
        train(model)
    return rows_of(tracer.run)


@pytest.mark.parametrize("hook", [None, "fp16", "own"])
def test_buckets_are_numbered_with_or_without_a_communication_hook(two_ranks, hook):
    rows = two_ranks.run(with_hook, hook)[0]
    assert [(row["cause"], row["cause_detail"], row["bucket"], row["phase"]) for row in rows] == [
        ("ddp", f"bucket {index}", index, "backward") for index in range(5)
    ]
    assert not {None, line(train, "the backward pass")} & set(tally(rows, "source"))


def with_callbacks(name):
    # One bucket, since callbacks of several could reach the group in a different order on each rank.
    model = DistributedDataParallel(Model())
    if name == "own":
        model.register_comm_hook(None, twice)
    else:
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, 2)
    with commtrace.trace() as tracer:
        train(model)
    return rows_of(tracer.run)


@pytest.mark.parametrize("hook", ["own", "powerSGD"])
def test_a_hooks_future_callbacks_are_ddps_too(two_ranks, hook):
    rows = two_ranks.run(with_callbacks, hook)[0]
    assert tally(rows, "cause", "phase") == {("ddp", "backward"): 2 if hook == "own" else 3}


def through_its_life(options):
    model = Model()
    model.register_buffer("count", torch.zeros(1))
    with commtrace.trace() as tracer:
        train(DistributedDataParallel(model, **options), 3)
    return rows_of(tracer.run)


@pytest.mark.parametrize(
    ("options", "details"),
    [
        ({}, {"rebuild buckets"}),
        ({"static_graph": True}, {"rebuild buckets", "static graph"}),
        ({"find_unused_parameters": True}, {"unused parameters"}),
    ],
)
def test_everything_else_that_ddp_sends_is_named(two_ranks, options, details):
    rows = two_ranks.run(through_its_life, options)[0]
    assert set(tally(rows, "cause")) == {"ddp"}
    assert set(tally(rows, "cause_detail")) == {"start-up", "buffers", "bucket 0", *details}


def with_uneven_inputs():
    model = DistributedDataParallel(Model())
    with commtrace.trace() as tracer, model.join():
        train(model, 1 + 2 * dist.get_rank())
    return rows_of(tracer.run)


def test_a_joined_rank_shadows_the_others_as_ddp(two_ranks):
    early, late = two_ranks.run(with_uneven_inputs)
    assert tally(early, "cause") == tally(late, "cause") == {"ddp": len(late)}
    assert tally(late, "cause_detail")["bucket 0"] == 3
    assert tally(early, "cause_detail") == {"bucket 0": 1, "join": len(late) - 1}


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **(keywords or {}))


def with_own_gradient_hook():
    model = DistributedDataParallel(Model())

    def reduce(parameter, bucket=0):
        dist.broadcast(parameter.grad, 0)

    model.module.head.weight.register_post_accumulate_grad_hook(reduce)
    with commtrace.trace() as tracer, Watcher():
        train(model)
    return rows_of(tracer.run)


def test_the_users_gradient_hook_is_not_ddp_and_a_dispatch_mode_is_not_the_user(two_ranks):
    rows = two_ranks.run(with_own_gradient_hook)[0]
    assert tally(rows, "op", "cause") == {("broadcast", "user"): 1, ("all_reduce", "ddp"): 1}


def with_zero():
    model = Model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    train(model)
    with commtrace.trace() as tracer:
        optimizer.step(lambda: dist.barrier())
        optimizer.consolidate_state_dict()
    return rows_of(tracer.run)


def test_zero_is_named_but_its_closure_is_the_users(two_ranks):
    rows = two_ranks.run(with_zero)[0]
    assert tally(rows, "cause", "cause_detail", phase="optimizer") == {
        ("zero", "parameters"): 5,
        ("user", None): 1,
    }
    assert set(tally(rows, "cause", "cause_detail", phase="other")) == {("zero", "state dict")}


def with_sync_batch_norm():
    """The module and its kernels refuse CPU tensors, so this gives the kernels CPU forms."""
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("batch_norm_stats", lambda x, eps: (x.mean(0), x.std(0)), "CPU")
    kernels.impl("batch_norm_gather_stats_with_counts", lambda x, mean, std, *_: (mean[0], std[0]), "CPU")
    kernels.impl("batch_norm_elemt", lambda x, *_: x.clone(), "CPU")
    kernels.impl("batch_norm_backward_reduce", lambda grad, *_: tuple(grad.sum(0) for _ in range(4)), "CPU")
    kernels.impl("batch_norm_backward_elemt", lambda grad, *_: grad.clone(), "CPU")
    x = torch.randn(4, WIDTH, requires_grad=True)
    with commtrace.trace() as tracer:
        normalize = nn.modules._functions.SyncBatchNorm.apply
        normalize(x, None, None, None, None, 1e-5, 0.1, dist.group.WORLD, 2).sum().backward()
    kernels._destroy()
    return rows_of(tracer.run)


def test_sync_batch_norm_is_named(two_ranks):
    assert tally(two_ranks.run(with_sync_batch_norm)[0], "cause", "cause_detail") == {
        ("sync_batch_norm", "statistics"): 1,
        ("sync_batch_norm", "gradients"): 1,
    }


def direct_calls():
    with commtrace.trace() as tracer, pytest.MonkeyPatch.context() as patch:
        dist.all_gather_object([None, None], "text")
        total = differentiable.all_reduce(torch.ones(2, requires_grad=True))  # differentiable
        functional.all_reduce(total, "sum", dist.group.WORLD).sum().backward()  # functional
        patch.setenv("TORCH_DIST_INIT_BARRIER", "1")
        dist.new_group()
    return rows_of(tracer.run)


def test_direct_calls_are_the_users(two_ranks):
    rows = two_ranks.run(direct_calls)[0]
    assert tally(rows, "cause", "cause_detail", op="all_gather") == {("user", "all_gather_object"): 2}
    assert tally(rows, "cause", "phase", "source", op="all_reduce") == {
        ("user", phase, line(direct_calls, call)): 1
        for phase in ("other", "backward")
        for call in ("differentiable", "functional")
    }
    assert set(tally(rows, "cause", op="barrier")) <= {"setup"}
