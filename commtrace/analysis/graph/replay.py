"""Run a graph's steps again with something changed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats, Ints
from commtrace.analysis.graph.crowding import uncrowded_factors
from commtrace.analysis.graph.edges import Edges, edges_among
from commtrace.analysis.graph.model import Graph, step_split
from commtrace.analysis.graph.sample import sample

_REPLAYED = pl.Schema({"step": pl.Int32(), "recorded_ns": pl.Float64(), "predicted_ns": pl.Float64()})


@dataclass(frozen=True)
class Change:
    less_work: np.ndarray | None = None  # by point: time taken off its work, or added if negative
    transfer_factor: np.ndarray | float = 1.0  # by call: multiplies its transfer, latency included
    removed: Flags | None = None  # by call
    bandwidth: float = 1.0  # multiplies the rate of every link


def replay(
    graph: Graph, changes: Sequence[Change], steps: Collection[int] | None = None
) -> list[pl.DataFrame]:
    """For each change, a row for each sampled step, with `recorded_ns` and `predicted_ns` over the ranks."""
    if not changes:
        return []
    replayer = Replayer(graph, steps)
    return [replayer.run(change) for change in changes]


class Replayer:
    """A sample of `steps`, by default the steady ones, ready to be run with one change after another."""

    def __init__(self, graph: Graph, steps: Collection[int] | None = None) -> None:
        chosen = sample(graph, steps)
        self.steps = chosen.steps
        self.edges = edges_among(graph, chosen.points) if chosen.steps else None
        self._recorded = step_split(graph).filter(pl.col("step").is_in(self.steps))
        if self.edges is not None:
            self._schedule(self.edges)

    def _schedule(self, edges: Edges) -> None:
        """Sorts the edges into waves, each of which needs only nodes that earlier waves have settled."""
        table = self._table = edges.table
        waves = _waves(table["source"], table["target"], edges.recorded)
        order = np.lexsort((table["target"], waves[table["target"]]))
        order = order[(waves[table["source"]] < waves[table["target"]])[order]]
        for name in table:
            table[name] = table[name][order]
        target = table["target"]
        firsts = np.flatnonzero(np.diff(target, prepend=-1))
        borders = np.append(np.flatnonzero(np.diff(waves[target[firsts]], prepend=-1)), len(firsts))
        starts = np.append(firsts, len(target))
        self._waves = [
            (slice(starts[a], starts[b]), firsts[a:b] - starts[a], target[firsts[a:b]])
            for a, b in pairwise(borders.tolist())
        ]

    def run(self, change: Change) -> pl.DataFrame:
        if self.edges is None:
            return _REPLAYED.to_frame()
        times, source, weights = self.edges.recorded.copy(), self._table["source"], self._weights(change)
        for edges, firsts, targets in self._waves:
            times[targets] = np.maximum.reduceat(times[source[edges]] + weights[edges], firsts)
        points = self.edges.points
        before, own = points["before"].to_numpy(), slice(points.height)
        parts = points.select(
            "rank", "step", was=pl.col("work_ns") + pl.col("held_ns"), now=times[own] - times[before]
        )
        # The ratio carries over to the part of a very long step that was left out.
        # A device can get through a step in no time, when its calls lie within those of the step before.
        ratio = pl.when(pl.sum("was") > 0).then(pl.sum("now") / pl.sum("was")).otherwise(1)
        ratios = parts.group_by("rank", "step").agg(ratio=ratio)
        return (
            self._recorded.join(ratios, ["rank", "step"])
            .group_by("step")
            .agg(recorded_ns=pl.mean("total_ns"), predicted_ns=(pl.col("total_ns") * pl.col("ratio")).mean())
            .sort("step")
        )

    def _weights(self, change: Change) -> Floats:
        table = self._table
        work, point, call = table["work"], table["point"], table["call"]
        if change.less_work is not None:
            work = np.where(point < 0, 0, np.maximum(work - change.less_work[point], 0))
        factor = change.transfer_factor
        if change.removed is not None and self.edges is not None:
            rows, factor = self.edges.calls["row"].to_numpy(), np.full(len(change.removed), factor, float)
            factor[rows] *= uncrowded_factors(self.edges.calls, change.removed[rows])
        if isinstance(factor, np.ndarray):
            factor = np.where(call < 0, 1, factor[call])
        # An edge that holds work holds no transfer but that of a member which left early.
        scaled = np.where((point < 0) | (table["moving"] != 0), factor, 1)
        weights: Floats = work + np.minimum(scaled, 1) * (table["fixed"] + table["moving"] / change.bandwidth)
        # A longer transfer does not multiply the noise around it too.
        weights += np.maximum(np.subtract(factor, 1), 0) * table["service"]
        if change.removed is not None:
            gone = change.removed[call] & (call >= 0)
            weights = np.where(gone, np.where(table["needs_call"], -np.inf, work), weights)
        return weights


def _waves(source: Ints, target: Ints, recorded: Floats) -> Ints:
    """For each node, the length of the longest chain of edges into it."""
    count = len(recorded)
    order = np.argsort(source, kind="stable")
    successors, starts = target[order], np.searchsorted(source[order], np.arange(count + 1))
    unmet, waves = np.bincount(target, minlength=count), np.full(count, -1)
    by_time = iter(np.argsort(recorded, kind="stable"))
    ready, wave, settled = np.flatnonzero(unmet == 0), 0, 0
    while settled < count:
        if not ready.size:
            # Calls that are wrongly matched, or made by several threads, can form a circle.
            ready = np.array([next(node for node in by_time if waves[node] < 0)])
        waves[ready], wave, settled = wave, wave + 1, settled + len(ready)
        lengths = starts[ready + 1] - starts[ready]
        ends = lengths.cumsum()
        reached = successors[np.arange(ends[-1]) + np.repeat(starts[ready] - ends + lengths, lengths)]
        np.subtract.at(unmet, reached, 1)
        ready = np.unique(reached[(unmet[reached] == 0) & (waves[reached] < 0)])
    return waves
