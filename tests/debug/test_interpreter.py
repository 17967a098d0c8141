import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

from commtrace import CommtraceError
from commtrace.debug import DebugInterpreter, run_interpreter_to_node, run_interpreter_with_captures

ONE = torch.ones(2)


def scaled(input, other, scale=3.0):
    total = torch.add(input, other)
    return torch.relu(total).mul_(scale)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, pair, shift):
        return {"out": torch.relu(self.linear(pair[0]) * pair[1] + shift)}


TRACERS = {
    "symbolic_trace": lambda block, pair: symbolic_trace(block),
    "make_fx": lambda block, pair: make_fx(lambda pair, shift: block(pair, shift))(pair, ONE.clone()),
    "export": lambda block, pair: torch.export.export(block, (pair,), {"shift": ONE.clone()}),
    "exported module": lambda block, pair: torch.export.export(block, (pair, ONE.clone())).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_takes_and_returns_what_its_module_does(tracer):
    block, pair, shift = Block(), (torch.rand(2), torch.rand(2)), torch.rand(2) + 5
    interpreter = DebugInterpreter(TRACERS[tracer](block, pair), ["relu"])
    expected = block(pair, shift)
    for result in (interpreter.run(pair, shift), interpreter.run(shift=shift, pair=pair)):
        torch.testing.assert_close(result, expected)
    torch.testing.assert_close(interpreter.captured, {"relu": expected["out"]})
    assert not interpreter.stopped and interpreter.stop_output is None and interpreter.collectives == {}
    with pytest.raises(CommtraceError, match="missing 'shift'"):
        interpreter.run(pair)


def test_keywords_bind_and_defaults_are_honoured():
    interpreter = DebugInterpreter(symbolic_trace(scaled))
    assert interpreter.run(other=ONE, input=ONE).tolist() == [6, 6]
    assert interpreter.run(ONE, ONE, scale=2).tolist() == [4, 4]


def test_make_fx_placeholders_answer_to_the_functions_own_names_too():
    interpreter = DebugInterpreter(make_fx(lambda a, b: a - b)(ONE, ONE * 2))
    assert interpreter.run(b=ONE, a_1=ONE * 3).tolist() == [2, 2]


def test_starred_parameters_take_the_rest():
    class Starred(torch.nn.Module):
        def forward(self, first, *rest, **named):
            return first + rest[0] * named["self"]

    assert DebugInterpreter(symbolic_trace(Starred())).run(1, 2, self=3) == 7


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        ((), {}, "is missing 'input', 'other'"),
        ((1, 2), {"scal": 1}, "got unexpected 'scal'"),
        ((1, 2), {"other": 1}, "got two values for 'other'"),
        ((1, 2, 3, 4), {}, "got 4 positional arguments"),
    ],
)
def test_a_bad_call_names_the_argument(args, kwargs, problem):
    with pytest.raises(CommtraceError) as error:
        DebugInterpreter(symbolic_trace(scaled)).run(*args, **kwargs)
    assert str(error.value) == f"the graph takes (input, other, scale), but {problem}"


def test_bad_nodes_and_graphs_are_refused_at_once():
    graph = symbolic_trace(scaled)
    with pytest.raises(CommtraceError, match="no node 'relo'; did you mean 'relu'"):
        DebugInterpreter(graph, ["relo"])
    with pytest.raises(CommtraceError, match="no node 'zzz'; its nodes are input_1, other"):
        run_interpreter_to_node(graph, "zzz", ONE, ONE)
    with pytest.raises(CommtraceError, match="a Block is not a graph"):
        DebugInterpreter(Block())


def test_captures_are_detached_copies_that_later_writes_do_not_reach():
    captured = run_interpreter_with_captures(
        symbolic_trace(scaled), ["relu"], ONE.clone().requires_grad_(), ONE
    )
    assert captured["relu"].tolist() == [2, 2] and not captured["relu"].requires_grad


