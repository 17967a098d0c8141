"""A log record on entering and on leaving each DTensor operator."""

import logging
import threading
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from commtrace.capture.observer import CollectiveTag
from commtrace.debug import internals
from commtrace.debug.formatting import format_bytes, format_error, format_tensor, format_value
from commtrace.debug.tags import TagCollector

LOGGER = logging.getLogger("commtrace.dispatch")


def _describe_tensor(tensor: torch.Tensor) -> str:
    text = format_tensor(tensor)
    return f"{text} mesh={list(tensor.device_mesh.shape)}" if isinstance(tensor, DTensor) else text


def _describe_result(result: Any) -> str:
    if isinstance(result, (list, tuple)):
        return f"{type(result).__name__}(len={len(result)})"
    return _describe_tensor(result) if isinstance(result, torch.Tensor) else format_value(result)


def _log(event: str, operator: Any, details: str, **fields: int) -> None:
    rank = dist.get_rank() if dist.is_initialized() else None
    values = (event, str(operator), rank, details)
    message = "dispatch %s: op=%s rank=%s %s"
    record = LOGGER.makeRecord(LOGGER.name, logging.DEBUG, __file__, 0, message, values, None)
    # Not through `extra`, which raises if the job's own record factory has already set a `rank`.
    record.__dict__.update(rank=rank, **fields)
    LOGGER.handle(record)


def _log_enter(operator: Any, args: Any, kwargs: Any) -> None:
    leaves = internals.tree_leaves((args, kwargs))
    with internals.no_torch_function():
        tensors = ", ".join(_describe_tensor(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))
    _log("enter", operator, f"args={len(args)} kwargs={len(kwargs)} tensors=({tensors})")


def _log_exit(operator: Any, outcome: str, tags: list[CollectiveTag]) -> None:
    _log(
        "exit",
        operator,
        f"collectives={len(tags)} {format_bytes(tags)} {outcome}",
        in_bytes=sum(tag.in_bytes for tag in tags),
        out_bytes=sum(tag.out_bytes for tag in tags),
    )


class _Progress(threading.local):
    # With nested blocks, as under `--log-dispatch`, every mode sees the operator. The first one logs it.
    logging_operator = False


_progress = _Progress()


class _DispatchLog(internals.ObservingMode):
    def __init__(self, collector: TagCollector) -> None:
        super().__init__()
        self._collector = collector

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            not LOGGER.isEnabledFor(logging.DEBUG)
            or _progress.logging_operator
            or not any(issubclass(each, DTensor) for each in types)
            or internals.is_bookkeeping(func)
            or internals.in_compiler()
        ):
            return func(*args, **kwargs)
        with self._collector.span() as tags:
            _log_enter(func, args, kwargs)
            _progress.logging_operator = True
            try:
                result = func(*args, **kwargs)
            except BaseException as error:
                _log_exit(func, f"raised={format_error(error)}", tags)
                raise
            finally:
                _progress.logging_operator = False
        with internals.no_torch_function():
            outcome = f"result={_describe_result(result)}"
        _log_exit(func, outcome, tags)
        return result


# Lower case, like the standard library's context managers. A generator could not resume compiled code.
class dispatch_logging:
    """Log each DTensor operator inside the `with` to the logger `commtrace.dispatch`, at DEBUG."""

    @internals.outside_graphs
    def __enter__(self) -> None:
        self._collector = TagCollector()
        self._mode = _DispatchLog(self._collector)
        self._mode.__enter__()

    @internals.outside_graphs
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._mode.__exit__(kind, error, traceback)
        self._collector.close()


def print_until_exit() -> None:
    """Log on standard error for the rest of the process, whatever the job does with the root logger."""
    LOGGER.addHandler(logging.StreamHandler())
    LOGGER.setLevel(logging.DEBUG)
    LOGGER.propagate = False
    dispatch_logging().__enter__()
