"""What a rule is given, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from commtrace.capture.causes.frameworks import framework_of
from commtrace.capture.compat.manifest import Modules, Redistributions
from commtrace.capture.context.frames import Frame, Frames
from commtrace.capture.context.modules import ModulePaths
from commtrace.capture.context.names import Names
from commtrace.capture.native import extension
from commtrace.capture.weak import WeakIdMap

_MOST_CACHED = 8192
# These only pass on a call that somebody else made.
_INTERCEPTORS = ("__torch_dispatch__", "__torch_function__")


@dataclass(frozen=True)
class Verdict:
    """What a stack alone says. With no `cause`, the native tracer decides between `ddp` and `user`."""

    cause: str | None = None
    detail: str | None = None
    # Called at each call from this stack, with the values of `slots`. Returns a native Refinement, or None.
    refine: Callable[..., Any] | None = None
    slots: Sequence[Any] = ()
    # There is one slot, and its object always gets the same answer, from any stack, so it is asked once.
    is_constant: bool = False


class Stack:
    def __init__(self, frames: Sequence[Frame]) -> None:
        self.all = Frames(frames)
        # Whatever calls a module or a graph, as a pipeline does, is not the cause of what that does.
        self.in_module = Frames(
            takewhile(lambda frame: not (is_module_call(frame) or frame.is_graph), frames)
        )
        # Nor is a library the cause of what a function of the user's does when it calls that back.
        self.in_frameworks = Frames(takewhile(lambda frame: not is_users_call(frame), self.in_module))
        # And the same goes for a framework's function that torch calls back, such as a closure.
        self.in_library = Frames(takewhile(lambda frame: not framework_of(frame), self.in_frameworks))


def is_module_call(frame: Frame) -> bool:
    return frame.runs(Modules.calling)


def is_users_call(frame: Frame) -> bool:
    return frame.is_user and frame.code.co_name not in _INTERCEPTORS


class Refinements:
    """Makes native Refinements, each once. It keeps neither modules nor meshes alive."""

    def __init__(self, names: Names, modules: ModulePaths) -> None:
        self.names = names
        self.modules = modules
        self._made: dict[tuple[Any, ...], Any] = {}
        self._meshes: WeakIdMap[Any, extension.Mesh] = WeakIdMap()

    def get(
        self,
        *,
        cause: str | None = None,
        detail: str | None = None,
        bucket: int = -1,
        stage: int = -1,
        microbatch: int = -1,
        phase: str | None = None,
        path: str | None = None,
        module: Any = None,
        mesh: Any = None,
    ) -> Any:
        """`detail` must name each of the three numbers that is given."""
        address = 0 if module is None else id(module)
        dimensions = None if mesh is None else self._dimensions_of(mesh)
        key = (cause, detail, phase, path, address, dimensions)
        made = self._made.get(key)
        if made is None:
            if len(self._made) >= _MOST_CACHED:
                self._made.clear()
            text = self.names.text
            made = self._made[key] = extension.Refinement(
                cause=text(cause),
                detail=text(detail),
                bucket=bucket,
                stage=stage,
                microbatch=microbatch,
                phase=text(phase),
                module=text(path),
                module_object=address,
                mesh=dimensions,
            )
        return made

    def on_dimensions(self, by_group: Mapping[str | None, str | None]) -> Callable[[], Any]:
        """A refiner that gives `mesh_dim` by the name of the call's group. None stands for every group."""
        refinement = extension.Refinement(mesh=self.names.dimensions(by_group))
        return lambda: refinement

    def _dimensions_of(self, mesh: Any) -> Any:
        known = self._meshes.get(mesh)
        if known is None and hasattr(mesh, "mesh_dim_names"):
            known = self._meshes.set(mesh, self.names.mesh(mesh))
        return known


def on_own_mesh(cause: str, detail: str | None, frames: Frames, refinements: Refinements) -> Verdict:
    """Takes `mesh_dim` from the mesh that the frames work on, as several meshes can share one group."""
    for frame in frames.running(Redistributions.package):
        for name in ("mesh", "device_mesh", "compute_mesh"):
            if frame.has(name):
                slots = [frame.slot_of(name)]
                return Verdict(
                    cause, detail, lambda mesh: refinements.get(mesh=mesh), slots, is_constant=True
                )
    return Verdict(cause, detail)
