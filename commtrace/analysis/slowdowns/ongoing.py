"""The slowdowns that are going on where a run's calls end, for those who look at a live job."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from commtrace.analysis.graph.model import Graph
from commtrace.analysis.graph.replay import Change
from commtrace.analysis.slowdowns import Slowdown, slowdown_of
from commtrace.analysis.slowdowns.links import link_suspects
from commtrace.analysis.slowdowns.losses import Losses
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.slowdowns.phases import phase_of_excess
from commtrace.analysis.slowdowns.spells import Spell
from commtrace.analysis.slowdowns.suspect import Suspect
from commtrace.analysis.slowdowns.work import work_suspects

# The first is planned, and nobody is behind the second.
_LEFT_OUT = ("one_rank_work", "uneven_work")
# A replay costs far more than the search, so only this many of a spell's strikes are replayed.
_REPLAYED_STRIKES = 8


@dataclass(frozen=True)
class Ongoing:
    slowdown: Slowdown  # as it was in its last few steps
    spell: Spell
    place: str | None  # where the time goes, such as `in the forward pass at train.py:7`


def ongoing_slowdowns(graph: Graph) -> list[Ongoing]:
    """The suspects are those of `find_slowdowns`. Worst first."""
    if graph.points.is_empty():
        return []
    own = OwnWork(graph, graph.steady_steps)
    suspects = [suspect for suspect in work_suspects(own) if suspect.kind not in _LEFT_OUT]
    blamed = {rank for suspect in suspects if suspect.at_fault for rank in suspect.ranks}
    found = (each for suspect in (*suspects, *link_suspects(own, blamed)) for each in _ongoing(own, suspect))
    return sorted(found, key=lambda each: -each.slowdown.step_share)


def _ongoing(own: OwnWork, suspect: Suspect) -> Iterator[Ongoing]:
    excess = suspect.excess.max(0).clip(0)
    if (spell := Spell(own.lengths, excess).latest()) is None:
        return
    first = len(excess) - len(spell.lost_ns) + spell.strikes[-_REPLAYED_STRIKES:][0]
    windows, less_work = np.arange(len(excess)) >= first, None
    change = Change(transfer_factor=suspect.transfer_factor)
    if suspect.kind != "slow_link":
        less_work = own.by_point(suspect.excess, suspect.place, own.point_work())
        change = Change(less_work=less_work)
    if (loss := Losses(own, windows).of(suspect, change)) is None:
        return
    slowdown = slowdown_of(own, suspect, loss, less_work, "the latest steps")
    # A delay that is partly hidden, as in a pipeline's bubble, is taken to have been so throughout.
    lost = np.minimum(spell.lost_ns * min(loss.lost_ns / excess[windows].sum(), 1), spell.lengths_ns)
    yield Ongoing(slowdown, replace(spell, lost_ns=lost), _place(own, suspect.excess * windows, slowdown))


def _place(own: OwnWork, excess: np.ndarray, slowdown: Slowdown) -> str | None:
    if slowdown.kind not in ("slow_rank", "pipeline_imbalance"):
        return slowdown.source and f"at {slowdown.source}"
    phase = phase_of_excess(own, int(excess.sum(1).argmax()), excess)
    return phase or (slowdown.source and f"before the call at {slowdown.source}")
