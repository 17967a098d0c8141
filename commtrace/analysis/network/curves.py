"""One operation's time on one shape of group, by bytes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from commtrace.analysis.calls import Floats
from commtrace.analysis.join.cost import PASSES

OPS = (*PASSES, "broadcast", "reduce", "send")

_BINS_PER_DOUBLING = 2
# The time of a larger call says little about the latency, so that is then taken to be at most typical.
_SMALL_BYTES = 1 << 16
_TYPICAL_START_NS, _TYPICAL_HOP_NS = 10_000, 2_000
# A call that takes less is mostly latency, which says little about a link's rate.
LARGE_TIME_OVER_LATENCY = 3


def bus_factor(op: str, ranks: int) -> float:
    """The bytes that pass a rank's link, for each byte of the call."""
    return PASSES[op] * (ranks - 1) / ranks if op in PASSES else 1.0


def chunks(op: str, ranks: int) -> int:
    """How many messages a call's bytes are cut into."""
    return ranks if op in PASSES else 1


def hops(op: str, ranks: int) -> int:
    """How many messages follow one another in a ring."""
    return 1 if op == "send" else PASSES.get(op, 1) * (ranks - 1)


class Shape(NamedTuple):
    ranks: int
    hosts: int

    @property
    def on_a_host(self) -> float:
        return self.ranks / self.hosts


class Measurement(NamedTuple):
    op: str
    ranks: int
    hosts: int
    bytes: int  # nccl-tests' size: the whole buffer, with every rank's chunk
    time_ns: float


@dataclass(frozen=True)
class Curve:
    op: str
    shape: Shape
    bytes: Floats  # ascending, and above 0
    time_ns: Floats
    # What a byte beyond the largest size costs, as a share of what one costs on average up to there.
    further_cost: float = 1.0

    @property
    def latency_ns(self) -> float:
        """The time of an empty call."""
        size, time = self.bytes[0], self.time_ns[0]
        most = time
        if size > _SMALL_BYTES:
            most = min(time, _TYPICAL_START_NS + _TYPICAL_HOP_NS * hops(self.op, self.shape.ranks))
        slope = (self.time_ns[1] - time) / (self.bytes[1] - size) if len(self.bytes) > 1 else 0
        return float(np.clip(time - slope * size, min(most, _TYPICAL_START_NS) / 2, most))

    @property
    def shows_rate(self) -> bool:
        """Whether its largest call is large enough to say how long a larger one takes."""
        is_slow = self.time_ns[-1] >= LARGE_TIME_OVER_LATENCY * self.latency_ns
        return bool(self.bytes[-1] > _SMALL_BYTES and is_slow)

    @property
    def ns_per_byte(self) -> float:
        """On average, in the largest call."""
        return float(max(self.time_ns[-1] - self.latency_ns, self.time_ns[-1] / 10) / self.bytes[-1])

    def at(self, sizes: Floats) -> Floats:
        inside = np.interp(sizes, [0, *self.bytes], [self.latency_ns, *self.time_ns])
        return inside + np.maximum(sizes - self.bytes[-1], 0) * self.ns_per_byte * self.further_cost

    def moving_ns(self, sizes: Floats) -> Floats:
        """The time beyond the latency."""
        return np.maximum(self.at(sizes) - self.latency_ns, 0)

    def covers(self, sizes: Floats) -> np.ndarray:
        return (self.bytes[0] <= sizes) & (sizes <= self.bytes[-1])


def curves_of(measurements: Iterable[Measurement]) -> list[Curve]:
    """Sizes that lie close together, and repeats of one size, become one point at their medians."""
    usable = [each for each in measurements if each.bytes > 0 and each.time_ns > 0 and each.ranks > 1]
    types = (pl.String, pl.Int64, pl.Int64, pl.Float64, pl.Float64)
    table = pl.DataFrame(usable, dict(zip(Measurement._fields, types, strict=True)), orient="row")
    points = (
        table.group_by("op", "ranks", "hosts", bin=(pl.col("bytes").log(2) * _BINS_PER_DOUBLING).round())
        .agg(pl.median("bytes", "time_ns"))
        .sort("hosts", "ranks", "op", "bytes")
    )
    curves = [
        Curve(op, Shape(ranks, hosts), rows["bytes"].to_numpy(), rows["time_ns"].to_numpy())
        for (op, ranks, hosts), rows in points.group_by("op", "ranks", "hosts", maintain_order=True)
    ]
    # A change of protocol bends one curve's last doubling, so the curves that end alike take their median.
    costs = defaultdict(list)
    for curve in curves:
        costs[_ending(curve)].append(_cost_of_last_doubling(curve))
    return [replace(curve, further_cost=statistics.median(costs[_ending(curve)])) for curve in curves]


def _ending(curve: Curve) -> tuple[bool, int]:
    return curve.shape.hosts > 1, round(math.log2(curve.bytes[-1]))


def _cost_of_last_doubling(curve: Curve) -> float:
    half, whole = curve.at(curve.bytes[-1] * np.array([0.5, 1]))
    return float(np.clip((whole - half) / (curve.bytes[-1] / 2) / curve.ns_per_byte, 0.5, 1))
