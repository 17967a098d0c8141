"""Learns which mesh dimension each process group stands for.

A group cannot say so itself: a dimension as large as the world reuses the default group.
"""

from collections.abc import Callable
from typing import Any

from commtrace.capture.compat import torch_internals
from commtrace.capture.weak import WeakIdMap

_EXPERT_DIMENSIONS = ("ep", "expert", "experts", "expert_parallel")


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
        self._pending: WeakIdMap[Any, None] = WeakIdMap()
        # For each group, the meshes that give it each name.
        self._meshes_by_name: WeakIdMap[Any, dict[str, WeakIdMap[Any, None]]] = WeakIdMap()
        self._names: WeakIdMap[Any, str | None] = WeakIdMap()

    def name_of(self, group: Any) -> str | None:
        self.add_pending()
        return self._names.get(group)

    def names_for_all_to_all(self) -> dict[Any, str | None]:
        """By group name. Empty unless meshes disagree about a group, and one has its experts there."""
        self.add_pending()
        groups = self._meshes_by_name.living()
        unnamed = [group for group in groups if self._names.get(group) is None]
        experts = {
            group.group_name: name
            for group in unnamed
            for name in self._meshes_by_name.get(group) or ()
            if name in _EXPERT_DIMENSIONS
        }
        return (
            {**{group.group_name: self._names.get(group) for group in groups}, **experts} if experts else {}
        )

    def add(self, mesh: Any) -> None:
        if not mesh.mesh_dim_names:
            return
        if torch_internals.group_names_of(mesh):
            self._name_groups(mesh)
        else:
            # Slicing, unflattening and from_group() fill in the groups after the mesh has been made.
            self._pending.set(mesh, None)
            self._expect_more()

    def add_pending(self) -> None:
        meshes = self._pending.living()
        self._pending.clear()
        for mesh in meshes:
            self._name_groups(mesh)

    def _name_groups(self, mesh: Any) -> None:
        for group, name in zip(torch_internals.groups_of(mesh), mesh.mesh_dim_names, strict=False):
            if group is None:
                continue
            by_name = self._meshes_by_name.setdefault(group, {})
            by_name.setdefault(name, WeakIdMap()).set(mesh, None)
            agreed = not any(meshes.living() for other, meshes in by_name.items() if other != name)
            self._name_group(group, self._names.set(group, name if agreed else None))
