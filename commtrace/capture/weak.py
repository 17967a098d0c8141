"""A weak container that runs no Python when an object dies.

Those of the `weakref` module do, and Python ignores whatever a signal handler raises in such a callback.
"""

import weakref
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class WeakIdMap(Generic[Key, Value]):
    """Values by the identity of their keys: meshes hash by value, and a module may not hash at all."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Value]] = {}
        self._sweep_at = 0

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def set(self, key: Key, value: Value) -> Value:
        if len(self._entries) >= self._sweep_at:
            for address, (reference, _) in self._entries.copy().items():
                if reference() is None:
                    self._entries.pop(address, None)
            self._sweep_at = 2 * len(self._entries) + 64
        self._entries[id(key)] = (weakref.ref(key), value)
        return value

    def setdefault(self, key: Key, value: Value) -> Value:
        known = self.get(key)
        return self.set(key, value) if known is None else known

    def living(self) -> list[Key]:
        keys = [reference() for reference, _ in self._entries.copy().values()]
        return [key for key in keys if key is not None]

    def clear(self) -> None:
        self._entries.clear()
