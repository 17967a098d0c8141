"""One case of the benchmark, and the geometry of its shards. It needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# A placement for each mesh dimension: "R", "P", or "S(1)".
Layout = tuple[str, ...]
Shape = tuple[int, ...]

ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}


@dataclass(frozen=True)
class Case:
    mesh_shape: Shape
    shape: Shape
    dtype: str
    src: Layout
    dst: Layout

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def even(self) -> bool:
        """Whether all ranks hold shards of one shape, both before and after."""
        for layout in (self.src, self.dst):
            for dim, length in enumerate(self.shape):
                splits = (n for n, p in zip(self.mesh_shape, layout, strict=True) if sharded_dim(p) == dim)
                if length % math.prod(splits):
                    return False
        return True

    @property
    def pair(self) -> str:
        return f"{layout_text(self.src)} -> {layout_text(self.dst)}"

    def __str__(self) -> str:
        return f"{self.pair} of {self.dtype}{list(self.shape)} on mesh {shape_text(self.mesh_shape)}"


def sharded_dim(placement: str) -> int | None:
    return int(placement[2:-1]) if placement.startswith("S") else None


def layout_text(layout: Layout) -> str:
    return f"[{', '.join(layout)}]"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
