"""Turns what each round of analysis finds into events that neither flap nor repeat."""

from dataclasses import dataclass, field
from typing import Any, Literal

from commtrace.tables.text import name_ranks
from commtrace.watch.snapshot import Trouble

_CLEAR_SECONDS = 1.5
# One trouble can go by several kinds. A stuck rank's follows from the call that has waited longest for it,
# and as the window moves on, a pipeline's slow rank comes to look like a heavy stage.
_ALIKE = (
    {"never_arrived", "unmatched_recv", "unmatched_send"},
    {"slow_rank", "data_loading", "garbage_collection", "pipeline_imbalance"},
)


@dataclass(frozen=True)
class Event:
    state: Literal["began", "ended"]
    trouble: Trouble  # as it was when it began, so that the two events can be paired
    message: str

    def as_row(self) -> dict[str, Any]:
        kind, ranks = self.trouble.kind, list(self.trouble.ranks)
        return {"state": self.state, "kind": kind, "ranks": ranks, "message": self.message}


@dataclass(frozen=True)
class Sighting:
    """A trouble that one round found."""

    trouble: Trouble
    # How long it must be seen without a break to begin. Infinite for one that may only keep another going.
    proof_seconds: float = 0


@dataclass
class _Alert:
    first: Trouble
    latest: Trouble
    began: float
    missed_since: float | None = None


@dataclass
class Alerts:
    """The troubles of one analysis that are in force. Times are seconds on any steady clock."""

    _open: list[_Alert] = field(default_factory=list)
    _unproven: list[_Alert] = field(default_factory=list)

    @property
    def troubles(self) -> list[Trouble]:
        return [alert.latest for alert in self._open]

    def covers(self, trouble: Trouble) -> bool:
        return any(_is_same(alert.first, trouble) for alert in self._open)

    def update(self, sightings: list[Sighting], now: float, *, is_final: bool = False) -> list[Event]:
        """After the final round nothing can be seen again, so what it finds needs no more proof."""
        ended = self._end_missing([each.trouble for each in sightings], now)
        may_begin = [each for each in sightings if each.proof_seconds < float("inf")]
        began, self._unproven = self._begin(may_begin, now, is_final)
        return ended + began

    def add(self, troubles: list[Trouble], now: float) -> list[Event]:
        """From a look at only some kinds of trouble, which says nothing of the rest."""
        began, _ = self._begin([Sighting(trouble) for trouble in troubles], now)
        return began

    def end_all(self, reason: str) -> list[Event]:
        events = [Event("ended", alert.first, reason) for alert in self._open]
        self._open, self._unproven = [], []
        return events

    def _end_missing(self, found: list[Trouble], now: float) -> list[Event]:
        events = []
        for alert in list(self._open):
            if again := next((trouble for trouble in found if _is_same(alert.first, trouble)), None):
                alert.latest, alert.missed_since = again, None
            elif alert.missed_since is None:
                alert.missed_since = now
            elif now - alert.missed_since >= _CLEAR_SECONDS:
                self._open.remove(alert)
                events.append(
                    Event("ended", alert.first, _recovery(alert.first, alert.missed_since - alert.began))
                )
        return events

    def _begin(
        self, sightings: list[Sighting], now: float, is_final: bool = False
    ) -> tuple[list[Event], list[_Alert]]:
        """Also gives those that need more proof."""
        events: list[Event] = []
        unproven: list[_Alert] = []
        for sighting in sightings:
            trouble = sighting.trouble
            told = [alert.first for alert in self._open if _is_same(alert.first, trouble)]
            # One that spreads to more ranks is told again, since each rank at fault must be named.
            if told and {rank for other in told for rank in other.ranks}.issuperset(trouble.ranks):
                continue
            earlier = (alert.began for alert in self._unproven if _is_same(alert.first, trouble))
            began = min(earlier, default=now)
            is_proven = is_final or now - began >= sighting.proof_seconds
            (self._open if is_proven else unproven).append(_Alert(trouble, trouble, began))
            events += [Event("began", trouble, trouble.message)] * is_proven
        return events, unproven


def _is_same(one: Trouble, other: Trouble) -> bool:
    kinds = {one.kind, other.kind}
    if not (one.ranks and other.ranks):
        return len(kinds) == 1 and one.ranks == other.ranks
    is_alike = len(kinds) == 1 or any(kinds <= alike for alike in _ALIKE)
    return is_alike and not set(one.ranks).isdisjoint(other.ranks)


def _recovery(trouble: Trouble, seconds: float) -> str:
    whose = f" of {name_ranks(trouble.ranks)}" if trouble.ranks else ""
    return f"The {trouble.category}{whose} is over, {seconds:,.0f} s after it was first seen."
