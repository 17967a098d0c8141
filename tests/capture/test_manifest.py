"""A piece that torch has lost turns off its own feature, with a note, and the job is traced all the same."""

import importlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dispatch import OpDispatcher

import commtrace
from commtrace.capture.compat import manifest, patches
from commtrace.capture.compat.pieces import Attribute, Code
from commtrace.capture.native import extension
from tests.capture.removal import remove, rename_variable
from tests.support.frameworks import alone, needs
from tests.support.ranks import command

FRAMEWORKS = [
    feature for feature in manifest.FEATURES if feature.plumbing and feature is not manifest.SpmdTypes
]
FEATURES = [feature for feature in manifest.FEATURES if feature not in FRAMEWORKS]
PIECES = [piece for feature in FEATURES for piece in feature.pieces()]
COLUMNS = ("op", "in_bytes", "step", "phase", "module", "source", "mesh_dim", "cause", "cause_detail", "kind")


@pytest.fixture(scope="module", autouse=True)
def everything_imported():
    for piece in PIECES:
        importlib.import_module(piece.module)


def lost_features(run):
    return {feature for feature in manifest.FEATURES if any(feature.loss in note for note in run.notes)}


def test_this_torch_has_every_piece(fake_world):
    with commtrace.trace() as tracer:
        dist.barrier()
    assert tracer.run.notes == ()


@pytest.mark.parametrize(
    ("piece", "variable"),
    [(piece, variable) for piece in PIECES for variable in (None, *getattr(piece, "variables", ()))],
    ids=str,
)
def test_each_piece_is_missed(fake_world, piece, variable):
    check_that_it_is_missed(piece, variable)


def check_each_piece_of(feature):
    for piece in feature.pieces():
        importlib.import_module(piece.module)
    test_this_torch_has_every_piece(None)
    for piece in feature.pieces():
        check_that_it_is_missed(piece)


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param(each, marks=needs(each.plumbing[0].partition(".")[0]), id=each.__name__)
        for each in FRAMEWORKS
    ],
)
def test_each_piece_of_a_framework_is_missed(feature):
    alone(check_each_piece_of, 1, feature)


def check_that_it_is_missed(piece, variable=None):
    monkeypatch = pytest.MonkeyPatch()
    remove(monkeypatch, piece, variable)
    with commtrace.trace() as tracer:
        # torch itself would not run with a name only half changed.
        monkeypatch.undo()
        dist.barrier()
    run = tracer.run
    (note,) = (note for note in run.notes if piece.feature.loss in note)
    assert (variable or piece.name or piece.module) in note
    assert run.collectives["op"].to_list() == ["barrier"]
    for feature in lost_features(run):
        assert any(shares_code(piece, other) for other in feature.pieces()), feature


def shares_code(piece, other):
    if isinstance(piece, Code) and not piece.name:
        return other.module.startswith(piece.module)
    return other.module == piece.module or other.name == piece.name


class Softmax(nn.Module):
    def forward(self, x):
        return x.softmax(0).full_tensor()


def mixed_job():
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(Softmax(), fully_shard(nn.Linear(4, 4), mesh=mesh["dp"]))
    optimizer = torch.optim.SGD(model.parameters())
    model(DTensor.from_local(torch.ones(1, 4), mesh["tp"], [Shard(0)])).sum().backward()
    optimizer.step()
    nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    dist.all_reduce(torch.ones(1))


def cells_of(job):
    with commtrace.trace() as tracer:
        job()
    run = tracer.run
    kinds = run.redistributions.select("kind", redistribution_id="id")
    return run.collectives.join(kinds, "redistribution_id", "left", maintain_order="left").select(COLUMNS)


# What each changes in that job. Its other columns, and all of them for any other feature, stay as they were.
LOSSES = {
    manifest.Questions: {"phase", "module", "source", "mesh_dim", "cause", "cause_detail", "kind"},
    manifest.Stacks: {"module", "source", "cause", "cause_detail"},
    manifest.Modules: {"phase", "module", "source"},
    manifest.Steps: {"step", "phase"},
    manifest.Meshes: {"mesh_dim"},
    manifest.Redistributions: {"cause", "kind"},
    manifest.ImplicitRedistributions: {"kind"},
    manifest.Fsdp2: {"module", "source", "cause_detail"},
    manifest.Ddp: {"cause", "cause_detail"},
}


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_a_feature_that_is_off_loses_only_its_own_columns(fake_world, monkeypatch, capfd, feature):
    whole = cells_of(mixed_job)
    missing = Attribute("torch._C", "missing")
    missing.feature = feature
    monkeypatch.setattr(feature, "missing", missing, raising=False)
    partial = cells_of(mixed_job)
    assert {name for name in COLUMNS if not whole[name].equals(partial[name])} == LOSSES.get(feature, set())
    for name in set(COLUMNS) - {"step"}:
        assert all(
            new in (old, None, "unknown") for old, new in zip(whole[name], partial[name], strict=True)
        ), name
    assert "commtrace" not in capfd.readouterr().err


def test_a_renamed_loop_variable_does_not_make_a_redistribution_explicit(mesh, monkeypatch, tmp_path):
    rename_variable(monkeypatch, OpDispatcher.redistribute_local_args, "i")
    with commtrace.trace(tmp_path) as tracer:
        DTensor.from_local(torch.ones(1, 4), mesh, [Shard(0)]).softmax(0)
    assert tracer.run.redistributions.select("src", "kind", "arg_index").rows() == [("[S(0)]", None, None)]
    report = " ".join(command("-m", "commtrace", "report", tmp_path).stdout.split())
    assert "has no variable i in redistribute_local_args()" in report


def test_a_piece_is_checked_when_the_job_imports_it_and_later_traces_get_the_note(fake_world, monkeypatch):
    name = manifest.SyncBatchNorm.forward.module
    monkeypatch.setattr(manifest.SyncBatchNorm.forward, "name", "renamed")
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(torch.nn.modules, "_functions", None)
    with commtrace.trace() as outer:
        assert manifest.SyncBatchNorm.is_on
        importlib.import_module(name)
        with commtrace.trace() as inner:
            dist.barrier()
    assert lost_features(outer.run) == lost_features(inner.run) == {manifest.SyncBatchNorm}


def test_another_librarys_wrapper_is_not_taken_for_a_loss(fake_world, monkeypatch):
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda *arguments: None)
    with commtrace.trace() as tracer:
        dist.barrier()
    assert tracer.run.notes == ()


def test_hooks_that_do_not_fire_are_noticed(fake_world, monkeypatch):
    monkeypatch.setattr(extension, "hook", lambda function, kind: None)
    monkeypatch.setattr(patches, "_hooks_fire", patches._hooks_fire.__wrapped__)
    with commtrace.trace() as tracer:
        mixed_job()
    assert lost_features(tracer.run) >= {manifest.Modules, manifest.Steps, manifest.Meshes}
    assert all("past its hook" in note for note in tracer.run.notes)
    assert "other" not in tracer.run.collectives["phase"]
