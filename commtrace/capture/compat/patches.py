"""Makes changes to the Python of torch and of frameworks, and takes them back."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.compat.torch_internals import require
from commtrace.capture.native import extension
from commtrace.capture.weak import WeakIdMap
from commtrace.errors import CommtraceError


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        # Weakly, because a compiled function holds its graphs.
        self._node_forwards: WeakIdMap[Any, None] = WeakIdMap()

    def undo(self) -> None:
        self._undo.close()
        for forward in self._node_forwards.living():
            extension.unhook(forward)
        self._node_forwards.clear()

    def follow_node(self, forward: Any) -> None:
        """Makes an autograd function's backward point to the line that called its `forward`."""
        extension.hook(forward, extension.Hook.NODE_FORWARD)
        self._node_forwards.set(forward, None)

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        def patch_or_warn(module: Any) -> None:
            # This may run inside the job's own import, which must not fail.
            try:
                patch(module)
            except CommtraceError as error:
                print(f"commtrace: warning: some causes will be missing: {error}", file=sys.stderr)

        self._undo.callback(
            ImportWatcher(name, functools.partial(extension.call_uninterrupted, patch_or_warn)).cancel
        )

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner)[name]

        def restore() -> None:
            # Somebody may have wrapped ours meanwhile. It does nothing outside a trace, so it can stay.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        setattr(owner, name, replacement)
        self._undo.callback(restore)

    def hook(self, function: Any, kind: Any) -> None:
        if inspect.isfunction(function):
            extension.hook(function, kind)
            self._undo.callback(extension.unhook, function)

    def hook_when_imported(self, name: str, path: str, kind: Any) -> None:
        self.when_imported(name, lambda module: self.hook(require(module, path), kind))

    def rebind(self, name: str, original: Any, replacement: Any) -> None:
        """Replaces a function that callers import by name, so that each has a binding of its own."""
        _rebind(name, original, replacement)
        self._undo.callback(_rebind, name, replacement, original)


def _rebind(name: str, old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Past __getattribute__, which a lazy module would answer by importing.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        if names.get(name) is old:
            names[name] = new
