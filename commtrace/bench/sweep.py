"""Which cases to run. It needs no torch, so a bad choice is refused before any rank starts."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commtrace.bench.cases import ITEM_BYTES, Case, Layout, Shape, layout_text, shape_text
from commtrace.errors import CommtraceError
from commtrace.sizes import parse_bytes

# By the mesh's dimensions. Two of them have thirteen times the pairs of one, so they get fewer tensors.
_DEFAULT_SIZES = {1: (4 << 10, 128 << 10, 2 << 20), 2: (128 << 10,)}
_DEFAULT_DTYPES = {1: ("float32", "bfloat16"), 2: ("float32",)}
_HELD_ON_ONE_RANK = "S(0)"
_MOST_TENSOR_DIMS = 6


@dataclass(frozen=True)
class Sweep:
    """A field that is left empty does not narrow the default."""

    meshes: Sequence[Shape] = ()
    src: Sequence[Layout] = ()
    dst: Sequence[Layout] = ()
    sizes: Sequence[int | Shape] = ()  # of the full tensor: about so many bytes, or exactly that shape
    dtypes: Sequence[str] = ()
    even: bool | None = None

    def cases(self, world_size: int) -> list[Case]:
        """In the same order on every rank. Pairs that torch refuses are still among them."""
        meshes = self.meshes or default_meshes(world_size)
        for mesh in meshes:
            if math.prod(mesh) != world_size:
                raise CommtraceError(
                    f"--mesh {shape_text(mesh)} needs {math.prod(mesh)} ranks, and there are {world_size}"
                )
        cases = list(dict.fromkeys(case for mesh in meshes for case in self._cases_on(mesh)))
        if self._samples(meshes[-1]):
            cases = [c for c in cases if len(c.src) == 1 or c.src[0] == c.dst[0] == _HELD_ON_ONE_RANK]
        for side in ("src", "dst"):
            for layout in getattr(self, side):
                if not any(getattr(case, side) == layout for case in cases):
                    raise CommtraceError(
                        f"--{side} {layout_text(layout)} fits no case; give one placement for each dimension "
                        f"of a mesh ({', '.join(map(shape_text, meshes))}), as many in --src as in --dst, "
                        "and shard only dimensions that the tensor has (two, unless --sizes gives a shape)"
                    )
        cases = [case for case in cases if self.even in (None, case.even)]
        if not cases:
            kind = "even" if self.even else "uneven"
            raise CommtraceError(f"none of the chosen cases has {kind} shards; leave out --shards")
        return cases

    def notes(self, world_size: int) -> list[str]:
        grid = default_meshes(world_size)[-1]
        name, held = shape_text(grid), _HELD_ON_ONE_RANK
        note = f"On mesh {name}, the dimension of one rank stays {held}; --mesh {name} runs every pair."
        return [note] if self._samples(grid) else []

    def _samples(self, grid: Shape) -> bool:
        """Nothing moves along a dimension of one rank, so the pairs of such a grid mostly repeat."""
        return grid[0] == 1 and not (self.meshes or self.src or self.dst)

    def _cases_on(self, mesh: Shape) -> Iterator[Case]:
        for dtype in self.dtypes or _DEFAULT_DTYPES[len(mesh)]:
            for size in self.sizes or _DEFAULT_SIZES[len(mesh)]:
                if isinstance(size, tuple):
                    yield from self._pairs(mesh, size, dtype)
                    continue
                rows, columns = even_shape(size // ITEM_BYTES[dtype], math.prod(mesh))
                yield from self._pairs(mesh, (rows, columns), dtype)
                # A pair that splits nothing would only be measured twice.
                yield from (c for c in self._pairs(mesh, (rows + 1, columns + 1), dtype) if not c.even)

    def _pairs(self, mesh: Shape, shape: Shape, dtype: str) -> Iterator[Case]:
        placements = ["R", *(f"S({dim})" for dim in range(len(shape))), "P"]
        layouts = list(itertools.product(placements, repeat=len(mesh)))
        sources = [layout for layout in layouts if layout in (self.src or layouts)]
        targets = [layout for layout in layouts if layout in (self.dst or layouts)]
        return (Case(mesh, shape, dtype, src, dst) for src in sources for dst in targets)


def default_meshes(world_size: int) -> list[Shape]:
    """All ranks in a line, and in the squarest grid. A prime number of them makes a grid of one row."""
    rows = max(n for n in range(1, math.isqrt(world_size) + 1) if world_size % n == 0)
    return [(world_size,), (rows, world_size // rows)]


def even_shape(elements: int, world_size: int) -> tuple[int, int]:
    """A nearly square matrix of about that many elements, whose sides both divide by the world size."""
    blocks = max(1, round(elements / world_size**2))
    rows = 1 << (math.isqrt(blocks).bit_length() - 1)
    return rows * world_size, round(blocks / rows) * world_size


def split_list(text: str) -> list[str]:
    """At the commas outside brackets."""
    return [item.strip() for item in re.split(r",(?![^\[]*\])", text)]


def parse_layout(text: str) -> Layout:
    inside = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    matches = [
        re.fullmatch(r"([RP])|S([0-9])|S\(([0-9])\)", part.strip().upper()) for part in inside.split(",")
    ]
    if len(matches) > 2 or not all(matches):
        raise CommtraceError(
            f"cannot read {text!r} as placements; give R, P, S0 or S(0), or two, as in [S0,R]"
        )
    return tuple(match[1] or f"S({match[2] or match[3]})" for match in matches if match)


def parse_mesh(text: str) -> Shape:
    mesh = _shape(text)
    if not 1 <= len(mesh) <= 2:
        raise CommtraceError(f"cannot read {text!r} as a mesh; give one or two lengths, such as 8 or 2x4")
    return mesh


def parse_size(text: str) -> int | Shape:
    if 2 <= len(shape := _shape(text)) <= _MOST_TENSOR_DIMS:
        return shape
    if size := parse_bytes(text):
        return size
    raise CommtraceError(
        f"cannot read {text!r} as a size; give bytes, such as 64MiB, "
        f"or a shape of 2 to {_MOST_TENSOR_DIMS} dimensions, such as 1024x4096"
    )


def parse_dtype(text: str) -> str:
    name = text.removeprefix("torch.")
    if name not in ITEM_BYTES:
        raise CommtraceError(f"no dtype {text!r}; choose from {', '.join(ITEM_BYTES)}")
    return name


def _shape(text: str) -> Shape:
    """Empty unless the text is positive lengths with an x between them."""
    lengths = text.lower().split("x")
    return tuple(map(int, lengths)) if all(re.fullmatch("[1-9][0-9]{0,11}", n) for n in lengths) else ()
