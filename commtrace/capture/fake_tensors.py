"""Makes collectives on meta and fake tensors reach the tracer, so that a fake world needs no memory."""

import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

from commtrace.capture.compat.manifest import FakeTensors, Required
from commtrace.capture.fake_pieces import warn_of_missing

_COALESCED = (
    FakeTensors.coalesced_all_reduce,
    FakeTensors.coalesced_all_gather,
    FakeTensors.coalesced_reduce_scatter,
)
_COLLECTIVES = ("all_", "reduce", "broadcast", "gather", "scatter", "isend", "irecv", "batch_p2p", "wait_")


def is_compiling() -> bool:
    """Whether meta and fake tensors stand for a graph that is being built, and not for the job's own."""
    import torch

    signs = (Required.compile_context, Required.tracing_context, Required.is_fx_tracing)
    return torch.compiler.is_compiling() or any(sign.get()() for sign in signs if sign.module in sys.modules)


def send_collectives_to_backend() -> list[Any]:
    """A functional collective's meta kernel only shapes the result. Its real one takes over from here on.

    That lasts for as long as the result lives.
    """
    import torch

    module = importlib.import_module(FakeTensors.all_reduce.module)
    warn_of_missing(FakeTensors)
    c10d, functional = (torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for piece in _COALESCED:
            name = piece.name.rpartition(".")[2]
            c10d.impl(name, lambda *_, **__: Required.fake_work.get()().boxed(), "Meta", allow_override=True)
        for name in Required.operator_names.get()():
            namespace, _, operator = name.partition("::")
            # The dispatcher forgets a Python kernel that is overridden, so it is taken from its module.
            meta = vars(module).get(f"_{operator}_native_meta") or vars(module).get(f"_{operator}_meta")
            if namespace == functional.ns and operator.startswith(_COLLECTIVES) and meta:
                kernel = _real_unless_compiling(torch.library.get_kernel(name, "CPU"), meta)
                functional.impl(operator, kernel, "Meta", with_keyset=True, allow_override=True)
    return [c10d, functional]


def _real_unless_compiling(real: Any, meta: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return meta(*args, **kwargs) if is_compiling() else real.call_boxed(keys, *args, **kwargs)

    return kernel
