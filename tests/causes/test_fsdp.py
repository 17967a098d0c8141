import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import commtrace
from tests.causes.support import MLP, WIDTH, Model, line, rows_of, sequence_parallel, tally, world_mesh
from tests.support.ranks import ROOT, launch


def shard(model, mesh):
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


def train(model):
    loss = model(torch.ones(4, WIDTH)).sum()  # calls the model
    loss.backward()


def with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = shard(sequence_parallel(Model(), mesh["tp"]), mesh["dp"])
    with commtrace.trace() as tracer:
        train(model)
    return rows_of(tracer.run)


def test_fsdp2_with_tensor_parallelism_names_the_module_whose_parameters_move(four_ranks):
    layer, root = line(Model, "calls a layer"), line(train, "calls the model")
    for rows in four_ranks.run(with_tensor_parallelism):
        assert set(tally(rows, "cause", "mesh_dim")) == {("fsdp", "dp"), ("redistribution", "tp")}
        assert tally(rows, "cause_detail", "phase", "module", "source", cause="fsdp") == {
            ("unshard", "forward", "", root): 1,
            ("unshard", "forward", "layers.0", layer): 1,
            ("unshard", "forward", "layers.1", layer): 1,
            ("prefetch", "backward", "layers.1", layer): 1,
            ("prefetch", "backward", "layers.0", layer): 1,
            ("gradient reduction", "backward", "layers.1", layer): 1,
            ("gradient reduction", "backward", "layers.0", layer): 1,
            ("gradient reduction", "backward", "", root): 1,
        }


def test_the_hsdp_workload_is_explained(tmp_path):
    launch(4, "-m", "commtrace", "run", "-o", tmp_path, ROOT / "examples/workloads/hsdp.py")
    rows = rows_of(commtrace.load(tmp_path))
    expected = {}
    for module in ("", "layers.0", "layers.1"):
        expected["unshard", "all_gather", "shard", module] = 3
        expected["gradient reduction", "reduce_scatter", "shard", module] = 3
        expected["gradient reduction", "all_reduce", "replicate", module] = 3
        if module:
            expected["prefetch", "all_gather", "shard", module] = 3
    assert tally(rows, "cause") == {"fsdp": 4 * 33}
    assert tally(rows, "cause_detail", "op", "mesh_dim", "module", rank=3) == expected
    assert None not in tally(rows, "source")


def with_hooks_and_forward_prefetch():
    # Both meshes stand on the default group.
    other, mesh = world_mesh("tp"), world_mesh("dp")
    model = shard(Model(), mesh)
    model.layers[0].set_modules_to_forward_prefetch([model.layers[1]])
    model.layers[1].set_all_reduce_hook(lambda gradient: dist.all_reduce(gradient))
    model.head.register_forward_hook(lambda *_: dist.barrier(other.get_group()))
    with commtrace.trace() as tracer:
        train(model)
    return rows_of(tracer.run)


def test_fsdp2_owns_its_hooks_and_prefetches_but_not_the_users_forward(two_ranks):
    rows = two_ranks.run(with_hooks_and_forward_prefetch)[0]
    assert tally(rows, "module", cause_detail="prefetch", phase="forward") == {"layers.1": 1}
    assert tally(rows, "cause", "module", op="all_reduce") == {("fsdp", "layers.1"): 1}
    assert set(tally(rows, "cause", "mesh_dim")) == {("fsdp", "dp"), ("user", None)}


def with_partial_gradients():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.LayerNorm(WIDTH))
    parallelize_module(model, mesh["tp"], {"0": SequenceParallel(sequence_dim=0, use_local_output=True)})
    fully_shard(model, mesh=mesh["dp"])
    with commtrace.trace() as tracer:
        train(model)
    return rows_of(tracer.run)


def test_a_gradient_that_fsdp2_redistributes_names_its_owner(four_ranks):
    rows = four_ranks.run(with_partial_gradients)[0]
    assert tally(rows, "cause", "cause_detail", "module", "source", "src", mesh_dim="tp") == {
        ("redistribution", "fsdp gradient reduction", "0", line(train, "calls the model"), "[P]"): 2
    }


def with_fsdp1():
    with commtrace.trace() as tracer:
        model = FullyShardedDataParallel(
            Model(),
            auto_wrap_policy=ModuleWrapPolicy({MLP}),
            device_id=torch.device("cpu"),
            device_mesh=world_mesh("dp"),
        )
        train(model)
        model.clip_grad_norm_(1.0)
        with FullyShardedDataParallel.summon_full_params(model):
            pass
    return rows_of(tracer.run)


def test_fsdp1_says_why_and_for_which_module(two_ranks):
    rows = two_ranks.run(with_fsdp1)[0]
    assert set(tally(rows, "cause")) == {"fsdp"}
    root, first, second = "", "layers.0", "layers.1"
    for detail in ("unshard", "gradient reduction", "summon full parameters"):
        assert tally(rows, "module", cause_detail=detail) == {root: 1, first: 1, second: 1}
    assert tally(rows, "module", cause_detail="prefetch") == {first: 1, second: 1}
    assert tally(rows, "op", cause_detail="gradient clipping") == {"all_reduce": 1}
    assert None not in tally(rows, "source")


def clip_and_checkpoint(folder):
    model = shard(Model(), world_mesh("dp"))
    train(model)
    with commtrace.trace() as tracer:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        dcp.save(model.state_dict(), checkpoint_id=folder)
        dcp.load(model.state_dict(), checkpoint_id=folder)
    return rows_of(tracer.run)


def test_clipping_and_checkpoints_are_named(two_ranks, tmp_path):
    rows = two_ranks.run(clip_and_checkpoint, str(tmp_path))[0]
    assert set(tally(rows, "cause", "cause_detail")) == {
        ("redistribution", "gradient clipping"),
        ("redistribution", "checkpoint"),
        ("checkpoint", "save"),
        ("checkpoint", "load"),
    }
