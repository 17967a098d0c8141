"""This layer's uses of torch's private API, apart from the frames that `stacks` and `causes` know by name."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from commtrace.capture.compat.versions import TESTED
from commtrace.errors import CommtraceError

REDISTRIBUTE_MODULE = "torch.distributed.tensor._redistribute"
REDISTRIBUTE_FUNCTION = "redistribute_local_tensor"
DTENSOR_MODULE = "torch.distributed.tensor._api"


def require(owner: Any, path: str) -> Any:
    """The attribute at a dotted path, or an error that names torch's version."""
    value = owner
    for name in path.split("."):
        value = getattr(value, name, None)
        if value is None:
            raise CommtraceError(f"torch {torch.__version__} has no {owner.__name__}.{path}; use {TESTED}")
    return value


def set_eval_frame() -> Any:
    return require(torch, "_C._dynamo.eval_frame.set_eval_frame")


def address_of(group: dist.ProcessGroup) -> int:
    return int(require(dist.ProcessGroup, "_id")(group))


def members_of(address: int) -> list[int]:
    """A group's global ranks in its own order, or nothing if Python does not know the group."""
    for group, ranks in list(require(dist, "distributed_c10d._world.pg_group_ranks").items()):
        if isinstance(group, dist.ProcessGroup) and address_of(group) == address:
            return sorted(ranks, key=ranks.__getitem__)
    return []


def existing_meshes() -> list[Any]:
    """torch keeps no list of them, but every object refers to its class."""
    module = sys.modules.get("torch.distributed.device_mesh")
    if module is None or not dist.is_initialized():
        return []
    classes = (module.DeviceMesh, *subclasses_of(module.DeviceMesh))
    return [
        mesh
        for mesh in gc.get_referrers(*classes)
        if type(mesh) in classes and hasattr(mesh, "_mesh_dim_names")
    ]


def group_names_of(mesh: Any) -> list[str]:
    return list(getattr(mesh, "_dim_group_names", ()))


def groups_of(mesh: Any) -> Iterator[Any]:
    """None for one that is gone. A mesh can outlive its groups, whose names then pass to new ones."""
    own = getattr(_root_of(mesh), "_pg_registry", {})
    current = {name: group for group, name in require(dist, "distributed_c10d._world").pg_names.items()}
    return (own.get(name, current.get(name)) for name in group_names_of(mesh))


def flattened_meshes(mesh: Any) -> list[Any]:
    return list(getattr(_root_of(mesh), "_flatten_mapping", {}).values())


def _root_of(mesh: Any) -> Any:
    root = getattr(mesh, "_root_mesh", None)
    return mesh if root is None else root


def own_parameters(module: torch.nn.Module) -> Iterable[Any]:
    return list(module._parameters.values())


def is_compiler_graph(module: torch.nn.Module) -> bool:
    """Whether torch.compile made this module, and is calling it in place of the user's code."""
    if not isinstance(module, torch.fx.GraphModule):
        return False
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.endswith("torch/_dynamo/eval_frame.py"):
        frame = frame.f_back
    return frame is not None


def dtype_of(tensor: torch.Tensor) -> torch.dtype:
    """Unseen by the modes with which the compiler traces."""
    with torch._C.DisableTorchFunction():
        return tensor.dtype


def keep_in_order(operator: Any) -> None:
    """Stops the compiler from dropping a custom operator that returns nothing."""
    operator.register_effect(require(torch, "_library.effects.EffectType.ORDERED"))


def last_node_number() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def own_step_of(optimizer_class: type) -> Any:
    """The step() that torch has wrapped for its hooks, or None while it has not."""
    step = vars(optimizer_class).get("step")
    return getattr(step, "__wrapped__", None) if getattr(step, "hooked", False) else None


def subclasses_of(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from subclasses_of(subclass)
