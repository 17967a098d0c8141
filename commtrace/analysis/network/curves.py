"""One operation's time on one shape of group, by bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from commtrace.analysis.calls import Floats

# What each rank sends, as a multiple of the call's bytes and (n - 1) / n. These are nccl-tests' factors.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "gather": 1, "scatter": 1}
OPS = (*_PASSES, "broadcast", "reduce", "send")

_BINS_PER_DOUBLING = 2
# The time of a larger call says little about the latency, so that is then taken to be at most typical.
_SMALL_BYTES = 1 << 16
_TYPICAL_START_NS, _TYPICAL_HOP_NS = 10_000, 2_000


def bus_factor(op: str, ranks: int) -> float:
    """The bytes that pass a rank's link, for each byte of the call."""
    return _PASSES[op] * (ranks - 1) / ranks if op in _PASSES else 1.0


def hops(op: str, ranks: int) -> int:
    """How many messages follow one another in a ring."""
    return 1 if op == "send" else _PASSES.get(op, 1) * (ranks - 1)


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
    def ns_per_byte(self) -> float:
        """Beyond the largest size: the slope of the last doubling, within what the whole curve allows."""
        size, time = self.bytes[-1], self.time_ns[-1]
        half = np.interp(size / 2, [0, *self.bytes], [self.latency_ns, *self.time_ns])
        least = max(time - self.latency_ns, time / 10) / size / 2
        return float(np.clip((time - half) / (size / 2), least, time / size))

    def at(self, sizes: Floats) -> Floats:
        inside = np.interp(sizes, [0, *self.bytes], [self.latency_ns, *self.time_ns])
        return inside + np.maximum(sizes - self.bytes[-1], 0) * self.ns_per_byte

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
    return [
        Curve(op, Shape(ranks, hosts), rows["bytes"].to_numpy(), rows["time_ns"].to_numpy())
        for (op, ranks, hosts), rows in points.group_by("op", "ranks", "hosts", maintain_order=True)
    ]
