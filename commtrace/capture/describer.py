"""Answers the native tracer's questions. It asks about each thing once, with Dynamo switched off."""

import itertools
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from torch import nn

from commtrace.capture import fake_world
from commtrace.capture.causes import Causes
from commtrace.capture.causes.compiled import labels
from commtrace.capture.causes.frameworks import DIMENSIONS_BY_DESCRIPTION
from commtrace.capture.causes.verdict import Verdict
from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.manifest import (
    ImplicitRedistributions,
    Modules,
    Questions,
    SpmdTypes,
    Stacks,
    Steps,
)
from commtrace.capture.context.frames import Frame, Frames
from commtrace.capture.context.meshes import MeshNames
from commtrace.capture.context.modules import ModulePaths
from commtrace.capture.context.names import LayoutText, Names, SourceLine
from commtrace.capture.context.placements import TEXT_ATTRIBUTES, format_placements, format_spmd_type
from commtrace.capture.context.spmd_axes import SpmdAxes
from commtrace.capture.context.stacks import owner_of, read_stack, relevant_frames
from commtrace.capture.events import Events
from commtrace.capture.native import extension
from commtrace.capture.observer import CollectiveTag, Observer
from commtrace.capture.spans import describe_code


def layout_text(src: Any, dst: Any, dtype: Any, op: Any, arg_index: int | None) -> LayoutText:
    """From two DTensorSpecs."""
    return LayoutText(
        src=format_placements(src.placements),
        dst=format_placements(dst.placements),
        aten_op=None if op is None else str(op),
        arg_index=arg_index,
        dtype=str(dtype).removeprefix("torch."),
        mesh_names=src.mesh.mesh_dim_names,
        mesh_shape=tuple(src.mesh.shape),
        group_names=torch_internals.group_names_of(src.mesh),
    )


