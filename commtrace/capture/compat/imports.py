"""Runs code when the job imports a module, so that the tracer never imports it first.

An early import would change the job: torch reads environment variables as it loads, and scripts set them
above their imports. It would also cost a job that never uses DTensor a second to load it.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """Calls `callback(module)` once the module has been executed, or at once if it already has."""

    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name = name
        self._callback: Callable[[Any], None] | None = callback
        if name in sys.modules:
            self._imported(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._callback = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                # A namespace package has none, and no code to wait for.
                if spec.loader is not None:
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            # Some loaders serve many modules.
            if module.__name__ == self._name:
                vars(loader).pop("exec_module", None)
                self._imported(module)

        loader.exec_module = execute_then_call

    def _imported(self, module: ModuleType) -> None:
        callback = self._callback
        self.cancel()
        if callback is not None:
            callback(module)
