"""Compiled code must say what the same code says when it runs eagerly."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import commtrace
from commtrace.capture.causes.compiled import compilations
from tests.causes.support import MLP, WIDTH, Model, line, rows_of, sequence_parallel, tally, world_mesh

EXPLANATION = ("op", "phase", "mesh_dim", "module", "source", "src", "dst", "kind", "aten_op")


def compiled(function, backend="aot_eager", **options):
    return (
        function if backend is None else torch.compile(function, backend=backend, fullgraph=True, **options)
    )


def train(model):
    model(torch.ones(4, WIDTH, requires_grad=True)).sum().backward()  # calls the model


def whole(backend):
    model = compiled(sequence_parallel(Model(), world_mesh("tp")), backend)
    return lambda: train(model)


def wrapped_layers(backend):
    model = sequence_parallel(Model(), world_mesh("tp"))
    model.layers = nn.ModuleList(compiled(layer, backend) for layer in model.layers)
    return lambda: train(model)


def layers_in_place(backend):
    model = sequence_parallel(Model(), world_mesh("tp"))
    for layer in model.layers if backend else ():
        layer.compile(backend=backend, fullgraph=True)
    return lambda: train(model)


def model_as_argument(backend):
    model = sequence_parallel(Model(), world_mesh("tp"))
    loss = compiled(lambda models, x: models[0](x).sum(), backend)
    return lambda: loss([model], torch.ones(4, WIDTH, requires_grad=True)).backward()


class Checkpointed(Model):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def checkpointed_outside(backend):
    model = sequence_parallel(Checkpointed(), world_mesh("tp"))
    model.layers = nn.ModuleList(compiled(layer, backend) for layer in model.layers)
    return lambda: train(model)


def checkpointed_inside(backend):
    model = compiled(sequence_parallel(Checkpointed(), world_mesh("tp")), backend)
    return lambda: train(model)


class Direct(nn.Module):
    def forward(self, x):
        total = functional.all_reduce(x.detach(), "sum", dist.group.WORLD)
        dist.all_reduce(total)
        dist.all_reduce(total)
        return x * total


def direct_calls(backend):
    model = nn.Sequential(Direct(), Direct())
    for layer in model if backend else ():
        layer.compile(backend=backend, fullgraph=True)
    return lambda: train(model)


def two_dimensions(backend):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def function(x):
        total = DTensor.from_local(x, mesh, [Partial(), Shard(0)])
        whole = total.redistribute(mesh, [Replicate(), Replicate()])
        return (DTensor.from_local(x + 1, mesh, [Partial(), Partial()]).exp() * whole.sum()).to_local()

    function = compiled(function, backend)
    return lambda: function(torch.ones(4, WIDTH))


def backward_only(backend):
    """The forward redistribution makes no node at all."""
    mesh = world_mesh("tp")

    class Copy(nn.Module):
        def forward(self, x):
            copies = DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Replicate()])
            return copies.to_local(grad_placements=[Partial()]).sin()

    model = compiled(nn.Sequential(Copy(), Copy()), backend)
    return lambda: train(model)


def eager_and_compiled(make, backend, tag=""):
    results = []
    with torch.compiler.config.patch(cache_key_tag=tag):
        for chosen in (None, backend):
            torch._dynamo.reset()
            counters.clear()
            work = make(chosen)
            with commtrace.trace() as tracer:
                work()
                work()
            results.append(rows_of(tracer.run))
    return *results, counters["stats"]["unique_graphs"]


def moves(rows):
    """How many collectives each redistribution has."""
    return sorted(count for number, count in tally(rows, "redistribution_id").items() if number is not None)


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (whole, "aot_eager"),
        (whole, "eager"),
        (wrapped_layers, "aot_eager"),
        (layers_in_place, "aot_eager"),
        (model_as_argument, "aot_eager"),
        (checkpointed_outside, "aot_eager"),
        (backward_only, "aot_eager"),
        (direct_calls, "inductor"),
    ],
)
def test_compiled_code_is_explained_as_eager_code_is(two_ranks, cache_tag, make, backend):
    eager, rows, graphs = two_ranks.run(eager_and_compiled, make, backend, cache_tag)[0]
    assert graphs == 1
    assert set(tally(rows, "cause")) == {"redistribution" if backend == "eager" else "compiled"}
    if make is checkpointed_outside:
        # Eager recomputation stops early, once it has all that backward needs.
        assert set(tally(rows, *EXPLANATION)) >= set(tally(eager, *EXPLANATION))
    else:
        assert tally(rows, *EXPLANATION) == tally(eager, *EXPLANATION)
        assert sorted(map(str, (row["shape"] for row in rows))) == sorted(str(row["shape"]) for row in eager)
        assert moves(rows) == moves(eager)


def test_checkpointing_inside_a_graph_recomputes_under_the_forward_line(two_ranks):
    eager, rows, _ = two_ranks.run(eager_and_compiled, checkpointed_inside, "aot_eager")[0]
    # The compiler chooses what else to recompute.
    recomputed = set(tally(rows, "module", "source", "src", phase="recompute"))
    assert {(f"layers.{index}.up", line(MLP, "calls up"), "[S(0)]") for index in range(2)} <= recomputed
    assert recomputed <= set(tally(eager, "module", "source", "src", phase="forward"))
    for phase in ("forward", "backward"):
        assert tally(rows, *EXPLANATION, phase=phase) == tally(eager, *EXPLANATION, phase=phase)


class Pair(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.second = first, Direct()

    def forward(self, x):
        return self.second(self.first(x))


def data_parallel(kind):
    results = []
    for traced in (False, True):
        torch._dynamo.reset()
        counters.clear()
        if kind == "ddp":
            # Two buckets, so that the compiler splits the graph.
            wide = nn.Sequential(nn.Linear(WIDTH, 1 << 16), nn.Linear(1 << 16, WIDTH))
            model = DistributedDataParallel(Pair(wide), bucket_cap_mb=1)
        else:
            model = Pair(Model())
            for unit in (*model.first.layers, model):
                fully_shard(unit, mesh=world_mesh("dp"))
        tracer = commtrace.trace()
        with tracer if traced else torch.enable_grad():
            train(torch.compile(model, backend="aot_eager"))
        results.append((dict(counters["graph_break"]), dict(counters["stats"])))
    return results, rows_of(tracer.run)


@pytest.mark.parametrize(("kind", "module"), [("ddp", "module.second"), ("fsdp", "second")])
def test_data_parallel_wrappers_compile_as_they_do_untraced(two_ranks, kind, module):
    (untraced, traced), rows = two_ranks.run(data_parallel, kind)[0]
    assert traced == untraced
    assert set(tally(rows, "cause")) == {kind, "compiled"}
    assert tally(rows, "module", cause="compiled") == {module: 3}
    assert None not in tally(rows, "source")


def test_collectives_on_two_dimensions_share_their_redistribution(four_ranks):
    eager, rows, _ = four_ranks.run(eager_and_compiled, two_dimensions, "aot_eager")[0]
    assert tally(rows, *EXPLANATION) == tally(eager, *EXPLANATION)
    assert set(tally(rows, "kind", "mesh_dim")) == {
        (kind, dimension) for kind in ("explicit", "implicit") for dimension in ("dp", "tp")
    }
    assert moves(rows) == moves(eager) == [2] * 4


def across_traces(compile_traced):
    torch._dynamo.reset()
    counters.clear()
    work = wrapped_layers("aot_eager")
    if not compile_traced:
        work()
    with commtrace.trace():
        work()
    with torch._dynamo.config.patch(error_on_recompile=True):
        work()
        with commtrace.trace() as tracer:
            work()
    return rows_of(tracer.run), counters["stats"]["unique_graphs"]


def test_labels_outlive_the_trace_that_made_them(two_ranks):
    rows, graphs = two_ranks.run(across_traces, True)[0]
    assert graphs == 1
    assert tally(rows, "module") == {
        f"layers.{index}.{name}": 2 for index in (0, 1) for name in ("up", "down")
    }


def test_code_compiled_before_tracing_is_neither_recompiled_nor_guessed_at(two_ranks):
    rows, graphs = two_ranks.run(across_traces, False)[0]
    assert graphs == 1
    assert tally(rows, "cause", "cause_detail", "module", "src") == {
        ("compiled", "not labelled", f"layers.{index}", None): 4 for index in (0, 1)
    }


def with_steps_inside(backend):
    def function(x):
        with commtrace.record_param_comms(name="tagged"):
            x = functional.all_reduce(x, "sum", dist.group.WORLD)
        commtrace.step()
        return x

    torch._dynamo.reset()
    function = compiled(function, backend)
    function(torch.ones(2))
    with torch._dynamo.config.patch(error_on_recompile=True), commtrace.trace() as tracer:
        for _ in range(3):
            function(torch.ones(2))
    return tracer.run.collectives["step"].to_list()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_step_counts_inside_a_full_graph(two_ranks, backend):
    assert two_ranks.run(with_steps_inside, backend)[0] == [0, 1, 2]


def with_compiled_optimizer():
    mesh = world_mesh("tp")
    results = []
    for traced in (False, True):
        torch._dynamo.reset()
        counters.clear()
        parameter = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()]))
        optimizer = torch.optim.Adam([parameter], lr=torch.tensor(0.1))
        step = torch.compile(optimizer.step, backend="aot_eager")
        tracer = commtrace.trace()
        with tracer if traced else torch.enable_grad():
            for _ in range(3):
                parameter.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
                step()  # steps
        results.append(
            (dict(counters["graph_break"]), dict(counters["stats"]), parameter.to_local().tolist())
        )
    return results, rows_of(tracer.run)


def test_a_compiled_optimizer_is_unchanged_and_still_counts_steps(two_ranks):
    (untraced, traced), rows = two_ranks.run(with_compiled_optimizer)[0]
    assert traced == untraced
    assert set(tally(rows, "cause", "phase", "step", "src", "source")) == {
        ("compiled", "optimizer", step, "[P]", line(with_compiled_optimizer, "steps")) for step in range(3)
    }


def with_dynamic_shapes():
    torch._dynamo.reset()
    counters.clear()
    mesh = world_mesh("tp")
    function = compiled(lambda x: DTensor.from_local(x, mesh, [Partial()]).full_tensor(), dynamic=True)
    with commtrace.trace() as tracer:
        for size in (4, 6):
            function(torch.ones(size))
    return rows_of(tracer.run), counters["stats"]["unique_graphs"]


def test_a_symbolic_shape_is_null_and_is_not_specialised(two_ranks):
    rows, graphs = two_ranks.run(with_dynamic_shapes)[0]
    assert (graphs, tally(rows, "src", "shape", "in_numel")) == (
        1,
        {("[P]", None, 4): 1, ("[P]", None, 6): 1},
    )


def test_a_fault_in_the_labelling_only_leaves_a_note(fake_world, monkeypatch):
    monkeypatch.setattr(compilations, "_users_lines", lambda text: 1 / 0)
    torch._dynamo.reset()
    with commtrace.trace() as tracer:
        compiled(Direct())(torch.ones(2))
    assert tally(rows_of(tracer.run), "cause") == {"compiled": 3}
    (note,) = tracer.run.notes
    assert "lack their origin: ZeroDivisionError" in note


def test_tracing_leaves_the_compiler_as_it_was_and_holds_no_module(fake_world):
    from torch._inductor import compile_fx

    def state():
        output_graph = torch._dynamo.output_graph.OutputGraph
        copied = list(torch.fx.proxy._COPY_META_FIELDS)
        return (
            compile_fx._compile_fx_inner,
            output_graph.call_user_compiler,
            torch.fx.traceback.format_stack,
            copied,
        )

    before, model = state(), nn.Sequential(Direct())
    watched = weakref.ref(model[0])
    with commtrace.trace():
        train(compiled(model))
        del model
        torch._dynamo.reset()
        gc.collect()
        assert watched() is None
    assert state() == before
