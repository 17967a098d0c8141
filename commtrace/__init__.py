"""Trace PyTorch collectives back to the redistribution, module and line that caused them."""

import importlib
from typing import Any

from commtrace._version import __version__
from commtrace.errors import CommtraceError

# Imported on first use, so that a traced job loads no Polars and a report loads no torch.
_HOMES = {
    "DebugMode": "commtrace.debug.mode",
    "ParamCommsDebugInfo": "commtrace.capture.custom",
    "Run": "commtrace.api",
    "expect": "commtrace.expectation",
    "get_include": "commtrace.api",
    "load": "commtrace.api",
    "record_param_comms": "commtrace.capture.custom",
    "step": "commtrace.api",
    "trace": "commtrace.api",
}

__all__ = ["CommtraceError", "__version__"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'commtrace' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
