"""Runs `report`'s analysis on the latest steps, and picks the slowdowns that are going on now."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import polars as pl

from commtrace.analysis.graph.model import Graph, build_graph, step_split
from commtrace.analysis.graph.step_time import PARTS, middle_half
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.shortfall import slower_than
from commtrace.analysis.slowdowns import Slowdown
from commtrace.analysis.slowdowns.ongoing import Ongoing, ongoing_slowdowns
from commtrace.analysis.slowdowns.spells import SHORTEST_SPELL_NS
from commtrace.errors import CommtraceError
from commtrace.tables.schema import Tables
from commtrace.watch.events import Sighting
from commtrace.watch.snapshot import StepTime, Trouble
from commtrace.watch.summaries import Layout, ongoing_in, split_of

# The figures of "now" are from this much time, or this many steps.
_RECENT_NS = 5e9
_FEWEST_RECENT_STEPS = 5
_LAST_STEPS = 3
_FEWEST_STEPS = 12  # in which to tell a slow rank from noise
_STRETCHES = 8  # into which the window is cut, in a job that counts no steps


@dataclass(frozen=True)
class Pace:
    sightings: tuple[Sighting, ...] = ()
    step_time: StepTime | None = None
    by_rank: dict[int, StepTime] = field(default_factory=dict)
    steps_ns: tuple[int, ...] = ()
    layout: Layout | None = None  # where the summaries had to stand in for the calls


class SlowdownFinder:
    """For one run. It remembers how quick the steps once were, which a moving window forgets."""

    def __init__(self, network: Network | None, on_fault: Callable[[BaseException], None]) -> None:
        self._network, self._on_fault = network, on_fault
        self._quickest_ns = math.inf
        # A link or a pipeline's stage may be slow only beside its own past, which leaves the window. So a
        # steady slowdown goes on until its gauge falls to this level, where half of the loss is made good.
        self._levels: dict[tuple[str, tuple[int, ...]], tuple[Trouble, float]] = {}

    def judge(self, tables: Tables, summaries: Callable[[], pl.DataFrame] | None = None) -> Pace:
        """From joined tables. `summaries` are asked for if those hold too few steps."""
        graph = build_graph(tables)
        if graph.points.is_empty() or set(tables.groups["backend"]) == {"fake"}:
            return Pace()
        split, has_steps = step_split(graph), tables.steps["complete"].any()
        split, found, layout = split.filter(pl.col("step").is_in(graph.steady_steps)), None, None
        is_short = len(graph.steady_steps) < _FEWEST_STEPS
        if is_short and summaries and not (rows := summaries()).is_empty():
            layout = Layout.of(graph)
            split, has_steps, found = split_of(rows, graph), True, list(ongoing_in(rows, layout))
        if found is None or len(graph.steady_steps) >= _LAST_STEPS:
            # Only the calls show a slow link. They also say more of a slow rank, and so come first.
            found = [*ongoing_slowdowns(graph), *(found or ())]

        lengths = split.group_by("step").agg(pl.mean("total_ns").cast(pl.Int64)).sort("step")
        is_recent = pl.col("total_ns").cum_sum(reverse=True) <= _RECENT_NS
        recent = lengths.tail(max(lengths.filter(is_recent).height, _FEWEST_RECENT_STEPS))
        steps = recent["step"].to_list()
        sightings = (*self._sightings(found, split, steps), *self._shortfalls(graph, steps))
        if not has_steps:
            return Pace(sightings, by_rank=_typical_stretches(graph))
        typical = split.join(middle_half(recent, "total_ns"), "step", "semi")
        by_rank = typical.group_by("rank").agg(pl.mean(*PARTS)).rows()
        step = _step_time(*typical.select(pl.mean(*PARTS)).row(0))
        self._quickest_ns = min(self._quickest_ns, step.total_ns)
        times = {rank: _step_time(*own) for rank, *own in by_rank}
        return Pace(sightings, step, times, tuple(lengths["total_ns"]), layout)

    def _sightings(
        self, ongoing: list[Ongoing], split: pl.DataFrame, recent: list[int]
    ) -> Iterator[Sighting]:
        self._levels = {
            key: (trouble, level)
            for key, (trouble, level) in self._levels.items()
            if _gauge(split, recent, trouble) > level
        }
        for found in ongoing:
            trouble, is_news = _trouble(found.slowdown, found.place), self._is_news(found)
            yield Sighting(trouble, 0 if is_news else math.inf)
            lost = found.spell.lost_ns[-_LAST_STEPS:].min()
            is_steady = len(recent) >= _LAST_STEPS and lost > found.spell.lost_ns.mean() / 2
            if is_news and is_steady and trouble.ranks:
                level = _gauge(split, recent[-_LAST_STEPS:], trouble) - lost / 2
                self._levels.setdefault((trouble.kind, trouble.ranks), (trouble, level))
        yield from (Sighting(trouble, math.inf) for trouble, _ in self._levels.values())

    def _shortfalls(self, graph: Graph, recent: list[int]) -> Iterator[Sighting]:
        steps = set(recent).intersection(graph.steady_steps) or None
        try:
            found = slower_than(graph, self._network, steps) if self._network else []
        except CommtraceError as error:  # a network that does not cover this job must not hide slow ranks
            self._on_fault(error)
            return
        for slowdown in found:
            place = slowdown.source and f"at {slowdown.source}"
            yield Sighting(_trouble(slowdown, place), SHORTEST_SPELL_NS / 1e9)

    def _is_news(self, found: Ongoing) -> bool:
        # What all ranks share, such as a slow loader, is how the job is, unless its steps were once quicker.
        has_grown = found.spell.lengths_ns.mean() - found.spell.lost_ns.mean() / 2 > self._quickest_ns
        return found.spell.is_serious and (has_grown or not found.slowdown.is_diffuse)


def serious_in(summaries: pl.DataFrame, layout: Layout) -> list[Trouble]:
    """The slow ranks that `judge` would find in the summaries, for a tenth of what it takes."""
    found = () if summaries.is_empty() else ongoing_in(summaries, layout)
    return [_trouble(each.slowdown, each.place) for each in found if each.spell.is_serious]


def _gauge(split: pl.DataFrame, steps: list[int], trouble: Trouble) -> float:
    """What it raises in a usual one of these steps: the exposed transfer, or its ranks' lead in work."""
    is_own, work = pl.col("rank").is_in(trouble.ranks), pl.col("compute_ns")
    gauge = work.filter(is_own).mean() - work.filter(~is_own).median()
    if trouble.kind == "slow_link":
        gauge = pl.mean("exposed_transfer_ns")
    by_step = split.filter(pl.col("step").is_in(steps)).group_by("step").agg(gauge=gauge)
    return float(by_step.select(pl.median("gauge")).item() or 0)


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


def _trouble(slowdown: Slowdown, place: str | None) -> Trouble:
    message = slowdown.message + (f"\nThe time goes {place}." if place else "")
    return Trouble("slowdown", slowdown.kind, tuple(slowdown.ranks), message)
