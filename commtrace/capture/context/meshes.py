"""Learns which mesh dimension each process group stands for.

A group cannot say so itself: a dimension as large as the world reuses the default group.
"""

import weakref
from collections.abc import Callable
from typing import Any

from commtrace.capture.compat import torch_internals


def dimensions_by_group(mesh: Any) -> dict[str, str]:
    """Dimension names by group name, for a mesh and for those flattened from its root."""
    found: dict[str, str] = {}
    for part in (*torch_internals.flattened_meshes(mesh), mesh):
        found.update(zip(torch_internals.group_names_of(part), part.mesh_dim_names or (), strict=False))
    return found


class MeshNames:
    """Names a group after a mesh's dimension, unless meshes that are still alive disagree about it."""

    def __init__(
        self, name_group: Callable[[Any, str | None], None], expect_more: Callable[[], None]
    ) -> None:
        self._name_group = name_group
        self._expect_more = expect_more
        # Meshes hash by value, so they are held by id.
        self._pending: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._claims: weakref.WeakKeyDictionary[Any, dict[str, weakref.WeakValueDictionary[int, Any]]]
        self._claims = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def name_of(self, group: Any) -> str | None:
        self.add_pending()
        return self._names.get(group)

    def add(self, mesh: Any) -> None:
        if not mesh.mesh_dim_names:
            return
        if torch_internals.group_names_of(mesh):
            self._claim_groups(mesh)
        else:
            # Slicing, unflattening and from_group() fill in the groups after the mesh has been made.
            self._pending[id(mesh)] = mesh
            self._expect_more()

    def add_pending(self) -> None:
        if not self._pending:
            return
        meshes = list(self._pending.values())
        self._pending.clear()
        for mesh in meshes:
            self._claim_groups(mesh)

    def _claim_groups(self, mesh: Any) -> None:
        for group, name in zip(torch_internals.groups_of(mesh), mesh.mesh_dim_names, strict=False):
            if group is None:
                continue
            claims = self._claims.setdefault(group, {})
            claims.setdefault(name, weakref.WeakValueDictionary())[id(mesh)] = mesh
            self._names[group] = name if sum(map(bool, claims.values())) == 1 else None
            self._name_group(group, self._names[group])
