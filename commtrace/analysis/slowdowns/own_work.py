"""Each rank's own work in each window of the run, and where in a window an excess of it lies."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commtrace.analysis.calls import Flags, Floats, Ints, by_rank, integers
from commtrace.analysis.graph.model import Graph
from commtrace.analysis.select import Period
from commtrace.analysis.slowdowns.outliers import median_of_others, quantile
from commtrace.analysis.slowdowns.peers import Peers
from commtrace.analysis.slowdowns.stages import stages_of_ranks
from commtrace.analysis.slowdowns.windows import window_edges

# An excess lies where the rank took longer than is usual, in all of its work, or at the window's start.
# What is levelled also moves work from point to point, until the window has the mean shape of its stage's.
Place = Literal["unusual", "throughout", "start", "levelled"]
PointTimes = NDArray[np.float32]

_PROFILE_SAMPLES = 256
_BATCH_POINTS = 1 << 19


class OwnWork(Peers):
    """Its matrices have a row for each of `ranks` and a column for each window, and NaN where unknown.

    A window is one of `steps`. In a job without steps, that is None, and a window is a turn of its loop.
    """

    def __init__(self, graph: Graph, steps: list[int]) -> None:
        self.graph = graph
        points = by_rank(graph.points)
        self.ranks = np.array(list(points), np.int64)
        self.steps, first, end = window_edges(graph, points, steps)
        self.counts = end - first
        self.offsets = np.cumsum([0, *(own.height for own in points.values())])  # of each rank's points
        self.first = first + self.offsets[:-1, None]
        self.work, self.start_ns, held, waiting = np.full((4, *first.shape), np.nan)
        for row, own in enumerate(points.values()):
            if not (known := self.counts[row] > 0).any():
                continue
            starts = first[row, known]
            own, starts = own[starts[0] : end[row].max()], starts - starts[0]
            work = own["work_ns"].to_numpy()
            edges = np.column_stack([starts, starts + self.counts[row, known]]).ravel()[:-1]
            self.start_ns[row, known] = own["at_ns"].to_numpy()[starts] - work[starts]
            for matrix, name in ((self.work, "work_ns"), (held, "held_ns"), (waiting, "waiting_ns")):
                matrix[row, known] = np.add.reduceat(own[name].to_numpy(), edges)[::2]
        self.lengths = np.nan_to_num(quantile(self.work + held, 0.5))
        self.usual_length = float(quantile(self.lengths, 0.5))
        # The same for a rank that had nobody to wait for.
        self.unhindered_length = float(quantile(quantile(self.work + held - waiting, 0.5), 0.5))
        super().__init__(points, stages_of_ranks(graph))

    def selected(self, steps: Collection[int] | None, period: Period | None) -> Flags:
        """The windows among those steps, or without steps, those that end in the period."""
        if self.steps is not None:
            return np.isin(self.steps, self.steps if steps is None else list(steps))
        ends = quantile(self.start_ns, 0.5) + self.lengths
        return np.isfinite(ends) if period is None else (period.start_ns <= ends) & (ends < period.end_ns)

    def steps_of(self, windows: Flags) -> list[int]:
        steps: list[int] = self.graph.steady_steps if self.steps is None else self.steps[windows].tolist()
        return steps

    def point_work(self) -> PointTimes:
        return self.graph.points["work_ns"].cast(pl.Float32).to_numpy(writable=True)

    def longest_pieces(self) -> Floats:
        """For each cell, the most work between two points."""
        work, longest = self.graph.points["work_ns"], np.full(self.work.shape, np.nan)
        for cell in zip(*np.nonzero(self.counts), strict=True):
            longest[cell] = work.slice(self.first[cell], self.counts[cell]).max()
        return longest

    def _single_delays(self, work: Floats, usual: Floats) -> Floats:
        """A heavy stage is longer throughout. One that has its excess in a single piece is late."""
        pieces = np.zeros((len(work), 2))
        for row, column in enumerate(np.nan_to_num(np.abs(work - usual), nan=np.inf).argmin(1)):
            own = self.graph.points["work_ns"].slice(self.first[row, column], self.counts[row, column])
            pieces[row] = np.sort([0, 0, *own.top_k(2)])[-2:]
        second, longest, excess = pieces[:, :1], pieces[:, 1:], usual - median_of_others(usual)
        is_single = (longest > 2 * np.fmax(second, median_of_others(longest))) & (
            longest - second > excess / 2
        )
        return np.where(is_single, excess.clip(0), 0)

    def spans(self, *kinds: str) -> pl.DataFrame:
        """Those spans, with the `row` and `column` in which each began, and its `time`."""
        spans = self.graph.tables.spans.filter(pl.col("kind").is_in(kinds))
        spans = spans.drop_nulls(["start_ns", "end_ns"]).filter(pl.col("rank").is_in(self.ranks))
        rows = np.searchsorted(self.ranks, spans["rank"].to_numpy())
        columns = self.columns(spans["step"], spans["start_ns"])
        timed = spans.with_columns(row=rows, column=columns, time=pl.col("end_ns") - pl.col("start_ns"))
        return timed.filter(pl.col("column") >= 0)

    def columns(self, steps: pl.Series, times: pl.Series) -> Ints:
        """The window of each event, or -1."""
        if self.steps is None:
            starts = np.fmax.accumulate(np.nan_to_num(quantile(self.start_ns, 0.5)))
            return np.searchsorted(starts, integers(times, 0), "right") - 1
        numbers = integers(steps, -1)
        columns = np.searchsorted(self.steps, numbers).clip(max=len(self.steps) - 1)
        return np.where(self.steps[columns] == numbers, columns, -1)

    def time_in(self, spans: pl.DataFrame) -> Floats:
        times = np.where(np.isnan(self.work), np.nan, 0)
        np.add.at(times, (spans["row"].to_numpy(), spans["column"].to_numpy()), spans["time"].to_numpy())
        return times

    def by_point(self, excess: Floats, place: Place, work: PointTimes) -> PointTimes:
        """Share each cell's excess among its points, whose `work` is given."""
        shares, is_blurred = np.zeros(len(work), np.float32), not self.graph.points["observed"].all()
        for rows in self.stages.values():
            first, counts, amounts = self.first[rows].ravel(), self.counts[rows].ravel(), excess[rows].ravel()
            # Windows of one stage that have as many points have the same ones.
            for count in np.unique(counts[(amounts != 0) & (counts > 0)]):
                alike, offsets = np.flatnonzero(counts == count), np.arange(count)
                plain = (
                    alike if place == "levelled" else alike[amounts[alike] <= quantile(amounts[alike], 0.5)]
                )
                samples = work[first[plain[:: len(plain) // _PROFILE_SAMPLES + 1], None] + offsets].astype(
                    float
                )
                profile = samples.mean(0) if place == "levelled" else quantile(samples, 0.5)
                if place == "unusual" and count > 1 and (amounts[plain] > 0).all():
                    # With no healthy window to go by, the longest piece is the one under suspicion.
                    profile = profile.clip(max=np.sort(profile)[-2])
                cells = alike[amounts[alike] != 0]
                for batch in np.array_split(cells, len(cells) * count // _BATCH_POINTS + 1):
                    points = first[batch, None] + offsets
                    shares[points] = _share(
                        amounts[batch, None], work[points].astype(float), profile, place, is_blurred
                    )
        return shares


def _share(amounts: Floats, work: Floats, profile: Floats, place: Place, is_blurred: bool) -> Floats:
    total = work.sum(1, keepdims=True)
    amounts = np.minimum(amounts, total)
    if place == "start":
        return np.diff(np.minimum(np.cumsum(work, 1), amounts), prepend=0)
    beyond: Floats = work - profile * (total - amounts) / max(profile.sum(), 1)
    if place == "levelled":
        return beyond
    weights = beyond.clip(0) if place == "unusual" else work
    if is_blurred:
        # Points whose times are estimates can place one long delay, but not many small ones.
        weights = np.where(beyond.max(1, keepdims=True) < amounts / 2, work, weights)
    return amounts * weights / weights.sum(1, keepdims=True).clip(1)
