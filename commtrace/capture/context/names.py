"""Gives ids to the text that records point to."""

import linecache
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from commtrace.capture.compat.manifest import ImplicitRedistributions
from commtrace.capture.context.meshes import dimensions_by_group
from commtrace.capture.native import extension

_LONGEST_CODE = 200


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str


class LayoutText(NamedTuple):
    """All that stays the same between the calls of one redistribution, as plain values."""

    src: str
    dst: str
    aten_op: str | None  # None for an explicit one
    arg_index: int | None
    dtype: str
    mesh_names: Sequence[str] | None
    mesh_shape: Sequence[int]
    group_names: Sequence[str]  # one for each dimension of the mesh
    stride: int = 1  # between the ranks of a bare process group, which has no name to tell it from another


class Names:
    def __init__(self, session: Any) -> None:
        self._session = session

    def text(self, value: str | None) -> int:
        # A path need not be valid Unicode.
        return 0 if value is None else int(self._session.string(value.encode(errors="backslashreplace")))

    def line(self, line: SourceLine) -> tuple[int, int, int]:
        """Its function, its code and its `file:line`."""
        code = linecache.getline(line.file, line.line).strip()[:_LONGEST_CODE]
        return self.text(line.function), self.text(code or None), self.text(f"{line.file}:{line.line}")

    def stack(self, lines: Sequence[SourceLine]) -> int:
        """`lines` are the user's frames, innermost first."""
        return extension.define_stack(self._session, [self.line(line) for line in lines])

    def mesh(self, mesh: Any) -> Any:
        return self.dimensions(dimensions_by_group(mesh))

    def layout(self, layout: LayoutText, mesh: Any = None) -> Any:
        """Pass the `mesh` itself where it is at hand, since DTensor also uses its flattened dimensions."""
        sizes = [str(size) for size in layout.mesh_shape]
        if layout.mesh_names:
            sizes = [f"{name}={size}" for name, size in zip(layout.mesh_names, sizes, strict=True)]
        elif layout.stride != 1:
            sizes = [f"{size} (stride {layout.stride})" for size in sizes]
        kind = "explicit" if layout.arg_index is None else "implicit"
        row = [
            self.text(layout.src),
            self.text(layout.dst),
            self.text(kind if ImplicitRedistributions.is_on else None),
            self.text(layout.aten_op),
            -1 if layout.arg_index is None else layout.arg_index,
            self.text(layout.dtype),
            self.text(", ".join(sizes)),
            *layout.mesh_shape,
        ]
        if mesh is None:
            dimensions = self.dimensions(dict(zip(layout.group_names, layout.mesh_names or (), strict=False)))
        else:
            dimensions = self.mesh(mesh)
        return extension.Layout(self._session.layout(row), dimensions, layout.src, layout.dst)

    def dimensions(self, by_group: Mapping[Any, str | None]) -> Any:
        return extension.Mesh({self.text(group): self.text(name) for group, name in by_group.items()})