def test_nested_outputs_are_copied_and_each_run_starts_afresh():
    graph = symbolic_trace(lambda v: (v.split(1), v.max(dim=0), v.size()))
    interpreter, value = DebugInterpreter(graph, ["split", "max_1", "size"]), torch.tensor([1.0, 2.0])
    interpreter.run(value)
    first = interpreter.captured
    interpreter.run(value.zero_())
    assert [piece.item() for piece in first["split"]] == [1, 2] and first["max_1"].values == 2
    assert first["size"].numel() == 2
    assert interpreter.captured["max_1"].values == 0


def test_a_stopped_run_returns_that_nodes_output_and_runs_nothing_later():
    interpreter = DebugInterpreter(symbolic_trace(scaled), ["add", "mul_"], stop_at_node="relu")
    result = interpreter.run(ONE, ONE)
    assert interpreter.stopped and interpreter.stop_output is result and result.tolist() == [2, 2]
    assert list(interpreter.captured) == ["add"]
    assert run_interpreter_to_node(symbolic_trace(scaled), "scale", ONE, other=ONE) == 3


def test_a_failed_run_keeps_its_captures_and_the_exception():
    interpreter = DebugInterpreter(symbolic_trace(scaled), "relu")
    with pytest.raises(RuntimeError, match="size of tensor"):
        interpreter.run(ONE, ONE, torch.ones(3))
    assert list(interpreter.captured) == ["relu"]


@pytest.mark.parametrize("collect", [True, False])
def test_values_are_kept_only_without_garbage_collection(collect):
    interpreter = DebugInterpreter(symbolic_trace(scaled), garbage_collect_values=collect)
    result = weakref.ref(interpreter.run(ONE, ONE))
    assert (result() is None) == collect
    assert ("add" in map(str, interpreter.env)) != collect


@pytest.mark.parametrize("exported", [False, True])
def test_each_node_on_dtensors_has_its_own_communication(x, y, exported):
    class Product(torch.nn.Module):
        def forward(self, a, b):
            return torch.mm(a.relu(), b).sum()

    example = (torch.ones(8, 8), torch.ones(8, 32))
    graph = torch.export.export(Product(), example) if exported else symbolic_trace(Product())
    interpreter = DebugInterpreter(graph, ["mm", "sum_1"])
    for _ in range(2):
        interpreter.run(x, y)
    assert {
        name: [(tag.op, tag.out_bytes) for tag in tags] for name, tags in interpreter.collectives.items()
    } == {"mm": [("all_gather", 1024)]}
    assert interpreter.captured["mm"].placements == (Shard(0),)
    assert interpreter.captured["sum_1"].placements[0].is_partial()


def _capture_before_the_wait():
    value = torch.full((200_000,), dist.get_rank() + 1.0)
    graph = make_fx(lambda v: funcol.all_reduce(v, "sum", dist.group.WORLD) * 2, tracing_mode="fake")(value)
    return run_interpreter_with_captures(graph, ["all_reduce"], value)["all_reduce"].unique().tolist()


def test_a_collectives_output_is_captured_once_it_is_complete(two_ranks):
    assert two_ranks.run(_capture_before_the_wait) == [[3], [3]]


def _capture_a_sharded_embedding():
    mesh, table, rows = init_device_mesh("cpu", (2,)), torch.arange(8.0).view(4, 2), torch.tensor([3, 0])
    interpreter = DebugInterpreter(symbolic_trace(lambda t, r: torch.embedding(t, r)), ["embedding"])
    result = interpreter.run(
        distribute_tensor(table, mesh, [Shard(0)]), distribute_tensor(rows, mesh, [Replicate()])
    )
    return interpreter.captured["embedding"].full_tensor().tolist(), result.full_tensor().tolist()


def test_reading_a_captured_masked_partial_leaves_the_original_usable(two_ranks):
    assert two_ranks.run(_capture_a_sharded_embedding) == [([[6, 7], [0, 1]],) * 2] * 2
