"""Builds long columns without a second copy of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

# A literal is a constant column, which Polars stores as one value.
Column = pl.Series | pl.Expr


class Buffers:
    """Arrays of equal length that journals append to. Pages that nothing was written to cost no memory."""

    def __init__(self, dtypes: Mapping[str, Any], capacity: int) -> None:
        self._arrays = {name: np.empty(capacity, dtype) for name, dtype in dtypes.items()}
        self._capacity = capacity
        self.length = 0

    def extend(self, count: int) -> dict[str, np.ndarray]:
        """Views of `count` new rows, to be filled before the next call."""
        start, self.length = self.length, self.length + count
        if self.length > self._capacity:  # a live journal has grown
            self._capacity = self.length + self.length // 4
            for name, array in self._arrays.items():
                self._arrays[name] = np.empty(self._capacity, array.dtype)
                self._arrays[name][:start] = array[:start]
        return {name: array[start : self.length] for name, array in self._arrays.items()}

    def take(self, name: str) -> np.ndarray:
        """Hands an array over, so that it is freed with its last use."""
        return self._arrays.pop(name)[: self.length]


class Lists:
    """A column of lists of integers, null wherever none was added."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, rows: np.ndarray, matrix: np.ndarray) -> None:
        if len(rows):
            self._blocks[matrix.shape[1]].append((rows, matrix))

    def column(self, length: int) -> Column:
        dtype = pl.List(pl.Int64)
        if not self._blocks:
            return pl.lit(None, dtype)
        parts, positions, count = [pl.Series([None], dtype=dtype)], np.zeros(length, np.uint32), 1
        while self._blocks:
            width, blocks = self._blocks.popitem()
            rows, matrix = (np.concatenate(arrays) for arrays in zip(*blocks, strict=True))
            if width:
                parts.append(pl.Series(matrix.astype(np.int64, copy=False)).cast(dtype))
                positions[rows] = np.arange(count, count + len(rows))
            else:
                parts.append(pl.Series([[]], dtype=dtype))
                positions[rows] = count
            count += len(parts[-1])
        return pl.concat(parts, rechunk=True).gather(positions)


def nullable(values: np.ndarray, known: np.ndarray) -> Column:
    """`values`, not copied, with null wherever they are not `known`."""
    series = pl.Series(values)
    if known.all():
        return series
    if not known.any():
        return pl.lit(None, series.dtype)
    return series.zip_with(pl.Series(known), pl.Series([None], dtype=series.dtype))


def looked_up(table: pl.DataFrame, numbers: np.ndarray, names: Iterable[str]) -> dict[str, Column]:
    """The named columns of `table`, at the rows that `numbers` gives."""
    positions = pl.Series(numbers).cast(pl.UInt32)
    used = table[positions.unique()]
    columns: dict[str, Column] = {}
    for name in set(names) & set(table.columns):
        if used[name].n_unique() == 1 and not table.schema[name].is_nested():
            columns[name] = pl.lit(used[name][0], table.schema[name])
        else:
            columns[name] = table[name].gather(positions)
    return columns


def assemble(columns: Mapping[str, Column], names: Iterable[str]) -> pl.DataFrame:
    series = {name: column for name, column in columns.items() if isinstance(column, pl.Series)}
    constants = {name: column for name, column in columns.items() if name not in series}
    return pl.DataFrame(series).with_columns(**constants).select(names)
