import copy
import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._python_dispatch import TorchDispatchMode

from commtrace import CommtraceError, DebugMode
from tests.support.ranks import command

MM = """\
  torch.mm(dt: f32[8, 8][S(0)], dt: f32[8, 32][S(0)])
    aten::mm(dt: f32[8, 8][S(0)], dt: f32[8, 32][S(0)])
      redistribute_input(1, [S(0)] -> [R])
        _c10d_functional::all_gather_into_tensor(t: f32[1, 32], 8, 0)
        _c10d_functional::wait_tensor(t: f32[8, 32])
      aten::mm(t: f32[1, 8], t: f32[8, 32])"""


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, types))
        return func(*args, **(kwargs or {}))


def lines(mode, **options):
    return mode.debug_string(**options).splitlines()


def test_the_tree_of_a_sharded_mm_is_the_same_inside_and_after(x, y):
    with DebugMode() as mode:
        torch.mm(x, y).sum()
        inside = mode.debug_string()
    assert inside == mode.debug_string()
    assert inside.splitlines() == [
        *MM.splitlines(),
        "  <method 'sum' of 'torch._C.TensorBase' objects>(dt: f32[8, 32][S(0)])",
        "    aten::sum(dt: f32[8, 32][S(0)])",
        "      aten::sum(t: f32[1, 32])",
    ]


def test_operators_lists_each_line_with_its_kind(x, y):
    with DebugMode() as mode:
        torch.mm(x, y)
    kinds = ["function", "dtensor", "redistribution", "collective", "collective", "local"]
    assert [call.kind for call in mode.operators] == kinds
    assert [call.op for call in mode.operators[:2]] == [torch.mm, torch.ops.aten.mm.default]
    assert ["  " * (call.depth + 1) + str(call) for call in mode.operators] == lines(mode)


def test_the_switches_leave_out_functions_and_local_operators(x, y):
    with DebugMode(record_torchfunction=False, record_realtensor=False) as mode:
        torch.mm(x, y)
    assert lines(mode) == [line[2:] for line in MM.splitlines()[1:3]]
    assert "all_gather group=" in lines(mode, comms=True)[2]


def test_backward_nests_under_its_call(mesh, x):
    weight = DTensor.from_local(torch.ones(1, 32), mesh, [Shard(0)]).requires_grad_()
    loss = torch.mm(x, weight).sum()
    with DebugMode() as mode:
        loss.backward()
    root, *rest = mode.operators
    assert lines(mode)[0].startswith("  torch._tensor.backward(dt: f32[][P], gradient=None, ")
    assert all(call.depth > 0 for call in rest)
    assert "aten::mm" in [call.name for call in root.children if call.kind == "dtensor"]


def test_a_custom_function_shows_both_directions():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    value = torch.ones(2, requires_grad=True)
    with DebugMode(record_torchfunction=False) as mode:
        Double.apply(value).sum().backward()
    assert [line for line in lines(mode) if "mul" in line] == [
        "  aten::mul.Tensor(t: f32[2], 2)",
        "  aten::mul.Tensor(t: f32[2], 3)",
    ]


def test_einsum_on_two_mesh_dimensions_shows_its_decomposition(fake_world):
    mesh = init_device_mesh("cpu", (4, 2))
    a = DTensor.from_local(torch.ones(16, 6, 8), mesh, [Partial(), Replicate()])
    b = DTensor.from_local(torch.ones(8, 4, 4), mesh, [Replicate(), Partial()])
    with DebugMode() as mode:
        torch.einsum("bld,dnh->blnh", a, b)
    assert lines(mode)[:3] == [
        "  torch.functional.einsum(bld,dnh->blnh, dt: f32[16, 6, 8][P, R], dt: f32[8, 4, 4][R, P])",
        "    aten::unsqueeze(dt: f32[16, 6, 8][P, R], 3)",
        "      aten::unsqueeze(t: f32[16, 6, 8], 3)",
    ]
    assert "    aten::bmm(dt: f32[1, 96, 8][P, R], dt: f32[1, 8, 16][R, P])" in lines(mode)


