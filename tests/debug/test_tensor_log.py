import copy
import logging
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal import logging_tensor as torchs

from commtrace import debug
from commtrace.debug import (
    LoggingTensor,
    LoggingTensorMode,
    LoggingTensorReentrant,
    capture_logs,
    capture_logs_with_logging_tensor_mode,
    log_input,
)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0].square()


def accumulate(value):
    for _ in range(2):
        Cube.apply(value).sum().backward()


PROGRAMS = {
    "gradient": lambda v: torch.autograd.grad((v * v).sum(), v),
    "custom function": accumulate,
    "keywords": lambda v: torch.add(v, v, alpha=2).to(torch.float64).div(2, rounding_mode="floor"),
    "out": lambda v: torch.neg(v.detach(), out=torch.zeros_like(v)),
    "lists": lambda v: torch.cat(v.split(1), dim=1)[:, v[0].long()].max(dim=0),
    "scalar": lambda v: v.sum().item(),
    "plain operand": lambda v: v + torch.ones(2),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("is_mode", [False, True])
def test_lines_are_those_of_torchs_own_logging_tensor(program, is_mode, monkeypatch):
    # torch turns this off for good, and pytest then tries to format its records.
    monkeypatch.setattr(torchs.logger, "propagate", True)

    def log(library):
        value = torch.ones(2, 2, requires_grad=True)
        if is_mode:
            capture = library.capture_logs_with_logging_tensor_mode()
        else:
            capture, value = library.capture_logs(), library.LoggingTensor(value, requires_grad=True)
        with capture as logs:
            library.log_input("value", value)
            PROGRAMS[program](value)
        return logs

    assert log(debug) == log(torchs)
    assert log(debug)[0] == "$0: f32[2, 2] = input('value')"


def test_autograd_follows_the_wrapper():
    value = LoggingTensor(torch.tensor([3.0]), requires_grad=True)
    (value * value).sum().backward()
    assert value.grad.tolist() == [6] and not value.elem.requires_grad


@pytest.mark.parametrize("kind", [LoggingTensor, LoggingTensorReentrant])
def test_autograd_follows_the_inner_tensor(kind):
    inner = torch.tensor([3.0], requires_grad=True)
    square = kind(inner) * kind(inner)
    assert type(square) is kind and not square.requires_grad
    square.elem.sum().backward()
    assert inner.grad.tolist() == [6]
    with torch.no_grad():
        assert not (kind(inner) * 2).elem.requires_grad


def test_the_wrapper_behaves_like_its_tensor():
    inner = torch.arange(6).view(2, 3).t()
    value = LoggingTensor(inner.clone())
    assert (value.stride(), value.dtype) == (inner.stride(), inner.dtype)
    assert copy.deepcopy(value).tolist() == inner.tolist()
    assert value.unsqueeze_(0).shape == value.elem.shape == (1, 3, 2)
    assert (value + LoggingTensorReentrant(inner)).elem.tolist() == [(inner * 2).tolist()]
    assert f"{LoggingTensor(torch.ones(1))}" == "LoggingTensor(tensor([1.]))"


def test_ids_are_weakly_held_and_never_reused():
    with capture_logs_with_logging_tensor_mode(python_tb=True) as (logs, _):
        for _ in range(20):
            reference = weakref.ref(torch.ones(1))
            assert reference() is None
    assert [line.partition(":")[0] for line in logs] == [f"${number}" for number in range(20)]


def test_captures_nest_and_touch_no_logger():
    def loggers():
        found = [logging.root, *logging.root.manager.loggerDict.values()]
        return [dict(vars(each), handlers=[*each.handlers]) for each in found if hasattr(each, "handlers")]

    first, second = LoggingTensor(torch.ones(1)), LoggingTensor(torch.ones(1))
    before = loggers()
    with capture_logs() as outer:
        log_input("first", first)
        with pytest.raises(KeyError), capture_logs() as inner:
            second.neg()
            raise KeyError
        log_input("first", first)
    first.neg()
    assert inner == ["$1: f32[1] = torch._ops.aten.neg.default($0)"]
    assert outer[1:] == ["$2: f32[1] = torch._ops.aten.neg.default($1)", outer[0]]
    assert loggers() == before


def test_each_nested_mode_logs_the_operator():
    value = torch.ones(1)
    with capture_logs(is_mode=True) as logs, LoggingTensorMode(), LoggingTensorMode():
        value.neg()
    assert logs == ["$1: f32[1] = torch._ops.aten.neg.default($0)"] * 2


def test_each_line_has_a_symbolized_traceback():
    def culprit():
        return torch.ones(1).neg()

    with capture_logs_with_logging_tensor_mode(python_tb=True, script_tb=True) as (logs, tracebacks):
        culprit()
    assert len(logs) == len(tracebacks) == 2
    for frames in tracebacks:
        assert {
            "name": "culprit",
            "filename": __file__,
            "line": culprit.__code__.co_firstlineno + 1,
        } in frames


def test_a_plain_matrix_stays_on_one_line():
    with capture_logs() as logs:
        LoggingTensor(torch.ones(2, 2)) + torch.eye(2)
    assert logs == ["$1: f32[2, 2] = torch._ops.aten.add.Tensor($0, tensor([[1., 0.], [0., 1.]]))"]


def test_dtensors_show_placements_and_collectives_their_tag(x, y):
    value = torch.ones(3)
    with capture_logs_with_logging_tensor_mode() as logs:
        torch.mm(x, y)
        dist.all_reduce(value)
    assert logs[0] == (
        "$2: f32[8, 32][S(0)] = torch._ops.aten.mm.default($0, $1)"
        "  # all_gather group=0 elements=32->256 dtype=float32 bytes=128->1024"
    )
    assert "c10d.allreduce_.default(['$3'], <ProcessGroup>, " in logs[1]
    assert logs[1].endswith("# all_reduce group=0 elements=3->3 dtype=float32 bytes=12->12")


def test_a_wrapped_dtensor_shows_both_too(x, y):
    with capture_logs() as logs:
        torch.mm(LoggingTensor(x), LoggingTensor(y))
    assert logs[0].startswith("$2: f32[8, 32][S(0)] = torch._ops.aten.mm.default($0, $1)  # all_gather ")
