"""Finds the process group and the name of a mesh axis of spmd_types."""

from typing import Any

import torch
import torch.distributed as dist

from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.manifest import SpmdTypes
from commtrace.capture.context.meshes import MeshNames
from commtrace.capture.context.names import LayoutText
from commtrace.capture.weak import WeakIdMap


class SpmdAxes:
    def __init__(self, meshes: MeshNames) -> None:
        self._meshes = meshes
        # Backward passes on the bare group, and usually runs outside the mesh that forward ran in.
        self._names_seen: WeakIdMap[Any, set[str]] = WeakIdMap()

    def find(self, axis: Any) -> tuple[Any, str | None]:
        """`axis` is a group, or a name or MeshAxis of the current mesh. Anything else has no group."""
        groups, axes_by_name = _current_mesh()
        if isinstance(axis, str):
            group = groups.get(axes_by_name.get(axis))
            # A framework may pass a member of an enum of strings.
            names = [name for name in axes_by_name if name == axis]
        else:
            group = axis if isinstance(axis, dist.ProcessGroup) else _group_of(axis, groups)
            names = [name for name, known in axes_by_name.items() if groups.get(known) is group]
        if not isinstance(group, dist.ProcessGroup):
            return None, None
        seen = self._names_seen.setdefault(group, set())
        if len(names) == 1:
            seen.add(names[0])
            return group, names[0]
        return group, self._meshes.name_of(group) or (next(iter(seen)) if len(seen) == 1 else None)

    def layout(self, axis: Any, src: str, dst: str, dtype: torch.dtype) -> LayoutText | None:
        """A transition is a redistribution on a mesh that has only its axis."""
        group, name = self.find(axis)
        if group is None:
            return None
        ranks = torch_internals.members_of(group)
        return LayoutText(
            src=src,
            dst=dst,
            aten_op=None,
            arg_index=None,
            dtype=str(dtype).removeprefix("torch."),
            mesh_names=None if name is None else (name,),
            mesh_shape=(group.size(),),
            group_names=() if name is None else (group.group_name,),
            stride=ranks[1] - ranks[0] if ranks[1:] else 1,
        )


def _current_mesh() -> tuple[dict[Any, Any], dict[str, Any]]:
    entry = SpmdTypes.current_mesh.get()()
    return ({}, {}) if entry is None else (entry.pgs, entry.all_names)


def _group_of(axis: Any, groups: dict[Any, Any]) -> Any:
    return groups.get(axis) if isinstance(axis, SpmdTypes.axis.get()) else None