def test_an_explicit_redistribution_hides_its_plumbing(mesh, y):
    with DebugMode() as mode:
        y.redistribute(mesh, [Replicate()])
    assert lines(mode) == [
        "  redistribute([S(0)] -> [R])",
        "    _c10d_functional::all_gather_into_tensor(t: f32[1, 32], 8, 0)",
        "    _c10d_functional::wait_tensor(t: f32[8, 32])",
    ]


def test_a_deferred_wait_shows_where_it_happens(mesh, y):
    pending = y.redistribute(mesh, [Replicate()], async_op=True).to_local()
    with DebugMode() as mode:
        torch.neg(pending)
    assert [call.name for call in mode.operators] == [
        "torch.neg",
        "_c10d_functional::wait_tensor",
        "aten::neg",
    ]


@pytest.mark.parametrize("function", [torch.tanh, torch.nn.functional.softplus, torch.nn.functional.mish])
def test_sharding_propagation_is_hidden_so_the_first_call_reads_like_the_second(mesh, function):
    value = DTensor.from_local(torch.ones(3, 17), mesh, [Shard(0)])
    trees = []
    for _ in range(2):
        with DebugMode(record_faketensor=True) as mode:
            function(value)
        trees.append(lines(mode))
    assert trees[0] == trees[1]
    assert len(trees[0]) == 3


def test_bookkeeping_is_shown_on_request(mesh, x):
    other = DTensor.from_local(torch.ones(1, 19), mesh, [Shard(0)])
    with DebugMode(record_faketensor=True, record_bookkeeping=True) as mode:
        torch.mm(x, other).shape  # noqa: B018
    assert "aten::mm(ft: f32[8, 8], ft: f32[8, 19])" in mode.debug_string()
    assert lines(mode)[-1] == "  torch.Tensor.shape.__get__(dt: f32[8, 19][S(0)])"


def test_plain_tensors_show_keywords_last_and_shapes_as_they_were():
    value = torch.ones(2, 3)
    with DebugMode() as mode:
        torch.add(value, value, alpha=2)
        assert value.size(0) == value.shape[0] == len(value)
        value.T  # noqa: B018
        torch.cat([value, value])
    value.resize_(7)
    assert lines(mode) == [
        "  torch.add(t: f32[2, 3], t: f32[2, 3], alpha=2)",
        "    aten::add.Tensor(t: f32[2, 3], t: f32[2, 3], alpha=2)",
        "  aten::permute(t: f32[2, 3], [1, 0])",
        "  torch.cat(['t: f32[2, 3]', 't: f32[2, 3]'])",
        "    aten::cat(['t: f32[2, 3]', 't: f32[2, 3]'])",
    ]


@pytest.mark.parametrize("recorded", [True, False])
def test_fake_operators_are_recorded_on_request(recorded):
    with FakeTensorMode():
        value = torch.ones(8, 8)
    with DebugMode(record_faketensor=recorded) as mode:
        torch.mm(value, value)
    expected = ["  torch.mm(ft: f32[8, 8], ft: f32[8, 8])", "    aten::mm(ft: f32[8, 8], ft: f32[8, 8])"]
    assert lines(mode) == expected[: 1 + recorded]


def test_a_dtensor_of_fake_tensors_shows_its_collectives_and_no_propagation(mesh):
    with FakeTensorMode():
        x, y = (DTensor.from_local(torch.ones(1, width), mesh, [Shard(0)]) for width in (8, 32))
        with DebugMode(record_faketensor=True) as mode:
            torch.mm(x, y)
    assert mode.debug_string() == MM.replace("(t:", "(ft:").replace(" t:", " ft:")


@pytest.mark.parametrize("inner", [Spy, nullcontext])
@pytest.mark.parametrize("outer", [Spy, CommDebugMode, nullcontext])
def test_other_modes_do_not_change_the_tree(x, y, inner, outer):
    with outer(), DebugMode() as mode, inner():
        torch.mm(x, y)
    assert mode.debug_string() == MM


def test_an_outer_mode_still_sees_the_dtensor_operator(x, y):
    with Spy() as spy, DebugMode():
        torch.mm(x, y)
    assert spy.seen == [(torch.ops.aten.mm.default, (DTensor,))]


