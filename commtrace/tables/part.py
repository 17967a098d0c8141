"""Says which part of a run to read."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

# Both ends of each are included.
Ranges = tuple[tuple[int, int], ...]

LAST_NUMBER = 2**31 - 1
# Beyond every time, and still safe to move to another clock.
ALL_TIME = (-(2**62), 2**62)


@dataclass(frozen=True)
class Part:
    """The rows that meet all of the first three conditions. `Part()` is the whole run."""

    steps: Ranges | None = None
    ranks: Ranges | None = None
    # By rank: from when, and before when, its rows were issued or began, in Unix time on its own clock.
    times: Mapping[int, tuple[int, int]] | None = None
    unfinished: bool = False  # adds the calls that are pending, failed or abandoned, however old
    continues: bool = False  # the step that its `times` begin in belongs to the part before it

    @property
    def is_whole(self) -> bool:
        return self.steps is None and self.ranks is None and self.times is None

    def has_rank(self, rank: int) -> bool:
        return self.ranks is None or any(first <= rank <= last for first, last in self.ranks)

    def step_ranges(self) -> Ranges:
        """In order, and with no step in two of them."""
        return ((0, LAST_NUMBER),) if self.steps is None else merged(self.steps)

    def period(self, rank: int) -> tuple[int, int]:
        return ALL_TIME if self.times is None else self.times.get(rank, (0, 0))

    def asks_for(self, began: str, ended: str | None = None) -> pl.Expr:
        """Whether a row meets the three conditions, by its column `began` or by any time up to `ended`."""
        asked = pl.lit(True)
        for name, ranges in (("step", self.steps), ("rank", self.ranks)):
            if ranges is not None:
                asked &= pl.any_horizontal(False, *(pl.col(name).is_between(*ends) for ends in ranges))
        if self.times is not None:
            start, end = (
                pl.col("rank").replace_strict(
                    {-1: 0} | {rank: period[side] for rank, period in self.times.items()},
                    default=0,
                    return_dtype=pl.Int64,
                )
                for side in (0, 1)
            )
            asked &= (pl.col(ended or began) >= start) & (pl.col(began) < end)
        return asked


def merged(ranges: Ranges) -> Ranges:
    """The same numbers, in the fewest ranges and in order."""
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(last, result[-1][1])
        else:
            result.append((first, last))
    return tuple(result)


def meet(lows: np.ndarray, highs: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Whether each stretch from a low to its high has a number in `ranges`, which must be merged."""
    if not ranges:
        return np.zeros(len(lows), bool)
    firsts, lasts = np.array(ranges, np.int64).T
    return firsts.searchsorted(highs, "right") > lasts.searchsorted(lows)
