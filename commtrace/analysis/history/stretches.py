"""The step summaries as matrices of ranks by stretches of steps."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats, Ints, by_rank
from commtrace.analysis.select import Numbers
from commtrace.analysis.slowdowns.outliers import median_of_others, quantile
from commtrace.analysis.slowdowns.peers import Peers

_MOST_CELLS = 1 << 19
_FEWEST_COLUMNS = 32  # of an era: fewer say too little of the noise
_SUMS = ("length_ns", "held_ns", "data_ns", "gc_ns", "backward_ns", "calls")


class Stretches(Peers):
    """Each matrix holds the mean of a step, or NaN where a rank has no summary. Step 0 is left out."""

    def __init__(self, summaries: pl.DataFrame, stages: Mapping[int, int]) -> None:
        is_usable = pl.col("complete") & (pl.col("steps") > 0) & (pl.col("first_step") > 0)
        own = {rank: rows for rank, rows in by_rank(summaries).items() if rows.select(is_usable.any()).item()}
        super().__init__(own, stages)
        self.ranks = np.array(list(own), np.int64)
        blocks = summaries.lazy().filter(is_usable).group_by("first_step").agg(pl.max("steps")).collect()
        self.first, self.width = _common(blocks.sort("first_step"), _MOST_CELLS // max(len(own), 1))
        self.last = self.first + self.width - 1
        matrices = np.full((len(_SUMS) + 5, len(own), len(self.first)), np.nan)
        for row, rows in enumerate(own.values()):
            self._fill(matrices[:, row], rows.filter(is_usable))
        self.length, self.held, self.data, self.gc, self.backward, self.calls = matrices[: len(_SUMS)]
        # These five are of single steps.
        self.least_work, self.most_work, self.longest, self.longest_step, self.start_ns = matrices[
            len(_SUMS) :
        ]
        self.work = self.length - self.held
        self.usual_length = self.quantile(quantile(self.length, 0.5), 0.5) if own else np.nan

    def _fill(self, matrices: Floats, rows: pl.DataFrame) -> None:
        columns = np.searchsorted(self.first, rows["first_step"].to_numpy(), "right") - 1
        longest = pl.col("longest_step_ns")
        cells = (
            rows.with_columns(column=columns, length_ns=pl.col("end_ns") - pl.col("start_ns"))
            .group_by("column")
            .agg(
                pl.col(_SUMS).sum() / pl.sum("steps"),
                pl.min("least_work_ns"),
                pl.max("most_work_ns"),
                longest.max(),
                pl.col("longest_step").sort_by(longest).last(),
                pl.min("start_ns"),
            )
        )
        matrices[:, cells["column"].to_numpy()] = cells.drop("column").cast(pl.Float64).to_numpy().T

    def quantile(self, values: Floats, share: float, among: Flags | bool = True) -> float:
        """Of one value for each stretch, where every step counts the same. NaN if none is known."""
        known = np.flatnonzero(~np.isnan(values) & among)
        if not len(known):
            return np.nan
        return float(np.quantile(values[known], share, weights=self.width[known], method="inverted_cdf"))

    def low_quartile(self, values: Floats) -> float:
        return self.quantile(values, 0.25)

    def expected(self, work: Floats) -> Floats:
        """When a whole pipeline slows down, its heavier stages gain more time than the others."""
        expected = super().expected(work)
        for rows in self.stages.values() if len(self.stages) > 1 else ():
            if len(rows) == 1:
                usual = np.array([self.low_quartile(values) for values in work])[:, None].clip(1)
                expected[rows] = np.fmax(expected, usual * median_of_others(work / usual))[rows]
        return expected

    def eras(self) -> Iterator[slice]:
        """Runs of stretches that are about as wide, and so have the same noise."""
        begin, count = 0, len(self.width)
        for end in (np.flatnonzero(np.diff(np.round(np.log2(self.width)))) + 1).tolist():
            if min(end - begin, count - end) >= _FEWEST_COLUMNS:
                yield slice(begin, end)
                begin = end
        yield slice(begin, count)

    def periods(self, most: int, border: int = 0) -> Ints:
        """The first stretch of each period. They hold about as many steps, and one begins at `border`."""
        before = np.cumsum(self.width) - self.width
        number = before // -(-int(self.width.sum()) // most)
        begins = (np.diff(number) > 0) | np.diff(self.first >= border) | (self.first[1:] > self.last[:-1] + 1)
        return np.append(0, np.flatnonzero(begins) + 1)

    def means(self, values: Floats, periods: Ints) -> Floats:
        """Of a step in each period."""
        weights = self.width * ~np.isnan(values)
        steps = np.add.reduceat(weights, periods, -1)
        sums = np.add.reduceat(np.nan_to_num(values) * weights, periods, -1)
        return np.where(steps > 0, sums / steps.clip(1), np.nan)


def _common(blocks: pl.DataFrame, most: int) -> tuple[Ints, Ints]:
    """The first step and the width of stretches that divide no rank's summary."""
    first = blocks["first_step"].to_numpy().astype(np.int64)
    if not len(first):
        return first, first
    end = np.maximum.accumulate(first + blocks["steps"].to_numpy())
    begins = np.flatnonzero(np.append(True, first[1:] >= end[:-1]))
    begins = begins[:: -(-len(begins) // most)]
    begins = np.union1d(begins, np.flatnonzero(first[1:] > end[:-1]) + 1)
    return first[begins], end[np.append(begins[1:], len(first)) - 1] - first[begins]


def steps_within(numbers: Numbers, first: Ints, last: Ints) -> Ints:
    """How many of the numbers lie from each `first` to its `last`."""
    counts = np.zeros(len(first), np.int64)
    for low, high in numbers.ranges:
        counts += (np.minimum(last, high) - np.maximum(first, low) + 1).clip(0)
    return counts