class Describer:
    is_compiling = staticmethod(fake_world.is_compiling)

    def __init__(self, group_found: Callable[[], None]) -> None:
        self.in_fake_world = fake_world.is_entered()
        self.set_eval_frame = Questions.set_eval_frame.get() if Questions.is_on else None
        self.session = extension.Session(self)
        if not (Questions.is_on and Modules.is_on and Steps.is_on):
            extension.withhold_other_phase(self.session)
        describe_code(self.session)
        self.observers: dict[Any, Observer] = {}
        self._group_found = group_found
        self._names = Names(self.session)
        self._modules = ModulePaths(self.session, self._names)
        self._meshes = MeshNames(self._name_group, self.session.expect_meshes)
        self._axes = SpmdAxes(self._meshes)
        self._causes = Causes(self._names, self._modules, self._meshes, self._axes)
        events = Events(self.session, self._modules)
        self.group_creation_began = events.group_creation_began
        self.group_creation_ended = events.group_creation_ended
        self.reduced_parameters_changed = events.reduced_parameters_changed
        self._refiner_numbers = itertools.count()
        self._refiners: dict[int, Callable[..., Any]] = {}
        # The native caches are keyed on the addresses of these.
        self._code: list[CodeType] = []
        self._types_and_operators: set[Any] = set()

    def owner_of(self, code: CodeType) -> Any:
        self._code.append(code)
        return owner_of(code)

    def line(self, code: CodeType, line: int) -> tuple[int, int, int]:
        return self._names.line(SourceLine(code.co_filename, line, code.co_name))

    def forget_stacks(self) -> None:
        self._code.clear()
        self._refiners.clear()

    def stack(self, lines: Sequence[tuple[CodeType, int]]) -> tuple[Any, Sequence[Any]]:
        """A native StackInfo, and the slots whose values its refiner takes."""
        frames = relevant_frames([Frame(depth, code, line) for depth, (code, line) in enumerate(lines)])
        info = read_stack(Frames(frames))
        verdict = self._causes.judge(frames) if Stacks.is_on else Verdict("unknown")
        info.cause = self._names.text(verdict.cause)
        info.detail = self._names.text(verdict.detail)
        if verdict.refine is not None:
            info.refiner = next(self._refiner_numbers)
            self._refiners[info.refiner] = verdict.refine
        if verdict.is_constant:
            (info.refined,) = verdict.slots
        return info, verdict.slots

    def refine(self, refiner: int, values: Sequence[Any]) -> Any:
        refine = self._refiners.get(refiner)
        return None if refine is None else refine(*values)

    def module(self, module: nn.Module, caller: nn.Module | None, method_owners: Sequence[Any]) -> None:
        self._modules.locate(module, caller, method_owners)

    def text_attributes(self, placement: Any) -> list[str]:
        self._types_and_operators.add(type(placement))
        return [name for name in TEXT_ATTRIBUTES if hasattr(placement, name)]

    def layout(self, src: Any, dst: Any, dtype: Any, op: Any, arg_index: int) -> Any:
        self._types_and_operators.add(op)
        return self._names.layout(
            layout_text(src, dst, dtype, op, None if arg_index < 0 else arg_index), src.mesh
        )

    def spmd_thread_state(self) -> Any:
        """Where spmd_types keeps each thread's stack of meshes."""
        return SpmdTypes.thread_state.get()

    def spmd_axis(self, axis: Any) -> tuple[int, int, bool] | None:
        """The address of its group, its name, and whether it is that group itself."""
        group, name = self._axes.find(axis)
        if group is None:
            return None
        return torch_internals.address_of(group), self._names.text(name), axis is group

    def spmd_layout(self, axis: Any, src: Any, dst: Any, dimensions: int, dtype: Any) -> Any:
        types = format_spmd_type(src, dimensions), format_spmd_type(dst, dimensions)
        layout = self._axes.layout(axis, *types, dtype)
        return None if layout is None else self._names.layout(layout)

    def members(self, group_address: int) -> list[int]:
        self._group_found()
        group = torch_internals.group_at(group_address)
        if group is None:
            return []
        if dimension := DIMENSIONS_BY_DESCRIPTION.get(group.group_desc):
            self._name_group(group, self._meshes.name_of(group) or dimension)
        return torch_internals.members_of(group)

    def mesh_created(self, mesh: Any) -> None:
        self._meshes.add(mesh)

    def name_pending_meshes(self) -> None:
        self._meshes.add_pending()

    def _name_group(self, group: Any, dimension: str | None) -> None:
        self.session.name_group(torch_internals.address_of(group), self._names.text(dimension))

    def collective_issued(self, recording: Any, *fields: Any) -> None:
        if (observer := self.observers.get(recording)) is not None:
            observer.collective_issued(CollectiveTag(*fields))

    def redistribution_started(self, recording: Any, row: int, src: str, dst: str, arg_index: int) -> None:
        if (observer := self.observers.get(recording)) is not None:
            observer.redistribution_started(row, src, dst, None if arg_index < 0 else arg_index)

    def redistribution_ended(self, recording: Any, failed: bool) -> None:
        if (observer := self.observers.get(recording)) is not None:
            observer.redistribution_ended(failed)

    def fake_redistribution_started(self, local_tensor: Any, src: Any, dst: Any) -> None:
        caller = sys._getframe(1)
        implicit = (
            caller.f_code.co_name == ImplicitRedistributions.argument.name and ImplicitRedistributions.is_on
        )
        variables = caller.f_locals if implicit else {}
        arg_index = variables.get("i")
        op = getattr(variables.get("suggested_input_schema"), "op", None)
        dtype = torch_internals.dtype_of(local_tensor)
        shape = getattr(src.tensor_meta, "shape", None)
        layout = layout_text(src, dst, dtype, op, arg_index)
        labels.redistribution_started(layout, shape)
        for observer in list(self.observers.values()):
            observer.redistribution_started(None, layout.src, layout.dst, arg_index)

    def fake_redistribution_ended(self, failed: bool) -> None:
        labels.redistribution_ended()
        for observer in list(self.observers.values()):
            observer.redistribution_ended(failed)
