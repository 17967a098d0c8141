"""The time of any call on a network: interpolated where it was measured, and else by the ring's formula."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commtrace.analysis.calls import Flags, Floats
from commtrace.analysis.network.curves import OPS, Curve, Shape, bus_factor, hops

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
        inside = _from_curves(self.within_hosts, op, Shape(shape.ranks, 1), sizes).moving_ns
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
    """From those of the most similar operation and ranks on a host, and of those the nearest in ranks."""
    preferred = (op, *_STAND_INS.get(op, ()), "all_gather", *OPS)

    def distance(curve: Curve) -> tuple[int, float]:
        crowding = math.log(curve.shape.on_a_host / shape.on_a_host) if shape.hosts > 1 else 0
        return preferred.index(curve.op), round(abs(crowding), 6)

    least = min(map(distance, curves))
    alike = [curve for curve in curves if distance(curve) == least]
    alike.sort(key=lambda curve: abs(math.log(curve.shape.ranks / shape.ranks)))
    near = alike[0]
    if (near.op, near.shape) == (op, shape):
        return Estimate(near.latency_ns, near.at(sizes) - near.latency_ns, near.covers(sizes))
    others = [curve for curve in alike if curve.shape.ranks != near.shape.ranks]
    beyond = [
        curve for curve in others if (curve.shape.ranks > shape.ranks) != (near.shape.ranks > shape.ranks)
    ]
    return _by_formula(near, next(iter(beyond or others), None), op, shape, sizes)


def _by_formula(near: Curve, far: Curve | None, op: str, shape: Shape, sizes: Floats) -> Estimate:
    """Latency grows with the hops, and the rest with the bytes on a link. A second curve shows how fast."""
    share = _link_share(op, shape)
    if far is None or near.op != op:
        # Without it, half of the least latency is taken to be the start of the call.
        latency = near.latency_ns * (1 + hops(op, shape.ranks)) / (1 + hops(near.op, near.shape.ranks))
        return Estimate(latency, near.moving_ns(sizes * share / _link_share(near.op, near.shape)))
    shapes = shape, near.shape, far.shape
    latencies = _on_line([hops(op, each.ranks) for each in shapes], near.latency_ns, far.latency_ns)
    moving = _on_line([_link_share(op, each) for each in shapes], near.moving_ns(sizes), far.moving_ns(sizes))
    return Estimate(float(latencies), moving)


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
