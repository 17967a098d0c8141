import gc
import sys
import threading
import weakref

import greenlet
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import commtrace
from tests.capture.helpers import line_with, next_line, rows
from tests.sanitizers.runtimes import skip_if_sanitized

pytestmark = pytest.mark.usefixtures("fake_world")


class _Exchange(torch.autograd.Function):
    """Communicates both ways, outside any redistribution."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x.detach().clone())
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.broadcast(gradient.clone(), src=0)
        return gradient


class Leaf(nn.Module):
    def forward(self, x):
        return _Exchange.apply(x).sin()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({'a "b"\né': Leaf(), "shared": Leaf()})

    def forward(self, x):
        x = self.parts["shared"](x)  # first
        x = self.parts['a "b"\né'](x)
        x = _Exchange.apply(x)
        return self.parts["shared"](x)  # second


def train(model):
    model(torch.ones(2, requires_grad=True)).sum().backward()


def test_backward_finds_the_module_and_call_site_of_each_call():
    with commtrace.trace() as tracer:
        train(Twice())
        dist.barrier()
    paths = ["parts.shared", 'parts.a "b"\né', "", "parts.shared"]
    assert rows(tracer, "module", "source", phase="forward") == [
        (path, line_with("all_reduce", _Exchange)) for path in paths
    ]
    sites = [line_with("first", Twice), line_with("self.parts['a", Twice), line_with("model(t", train)]
    sites.append(line_with("second", Twice))
    assert rows(tracer, "module", "source", phase="backward") == list(zip(paths, sites, strict=True))[::-1]
    assert set(rows(tracer, "autograd_node", phase="backward")) == {("_ExchangeBackward",)}
    assert rows(tracer, "module", "phase", "autograd_node", op="barrier") == [(None, "other", None)]


def test_the_stack_holds_up_to_eight_user_frames_innermost_first():
    def descend(depth):
        return descend(depth - 1) if depth else Leaf()(torch.ones(1))

    with commtrace.trace() as tracer:
        descend(300)
    ((stack,),) = rows(tracer, "stack")
    assert stack == [
        line_with("all_reduce", _Exchange),
        line_with("apply", Leaf),
        *[line_with("Leaf", descend)] * 6,
    ]


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.whole = Leaf(), Leaf()
        self.reentrant = reentrant

    def region(self, x):
        return self.inner(_Exchange.apply(x))

    def forward(self, x):
        x = checkpoint(self.region, x, use_reentrant=self.reentrant)
        return checkpoint(self.whole, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_its_own_phase_with_the_same_modules(reentrant):
    with commtrace.trace() as tracer:
        train(nn.Sequential(Checkpointed(reentrant)))
    assert rows(tracer, "phase", "module") == [
        ("forward", "0"),
        ("forward", "0.inner"),
        ("forward", "0.whole"),
        ("recompute", "0.whole"),
        ("backward", "0.whole"),
        ("recompute", "0"),
        ("recompute", "0.inner"),
        ("backward", "0.inner"),
        ("backward", "0"),
    ]
    assert rows(tracer, "source", phase="backward")[:2] == [
        (line_with("checkpoint(self.whole", Checkpointed),),
        (line_with("self.inner(", Checkpointed),),
    ]


def test_a_redistribution_in_a_module_keeps_its_own_line_in_backward(mesh):
    class Reshard(nn.Module):
        def forward(self, x):
            return x.redistribute(placements=[Shard(0)]).to_local()

    with commtrace.trace() as tracer:
        x = DTensor.from_local(torch.ones(8, requires_grad=True), mesh, [Replicate()])
        nn.Sequential(Reshard())(x).sum().backward()
    assert rows(tracer, "module", "source") == [("0", line_with("redistribute", Reshard))]


def test_graphs_are_told_apart_across_models_and_threads():
    first, second = nn.ModuleDict({"x": Leaf()}), nn.Sequential(nn.Identity(), Leaf())
    first.forward = lambda x: first["x"](x)
    outputs = []
    with commtrace.trace() as tracer:
        thread = threading.Thread(target=lambda: outputs.append(first(torch.ones(1, requires_grad=True))))
        thread.start()
        thread.join()
        outputs.append(second(torch.ones(1, requires_grad=True)))
        for output in outputs:
            output.backward()
    assert rows(tracer, "module", phase="backward") == [("x",), ("1",)]


def test_modules_that_are_added_later_or_not_registered():
    class Host(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList()

        def forward(self, x):
            for block in [*self.blocks, Leaf()]:
                block(x)

    model = nn.Sequential(Host())
    with commtrace.trace() as tracer:
        model(torch.ones(1))
        model[0].blocks.append(Leaf())
        model(torch.ones(1))
    assert rows(tracer, "module") == [("0",), ("0.blocks.0",), ("0",)]


def test_an_exception_leaves_no_module_behind_and_modules_are_not_held():
    model = nn.Sequential(nn.Linear(2, 2))
    with commtrace.trace() as tracer:
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        dist.barrier()
        model = weakref.ref(model)
        gc.collect()
        assert model() is None
    assert rows(tracer, "module", "phase") == [(None, "other")]


def make_optimizer():
    class Talkative(torch.optim.SGD):
        def step(self, closure=None):
            dist.barrier()
            return super().step(closure)

    return Talkative([nn.Parameter(torch.ones(1))], lr=0.1)


@pytest.mark.parametrize("made_before", [False, True])
def test_steps_are_counted_by_the_first_optimizer_alone(made_before):
    optimizers = [make_optimizer(), torch.optim.SGD([nn.Parameter(torch.ones(1))])] if made_before else []
    with commtrace.trace() as tracer:
        optimizers = optimizers or [make_optimizer(), make_optimizer()]
        for _ in range(3):
            Leaf()(torch.ones(1))
            for optimizer in optimizers:
                optimizer.step()
    assert rows(tracer, "step", phase="forward") == [(0,), (1,), (2,)]
    assert set(rows(tracer, "phase", op="barrier")) == {("optimizer",)}


def test_hooks_and_closures_belong_to_the_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.register_step_pre_hook(lambda *_: dist.broadcast(torch.ones(1), 0))
    optimizer.register_step_post_hook(lambda *_: dist.reduce(torch.ones(1), 0))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with commtrace.trace() as tracer:
        for _ in range(2):
            optimizer.step(lambda: train(Leaf()))
            schedule.step()
    phases = ["optimizer", "forward", "backward", "optimizer"]
    assert rows(tracer, "step", "phase") == [(step, phase) for step in range(2) for phase in phases]


@pytest.mark.parametrize("calls_a_module", [False, True])
def test_an_optimizer_that_steps_in_parts_counts_once(calls_a_module):
    parameters = [nn.Parameter(torch.ones(1)) for _ in range(3)]
    optimizer = torch.optim.SGD(parameters)
    with commtrace.trace() as tracer:
        for _ in range(3):
            if calls_a_module:
                nn.Linear(1, 1)(parameters[0]).backward()
            for parameter in parameters:
                dist.all_reduce(parameter.detach())
                optimizer.param_groups[0]["params"] = [parameter]
                optimizer.step()
        dist.barrier()
    assert [step for (step,) in rows(tracer, "step")] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
    steps = tracer.run._tables.steps
    assert steps.select("step", "complete").rows() == [(0, True), (1, True), (2, True), (3, False)]
    assert steps["start_ns"][1:].equals(steps["end_ns"][:-1], check_names=False)


def test_parts_that_each_have_their_own_backward_pass_are_steps():
    parameters = [nn.Parameter(torch.ones(1)) for _ in range(3)]
    optimizer = torch.optim.SGD(parameters)
    with commtrace.trace() as tracer:
        for parameter in parameters:
            parameter.exp().backward()
            dist.all_reduce(parameter.grad)
            optimizer.param_groups[0]["params"] = [parameter]
            optimizer.step()
    assert rows(tracer, "step") == [(0,), (1,), (2,)]


def test_a_new_optimizer_counts_once_the_first_is_gone():
    with commtrace.trace() as tracer:
        for _ in range(3):
            make_optimizer().step()
            gc.collect()
    assert rows(tracer, "step") == [(0,), (1,), (2,)]


@pytest.mark.parametrize(
    ("turns", "steps"),
    [
        ("abbb abbb abbb", [0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3]),
        ("aaab aaab", [0, 1, 2, 3, 3, 4, 5, 6]),
        ("aa bbbb aaa", [0, 1, 2, 2, 3, 4, 5, 5, 6]),
    ],
)
def test_an_optimizer_takes_over_in_a_new_stage_but_not_by_taking_turns(turns, steps):
    optimizers = {"a": make_optimizer(), "b": make_optimizer()}
    with commtrace.trace() as tracer:
        for name in turns.replace(" ", ""):
            optimizers[name].step()
    assert [step for (step,) in rows(tracer, "step")] == steps


def test_a_step_that_the_scaler_skips_still_counts():
    parameters = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizers = [torch.optim.SGD([parameter], lr=1) for parameter in parameters]
    scaler = torch.amp.GradScaler("cpu")
    with commtrace.trace() as tracer:
        for factor in (torch.inf, torch.inf, 1, torch.inf, 1):
            dist.barrier()
            scaler.scale(factor * sum(parameters)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer=optimizer)
                optimizer.zero_grad()
            scaler.update()
    assert rows(tracer, "step") == [(step,) for step in range(5)]
    assert [parameter.item() for parameter in parameters] == [-1, -1]


def test_creating_the_optimizers_state_for_a_checkpoint_is_no_step():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with commtrace.trace() as tracer:
        assert get_state_dict(model, optimizer)[1]["state"]
        for _ in range(2):
            dist.barrier()
            optimizer.step()
    assert rows(tracer, "step") == [(0,), (1,)]


def test_one_call_of_step_overrides_the_optimizer_from_the_start():
    optimizer = make_optimizer()
    commtrace.step()
    with commtrace.trace() as tracer:
        for _ in range(2):
            optimizer.step()
            optimizer.step()
            commtrace.step()
    assert rows(tracer, "step") == [(0,), (0,), (1,), (1,)]


def test_nested_traces_each_count_from_their_own_start():
    optimizer = make_optimizer()
    with commtrace.trace() as outer:
        optimizer.step()
        with commtrace.trace() as inner:
            line = next_line()
            dist.all_reduce(torch.ones(1))
            optimizer.step()
        optimizer.step()
    assert rows(outer, "seq", "step") == [(0, 0), (1, 1), (2, 1), (3, 2)]
    assert rows(inner, "seq", "step") == [(0, 0), (1, 0)]
    assert rows(inner, "source")[0] == (line,)


def test_the_same_frames_inside_a_module_or_redistribution_keep_each_callers_line(mesh):
    model, x = nn.Sequential(nn.Sequential(Leaf())), DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
    with commtrace.trace() as tracer:
        for _ in range(2):
            lines = [next_line(offset) for offset in range(1, 5)]
            model(torch.ones(1))
            model(torch.ones(1))
            x.full_tensor()
            x.full_tensor()
    here = [[line for line in stack if line in lines] for (stack,) in rows(tracer, "stack")]
    assert here == [[line] for line in lines] * 2


class Switch(nn.Module):
    def forward(self, other):
        other.switch()


def call_with_frame_of(slots, function):
    """Moves the addresses of the frames inside."""
    names = {}
    exec("def call(f):\n" + "".join(f" v{slot} = 0\n" for slot in range(slots)) + " f()", names)
    names["call"](function)


def test_modules_that_greenlets_leave_out_of_order_give_no_later_call_a_wrong_line():
    skip_if_sanitized("greenlet switches stacks without telling the sanitizer")

    def overlap():
        main = greenlet.getcurrent()
        other = greenlet.greenlet(lambda: Switch()(main))
        Switch()(other)
        other.switch()

    def reduce():
        dist.all_reduce(torch.ones(1))

    with commtrace.trace() as tracer:
        call_with_frame_of(30, overlap)
        for slots in range(90):
            lines = [next_line(1), next_line(2)]
            call_with_frame_of(slots, reduce)
            call_with_frame_of(slots, reduce)
    assert [[line for line in stack if line in lines] for (stack,) in rows(tracer, "stack")] == [
        [line] for line in lines
    ] * 90


def test_backward_finds_nodes_from_far_back():
    model = nn.Sequential(*(Leaf() for _ in range(700)))
    with commtrace.trace() as tracer:
        model(torch.ones(1, requires_grad=True)).sum().backward()
    assert rows(tracer, "module", phase="backward") == [(str(index),) for index in reversed(range(700))]


def test_a_module_costs_no_python_call():
    model = nn.Sequential(nn.Identity(), Leaf())

    def python_calls():
        calls = []
        for profile in (None, lambda frame, event, _: event == "call" and calls.append(frame.f_code)):
            sys.setprofile(profile)
            model(torch.ones(1))
        sys.setprofile(None)
        return calls

    untraced = python_calls()
    with commtrace.trace():
        assert python_calls() == untraced


def test_nothing_is_left_in_torch_afterwards(mesh):
    from torch.distributed.tensor import _api, _dispatch, _redistribute

    owners = [nn.Module, torch.optim.Optimizer, dist.ProcessGroup, _api, _dispatch, _redistribute]

    def snapshot():
        return [dict(vars(owner)) for owner in owners], list(sys.meta_path), threading.active_count()

    with commtrace.trace():
        before_nested = snapshot()
        with commtrace.trace():
            pass
        assert snapshot() == before_nested
    before = snapshot()
    assert before != before_nested
    with commtrace.trace():
        train(Twice())
    assert snapshot() == before
    assert _dispatch.redistribute_local_tensor.__module__ == _redistribute.__name__


def test_a_root_can_be_entered_through_a_method():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Sequential(Leaf()), Leaf()])

        def generate(self, x):
            return [layer(x) for layer in (*self.layers, Leaf())]

    with commtrace.trace() as tracer:
        Model().generate(torch.ones(1))
    assert rows(tracer, "module") == [("layers.0.0",), ("layers.1",), ("",)]


def test_an_unregistered_helper_counts_as_whoever_calls_it():
    helper = Leaf()

    class Layer(nn.Module):
        def forward(self, x):
            return helper(x)

    with commtrace.trace() as tracer:
        train(nn.Sequential(Layer(), Layer()))
        helper(torch.ones(1))
    assert [module for (module,) in rows(tracer, "module")] == ["0", "1", "1", "0", ""]


def test_a_functional_collective_outside_any_module_gives_its_backward_a_line():
    with commtrace.trace() as tracer:
        line = next_line()
        gathered = funcol.all_gather_tensor_autograd(torch.ones(2, requires_grad=True), 0, dist.group.WORLD)
        gathered.exp().sum().backward()
    assert rows(tracer, "phase", "source") == [("other", line), ("backward", line)]


def backward_beside_a_busy_thread():
    stop = threading.Event()

    def call_modules():
        module = nn.Identity()
        while not stop.is_set():
            module(1)

    thread = threading.Thread(target=call_modules, daemon=True)
    with commtrace.trace() as tracer:
        thread.start()
        for _ in range(10):
            train(Leaf())
        stop.set()
        thread.join()
    return len(rows(tracer, phase="backward"))


def test_backward_does_not_deadlock_with_a_thread_that_holds_the_gil(two_ranks):
    assert two_ranks.run(backward_beside_a_busy_thread) == [10, 10]
