"""No tool raises inside or around torch.compile, or changes what it compiles."""

import logging

import pytest
import torch

from commtrace.debug import (
    DebugInterpreter,
    DebugMode,
    LoggingTensor,
    capture_logs,
    capture_logs_with_logging_tensor_mode,
    dispatch_logging,
    log_input,
)

TOOLS = [DebugMode, dispatch_logging, capture_logs_with_logging_tensor_mode]


@pytest.fixture(autouse=True)
def fresh_compiler(caplog):
    caplog.set_level(logging.DEBUG, "commtrace.dispatch")
    yield
    torch.compiler.reset()


class Backend:
    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
        return graph.forward


@pytest.mark.parametrize("tool", TOOLS)
def test_a_function_compiles_once_and_whole_under_a_tool(tool):
    backend, value = Backend(), torch.arange(3.0)
    function = torch.compile(lambda v: log_input("v", v) or v.sin().cos(), backend=backend, fullgraph=True)
    for _ in range(3):
        with tool():
            result = function(value)
    assert torch.equal(result, value.sin().cos())
    assert backend.graphs == [["sin", "cos"]]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_can_be_entered_inside_compiled_code(tool):
    @torch.compile(backend="eager")
    def function(value):
        with tool():
            value = value.sin()
            torch._dynamo.graph_break()
            value = value + 1
        return value.cos()

    value = torch.arange(3.0)
    for _ in range(2):
        assert torch.equal(function(value), (value.sin() + 1).cos())
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


def test_compiled_dtensor_code_shows_what_runs_and_nothing_of_the_tracing(x, y, caplog):
    function = torch.compile(lambda a, b: torch.mm(a, b).sum(), backend="aot_eager", fullgraph=True)
    y.requires_grad_()
    trees = []
    for _ in range(2):
        y.grad = None
        with dispatch_logging(), DebugMode(record_faketensor=True) as mode:
            function(x, y).backward()
        trees.append(mode.debug_string())
    assert trees[0] == trees[1]
    assert "all_gather group=" in mode.debug_string(comms=True)
    assert "op=aten.mm" not in caplog.text


def test_a_logging_tensor_and_the_interpreter_run_inside_compiled_code():
    interpreter = DebugInterpreter(torch.fx.symbolic_trace(lambda v: v * 2), ["mul"])
    with capture_logs() as logs:
        result = torch.compile(lambda v: interpreter.run(v.neg()), backend="eager")(
            LoggingTensor(torch.ones(1))
        )
    assert result.tolist() == interpreter.captured["mul"].tolist() == [-2]
    assert any("aten.neg" in line for line in logs)
