"""Makes changes to the Python of torch and of frameworks, and takes them back."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.compat.pieces import Attribute
from commtrace.capture.native import extension
from commtrace.capture.weak import WeakIdMap
from commtrace.errors import CommtraceError


class Patches:
    """Those of one feature. `failed` is given the reason when one cannot be made."""

    def __init__(self, failed: Callable[[str], None]) -> None:
        self._failed = failed
        self._undo = contextlib.ExitStack()
        self._is_undone = False
        # Weakly, because a compiled function holds its graphs.
        self._hooked: WeakIdMap[Any, None] = WeakIdMap()

    def undo(self) -> None:
        self._is_undone = True
        self._undo.close()
        for function in self._hooked.living():
            extension.unhook(function)
        self._hooked.clear()

    def on_undo(self, restore: Callable[[], object]) -> None:
        self._undo.callback(restore)

    def when_imported(self, name: str, patch: Callable[[Any], object]) -> None:
        def patch_or_fail(module: Any) -> None:
            # This may run inside the job's own import, which must not fail.
            try:
                if not self._is_undone:
                    patch(module)
            except Exception as error:
                self._failed(describe_error(error))

        self._undo.callback(
            ImportWatcher(name, functools.partial(extension.call_uninterrupted, patch_or_fail)).cancel
        )

    def when_found(self, piece: Attribute, patch: Callable[[Any], object]) -> None:
        """Calls `patch` with the piece's value, once its module is there."""
        if piece.is_expected():
            self.when_imported(piece.module, lambda _: patch(piece.get()))

    def hook(self, piece: Attribute, kind: "extension.Hook") -> None:
        self.when_found(piece, lambda function: self.hook_function(function, kind))

    def hook_plain_calls(self, piece: Attribute, kind: "extension.Hook") -> None:
        """For a function that is not called with a star, so that the interpreter would pass its hook by."""
        self.hook(piece, kind)
        self.wrap(piece, _calling_with_star)

    def hook_function(self, function: Any, kind: "extension.Hook") -> None:
        if not _hooks_fire():
            self._failed(f"Python {sys.version.split()[0]} calls a function past its hook")
        elif inspect.isfunction(function) and not self._is_undone:
            extension.hook(function, kind)
            self._hooked.set(function, None)

    def wrap(self, piece: Attribute, wrapper_of: Callable[[Any], Any]) -> None:
        def replace(original: Any) -> None:
            owner, name, wrapper = piece.owner(), piece.name.rpartition(".")[2], wrapper_of(original)
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            self.replace(owner, name, staticmethod(wrapper) if is_static else wrapper)

        self.when_found(piece, replace)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner)[name]

        def restore() -> None:
            # Somebody may have wrapped ours meanwhile. It does nothing outside a trace, so it can stay.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        setattr(owner, name, replacement)
        self._undo.callback(restore)

    def wrap_everywhere(self, piece: Attribute, wrapper_of: Callable[[Any], Any]) -> None:
        """For a function that callers import by name, so that each has a binding of its own."""

        def rebind(original: Any) -> None:
            wrapper = wrapper_of(original)
            _rebind(piece.name, original, wrapper)
            self._undo.callback(_rebind, piece.name, wrapper, original)

        self.when_found(piece, rebind)


def describe_error(error: Exception) -> str:
    text = str(error) if isinstance(error, CommtraceError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0]


def _calling_with_star(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))


@functools.cache
def _hooks_fire() -> bool:
    """A hook swaps a function's call pointer, which an interpreter that inlines the call would pass by."""

    class Trial:
        def method(self, *arguments: Any, **keywords: Any) -> bool:
            return False

    def call(*arguments: Any, **keywords: Any) -> list[bool]:
        # As torch calls hooked functions, and often enough for the interpreter to specialise the call.
        return [Trial().method(*arguments, **keywords) for _ in range(100)]

    call(1)
    extension.hook(Trial.method, extension.Hook.SELF_TEST)
    return all(call(1))


def _rebind(name: str, old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # Past __getattribute__, which a lazy module would answer by importing.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        if names.get(name) is old:
            names[name] = new
