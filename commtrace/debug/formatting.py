"""The one formatter of tensors, arguments and tags.

It runs no operator, and no `repr` of an object that it does not know: printing a tensor can communicate.
Callers switch torch functions off, so that reading a shape is not itself a call for a mode to see.
"""

import enum
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor, Placement

from commtrace.capture.context.placements import format_placement, format_placements
from commtrace.capture.observer import CollectiveTag
from commtrace.debug import internals

_DTYPE_FAMILIES = {"bfloat": "bf", "bits": "b", "complex": "c", "float": "f", "int": "i", "uint": "u"}
_IRREGULAR_DTYPES = {"bool": "b8", "bits8": "b8x1", "bits16": "b16x1"}
_SCALARS = frozenset(
    {bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format, ReduceOp.RedOpType}
)
_SAFE_TO_PRINT: tuple[Any, ...] = (
    *_SCALARS,
    *(numbers.Number, enum.Enum, bytes, range, type, type(Ellipsis)),
    *(torch.Size, torch.layout, torch.SymBool, torch.SymFloat, torch.SymInt),
)
# Also ends the recursion into a list that holds itself.
_DEEPEST_NESTING = 8
_MOST_ITEMS = 100


@functools.cache
def abbreviate(dtype: torch.dtype) -> str:
    """`f32` for float32. It follows a rule, not a list, so that new dtypes have one too."""
    name = str(dtype).removeprefix("torch.")
    if name in _IRREGULAR_DTYPES:
        return _IRREGULAR_DTYPES[name]
    family = "|".join(_DTYPE_FAMILIES)
    return re.sub(rf"({family})(?=\d)", lambda match: _DTYPE_FAMILIES[match[1]], name).replace("_", "")


def _format_sizes(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{abbreviate(dtype)}{[*shape]}"


_format_common_sizes = functools.lru_cache(maxsize=4096)(_format_sizes)


def _or_else(show: Callable[[Any], str], value: Any, fallback: Callable[[Any], str]) -> str:
    """A value's own error comes again. One that does not is a signal handler's, and must reach the job."""
    try:
        return show(value)
    except Exception:
        try:
            show(value)
        except Exception:
            return fallback(value)
        raise


def _format_hashable_type(tensor: torch.Tensor) -> str:
    return _format_common_sizes(tensor.dtype, tensor.shape)


def _format_unusual_type(tensor: torch.Tensor) -> str:
    """Symbolic sizes have no hash. A strided nested tensor and an uninitialised parameter have no sizes."""
    dtype = tensor.dtype
    return _or_else(
        lambda each: _format_sizes(dtype, each.shape), tensor, lambda _: f"{abbreviate(dtype)}[?]"
    )


def _format_local_type(tensor: torch.Tensor) -> str:
    return _or_else(_format_hashable_type, tensor, _format_unusual_type)


def format_type(tensor: torch.Tensor) -> str:
    """`f32[8, 8]`, and `f32[8, 8][S(0)]` for a DTensor."""
    text = _format_local_type(tensor)
    return text + format_placements(tensor.placements) if isinstance(tensor, DTensor) else text


def format_tensor(tensor: torch.Tensor) -> str:
    if isinstance(tensor, DTensor):
        return "dt: " + format_type(tensor)
    return ("ft: " if isinstance(tensor, internals.FakeTensor) else "t: ") + _format_local_type(tensor)


def format_object(value: Any, show: Callable[[Any], str] = repr) -> str:
    """Anything but a tensor or a container. The text holds no address, so that two runs read the same."""
    if type(value) is torch.ScriptObject:
        return f"<{internals.script_class_name(value)}>"
    if isinstance(value, _SAFE_TO_PRINT):
        return show(value)
    if isinstance(value, Placement):
        return format_placement(value)
    return f"<{value.__name__ if inspect.isroutine(value) else type(value).__name__}>"


def _join(items: Iterable[str], count: int) -> str:
    text = ", ".join(islice(items, _MOST_ITEMS))
    return text if count <= _MOST_ITEMS else f"{text}, ... {count - _MOST_ITEMS} more"


def _format_nested(value: Any, depth: int = 0) -> str:
    if type(value) in _SCALARS:
        return repr(value)
    if issubclass(type(value), torch.Tensor):
        return f"'{format_tensor(value)}'"
    if depth > _DEEPEST_NESTING:
        return "..."
    if isinstance(value, (list, tuple)) and type(value) is not torch.Size:
        items = _join((_format_nested(item, depth + 1) for item in value), len(value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        pairs = (": ".join(_format_nested(part, depth + 1) for part in pair) for pair in value.items())
        return f"{{{_join(pairs, len(value))}}}"
    if isinstance(value, slice):
        return "slice" + _format_nested((value.start, value.stop, value.step), depth)
    return format_object(value, repr if depth else str)


def format_value(value: Any) -> str:
    """One argument. Tensors and strings are quoted only inside a container."""
    kind = type(value)
    if kind is torch.Tensor:
        return "t: " + _format_local_type(value)
    if kind is str:
        return str(value) if value.isprintable() else repr(value)
    if kind in _SCALARS:
        return str(value)
    if kind is torch.ScriptObject:
        return format_object(value)
    # A half-built object, as in deepcopy's memo, must not fail the job.
    show = format_tensor if issubclass(kind, torch.Tensor) else _format_nested
    return _or_else(show, value, lambda _: f"<{kind.__name__}>")


def format_arguments(
    args: Iterable[Any], kwargs: Mapping[str, Any] | None, show: Callable[[Any], str] = format_value
) -> str:
    if not kwargs:
        return ", ".join(map(show, args))
    return ", ".join([*map(show, args), *[f"{name}={show(value)}" for name, value in kwargs.items()]])


def format_error(error: BaseException) -> str:
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def format_tag(tag: CollectiveTag) -> str:
    """Sizes read `in->out`: what this rank supplies, and what it gets."""
    parts = [tag.op, f"group={format_value(tag.group)}", f"elements={tag.in_numel}->{tag.out_numel}"]
    if tag.dtype is not None:
        parts.append(f"dtype={tag.dtype}")
    if tag.in_splits is not None or tag.out_splits is not None:
        parts.append(f"splits={tag.in_splits}->{tag.out_splits}")
    return " ".join([*parts, format_bytes([tag])])


def format_bytes(tags: Sequence[CollectiveTag]) -> str:
    return f"bytes={sum(tag.in_bytes for tag in tags)}->{sum(tag.out_bytes for tag in tags)}"


def with_notes(line: str, notes: Sequence[str]) -> str:
    return f"{line}  # {'; '.join(notes)}" if notes else line
