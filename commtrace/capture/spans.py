"""Times backward passes, garbage collections, data loading and waits on futures.

The spans of forward and of optimizers come with the hooks on modules and steps.
"""

import functools
import gc
import inspect
from typing import Any

from commtrace._user_files import GENERATED
from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import BackwardSpans, DataSpans, FutureWaits, StageSpans
from commtrace.capture.compat.patches import Patches
from commtrace.capture.context import user_code
from commtrace.capture.native import extension

# Its loader and its iterators override the methods of torch's.
_STATEFUL_LOADER = "torchdata.stateful_dataloader"


def follow_spans(features: Features) -> None:
    _follow_backward(features.patches(BackwardSpans))
    _follow_loaders(features.patches(DataSpans))
    _follow_futures(features.patches(FutureWaits))
    _follow_collections(features)


def describe_code(session: "extension.Session") -> None:
    """Spans find their line without asking Python, so they need to know beforehand whose code is where."""
    libraries = [*GENERATED, *user_code.library_roots(), *user_code.plumbing_roots()]
    extension.set_span_sources(
        session,
        [root.encode(errors="backslashreplace") for root in libraries],
        [root.encode(errors="backslashreplace") for root in user_code.package_roots()],
        [method.name for method in (StageSpans.forward, StageSpans.backward, StageSpans.backward_of_weights)],
    )


def _follow_backward(patches: Patches) -> None:
    def hook(method: Any) -> None:
        extension.hook_backward(method)
        patches.on_undo(functools.partial(extension.unhook_backward, method))

    patches.when_found(BackwardSpans.run, hook)


def _follow_collections(features: Features) -> None:
    callback = extension.collection_callback()

    def remove() -> None:
        # The job may have cleared the list.
        if callback in gc.callbacks:
            gc.callbacks.remove(callback)

    gc.callbacks.append(callback)
    features.on_undo(remove)


def _follow_loaders(patches: Patches) -> None:
    def hook_all(_: Any) -> None:
        # Starting an iteration starts the workers.
        for piece, name in ((DataSpans.loader, "__iter__"), (DataSpans.iterator, "__next__")):
            for owner in (piece.get(), *torch_internals.subclasses_of(piece.get())):
                if not inspect.isgeneratorfunction(method := vars(owner).get(name)):
                    patches.hook_function(method, extension.Hook.FETCH)

    for module in (DataSpans.loader.module, _STATEFUL_LOADER):
        patches.when_imported(module, hook_all)


def _follow_futures(patches: Patches) -> None:
    for method in (FutureWaits.of_work, FutureWaits.then):
        patches.wrap(method, functools.partial(_wrap_method, extension.wrap_future_maker, method))
    patches.wrap(FutureWaits.of_all, lambda collect: extension.wrap_future_maker(collect, None))
    wait = FutureWaits.wait
    patches.wrap(wait, functools.partial(_wrap_method, extension.wrap_future_wait, wait))


def _wrap_method(wrap: Any, piece: Any, method: Any) -> Any:
    return wrap(method, piece.owner())
