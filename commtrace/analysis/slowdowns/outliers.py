"""Tell a lasting excess, or a long pause, from noise. Each works on a matrix of subjects by windows.

Every threshold is a multiple of the matrix's own spread. NaN marks a cell that is unknown.
"""

import math
from collections.abc import Iterator

import numpy as np

from commtrace.analysis.calls import Flags, Floats

FAR_OUT = 6  # deviations
_FALSE_ALARMS = 0.01  # a bound on the chance that noise alone passes a test, over the whole matrix
_SHORTEST_STRETCH = 3
_DRIFT = 2  # real noise wanders, and for part of a run can stay this many deviations high
_MOST_REJECTIONS = 6  # a row's stretches are tried best first
FEWEST_FOR_A_SPREAD = 5
_TIMES_THE_OTHERS = 4  # a pause is this many times the longest of any rank that has none
_FEWEST_FOR_A_HABIT = 3


def quantile(values: Floats, share: float, axis: int = 0) -> Floats:
    """The known value at or just below that quantile, so that a median is right though half are slow."""
    known = np.sum(~np.isnan(values), axis, keepdims=True)
    index = (share * np.maximum(known - 1, 0)).astype(int)
    return np.take_along_axis(np.sort(values, axis), index, axis).squeeze(axis)


def median_of_others(values: Floats) -> Floats:
    """For each cell, the median of the rest of its column."""
    order = np.argsort(values, 0)
    ordered, place = np.take_along_axis(values, order, 0), np.argsort(order, 0)
    others = np.sum(~np.isnan(values), 0) - 1
    low, high = (
        np.take_along_axis(ordered, (index + (index >= place)).clip(0, len(values) - 1), 0)
        for index in ((others - 1) // 2, others // 2)
    )
    return np.where(others > 0, (low + high) / 2, np.nan)


def deviation(values: Floats) -> float:
    """The standard deviation of values around zero, without those that are far out."""
    sizes = np.abs(values[~np.isnan(values)])
    return float(np.sqrt(np.mean(sizes[sizes <= 6 * np.median(sizes)] ** 2))) if sizes.size else math.inf


def is_significant(level: float, error: float, samples: float, tries: int) -> bool:
    """Whether the best of `tries` is too far out for chance, where `error` is known from so few samples."""
    # Student's t as a normal deviate, squared. The samples overlap and are trimmed, so each counts half.
    freedom = samples / 2
    squared = freedom * math.log1p((level / max(error, 1e-9)) ** 2 / freedom) if freedom else 0
    return level > 0 and squared >= 2 * math.log(tries / _FALSE_ALARMS)


def lasting(excess: Floats, least: float) -> Flags:
    """The stretches of windows in which a row stays `least` or more above zero, beyond doubt."""
    found = np.zeros(excess.shape, bool)
    if excess.shape[1] < _SHORTEST_STRETCH:
        return found
    # A change from one window to the next is noise, whoever is slow and for however long.
    changes = np.diff(excess) / math.sqrt(2)
    noise, between_rows = deviation(changes), _spread_of_rows(excess)
    samples = np.sum(~np.isnan(changes)) * max(len(excess) - 1, 1) / len(excess)
    unit, excess = max(noise, least), np.nan_to_num(excess)
    if not 0 < unit < math.inf:
        return found
    for row, values in enumerate(excess):
        rejections = 0
        for first, end in _stretches(values, unit):
            stretch, middle = values[first:end], float(np.median(values[first:end]))
            # Noise with a long tail raises the mean, and not the median.
            level = min(
                float(np.mean(stretch.clip(middle - 3 * noise, middle + 3 * noise))), middle + noise / 8
            )
            error = math.hypot(noise / math.sqrt(len(stretch)), between_rows)
            tries = len(excess) * (len(values) - len(stretch) + 1)
            if (
                len(stretch) >= _SHORTEST_STRETCH
                and level >= max(least, _DRIFT * noise * (len(stretch) < 0.75 * len(values)))
                and is_significant(level, error, samples, tries)
                and not _is_coincidence(excess, row, first, end, level, tries)
            ):
                found[row, first:end] = stretch > level / 2 if level > FAR_OUT * noise else True
            elif (rejections := rejections + 1) == _MOST_REJECTIONS:
                break
    return found


def _spread_of_rows(excess: Floats) -> float:
    """How much healthy rows differ for good: the range of the half that agree best."""
    levels = quantile(excess, 0.5, axis=1)
    levels = np.sort(levels[~np.isnan(levels)])
    if len(levels) < FEWEST_FOR_A_SPREAD:
        return 0
    half = (len(levels) - 1) // 2
    return float(np.min(levels[half:] - levels[:-half]))


def _stretches(values: Floats, unit: float) -> Iterator[tuple[int, int]]:
    """Disjoint stretches that lie above half of `unit` on the whole. No single window can carry one."""
    parts = [(0, len(values))]
    while parts:
        low, high = parts.pop(0)
        first, end, total = best_stretch(values[low:high].clip(-3 * unit, 3 * unit) - unit / 2)
        if total < _SHORTEST_STRETCH * unit / 2:
            continue
        rough = values[low + first : low + end]
        level = float(np.median(rough[rough > unit / 2]))
        # Its ends are where it crosses half of its own level.
        start, stop, _ = best_stretch(rough.clip(-3 * unit, level + unit) - level / 2)
        first, end = low + first + start, low + first + stop
        yield first, end
        parts += [(low, first), (end, high)]


def best_stretch(gains: Floats) -> tuple[int, int, float]:
    sums = np.concatenate([[0], np.cumsum(gains)])
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    first = int(np.argmin(sums[: end + 1]))
    return first, end, float(sums[end] - sums[first])


def _is_coincidence(excess: Floats, row: int, first: int, end: int, level: float, tries: int) -> bool:
    """Whether delays of this size begin so often elsewhere that some would fall in a row by chance."""
    is_late = excess > level / 2
    length, hits = end - first, int(is_late[row, first:end].sum())
    could_begin = ~is_late[:, :-1]
    could_begin[row, max(first - 1, 0) : end] = False
    rate = (could_begin & is_late[:, 1:]).sum() / max(could_begin.sum(), 1)
    if not 0 < rate < 1:
        return bool(rate)
    ways = math.lgamma(length + 1) - math.lgamma(hits + 1) - math.lgamma(length - hits + 1)
    chance = ways + hits * math.log(rate) + (length - hits) * math.log1p(-rate)
    return hits <= rate * length or chance + math.log(tries) > math.log(_FALSE_ALARMS)


def pauses(excess: Floats, least: float, plenty: float, explained: Flags | None = None) -> Flags:
    """The cells, in at most half of the rows, that are far beyond anything in the other rows.

    From few samples, noise can be bounded only loosely. A pause of `plenty` counts even so.
    """
    if excess.shape[1] >= FEWEST_FOR_A_SPREAD:
        excess = excess - (quantile(excess, 0.5, axis=1) - quantile(-excess, 0.5, axis=1))[:, None] / 2
    excess = np.nan_to_num(excess if explained is None else excess * ~explained).clip(0)
    longest = np.sort(excess.max(1))[::-1]
    for count in range(len(excess) // 2, 0, -1):
        bar = _TIMES_THE_OTHERS * longest[count]
        if longest[count - 1] <= max(bar, least):
            continue
        by_noise = _beyond_an_exponential_tail(excess[(excess > 0) & (excess <= bar)])
        bar = max(bar, least, min(by_noise, plenty))
        # A rank that is known to pause gets less benefit of the doubt.
        found = (excess > max(bar * 2 / 3, least)) & (excess > bar).any(1, keepdims=True)
        # Pauses that strike here and there are nobody's fault. Ranks that pause together count as one.
        occasional = found[found.any(1) & (found.sum(1) < _FEWEST_FOR_A_HABIT)]
        if found.any() and len(np.unique(occasional, axis=0)) < _FEWEST_FOR_A_HABIT:
            return found
    return np.zeros(excess.shape, bool)


def _beyond_an_exponential_tail(noise: Floats) -> float:
    # One more exponential sample exceeds t times the sum of n others with the chance (1 + t) ** -n.
    count = len(noise)
    return float(noise.sum() * (((count + 1) / _FALSE_ALARMS) ** (1 / count) - 1)) if count else math.inf
