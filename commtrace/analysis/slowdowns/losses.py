"""What a suspect costs: the gain when the graph is replayed without it. A hidden delay costs nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commtrace.analysis.calls import Flags
from commtrace.analysis.graph.replay import Change, Replayer
from commtrace.analysis.graph.sample import sample
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.slowdowns.suspect import LEAST_SHARE, Suspect

# Of a large run only a sample is replayed. Suspects that it misses get samples of their own, up to this size.
_MOST_EXTRA_POINTS = 1_500_000


@dataclass(frozen=True)
class Loss:
    lost_ns: int
    share: float
    windows: Flags  # those that count
    is_replayed: bool  # or else it is all of the excess, of which some may be hidden


class Losses:
    def __init__(self, own: OwnWork, windows: Flags) -> None:
        self._own, self._windows, self._extra_points = own, windows, 0
        self._held: dict[tuple[int, ...] | None, Replayer] = {}

    def of(self, suspect: Suspect, change: Change) -> Loss | None:
        """None if it is too little to report."""
        own = self._own
        everywhere = suspect.excess.max(0).clip(0)
        excess = everywhere * self._windows
        if not excess.any():
            return None
        selected = own.lengths[self._windows].sum()
        # A step that is long for another reason, such as a checkpoint, must not make this loss look small.
        length = np.minimum(own.lengths, np.median(own.lengths[excess > 0]) + excess)[excess > 0].sum()
        least = LEAST_SHARE * (selected if suspect.is_diffuse else length)
        # Where ranks work in turn, the excess of each can count.
        if not length or (suspect.place != "levelled" and suspect.excess.clip(0).sum() < least):
            return None
        gain, covered = self._gain(change, excess > 0)
        is_replayed = bool(everywhere[covered].any())
        lost = gain * excess.sum() / everywhere[covered].sum() if is_replayed else excess.sum()
        if lost < least:
            return None
        whole = selected if suspect.is_diffuse or own.steps is None else length
        return Loss(round(lost), float(min(lost / whole, 1)), self._windows, is_replayed)

    def _gain(self, change: Change, affected: Flags) -> tuple[float, Flags]:
        """The gain, and the windows that it is from."""
        own = self._own
        if own.steps is None:
            # Of a very long run without steps, the beginning is replayed and stands for the whole.
            covered = np.isin((own.first + own.counts - 1)[0], sample(own.graph).points)
            return self._replayed(None, change)[0] * own.lengths[covered].sum() / own.lengths.sum(), covered
        # A delay after a step's last call holds the others up in the next.
        wanted = np.union1d(own.steps[affected], own.steps[affected] + 1)
        wanted = wanted[np.isin(wanted, own.steps[self._windows])]
        steps = own.steps[self._windows].tolist()
        is_missed = 2 * affected.sum() < len(affected) and not np.isin(wanted, self._sampled_steps).all()
        is_extra = is_missed and self._extra_points < _MOST_EXTRA_POINTS
        gain, replayed = self._replayed(wanted.tolist() if is_extra else steps, change)
        covered = np.isin(own.steps, replayed)
        self._extra_points += own.counts[:, covered].sum() * is_extra
        return gain, covered

    @cached_property
    def _sampled_steps(self) -> list[int]:
        assert self._own.steps is not None
        return sample(self._own.graph, self._own.steps[self._windows].tolist()).steps

    def _replayed(self, steps: list[int] | None, change: Change) -> tuple[float, list[int]]:
        """The gain in a sample of those steps, and the sample's steps. Only one sample is held at a time."""
        key = None if steps is None else tuple(steps)
        if key not in self._held:
            self._held.clear()
            self._held[key] = Replayer(self._own.graph, steps)
        replayed = self._held[key].run(change)
        return float((replayed["recorded_ns"] - replayed["predicted_ns"]).sum()), self._held[key].steps
