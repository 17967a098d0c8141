"""The time of any call on a network: interpolated where it was measured, and else by the ring's formula."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from commtrace.analysis.calls import Flags, Floats
from commtrace.analysis.network.curves import OPS, Curve, Shape, bus_factor, chunks, hops

# Of a link's nominal rate, the share that is left after the packets' headers.
_PAYLOAD_SHARE = 0.95
# Assumed for each message between hosts, where none was measured.
_HOST_HOP_NS = 5_000
# The measured operations that best stand in for each one that was not.
_STAND_INS = {
    "all_reduce": ("reduce_scatter", "all_gather"),
    "reduce_scatter": ("all_gather", "all_reduce"),
    "send": ("all_to_all",),
    "gather": ("scatter", "all_to_all"),
    "scatter": ("gather", "all_to_all"),
    "broadcast": ("reduce",),
    "reduce": ("broadcast", "reduce_scatter"),
}
# These send straight to each peer. In the others, a host's ranks pool their links, each carrying one ring.
_DIRECT = ("all_to_all", "gather", "scatter", "send")

_Count = TypeVar("_Count", int, float)


class Estimate(NamedTuple):
    latency_ns: float
    moving_ns: Floats  # by size
    is_interpolated: Flags | bool = False


@dataclass(frozen=True)
class Network:
    name: str
    curves: Sequence[Curve]
    link: float | None = None  # bytes a second, each way, of each rank's link to other hosts
    notes: tuple[str, ...] = ()

    @property
    def within_hosts(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.shape.hosts == 1]

    @property
    def across_hosts(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.shape.hosts > 1]

    @property
    def largest_host(self) -> int:
        return math.ceil(max(curve.shape.on_a_host for curve in self.curves))

    def estimate(self, op: str, shape: Shape, sizes: Floats) -> Estimate | None:
        """None for an operation that it does not know, or across hosts of whose links it knows nothing."""
        op = {"recv": "send", "barrier": "all_reduce"}.get(op, op)
        if op not in OPS:
            return None
        if shape.ranks < 2:
            return Estimate(0, np.zeros(len(sizes)))
        if shape.hosts > 1:
            return self._across(op, shape, sizes)
        if self.within_hosts:
            return _from_curves(self.within_hosts, op, shape, sizes)
        # Nothing is known of a host's inside, so the group counts as spread out like the measured ones.
        return self._across(op, Shape(shape.ranks, max(2, round(shape.ranks / self.largest_host))), sizes)

    def lacks_rate(self, shape: Shape, size: float) -> bool:
        """Whether a call is far larger than any that was measured, and those were mostly latency."""
        curves = self.across_hosts if shape.hosts > 1 else self.within_hosts
        is_beyond = all(size > 2 * curve.bytes[-1] and not curve.shows_rate for curve in curves)
        return shape.ranks > 1 and bool(curves) and is_beyond

    def _across(self, op: str, shape: Shape, sizes: Floats) -> Estimate | None:
        if self.across_hosts:
            estimate = _from_curves(self.across_hosts, op, shape, sizes)
            if self.link is not None:
                # The backend's own inefficiencies stay, in proportion.
                slowing = self._measured_rate() / (self.link * _PAYLOAD_SHARE)
                estimate = Estimate(estimate.latency_ns, estimate.moving_ns * slowing)
            if np.all(estimate.is_interpolated):
                return estimate
        elif self.link is not None:
            moving = sizes * _link_share(op, shape) * 1e9 / (self.link * _PAYLOAD_SHARE)
            estimate = Estimate(self._latency_across(op, shape), moving)
        else:
            return None
        if shape.on_a_host < 2 or not self.within_hosts or op in _DIRECT:
            return estimate
        # A ring is no faster than its part inside a host.
        local = Shape(round(shape.on_a_host), 1)
        passing = sizes * bus_factor(op, shape.ranks) / bus_factor(op, local.ranks)
        inside = _from_curves(self.within_hosts, op, local, passing).moving_ns
        slower = np.where(estimate.is_interpolated, 0, inside)
        return estimate._replace(moving_ns=np.maximum(estimate.moving_ns, slower))

    def _latency_across(self, op: str, shape: Shape) -> float:
        # NCCL sends a small all-reduce up and down a tree of hosts.
        if op == "all_reduce":
            inside, between = round(shape.on_a_host), 2 * math.ceil(math.log2(shape.hosts))
        else:
            inside, between = shape.ranks - shape.hosts + 1, shape.hosts - 1
        local = _from_curves(self.within_hosts, op, Shape(max(inside, 2), 1), np.zeros(0))
        return local.latency_ns + between * _HOST_HOP_NS

    def _measured_rate(self) -> float:
        """The most bytes a second that any measurement put through a rank's link."""
        return max(
            float((curve.bytes / curve.time_ns).max()) * _link_share(curve.op, curve.shape) * 1e9
            for curve in self.across_hosts
        )


def _link_share(op: str, shape: Shape) -> float:
    """The bytes that pass a rank's busiest link, for each byte of the call."""
    if shape.hosts == 1 or op == "send":
        return bus_factor(op, shape.ranks)
    if op in _DIRECT:
        return 1 - 1 / shape.hosts
    return bus_factor(op, shape.ranks) / shape.on_a_host


