"""Line up two ranks' calls when their counts may have begun at different ones."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import ALWAYS, IS_DONE, NEVER, SHARED_NUMEL, Ints, dependencies, integers, is_op

_COMPARED_CALLS = 256
_SEARCH_WIDTH = 128
_DRIFT_ALLOWANCE = 200e-6
_TIMER_ERROR_NS = 20_000
# Among shifts that are all possible, one wins if its calls end together this many times more closely.
_CLEAR_LEAD = 3


def comparable(groups: pl.DataFrame) -> list[pl.Expr]:
    """The columns that `CallSequence.of` reads, besides `position`."""
    supplies, depends = dependencies(groups)
    collective = ~is_op("send", "recv")
    signature = pl.struct(
        pl.when(collective).then(pl.struct(pl.col("op", "reduce_op").to_physical(), "peer")).alias("call"),
        pl.when(~is_op("barrier")).then(pl.col("dtype").to_physical()),
        SHARED_NUMEL.alias("numel"),
    )
    return [
        signature.hash().reinterpret(signed=True).alias("signature"),
        pl.when(supplies).then("start_ns").alias("supplied_ns"),
        pl.when(depends & IS_DONE).then("done_ns").alias("satisfied_ns"),
        pl.when(IS_DONE).then("done_ns").alias("ended_ns"),
        pl.col("done_exact"),
    ]


@dataclass(frozen=True)
class CallSequence:
    """One rank's calls in one group, or at one end of a channel, in order of position."""

    position: Ints
    signature: Ints
    supplied: Ints
    satisfied: Ints
    ended: Ints
    exact: Ints

    @classmethod
    def of(cls, calls: pl.DataFrame) -> "CallSequence":
        calls = calls.sort("position")
        return cls(
            integers(calls["position"], 0),
            integers(calls["signature"], 0),
            integers(calls["supplied_ns"], ALWAYS),
            integers(calls["satisfied_ns"], NEVER),
            integers(calls["ended_ns"], NEVER),
            integers(calls["done_exact"], 0),
        )


@dataclass(frozen=True)
class _Fit:
    shift: int
    pairs: int
    finished: int
    scatter: float  # of the differences between the two ranks' end times


def find_shift(
    reference: CallSequence, other: CallSequence, hint: int | None, clock_error: int, trusted: bool = False
) -> int | None:
    """What to add to the positions of `other` to get those of `reference`, or None if nothing shows it.

    `clock_error` is NEVER or more if their clocks are not aligned. A `trusted` hint wins if it is possible.
    """
    if trusted and hint is not None and _try(reference, other, hint, clock_error):
        return hint
    same_clock = clock_error < NEVER
    centre = hint or 0
    likely = {centre - 1, centre, centre + 1, 0, int(reference.position[-1] - other.position[-1])}
    likely |= _shifts_by_time(reference, other)
    wide = {middle + step for middle in (0, centre) for step in range(-_SEARCH_WIDTH, _SEARCH_WIDTH + 1)}

    def possible(shifts: set[int]) -> list[_Fit]:
        return [fit for shift in sorted(shifts) if (fit := _try(reference, other, shift, clock_error))]

    fits = possible(likely)
    hinted = next((fit for fit in fits if fit.shift == hint), None)
    if not (hinted and hinted.finished):
        fits += possible(wide - likely)
    rivals = [fit for fit in fits if fit.finished]
    if not same_clock:
        # An unknown offset explains any few pairs, so a shift must pair off a fair share of the calls.
        shorter = min(len(reference.position), len(other.position), _COMPARED_CALLS)
        rivals = [fit for fit in rivals if fit is hinted or fit.finished >= max(4, shorter // 2)]
    if not rivals:
        # Nothing finished that could tell. Ranks that hang in their first traced call are in the same one.
        unmoved = next((fit for fit in fits if fit.shift == 0 and fit.pairs), None)
        choice = hinted if hinted and (hinted.pairs or not unmoved) else unmoved
        return choice.shift if choice else None
    best, *others = sorted(rivals, key=lambda fit: fit.scatter)
    close = [fit for fit in others if fit.scatter <= _CLEAR_LEAD * best.scatter]
    if hinted in (best, *close) or (hinted in others and best.finished < min(4, hinted.finished)):
        return hint
    # On one clock, a neighbouring shift can fit a pair or two by chance, but then it explains fewer calls.
    fullest, *rest = sorted((best, *close), key=lambda fit: -fit.finished)
    if not rest or (same_clock and rest[0].finished < fullest.finished):
        return fullest.shift
    return None


def _shifts_by_time(reference: CallSequence, other: CallSequence) -> set[int]:
    """Pair each side's first finished call with the other side's that ended nearest to it."""
    shifts = set()
    for one, another, sign in ((reference, other, -1), (other, reference, 1)):
        first = int(np.argmax(one.ended < NEVER))
        nearest = int(np.argmin(np.abs(another.ended - one.ended[first])))
        shifts.add(sign * int(another.position[nearest] - one.position[first]))
    return shifts


def _try(reference: CallSequence, other: CallSequence, shift: int, clock_error: int) -> _Fit | None:
    """How well the first calls pair off under `shift`, or None if they cannot be the same calls."""
    first = int(np.searchsorted(other.position, reference.position[0] - shift))
    theirs = np.arange(first, min(first + _COMPARED_CALLS, len(other.position)))
    wanted = other.position[theirs] + shift
    ours = np.searchsorted(reference.position, wanted).clip(max=len(reference.position) - 1)
    paired = reference.position[ours] == wanted
    ours, theirs = ours[paired], theirs[paired]
    finished = (reference.ended[ours] < NEVER) & (other.ended[theirs] < NEVER)
    if np.any(finished & (reference.signature[ours] != other.signature[theirs])):
        return None
    # The other clock is ahead by at least `low` and at most `high`.
    low = other.supplied[theirs] - reference.satisfied[ours]
    high = other.satisfied[theirs] - reference.supplied[ours]
    same_clock = clock_error < NEVER
    if same_clock and np.any(np.maximum(low, -high) > _TIMER_ERROR_NS + clock_error):
        return None
    if not finished.any():
        return _Fit(shift, len(ours), 0, np.inf)
    ends = reference.ended[ours[finished]]
    exact = (reference.exact[ours] & other.exact[theirs])[finished] == 1
    apart = (other.ended[theirs[finished]] - ends)[exact]
    if not same_clock:
        if int(low.max()) - int(high.min()) > _TIMER_ERROR_NS + _DRIFT_ALLOWANCE * np.ptp(ends):
            return None
        apart = np.diff(apart)
    return _Fit(shift, len(ours), len(ends), float(np.abs(apart).mean()) if len(apart) else np.inf)
