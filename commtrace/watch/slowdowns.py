"""Runs `report`'s analysis on the latest steps, and picks the slowdowns that are going on now."""

import math
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from commtrace.analysis.graph.model import Graph, build_graph, step_split
from commtrace.analysis.graph.step_time import PARTS, typical_steps
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.shortfall import slower_than
from commtrace.analysis.slowdowns import Course, Slowdown, find_slowdowns
from commtrace.tables.schema import Tables
from commtrace.watch.events import Sighting
from commtrace.watch.snapshot import StepTime, Trouble

# A slowdown begins once it has struck this often, and has cost this share of the time for this long.
_FEWEST_STRIKES = 3
_LEAST_SHARE = 0.1
_SHORTEST_NS = 3e9
# It is over once it has missed this many of its turns, and has stayed away for this long.
_MISSED_TURNS = 3
_SHORTEST_BREAK_NS = 2e9
_TURNS_REMEMBERED = 7
# The figures of "now" are from this much time, or this many steps.
_RECENT_NS = 5e9
_FEWEST_RECENT_STEPS = 5
_STRETCHES = 8  # into which the window is cut, in a job that counts no steps
_NO_EVENT = ("one_rank_work", "uneven_work")  # the first is planned, and nobody is behind the second


@dataclass(frozen=True)
class Pace:
    sightings: tuple[Sighting, ...] = ()
    step_time: StepTime | None = None
    by_rank: dict[int, StepTime] = field(default_factory=dict)
    steps_ns: tuple[int, ...] = ()


class SlowdownFinder:
    """For one run. It remembers how quick the steps once were, which a moving window forgets."""

    def __init__(self, network: Network | None) -> None:
        self._network = network
        self._quickest_ns = math.inf
        self._slow_links: list[tuple[Trouble, float]] = []  # each with the exposed transfer that ends it

    def judge(self, tables: Tables) -> Pace:
        """From joined tables."""
        graph = build_graph(tables)
        if graph.points.is_empty() or set(tables.groups["backend"]) == {"fake"}:
            return Pace()
        split = step_split(graph).filter(pl.col("step").is_in(graph.steady_steps))
        lengths = split.group_by("step").agg(pl.mean("total_ns").cast(pl.Int64)).sort("step")
        is_recent = pl.col("total_ns").cum_sum(reverse=True) <= _RECENT_NS
        recent = lengths["step"].tail(max(lengths.filter(is_recent).height, _FEWEST_RECENT_STEPS)).to_list()
        typical = split.filter(pl.col("step").is_in(typical_steps(graph, recent)))
        by_rank = {
            rank: _step_time(*parts) for rank, *parts in typical.group_by("rank").agg(pl.mean(*PARTS)).rows()
        }
        step = _step_time(*typical.select(pl.mean(*PARTS)).row(0))
        if not tables.steps["complete"].any():
            return Pace(self._sightings(graph, recent, None), by_rank=_typical_stretches(graph))
        self._quickest_ns = min(self._quickest_ns, step.total_ns)
        return Pace(self._sightings(graph, recent, step), step, by_rank, tuple(lengths["total_ns"]))

    def _sightings(self, graph: Graph, recent: list[int], step: StepTime | None) -> tuple[Sighting, ...]:
        sightings = []
        for slowdown in find_slowdowns(graph):
            if slowdown.course is None or (spell := current_spell(slowdown.course)) is None:
                continue
            is_news = is_serious(spell) and self._is_news(slowdown, spell, step)
            sightings.append(Sighting(_trouble(slowdown), 0 if is_news else math.inf))
            if is_news and step and slowdown.kind == "slow_link" and not self._slow_links:
                level = step.exposed_transfer_ns - spell.lost_ns.mean() / 2
                self._slow_links.append((_trouble(slowdown), level))
        # A link is slow by comparison with its own past, which leaves the window while it stays slow.
        self._slow_links = [
            link for link in self._slow_links if step and step.exposed_transfer_ns > link[1] > 0
        ]
        sightings += (Sighting(trouble, math.inf) for trouble, _ in self._slow_links)
        for slowdown in slower_than(graph, self._network, recent) if self._network else ():
            sightings.append(Sighting(_trouble(slowdown), _SHORTEST_NS / 1e9))
        return tuple(sightings)

    def _is_news(self, slowdown: Slowdown, spell: Course, step: StepTime | None) -> bool:
        if slowdown.kind in _NO_EVENT:
            return False
        if slowdown.stragglers or slowdown.kind == "slow_link":
            return True
        # What all ranks share, such as a slow loader, is how the job is, unless its steps were once quicker.
        lost = spell.lost_ns.mean()
        return step is not None and spell.lengths_ns.mean() - lost / 2 > self._quickest_ns


def current_spell(course: Course) -> Course | None:
    """From the first step of the slowdown's latest spell up to now, or None if that spell is over."""
    strikes = np.flatnonzero(course.lost_ns > _LEAST_SHARE / 2 * course.lengths_ns)
    if not len(strikes):
        return None
    # In steps, and not in seconds, so that a checkpoint does not interrupt a spell.
    gaps = np.diff(strikes, append=len(course.lost_ns))
    turn = np.median(gaps[:-1][-_TURNS_REMEMBERED:]) if len(strikes) > 1 else 1
    longest = max(_MISSED_TURNS * turn, _SHORTEST_BREAK_NS / max(np.median(course.lengths_ns), 1))
    breaks = np.flatnonzero(gaps > longest)
    if len(breaks) and breaks[-1] == len(strikes) - 1:
        return None
    first = strikes[breaks[-1] + 1 if len(breaks) else 0]
    return Course(course.lengths_ns[first:], course.lost_ns[first:])


def is_serious(spell: Course) -> bool:
    """Its worst steps count as the next worst, so that a pause or two cannot make a spell serious."""
    if len(spell.lost_ns) < _FEWEST_STRIKES:
        return False
    lost = spell.lost_ns.clip(max=np.sort(spell.lost_ns)[-_FEWEST_STRIKES])
    length = (spell.lengths_ns - spell.lost_ns + lost).sum()
    return bool(length >= _SHORTEST_NS and lost.sum() >= _LEAST_SHARE * length)


def _typical_stretches(graph: Graph) -> dict[int, StepTime]:
    """Stands in for each rank's typical step: the middle half by length, of stretches of as many calls."""
    held, waiting = pl.sum("held_ns"), pl.sum("waiting_ns")
    stretch = (pl.int_range(pl.len()) * _STRETCHES // pl.len()).over("rank")
    parts = graph.points.group_by("rank", stretch=stretch).agg(
        compute_ns=pl.sum("work_ns"), exposed_transfer_ns=held - waiting, waiting_ns=waiting
    )
    place, count = pl.sum_horizontal(PARTS).rank("ordinal").over("rank"), pl.len().over("rank")
    typical = parts.filter(place > count // 4, place <= count - count // 4)
    return {rank: _step_time(*own) for rank, *own in typical.group_by("rank").agg(pl.mean(*PARTS)).rows()}


def _step_time(*parts: float) -> StepTime:
    return StepTime(sum(map(round, parts)), *map(round, parts))


def _trouble(slowdown: Slowdown) -> Trouble:
    where = slowdown.phase
    if where is None and slowdown.source:
        is_exact = slowdown.kind in ("slow_link", "garbage_collection", "data_loading")
        where = f"at {slowdown.source}" if is_exact else f"before the call at {slowdown.source}"
    message = slowdown.message + (f"\nThe time goes {where}." if where else "")
    return Trouble("slowdown", slowdown.kind, tuple(slowdown.ranks), message)
