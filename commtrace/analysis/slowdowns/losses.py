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
        own, replayer = self._own, self._whole_run
        if own.steps is None:
            # Of a very long run without steps, the beginning is replayed and stands for the whole.
            covered = np.isin((own.first + own.counts - 1)[0], sample(own.graph).points)
            return _sum_of_gains(replayer, change) * own.lengths[covered].sum() / own.lengths.sum(), covered
        # A delay after a step's last call holds the others up in the next.
        wanted = np.union1d(own.steps[affected], own.steps[affected] + 1)
        wanted = wanted[np.isin(wanted, own.steps[self._windows])]
        is_missed = 2 * affected.sum() < len(affected) and not np.isin(wanted, replayer.steps).all()
        if is_missed and self._extra_points < _MOST_EXTRA_POINTS:
            replayer = Replayer(own.graph, wanted.tolist())
            self._extra_points += own.counts[:, np.isin(own.steps, replayer.steps)].sum()
        return _sum_of_gains(replayer, change), np.isin(own.steps, replayer.steps)

    @cached_property
    def _whole_run(self) -> Replayer:
        steps = self._own.steps
        return Replayer(self._own.graph, None if steps is None else steps[self._windows].tolist())


def _sum_of_gains(replayer: Replayer, change: Change) -> float:
    steps = replayer.run(change)
    return float((steps["recorded_ns"] - steps["predicted_ns"]).sum())
