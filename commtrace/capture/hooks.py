"""Hooks the parts of torch that every job uses: modules, optimizers, checkpoints, meshes and batches."""

from typing import Any

import torch
import torch.distributed as dist

from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.patches import Patches
from commtrace.capture.compat.torch_internals import require
from commtrace.capture.native import extension


def follow_torch(patches: Patches) -> None:
    hook = extension.Hook
    patches.hook(require(torch.nn.Module, "_call_impl"), hook.MODULE_CALL)
    patches.hook_when_imported("torch.utils.checkpoint", "CheckpointFunction.backward", hook.RECOMPUTE)
    patches.hook_when_imported("torch.distributed.device_mesh", "DeviceMesh.__init__", hook.MESH_INIT)
    _follow_optimizers(patches)
    _follow_batches(patches)
    # It defines operators of its own.
    patches.when_imported("torch.distributed._symmetric_memory", lambda _: extension.intercept_collectives())
    for module in ("torch.distributed.nn.functional", "torch.distributed._functional_collectives"):
        patches.when_imported(module, lambda _: _follow_differentiable_collectives(patches))


def _follow_optimizers(patches: Patches) -> None:
    base, kind = torch.optim.Optimizer, extension.Hook.OPTIMIZER_STEP
    for optimizer_class in torch_internals.subclasses_of(base):
        patches.hook(torch_internals.own_step_of(optimizer_class), kind)
    # torch wraps a class's step() when its first optimizer is made.
    wrap = require(base, "profile_hook_step")

    def profile_hook_step(step: Any) -> Any:
        patches.hook(step, kind)
        return wrap(step)

    patches.replace(base, "profile_hook_step", staticmethod(profile_hook_step))


def _follow_batches(patches: Patches) -> None:
    group = dist.ProcessGroup
    for name in ("_start_coalescing", "_end_coalescing"):
        patches.replace(group, name, getattr(extension, f"wrap{name}")(require(group, name), group))


def _follow_differentiable_collectives(patches: Patches) -> None:
    """A loss calls these outside any module, which leaves their backward no other line to point to."""
    for function in torch.autograd.Function.__subclasses__():
        is_functional = function.__name__.startswith("GeneratedBackwardFor__c10d_functional")
        if is_functional or function.__module__ == "torch.distributed.nn.functional":
            patches.follow_node(function.forward)