def test_an_inner_mode_that_skips_dtensor_operators_leaves_the_rest(x, y):
    with DebugMode() as mode, CommDebugMode() as counter:
        torch.mm(x, y)
    assert [call.name for call in mode.operators if call.kind != "function"][:2] == [
        "redistribute_input",
        "_c10d_functional::all_gather_into_tensor",
    ]
    assert counter.get_total_counts() == 1


def test_two_debug_modes_record_the_same_tree(x, y):
    with DebugMode() as outer, DebugMode() as inner:
        torch.mm(x, y)
    assert outer.debug_string() == inner.debug_string() == MM


def test_each_with_starts_a_new_tree_and_cannot_be_entered_twice():
    mode = DebugMode(record_torchfunction=False)
    for size in (1, 2):
        with mode, pytest.raises(CommtraceError, match="already active"):
            torch.neg(torch.ones(size))
            mode.__enter__()
    assert lines(mode)[1:] == ["  aten::neg(t: f32[2])"]


def test_the_call_that_raised_is_marked_and_recording_goes_on(y):
    with pytest.raises(RuntimeError, match="size of tensor"), DebugMode() as mode:
        with pytest.raises(RuntimeError):
            torch.mm(y, y)
        torch.add(y.to_local(), torch.ones(5))
    marked = [line for line in lines(mode) if "# raised RuntimeError: " in line]
    assert [line.partition("  #")[0] for line in marked] == [
        "    aten::mm(dt: f32[8, 32][S(0)], dt: f32[8, 32][S(0)])",
        "    aten::add.Tensor(t: f32[1, 32], t: f32[5])",
    ]
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


def test_a_library_adds_its_own_redistribution(fake_world):
    value = torch.ones(4)
    with DebugMode() as mode:
        with mode.record_redistribute_calls(0, [Partial()], [Replicate()]):
            dist.all_reduce(value)
        with pytest.raises(KeyError), mode.record_redistribute_calls(1, "rows", "columns"):
            raise KeyError("layout")
    first, collective, second = lines(mode, comms=True)
    assert first.startswith("  redistribute_input(0, [P] -> [R])  # collectives=1 bytes=16->16 time")
    assert collective.startswith(
        "    c10d::allreduce_(['t: f32[4]'], <ProcessGroup>, <ReduceOp>, None, False)"
    )
    assert second.startswith("  redistribute_input(1, rows -> columns)")
    assert second.endswith("raised KeyError: 'layout'")


def test_no_tensor_outlives_its_last_use(mesh, x):
    gc.disable()
    try:
        with DebugMode() as mode:
            local = torch.ones(1, 32)
            product = torch.mm(x, DTensor.from_local(local, mesh, [Shard(0)]))
            references = [weakref.ref(local), weakref.ref(product)]
            del local, product
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert mode.operators


def test_a_dtensor_can_be_copied_deeply(x):
    with DebugMode() as mode:
        twin = copy.deepcopy(x)
    assert twin.placements == x.placements and "__deepcopy__" in mode.debug_string()


def test_another_thread_does_not_disturb_the_tree(mesh, y):
    worker = threading.Thread(target=y.redistribute, args=(mesh, [Replicate()]))
    with DebugMode() as mode, mode.record_redistribute_calls(0, "a", "b"):
        worker.start()
        worker.join()
    assert lines(mode) == ["  redistribute_input(0, a -> b)", "  redistribute([S(0)] -> [R])"]


def test_a_higher_order_operator_runs():
    with DebugMode() as mode:
        result = torch.ops.higher_order.cond(torch.tensor(False), torch.neg, torch.exp, (torch.zeros(1),))
    assert result.item() == 1
    assert "  torch.ops.higher_order.cond(t: b8[], <neg>, <exp>, ('t: f32[1]',))" in lines(mode)


def test_the_tools_need_no_native_build_without_a_process_group():
    script = """
import sys, torch
from commtrace.debug import *
with DebugMode() as mode, dispatch_logging(), capture_logs_with_logging_tensor_mode() as logs:
    DebugInterpreter(torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU()))).run(torch.ones(1))
assert "polars" not in sys.modules
assert "aten::relu" in mode.debug_string(comms=True) and logs and mode.run.collectives.is_empty()
assert "commtrace.capture.recording" not in sys.modules
"""
    result = command("-c", script)
    assert result.returncode == 0, result.stderr
