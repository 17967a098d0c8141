"""The real frameworks' calls get their cause, and a line that the user can change."""

import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import commtrace
from tests.causes.support import line, rows_of, tally
from tests.support.frameworks import SETTINGS, alone, needs
from tests.support.ranks import ROOT, command, launch

EXAMPLES = ROOT / "examples/frameworks"


def traced(folder, example, **env):
    """Rank 0's calls, each with the `code` of its line, and its number of steps."""
    launch(
        2, "-m", "commtrace", "run", "-o", folder, EXAMPLES / example, folder / "output", **SETTINGS, **env
    )
    run = commtrace.load(folder)
    assert run.notes == ()
    rows = [row | {"code": code_at(row["source"])} for row in rows_of(run) if row["rank"] == 0]
    assert "user" not in tally(rows, "cause")
    return rows, len(run._tables.steps.filter(rank=0, complete=True))


@functools.cache
def code_at(source):
    file, _, number = source.rpartition(":")
    return Path(file).read_text().splitlines()[int(number) - 1].strip()


@needs("deepspeed")
@pytest.mark.parametrize(("stage", "norms", "gathers"), [(2, 5, 5), (3, 10, 20)])
def test_deepspeed(tmp_path, stage, norms, gathers):
    rows, steps = traced(tmp_path, "deepspeed_zero.py", STAGE=str(stage))
    assert (steps, set(tally(rows, "step"))) == (5, {0, 1, 2, 3, 4})
    assert tally(rows, "cause_detail", "code", phase="optimizer") == {
        ("gradient norm", "engine.step()"): norms,
        ("parameter gather", "engine.step()"): gathers,
    }
    assert tally(rows, "code", cause="deepspeed", cause_detail="gradient reduction") == {
        "x = layer(x).relu()": 5,
        "engine.backward(loss)": 5,
    }
    assert None not in tally(rows, "cause_detail")
    assert commtrace.load(tmp_path).findings.is_empty()


@needs("megatron")
def test_megatron(tmp_path):
    rows, _ = traced(tmp_path, "megatron_mlp.py")
    assert tally(rows, "cause", "cause_detail", "mesh_dim") == {
        ("megatron", "tensor-parallel mapping", "tp"): 40
    }
    first, second = "hidden, _ = self.fc1(x)", "output, _ = self.fc2(hidden.relu())"
    assert tally(rows, "phase", "op", "module", "code", step=1).keys() >= {
        ("forward", "all_gather", "1.fc1", first),
        ("forward", "reduce_scatter", "1.fc2", second),
        ("backward", "all_gather", "1.fc2", second),
        ("backward", "reduce_scatter", "1.fc1", first),
    }


@needs("lightning")
def test_lightning(tmp_path):
    rows, steps = traced(tmp_path, "lightning_logging.py")
    ((code, calls),) = tally(rows, "code", cause="lightning", cause_detail="metric sync").items()
    assert (code.partition("(")[0], calls, steps) == ("self.log", 120, 6)
    assert tally(rows, "cause", cause_detail="bucket 0") == {"ddp": 6}
    assert all(row["source"].startswith(str(EXAMPLES)) for row in rows)


@needs("transformers")
def test_transformers_trainer_keeps_the_models_lines(tmp_path):
    rows, steps = traced(tmp_path, "transformers_trainer.py")
    assert steps == 6
    assert {key for key in tally(rows, "cause", "cause_detail") if key[0] != "ddp"} == {
        ("accelerate", "token count"),
        ("accelerate", "evaluation"),
        ("transformers", "logging"),
        ("transformers", "checkpoint"),
    }
    files = {Path(row["source"]).name.partition(":")[0] for row in rows}
    assert files == {"transformers_trainer.py", "modeling_llama.py"}


def uses_accelerate_and_torchmetrics():
    import accelerate
    import torchmetrics

    accelerator, metric = accelerate.Accelerator(cpu=True), torchmetrics.SumMetric()
    metric.update(1)
    with commtrace.trace() as tracer:
        accelerator.reduce(torch.ones(1))  # reduces
        accelerator.wait_for_everyone()  # waits
        accelerate.utils.gather_object([1])  # gathers
        metric.compute()  # computes
    return rows_of(tracer.run)


