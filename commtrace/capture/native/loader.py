"""Loads the native tracer, building it first if need be."""

import functools
import importlib.util
import sys
from typing import Any

from commtrace.capture.native.build import ensure_built
from commtrace.errors import CommtraceError


@functools.cache
def load_native() -> Any:
    path = ensure_built()
    # The library finds torch's own among those that are already loaded.
    import torch.distributed

    if not torch.distributed.is_available():
        raise CommtraceError(f"torch {torch.__version__} was built without torch.distributed")
    spec = importlib.util.spec_from_file_location("commtrace._native", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise CommtraceError(f"cannot load {path}: {error}; delete it, and run `commtrace build`") from error
    sys.modules[spec.name] = module
    return module
