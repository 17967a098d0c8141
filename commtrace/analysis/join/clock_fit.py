"""Fit one clock's offset from the common one, given what each shared call says about it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from commtrace.analysis.calls import Floats

_TIMER_ERROR_NS = 5_000
_PLAUSIBLE_DRIFT = 500e-6  # the most by which NTP slews a clock
_MOST_DRIFT = 0.2
_MOST_HALVINGS = 6
_FEWEST_CALLS_TO_HALVE = 32


@dataclass(frozen=True)
class ClockSamples:
    """One entry a shared call, in order of time. An offset is this clock's reading less the common one's."""

    time: Floats
    low: Floats  # the offset is at least this, or the call would have ended there before it began here
    high: Floats  # and at most this, for the opposite reason
    apart: Floats  # the end here less the end there, or NaN unless both had to end at about the same time
    transfer: Floats  # the shortest of the members' durations
    inherited: Floats  # the uncertainty of the clock that it was compared with

    def __getitem__(self, part: slice) -> "ClockSamples":
        return ClockSamples(*(values[part] for values in vars(self).values()))


@dataclass(frozen=True)
class Offset:
    """Linear between `times`, and constant outside them."""

    times: Floats
    values: Floats
    uncertainty: float
    drift: float | None  # None if the calls cannot tell it from zero

    def at(self, times: Floats) -> Floats:
        return np.interp(times, self.times, self.values)


def fit_offset(samples: ClockSamples) -> Offset | None:
    """None unless the calls bound the offset from both sides."""
    if not _is_bounded(samples):
        return None
    lines = _fit_lines(samples, _MOST_HALVINGS)
    joints = [((a[2] + b[0]) / 2, (a[3] + b[1]) / 2) for a, b in pairwise(lines)]
    times, values = np.array([lines[0][:2], *joints, lines[-1][2:]]).T
    drift = float((values[-1] - values[0]) / (times[-1] - times[0])) if values[-1] != values[0] else None
    return Offset(times, values, _uncertainty(samples, np.interp(samples.time, times, values)), drift)


def _is_bounded(samples: ClockSamples) -> bool:
    return bool(np.isfinite(samples.low).any() and np.isfinite(samples.high).any())


def _fit_lines(samples: ClockSamples, halvings: int) -> list[tuple[float, float, float, float]]:
    """Time and offset at both ends of each piece. A clock whose rate changes needs more than one."""
    elapsed = samples.time - samples.time[0]

    def bounds(slope: float) -> tuple[float, float]:
        return (samples.low - slope * elapsed).max(), (samples.high - slope * elapsed).min()

    def room(slope: float) -> float:
        low, high = bounds(slope)
        return high - low + _TIMER_ERROR_NS

    slope = _slope_of_ends(samples)
    if abs(slope) > _PLAUSIBLE_DRIFT and room(0) >= 0:
        slope = 0
    if room(slope) < 0:
        # `room` is concave, so a ternary search finds the line that keeps furthest from both bounds.
        left, right = -_MOST_DRIFT, _MOST_DRIFT
        while (right - left) * elapsed[-1] > 1_000:
            third = (right - left) / 3
            left, right = (
                (left + third, right) if room(left + third) < room(right - third) else (left, right - third)
            )
        slope = _nearest_possible(room, slope, (left + right) / 2)
    middle = len(elapsed) // 2
    halves = samples[:middle], samples[middle:]
    if (
        room(slope) < 0
        and halvings
        and len(elapsed) >= _FEWEST_CALLS_TO_HALVE
        and all(map(_is_bounded, halves))
    ):
        return [line for half in halves for line in _fit_lines(half, halvings - 1)]
    low, high = bounds(slope)
    quickest = _quickest(samples)
    offset = (low + high) / 2
    if len(quickest) and low < high:
        # The midpoint would take half the delay of a rank that is always late for an offset. Ends do not.
        offset = float(np.clip(np.median((samples.apart - slope * elapsed)[quickest]), low, high))
    return [(samples.time[0], offset, samples.time[-1], offset + slope * elapsed[-1])]


def _nearest_possible(room: Callable[[float], float], wanted: float, roomiest: float) -> float:
    """A slope near `wanted` that leaves room. With one loose bound, the roomiest can be far off."""
    for share in (1 / 64, 1 / 16, 1 / 4):
        if room(slope := wanted + share * (roomiest - wanted)) >= 0 and room(roomiest) > 20 * room(slope):
            return slope
    return roomiest


def _quickest(samples: ClockSamples) -> NDArray[np.intp]:
    """The calls whose ends say the most: the shorter the transfer, the closer together they are."""
    usable = np.flatnonzero(~np.isnan(samples.apart))
    return usable[np.argsort(samples.transfer[usable])[: max(5, len(usable) // 4)]]


def _slope_of_ends(samples: ClockSamples) -> float:
    """The Theil-Sen slope through the medians of up to 12 stretches, or 0 if their scatter explains it."""
    usable = np.flatnonzero(~np.isnan(samples.apart))
    if len(usable) < 4:
        return 0.0
    points = []
    for stretch in np.array_split(usable, min(12, len(usable))):
        best = stretch[np.argsort(samples.transfer[stretch])[: max(3, len(stretch) // 4)]]
        points.append((np.median(samples.time[best]), np.median(samples.apart[best])))
    times, offsets = np.array(points).T
    earlier, later = np.nonzero(times[:, None] < times)
    if not len(earlier):
        return 0.0
    slope = float(np.median((offsets[later] - offsets[earlier]) / (times[later] - times[earlier])))
    residuals = offsets - slope * times
    scatter = np.median(np.abs(residuals - np.median(residuals)))
    return slope if abs(slope) * np.ptp(times) > 6 * scatter else 0.0


def _uncertainty(samples: ClockSamples, fitted: Floats) -> float:
    """The worst of up to four stretches, since drift can hide between bounds that are far apart in time."""
    stretches = np.array_split(np.arange(len(fitted)), np.clip(len(fitted) // 8, 1, 4))
    parts = [slice(stretch[0], stretch[-1] + 1) for stretch in stretches]
    if not all(_is_bounded(samples[part]) for part in parts):
        parts = [slice(None)]
    worst = 0.0
    for part in parts:
        some, offsets = samples[part], fitted[part]
        error = max(abs((some.low - offsets).max()), abs((some.high - offsets).min()))
        if len(quickest := _quickest(some)):
            # Where one side is always late, one bound is loose. Members still end within a transfer's time.
            scatter = np.median(np.abs(some.apart - offsets)[quickest])
            error = min(error, np.median((some.transfer + some.inherited)[quickest]) + 2 * scatter)
        worst = max(worst, error)
    return worst
