"""Everything that tracing changes in torch's Python, and how to change it back."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commtrace.capture.causes import pipeline
from commtrace.capture.causes.compiled.patches import follow_compiler
from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.compat.torch_internals import REDISTRIBUTE_FUNCTION, require
from commtrace.capture.native.loader import load_native
from commtrace.errors import CommtraceError


class Patches:
    def __init__(self) -> None:
        self._native = load_native()
        self._undo = contextlib.ExitStack()
        # Weakly, because a compiled function holds its graphs.
        self._node_forwards: weakref.WeakSet[Any] = weakref.WeakSet()

    def apply(self) -> None:
        hook = self._native.Hook
        self._hook(require(torch.nn.Module, "_call_impl"), hook.MODULE_CALL)
        self._follow_optimizers()
        self._follow_batches()
        self.when_imported(torch_internals.REDISTRIBUTE_MODULE, self._follow_redistributions)
        self.when_imported(pipeline.STAGE_MODULE, self._label_microbatches)
        for module in ("torch.distributed.nn.functional", "torch.distributed._functional_collectives"):
            self.when_imported(module, self._follow_differentiable_collectives)
        follow_compiler(self)
        for module, path, kind in (
            (torch_internals.REDISTRIBUTE_MODULE, "Redistribute.forward", hook.NODE_FORWARD),
            (torch_internals.DTENSOR_MODULE, "_FromTorchTensor.forward", hook.NODE_FORWARD),
            ("torch.utils.checkpoint", "CheckpointFunction.backward", hook.RECOMPUTE),
            ("torch.distributed.device_mesh", "DeviceMesh.__init__", hook.MESH_INIT),
        ):
            self._hook_when_imported(module, path, kind)

    def undo(self) -> None:
        self._undo.close()
        while self._node_forwards:
            self._native.unhook(self._node_forwards.pop())

    def follow_node(self, forward: Any) -> None:
        """Makes an autograd function's backward point to the line that called its `forward`."""
        self._native.hook(forward, self._native.Hook.NODE_FORWARD)
        self._node_forwards.add(forward)

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        def patch_or_warn(module: Any) -> None:
            # This may run inside the job's own import, which must not fail.
            try:
                patch(module)
            except CommtraceError as error:
                print(f"commtrace: warning: some causes will be missing: {error}", file=sys.stderr)

        self._undo.callback(ImportWatcher(name, patch_or_warn).cancel)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner)[name]

        def restore() -> None:
            # Somebody may have wrapped ours meanwhile. It does nothing outside a trace, so it can stay.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        setattr(owner, name, replacement)
        self._undo.callback(restore)

    def _hook(self, function: Any, kind: Any) -> None:
        if inspect.isfunction(function):
            self._native.hook(function, kind)
            self._undo.callback(self._native.unhook, function)

    def _hook_when_imported(self, name: str, path: str, kind: Any) -> None:
        self.when_imported(name, lambda module: self._hook(require(module, path), kind))

    def _follow_optimizers(self) -> None:
        base = torch.optim.Optimizer
        for optimizer_class in torch_internals.subclasses_of(base):
            self._hook(torch_internals.own_step_of(optimizer_class), self._native.Hook.OPTIMIZER_STEP)
        # torch wraps a class's step() when its first optimizer is made.
        wrap = require(base, "profile_hook_step")

        def profile_hook_step(step: Any) -> Any:
            self._hook(step, self._native.Hook.OPTIMIZER_STEP)
            return wrap(step)

        self.replace(base, "profile_hook_step", staticmethod(profile_hook_step))

    def _follow_batches(self) -> None:
        group = dist.ProcessGroup
        for name in ("_start_coalescing", "_end_coalescing"):
            self.replace(group, name, getattr(self._native, f"wrap{name}")(require(group, name), group))

    def _label_microbatches(self, module: Any) -> None:
        stage = require(module, "_PipelineStageBase")
        for name, phase in pipeline.STAGE_METHODS.items():
            self.replace(stage, name, pipeline.labelling(require(stage, name), phase))

    def _follow_differentiable_collectives(self, _module: Any) -> None:
        """A loss calls these outside any module, which leaves their backward no other line to point to."""
        for function in torch.autograd.Function.__subclasses__():
            is_functional = function.__name__.startswith("GeneratedBackwardFor__c10d_functional")
            if is_functional or function.__module__ == "torch.distributed.nn.functional":
                self.follow_node(function.forward)

    def _follow_redistributions(self, module: Any) -> None:
        original = require(module, REDISTRIBUTE_FUNCTION)
        wrapper = self._native.wrap_redistribute(original)
        _rebind(original, wrapper)
        self._undo.callback(_rebind, wrapper, original)
        # It makes the backward differentiable, and torch 2.11 lacks it.
        if hasattr(module, "NestedRedistribute"):
            self._hook(module.NestedRedistribute.forward, self._native.Hook.NODE_FORWARD)


def _rebind(old: Any, new: Any) -> None:
    """Callers import the function by name, so each has a binding of its own."""
    for module in list(sys.modules.values()):
        # Past __getattribute__, which a lazy module would answer by importing.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        if names.get(REDISTRIBUTE_FUNCTION) is old:
            names[REDISTRIBUTE_FUNCTION] = new
