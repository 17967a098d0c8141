"""Hooks the parts of torch that every job uses: modules, optimizers, checkpoints, meshes and batches."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import (
    BackwardLines,
    Batches,
    Meshes,
    Modules,
    PrimingSteps,
    Recomputation,
    SkippedSteps,
    Steps,
    SymmetricMemory,
)
from commtrace.capture.compat.patches import Patches
from commtrace.capture.native import extension


def follow_torch(features: Features) -> None:
    features.patches(Modules).hook(Modules.call, extension.Hook.MODULE_CALL)
    features.patches(Recomputation).hook(Recomputation.reentrant, extension.Hook.RECOMPUTE)
    features.patches(Meshes).hook(Meshes.make, extension.Hook.MESH_INIT)
    _follow_optimizers(features.patches(Steps))
    _follow_scalers(features.patches(SkippedSteps))
    features.patches(PrimingSteps).hook_plain_calls(PrimingSteps.prime, extension.Hook.PRIMING)
    _follow_batches(features.patches(Batches))
    _follow_differentiable_collectives(features.patches(BackwardLines))
    # It defines operators of its own.
    features.patches(SymmetricMemory).when_imported(
        SymmetricMemory.operators.module, lambda _: extension.intercept_collectives()
    )


def _follow_optimizers(patches: Patches) -> None:
    hook_step = functools.partial(patches.hook_function, kind=extension.Hook.OPTIMIZER_STEP)
    for optimizer_class in torch_internals.subclasses_of(torch.optim.Optimizer):
        hook_step(torch_internals.own_step_of(optimizer_class))

    # torch wraps a class's step() when its first optimizer is made.
    def hooking(wrap: Any) -> Any:
        def profile_hook_step(step: Any) -> Any:
            hook_step(step)
            return wrap(step)

        return profile_hook_step

    patches.wrap(Steps.wrap_step, hooking)


def _follow_scalers(patches: Patches) -> None:
    """After an overflow a scaler does not call the optimizer, yet the iteration is over."""

    def counting(scaled_step: Any) -> Any:
        # The hook takes the first argument for the optimizer.
        def step_of(optimizer: Any, scaler: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return scaled_step(scaler, optimizer, *arguments, **keywords)

        @functools.wraps(scaled_step)
        def step(self: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            return step_of(optimizer, self, *arguments, **keywords)

        patches.hook_function(step_of, extension.Hook.OPTIMIZER_STEP)
        return step

    patches.wrap(SkippedSteps.step, counting)


def _follow_batches(patches: Patches) -> None:
    patches.wrap(Batches.start, lambda start: extension.wrap_start_coalescing(start, dist.ProcessGroup))
    patches.wrap(Batches.end, lambda end: extension.wrap_end_coalescing(end, dist.ProcessGroup))


def _follow_differentiable_collectives(patches: Patches) -> None:
    """A loss calls these outside any module, which leaves their backward no other line to point to."""

    def follow(_: Any) -> None:
        for function in torch.autograd.Function.__subclasses__():
            is_functional = function.__name__.startswith("GeneratedBackwardFor__c10d_functional")
            if is_functional or function.__module__ == BackwardLines.differentiable.module:
                patches.hook_function(function.forward, extension.Hook.NODE_FORWARD)

    for piece in (BackwardLines.differentiable, BackwardLines.functional):
        patches.when_imported(piece.module, follow)