@needs("accelerate", "torchmetrics")
def test_accelerate_and_torchmetrics():
    assert set(tally(alone(uses_accelerate_and_torchmetrics, 2)[0], "cause", "cause_detail", "source")) == {
        (cause, detail, line(uses_accelerate_and_torchmetrics, comment))
        for cause, detail, comment in [
            ("accelerate", "reduce", "reduces"),
            ("accelerate", "barrier", "waits"),
            ("accelerate", "all_gather_object", "gathers"),
            ("torchmetrics", "metric sync", "computes"),
        ]
    }


def trains_in_bfloat16_without_zero():
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, config = nn.Linear(4, 4), {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    with commtrace.trace() as tracer:
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for _ in range(3):
            engine.backward(engine(torch.ones(1, 4, dtype=torch.bfloat16)).sum())
            engine.step()
    return len(tracer.run.steps)


@needs("deepspeed")
def test_the_step_that_creates_the_state_of_deepspeeds_optimizer_does_not_count():
    assert list(alone(trains_in_bfloat16_without_zero, 2)) == [3, 3]


def routes_to_deepspeed_experts():
    import deepspeed
    from deepspeed.moe.sharded_moe import _AllToAll

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    with commtrace.trace() as tracer:
        _AllToAll.apply(dist.group.WORLD, torch.ones(2, requires_grad=True)).sum().backward()
    return rows_of(tracer.run)


@needs("deepspeed")
def test_deepspeeds_expert_groups_get_a_dimension():
    rows = alone(routes_to_deepspeed_experts, 2)[0]
    assert tally(rows, "op", "cause_detail", "mesh_dim") == {("all_to_all", "expert routing", "ep"): 2}


def test_an_all_to_all_on_a_group_that_two_meshes_share_is_the_experts(fake_world):
    from torch.distributed._functional_collectives import all_to_all_single_autograd

    meshes = [init_device_mesh("cpu", (8,), mesh_dim_names=(name,)) for name in ("dp", "ep")]
    group, tokens = meshes[1].get_group(), torch.ones(8, requires_grad=True)
    with commtrace.trace() as tracer:
        dist.all_to_all_single(torch.empty(8), torch.ones(8), group=group)
        all_to_all_single_autograd(tokens, None, None, group).sum().backward()
        dist.all_reduce(torch.ones(1), group=group)
    # Before 2.13, torch runs that backward in C++, with no frame to judge.
    in_backward = "ep" if torch.__version__ >= "2.13" else None
    assert [row["mesh_dim"] for row in rows_of(tracer.run)] == ["ep", "ep", in_backward, None]


@pytest.mark.parametrize(
    ("skipped", "blamed"), [("ours", "train.py:3"), ("ours.comm", "__init__.py:3"), ("absent", "comm.py:3")]
)
def test_skip_adds_to_the_plumbing(tmp_path, skipped, blamed):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/comm.py").write_text("import torch\ndef sync():\n    torch.distributed.barrier()")
    (tmp_path / "ours/__init__.py").write_text("from ours import comm\ndef sync():\n    comm.sync()")
    (tmp_path / "train.py").write_text(
        "import ours, torch\ntorch.distributed.init_process_group()\nours.sync()"
    )
    options = ("--fake-world-size", 2, "-o", tmp_path / "run", "--skip", skipped, "--skip", "other")
    assert command("-m", "commtrace", "run", *options, tmp_path / "train.py").returncode == 0
    assert Path(commtrace.load(tmp_path / "run").collectives["source"].item()).name == blamed


def test_skip_refuses_a_path(tmp_path):
    result = command("-m", "commtrace", "run", "-o", tmp_path, "--skip", "src/comm.py", __file__)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "'src/comm.py'" in result.stderr


def test_wrappers_leave_module_paths(fake_world):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    class Talks(nn.Module):
        def forward(self, x):
            dist.barrier()
            return x

    model = nn.Sequential(nn.Sequential(Talks()), checkpoint_wrapper(nn.Sequential(Talks())))
    with commtrace.trace() as tracer:
        model(torch.ones(1))
    assert tracer.run.collectives["module"].to_list() == ["0.0", "1.0"]
