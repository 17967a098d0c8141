"""Every use that the debug layer makes of torch's private API."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.distributed.tensor import DTensor, Partial

from commtrace.capture.compat.versions import TESTED
from commtrace.errors import CommtraceError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise CommtraceError(
            f"torch {torch.__version__} has no {name.replace(':', '.')}, which commtrace.debug needs; "
            f"use {TESTED}"
        ) from error


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")

AsyncCollectiveTensor = _find("torch.distributed._functional_collectives:AsyncCollectiveTensor")
FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
OpOverload = _find("torch._ops:OpOverload")
correct_aliasing = _find("torch.utils._python_dispatch:return_and_correct_aliasing")
disabled_torch_function = _find("torch._C:_disabled_torch_function_impl")
gather_traceback = _find("torch._C._profiler:gather_traceback")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
no_torch_function = _find("torch._C:DisableTorchFunction")
symbolize_tracebacks = _find("torch._C._profiler:symbolize_tracebacks")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map = _find("torch.utils._pytree:tree_map")
tree_map_only = _find("torch.utils._pytree:tree_map_only")

_FAKE_MODE_KEY = _find("torch._C:_TorchDispatchModeKey.FAKE")
_SKIP_FRAME = _find("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
_call_boxed = _find("torch._C:_dispatch_call_boxed")
_compile_context = _find("torch._guards:CompileContext.try_get")
_count_modes = _find("torch._C:_len_torch_dispatch_stack")
_disable_dynamo = _find("torch:_disable_dynamo")
_flatten_by_spec = _find("torch.fx._pytree:tree_flatten_spec")
_frame_strategy = _find("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_graph_task = _find("torch._C:_current_graph_task_id")
_infrastructure_mode = _find("torch._C:_get_dispatch_mode")
_pop_mode = _find("torch._C:_pop_torch_dispatch_stack")
_push_mode = _find("torch._C:_push_on_torch_dispatch_stack")
_set_frame_strategy = _find("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_wait_tensor = _find("torch:ops._c10d_functional.wait_tensor")

_PROPAGATION_FILES = ("tensor/_sharding_prop.py", "tensor/_decompositions.py")
_COLLECTIVE_NAMESPACES = {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
_BOOKKEEPING_NAMESPACES = {"prim", "profiler"}
_BOOKKEEPING_OPERATORS = {"_wrap_tensor_autograd", "check_for_nan"}


def never_compiled(function: _Function) -> _Function:
    """Keep torch.compile out of `function` and its callees. Unlike a wrapper, this costs a call nothing."""
    _set_frame_strategy(function.__code__, _frame_strategy(_SKIP_FRAME, _SKIP_FRAME))
    return function


def outside_graphs(function: _Function) -> _Function:
    """Make compiled code break its graph to call `function`."""
    disabled: _Function = _disable_dynamo(function)
    return disabled


class ObservingMode(TorchDispatchMode):
    """A dispatch mode that only watches: compiled code and higher-order operators run as without it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # subclasses use `never_compiled`

    def call_from_below(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """From `__torch_dispatch__`, call `operator` with this mode active again, under all the others.

        There it sees what a tensor subclass does with the call, and the others see the same as ever.
        """
        others = []
        while _count_modes():
            others.append(_pop_mode(None))
        _push_mode(self)
        while others:
            _push_mode(others.pop())
        try:
            return operator(*args, **kwargs)
        finally:
            while (top := _pop_mode(None)) is not self:
                others.append(top)
            while others:
                _push_mode(others.pop())


@contextmanager
def tensors_unobserved() -> Iterator[None]:
    """Hide the debug layer's own copies from every mode, so that they appear in no log and no tree."""
    with _find("torch.utils._python_dispatch:_disable_current_modes")(), no_torch_function():
        yield


def in_fake_mode() -> bool:
    return _infrastructure_mode(_FAKE_MODE_KEY) is not None


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def in_compiler() -> bool:
    """Whether torch.compile is tracing on this thread."""
    return _compile_context() is not None


def in_sharding_propagation() -> bool:
    """Whether the DTensor operator being run is still working out its placements, with stand-in tensors."""
    boundary: CodeType = ObservingMode.call_from_below.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not boundary:
        if code.co_filename.endswith(_PROPAGATION_FILES):
            return True
        frame = frame.f_back
    return False


def is_bookkeeping(operator: Any) -> bool:
    return (
        operator.namespace in _BOOKKEEPING_NAMESPACES
        or operator.__name__.partition(".")[0] in _BOOKKEEPING_OPERATORS
    )


def is_collective(operator: Any) -> bool:
    """Whether a dispatched operator starts communication or waits for it."""
    if operator.namespace in _COLLECTIVE_NAMESPACES:
        return not is_bookkeeping(operator)
    return bool(operator.__name__.startswith("shard_dim_alltoall"))


def call_collective(operator: Any, args: Any, kwargs: Any) -> Any:
    """For real tensors. The usual call searches process groups for overrides, at five times the cost."""
    return _call_boxed(operator._handle, *args, **kwargs)


def script_class_name(value: Any) -> str:
    return str(value._type().name())


def wait_for(value: Any) -> None:
    """Wait for the collective behind a tensor or a boxed `Work`, if there is one."""
    if type(value) is torch.Tensor:  # a subclass does its own waiting
        _wait_tensor(value)
    elif isinstance(value, torch.ScriptObject) and script_class_name(value) == "Work":
        work = torch.distributed.Work.unbox(value)
        if work is not None:
            work.wait()


def copy_dtensor(tensor: DTensor) -> DTensor:
    """A detached copy, made without the dispatch that could redistribute a partial value."""
    local = tensor._local_tensor.detach().clone()
    placements = list(tensor.placements)
    for index, placement in enumerate(placements):
        # Reducing a masked partial uses up its mask, which the original still needs.
        mask = getattr(placement, "mask_buffer", None)
        if mask is not None and mask.data is not None:
            mask.apply_mask(local)
            placements[index] = Partial(placement.reduce_op)  # type: ignore[attr-defined]
    spec = tensor._spec
    if tuple(placements) != tensor.placements:
        spec = type(spec)(spec.mesh, tuple(placements), spec.tensor_meta)
    return DTensor(local, spec, requires_grad=False)


def structured_parameters(graph: torch.fx.Graph) -> list[str] | None:
    """The parameters of a graph that flattens nested arguments into its placeholders, or else None."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None:
        return None
    return [name.partition(":")[0].strip() for name in info.orig_args if name != "self"]


def flatten_arguments(graph: torch.fx.Graph, values: list[Any]) -> list[Any]:
    """The placeholders' values, from one value for each of `structured_parameters`."""
    spec = graph._codegen.pytree_info.in_spec  # type: ignore[attr-defined]
    parts = spec.children() if hasattr(spec, "children") else spec.children_specs
    arguments: Any = values
    if spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
        count = parts[0].num_children
        arguments = (values[:count], dict(zip(parts[1].context, values[count:], strict=True)))
    return list(graph.process_inputs(*_flatten_by_spec(arguments, spec)))
