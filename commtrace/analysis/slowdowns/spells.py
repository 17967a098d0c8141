"""Whether a slowdown is going on at the end of a run, and whether it is worth an alarm."""

from dataclasses import dataclass

import numpy as np

from commtrace.analysis.calls import Floats, Ints

# A spell is serious once it has struck this often, and has cost this share of the time for this long.
# The scheduler of a busy host can do that to a rank, so a slight one must also add up to a real loss.
_FEWEST_STRIKES = 3
_SERIOUS_SHARE = 0.1
SHORTEST_SPELL_NS = 2.5e9
_LEAST_LOSS_NS = 1e9
# It is over once it has missed this many of its turns, and has stayed away for this long.
_MISSED_TURNS = 3
_SHORTEST_BREAK_NS = 2e9
_TURNS_REMEMBERED = 7


@dataclass(frozen=True)
class Spell:
    """The last steps of a run, or the last turns of its loop if it counts no steps."""

    lengths_ns: Floats
    lost_ns: Floats

    @property
    def strikes(self) -> Ints:
        """The bar is lower than for a serious spell, so that one near the limit does not come and go."""
        return np.flatnonzero(self.lost_ns > _SERIOUS_SHARE / 2 * self.lengths_ns)

    def latest(self) -> "Spell | None":
        """From the first strike after the last break, or None if the steps end in a break."""
        if not len(strikes := self.strikes):
            return None
        # In steps, and not in seconds, so that a checkpoint is no break.
        gaps = np.diff(strikes, append=len(self.lost_ns))
        turn = np.median(gaps[:-1][-_TURNS_REMEMBERED:]) if len(strikes) > 1 else 1
        longest = max(_MISSED_TURNS * turn, _SHORTEST_BREAK_NS / max(np.median(self.lengths_ns), 1))
        if gaps[-1] > longest:
            return None
        first = strikes[np.flatnonzero(gaps > longest).max(initial=-1) + 1]
        return Spell(self.lengths_ns[first:], self.lost_ns[first:])

    @property
    def is_serious(self) -> bool:
        """Its worst steps count as the next worst, so that a pause or two cannot make it so."""
        if len(self.strikes) < _FEWEST_STRIKES:
            return False
        lost = self.lost_ns.clip(max=np.sort(self.lost_ns)[-_FEWEST_STRIKES])
        length = (self.lengths_ns - self.lost_ns + lost).sum()
        return bool(
            length >= SHORTEST_SPELL_NS and lost.sum() >= max(_SERIOUS_SHARE * length, _LEAST_LOSS_NS)
        )
