"""Keeps a watch under half a core, by the CPU time that its parts last took."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Shares of a core. The analyses get what following the journals leaves, within these bounds.
_WHOLE_SHARE = 0.42
_LEAST_SHARE, _MOST_SHARE = 0.12, 0.3
# Much of a poll's cost is the same however little is new, so dear ones are made less often.
_POLLING_SHARE = 0.08
_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 1.0, 2.0
_FADING = 0.8  # the weight that is left to earlier rounds after each


@dataclass
class Turn:
    """When an analysis last ran, and the CPU time that it took."""

    last: float = -math.inf
    cost: float = 0.0

    def next_time(self, share: float, least_seconds: float) -> float:
        return self.last + max(self.cost / share, least_seconds)


class Budget:
    def __init__(self) -> None:
        self._mark: tuple[float, float] | None = None  # the time and the CPU time as the last round began
        self._analysing = 0.0  # CPU time since then
        self._following = self._seconds = self._rounds = 0.0  # fading sums

    def begin_round(self, now: float) -> None:
        cpu = time.process_time()
        if self._mark:
            self._following = _FADING * self._following + cpu - self._mark[1] - self._analysing
            self._seconds = _FADING * self._seconds + now - self._mark[0]
            self._rounds = _FADING * self._rounds + 1
        self._mark, self._analysing = (now, cpu), 0.0

    @property
    def share_for_analyses(self) -> float:
        left = _WHOLE_SHARE - self._following / max(self._seconds, _SHORTEST_ROUND_SECONDS)
        return min(max(left, _LEAST_SHARE), _MOST_SHARE)

    @property
    def round_seconds(self) -> float:
        seconds = self._following / max(self._rounds, 1) / _POLLING_SHARE
        return min(max(seconds, _SHORTEST_ROUND_SECONDS), _LONGEST_ROUND_SECONDS)

    @contextmanager
    def taking(self, turn: Turn, now: float) -> Iterator[None]:
        before = time.process_time()
        try:
            yield
        finally:
            turn.last, turn.cost = now, time.process_time() - before
            self._analysing += turn.cost
