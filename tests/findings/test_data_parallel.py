"""The rules about DDP and FSDP. Each job is traced with and without its fix."""

from contextlib import nullcontext
from dataclasses import replace

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import commtrace
from commtrace.tables.reader import read
from tests.findings.support import STEPS, as_json, bytes_of, calls_of, kinds, mesh
from tests.findings.test_tables import findings_of

MICROBATCHES = 4
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def trace(folder, job, *arguments):
    with commtrace.trace(folder):
        job(*arguments)


@pytest.fixture
def report(two_ranks, tmp_path_factory, capsys):
    """Of a job whose optimizer counts the steps."""

    def run(*job):
        run.folder = tmp_path_factory.mktemp("run")
        two_ranks.run(trace, run.folder, *job)
        return as_json(capsys, "report", run.folder)

    return run


def net(buffer=False):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    if buffer:
        model.register_buffer("mask", torch.ones(8))
    return model


def ddp(buffer=False, **options):
    return DistributedDataParallel(net(buffer), **options)


def ddp_with_extras():
    return ddp(True, find_unused_parameters=True)


def fsdp1():
    return FullyShardedDataParallel(net(), device_id=torch.device("cpu"))


def fsdp2(on=None):
    model, on = net(), on or mesh()
    for unit in (*model, model):
        fully_shard(unit, mesh=on)
    return model


def loss_of(model):
    return model(torch.ones(2, 8)).sum()


def accumulates(wrap, fixed, microbatches=MICROBATCHES):
    model = wrap()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        for left in reversed(range(microbatches)):
            if wrap is fsdp2:
                model.set_requires_gradient_sync(not (fixed and left))
            with model.no_sync() if fixed and left and wrap is not fsdp2 else nullcontext():
                loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (ddp, "model.no_sync()"),
        (ddp_with_extras, "model.no_sync()"),
        (fsdp1, "model.no_sync()"),
        (fsdp2, "set_requires_gradient_sync"),
    ],
)
def test_reducing_once_a_step_saves_what_was_promised(wrap, words, report):
    before, after = report(accumulates, wrap, False), report(accumulates, wrap, True)
    (finding,) = (row for row in before["findings"] if row["kind"] == "reduced_every_microbatch")
    assert "4 times a step" in finding["message"] and words in finding["fix"]
    assert not finding["certain"]
    assert finding["calls_saved"] == calls_of(before) - calls_of(after)
    assert finding["bytes_saved"] == bytes_of(before) - bytes_of(after)
    assert sorted(kinds(after)) == sorted(set(kinds(before)) - {finding["kind"]})


def updates_by_hand():
    model = ddp()
    for _ in range(STEPS):
        for _ in range(MICROBATCHES):
            loss_of(model).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
        commtrace.step()


def clips_each_microbatch():
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        for _ in range(MICROBATCHES):
            loss_of(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


@pytest.mark.parametrize("job", [updates_by_hand, clips_each_microbatch])
def test_gradients_may_be_needed_between_the_passes_of_a_step(job, report):
    (finding,) = report(job)["findings"]
    assert finding["message"].endswith("one update?") and not finding["certain"]


def trains_a_gan():
    generator, critic = ddp(), ddp()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (generator, critic)]
    for _ in range(STEPS):
        loss_of(critic).backward()
        optimizers[1].step()
        critic(generator(torch.ones(2, 8))).sum().backward()
        optimizers[0].step()


def trains_an_ensemble():
    models = [ddp() for _ in range(3)]
    optimizer = torch.optim.SGD(nn.ModuleList(models).parameters(), lr=0.01)
    for _ in range(STEPS):
        for model in models:
            loss_of(model).backward()
        optimizer.step()


def calls_a_model_twice():
    model = fsdp2()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        (loss_of(model) + loss_of(model)).backward()
        optimizer.step()


def counts_no_steps():
    model = ddp()
    for _ in range(12):
        loss_of(model).backward()


@pytest.mark.parametrize("job", [trains_a_gan, trains_an_ensemble, calls_a_model_twice, counts_no_steps])
def test_several_reductions_that_are_not_microbatches_are_left_alone(job, report):
    assert kinds(report(job)) == []


def puts_off_only_the_all_reduce():
    model = fsdp2(init_device_mesh("cpu", (2, 4), mesh_dim_names=("replicate", "shard")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        for left in reversed(range(MICROBATCHES)):
            model.set_requires_all_reduce(not left)
            loss_of(model).backward()
        optimizer.step()


def test_hybrid_sharding_may_keep_its_gradients_sharded(fake_world, tmp_path, capsys):
    trace(tmp_path, puts_off_only_the_all_reduce)
    report = as_json(capsys, "report", tmp_path)
    assert calls_of(report) > STEPS * MICROBATCHES and kinds(report) == []


def ddp_without_the_search():
    return ddp(True)


def ddp_without_the_broadcast():
    return ddp(True, find_unused_parameters=True, broadcast_buffers=False)


@pytest.mark.parametrize(
    ("fixed", "kind", "words", "detail"),
    [
        (
            ddp_without_the_search,
            "unused_parameter_search",
            "find_unused_parameters=False",
            "unused parameters",
        ),
        (ddp_without_the_broadcast, "buffer_broadcast", "broadcast_buffers=False", "buffers"),
    ],
)
def test_an_option_of_ddp_saves_its_calls(fixed, kind, words, detail, report):
    def count(run):
        return sum(row["calls"] for row in run["call_sites"] if row["cause_detail"] == detail)

    before, after = report(accumulates, ddp_with_extras, False, 1), report(accumulates, fixed, False, 1)
    (finding,) = (row for row in before["findings"] if row["kind"] == kind)
    assert (
        words in finding["fix"] and "DistributedDataParallel(" in finding["code"] and not finding["certain"]
    )
    assert finding["calls_saved"] == count(before) - count(after) == STEPS
    assert len(kinds(after)) == 1 and kind not in kinds(after)


def trains_and_reduces():
    dist.all_reduce(torch.ones(1))
    accumulates(ddp_with_extras, False)


def test_each_framework_is_advised_in_its_own_words(report):
    report(trains_and_reduces)
    tables = read(report.folder)

    def fixes(where, **columns):
        changed = (
            pl.when(where).then(pl.lit(text, pl.Categorical)).otherwise(name).alias(name)
            for name, text in columns.items()
        )
        rows = findings_of(replace(tables, collectives=tables.collectives.with_columns(changed)))
        return " ".join(row["fix"] for row in rows)

    own, wrapping = pl.col("cause") == "user", pl.col("cause_detail") == "start-up"
    through_accelerate = fixes(own, cause="accelerate", cause_detail="token count")
    for fix in (
        fixes(own, cause="transformers"),
        through_accelerate,
        fixes(wrapping, _code="trainer.train()"),
    ):
        assert "`ddp_find_unused_parameters=False`" in fix and "`sync_each_batch`" in fix
    for fix in (fixes(own, cause="lightning"), fixes(own, stack="/lib/lightning/pytorch/loops/loop.py:1")):
        assert "DDPStrategy(broadcast_buffers=False)" in fix and "accumulate_grad_batches" in fix
    for fix in (fixes(own, cause="accelerate"), fixes(wrapping, _code="net = accelerator.prepare(net)")):
        assert "DistributedDataParallelKwargs" in fix and "accelerator.accumulate(model)" in fix
    assert "fabric.no_backward_sync" in fixes(wrapping, _code="net = fabric.setup(net)")
    assert "`ddp_" not in fixes(own, stack="/lib/transformers/models/llama/modeling_llama.py:1")