def _from_curves(curves: Sequence[Curve], op: str, shape: Shape, sizes: Floats) -> Estimate:
    """A curve of small calls alone, such as a run's losses, is continued by those that show the rate."""
    estimate = _from_similar(curves, op, shape, sizes)
    telling = [curve for curve in curves if curve.shows_rate]
    if len(telling) in (0, len(curves)):
        return estimate
    large = _from_similar(telling, op, shape, sizes)
    own = next((curve for curve in curves if (curve.op, curve.shape) == (op, shape)), None)
    if own is None or own.shows_rate:
        return large
    last = own.bytes[-1:]
    further = large.moving_ns - _from_similar(telling, op, shape, last).moving_ns
    return estimate._replace(
        moving_ns=np.where(sizes > last, own.moving_ns(last) + further.clip(0), estimate.moving_ns)
    )


def _from_similar(curves: Sequence[Curve], op: str, shape: Shape, sizes: Floats) -> Estimate:
    """From those of the most similar operation, and of those the nearest in ranks on a host."""
    measured = {curve.op for curve in curves}
    similar = next(each for each in (op, *_STAND_INS.get(op, ()), "all_gather", *OPS) if each in measured)
    curves = [curve for curve in curves if curve.op == similar]
    if shape.hosts == 1:
        return _from_nearest(curves, op, shape, sizes)
    by_crowding: dict[float, list[Curve]] = {}
    for curve in curves:
        by_crowding.setdefault(curve.shape.on_a_host, []).append(curve)
    near, far = _neighbours(by_crowding, shape.on_a_host)
    if far is None or near == shape.on_a_host:
        return _from_nearest(by_crowding[near], op, shape, sizes)
    # Two numbers of ranks on a host show whether each rank has a link, or all share one.
    shapes = [Shape(round(crowding * shape.hosts), shape.hosts) for crowding in (near, far)]
    first, second = (
        _from_nearest(by_crowding[crowding], op, each, sizes)
        for crowding, each in zip((near, far), shapes, strict=True)
    )
    return _between(first, second, op, (shape, *shapes))


def _from_nearest(curves: Sequence[Curve], op: str, shape: Shape, sizes: Floats) -> Estimate:
    """Latency grows with the hops, and the rest with the bytes on a link. A second curve shows how fast."""
    by_ranks = {curve.shape.ranks: curve for curve in curves}
    nearest, other = _neighbours(by_ranks, shape.ranks)
    near, far = by_ranks[nearest], by_ranks.get(other or 0)
    if (near.op, near.shape) == (op, shape):
        return Estimate(near.latency_ns, near.at(sizes) - near.latency_ns, near.covers(sizes))
    if far is None or near.op != op:
        # Without it, half of the least latency is taken to be the start of the call.
        latency = near.latency_ns * (1 + hops(op, shape.ranks)) / (1 + hops(near.op, near.shape.ranks))
        passing = sizes * _link_share(op, shape) / _link_share(near.op, near.shape)
        return Estimate(latency, near.moving_ns(passing))
    first, second = (_at_equal_chunks(curve, shape, sizes) for curve in (near, far))
    return _between(first, second, op, (shape, near.shape, far.shape))


def _neighbours(measured: Iterable[_Count], wanted: float) -> tuple[_Count, _Count | None]:
    """The nearest, and the next nearest: on the other side, if there is one."""
    near, *others = sorted(measured, key=lambda count: abs(math.log(count / wanted)))
    beyond = [count for count in others if (count > wanted) != (near > wanted)]
    return near, next(iter(beyond or others), None)


def _at_equal_chunks(curve: Curve, shape: Shape, sizes: Floats) -> Estimate:
    """Within a host the rate follows the size of a rank's chunk, by which NCCL also changes its protocol."""
    scale = chunks(curve.op, curve.shape.ranks) / chunks(curve.op, shape.ranks) if shape.hosts == 1 else 1
    return Estimate(curve.latency_ns, curve.moving_ns(sizes * scale) / scale)


def _between(near: Estimate, far: Estimate, op: str, shapes: Sequence[Shape]) -> Estimate:
    """For the first of `shapes`, from estimates for the other two."""
    latency = _on_line([hops(op, each.ranks) for each in shapes], near.latency_ns, far.latency_ns)
    moving = _on_line([_link_share(op, each) for each in shapes], near.moving_ns, far.moving_ns)
    return Estimate(float(latency), moving)


def _on_line(places: Sequence[float], near: Floats | float, far: Floats | float) -> Floats:
    """The value at the first of `places`, on the line through `near` and `far` at the other two."""
    wanted, first, second = places
    proportional = np.multiply(near, wanted / first)
    if math.isclose(first, second):
        return proportional
    value = np.add(near, np.subtract(far, near) * (wanted - first) / (second - first))
    if min(first, second) <= wanted <= max(first, second):
        return value
    # Outside them noise would grow without bound, so it stays between no change and a proportional one.
    return np.clip(value, np.minimum(near, proportional), np.maximum(near, proportional))
