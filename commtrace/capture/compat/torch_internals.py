"""Reads torch's private state. The manifest lists what each of these relies on."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from commtrace.capture.compat.manifest import Groups, Meshes, Modules, Steps


def address_of(group: Any) -> int:
    return int(Groups.address.get()(group))


def group_at(address: int) -> dist.ProcessGroup | None:
    groups = (group for group in _ranks_by_group() if isinstance(group, dist.ProcessGroup))
    return next((group for group in groups if address_of(group) == address), None)


def members_of(group: dist.ProcessGroup) -> list[int]:
    """Its global ranks in its own order, or nothing if Python does not know the group."""
    ranks = _ranks_by_group().get(group, {})
    return sorted(ranks, key=ranks.__getitem__)


def _ranks_by_group() -> dict[Any, dict[int, int]]:
    return dict(Groups.ranks.get()) if Groups.is_on else {}


def existing_meshes() -> list[Any]:
    """torch keeps no list of them, but every object refers to its class."""
    module = sys.modules.get(Meshes.make.module)
    if module is None or not Meshes.is_on or not dist.is_initialized():
        return []
    classes = (module.DeviceMesh, *subclasses_of(module.DeviceMesh))
    return [
        mesh
        for mesh in gc.get_referrers(*classes)
        if type(mesh) in classes and hasattr(mesh, Meshes.names.name)
    ]


def group_names_of(mesh: Any) -> list[str]:
    return list(getattr(mesh, Meshes.names_of_groups.name, ())) if Meshes.is_on else []


def groups_of(mesh: Any) -> Iterator[Any]:
    """None for one that is gone. A mesh can outlive its groups, whose names then pass to new ones."""
    own = getattr(_root_of(mesh), Meshes.groups.name, {})
    current = {name: group for group, name in Meshes.group_names.get().items()}
    return (own.get(name, current.get(name)) for name in group_names_of(mesh))


def flattened_meshes(mesh: Any) -> list[Any]:
    return list(getattr(_root_of(mesh), Meshes.flattened.name, {}).values())


def _root_of(mesh: Any) -> Any:
    root = getattr(mesh, Meshes.root.name, None)
    return mesh if root is None else root


def own_parameters(module: torch.nn.Module) -> Iterable[Any]:
    return list(getattr(module, Modules.parameters.name, {}).values())


def dtype_of(tensor: torch.Tensor) -> torch.dtype:
    """Unseen by the modes with which the compiler traces."""
    with torch._C.DisableTorchFunction():
        return tensor.dtype


def last_node_number() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def own_step_of(optimizer_class: type) -> Any:
    """The step() that torch has wrapped for its hooks, or None while it has not."""
    step = vars(optimizer_class).get("step")
    return getattr(step, "__wrapped__", None) if getattr(step, Steps.is_wrapped.name, False) else None


def subclasses_of(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from subclasses_of(subclass)
