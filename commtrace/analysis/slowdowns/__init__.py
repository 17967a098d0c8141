"""Who or what makes steps longer than they need be, and what that costs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.graph.model import Graph
from commtrace.analysis.graph.replay import Change
from commtrace.analysis.select import Numbers, Period
from commtrace.analysis.slowdowns.links import UsualTransfers, link_suspects
from commtrace.analysis.slowdowns.losses import Loss, Losses
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.slowdowns.places import costliest_places
from commtrace.analysis.slowdowns.suspect import Suspect
from commtrace.analysis.slowdowns.work import describe, may_pause_in_warm_up, warm_up_suspects, work_suspects

_NOTABLE = 0.1  # of the longest pause: a step with only shorter ones is not listed
_ROW = ("kind", "ranks", "steps", "source", "message", "lost_ns", "step_share")


@dataclass(frozen=True)
class Slowdown:
    kind: str
    ranks: list[int]
    steps: list[int]
    source: str | None
    message: str
    lost_ns: int
    step_share: float  # of the time of those steps, or of all where nobody is behind it
    stragglers: list[dict[str, Any]]  # its ranks that are at fault, as the report lists them
    is_diffuse: bool = False  # nobody is behind it
    step_ranges: Numbers | None = None  # all of its steps, where they may be too many for `steps` to list

    def as_row(self) -> dict[str, Any]:
        row = {key: getattr(self, key) for key in _ROW}
        return row | {"step_ranges": ranges_of(self.steps, self.step_ranges).as_lists()}


def ranges_of(steps: list[int], known: Numbers | None) -> Numbers:
    return known or Numbers.of(pl.Series(steps, dtype=pl.Int64))


def find_slowdowns(
    graph: Graph,
    steps: Collection[int] | None = None,
    period: Period | None = None,
    earlier: UsualTransfers | None = None,
) -> list[Slowdown]:
    """Worst first. Ranks are judged on the whole run, and what they lose in `steps` and `period` counts."""
    if graph.points.is_empty():
        return []
    own = OwnWork(graph, graph.steady_steps)
    losses = Losses(own, own.selected(steps, period))
    found = [slowdown_of(own, *costly) for costly in _costly_work(own, losses, work_suspects(own))]
    blamed = {rank for slowdown in found if slowdown.stragglers for rank in slowdown.ranks}
    for suspect in link_suspects(own, blamed, earlier):
        if loss := losses.of(suspect, Change(transfer_factor=suspect.transfer_factor)):
            found.append(slowdown_of(own, suspect, loss, None))
    if (steps is None or 0 in steps) and may_pause_in_warm_up(graph):
        first = OwnWork(graph, [0])
        pauses = _costly_work(first, Losses(first, np.array([True])), warm_up_suspects(first))
        found += [slowdown_of(first, *costly) for costly in pauses]
    return sorted(found, key=lambda slowdown: -slowdown.lost_ns)


def without_stragglers(graph: Graph) -> Change:
    """Takes off the work behind every slowdown, except for what is planned or is the same on all ranks."""
    if graph.points.is_empty():
        return Change()
    own = OwnWork(graph, graph.steady_steps)
    total = np.zeros(graph.points.height, np.float32)
    for suspect, _, less_work in _costly_work(own, Losses(own, own.selected(None, None)), work_suspects(own)):
        if suspect.kind != "one_rank_work" and (suspect.at_fault or suspect.place != "start"):
            total += less_work
    return Change(less_work=total)


def stragglers_of(slowdowns: list[Slowdown]) -> list[dict[str, Any]]:
    """A row for each rank at fault, worst first."""
    rows: dict[int, dict[str, Any]] = {}
    for row in (row for slowdown in slowdowns for row in slowdown.stragglers):
        row = row | {"step_ranges": ranges_of(row["steps"], row.get("step_ranges"))}
        if worse := rows.get(row["rank"]):
            row = worse | {
                "lost_ns": worse["lost_ns"] + row["lost_ns"],
                "steps": sorted({*worse["steps"], *row["steps"]}),
                "step_ranges": worse["step_ranges"] | row["step_ranges"],
            }
        rows[row["rank"]] = row
    ordered = sorted(rows.values(), key=lambda row: (-row["lost_ns"], row["rank"]))
    return [row | {"step_ranges": row["step_ranges"].as_lists()} for row in ordered]


def _costly_work(
    own: OwnWork, losses: Losses, suspects: Iterator[Suspect]
) -> Iterator[tuple[Suspect, Loss, np.ndarray]]:
    left = own.point_work()
    for suspect in suspects:
        less_work = own.by_point(suspect.excess, suspect.place, left)
        left -= less_work
        if loss := losses.of(suspect, Change(less_work=less_work)):
            yield suspect, loss, less_work


def slowdown_of(
    own: OwnWork, suspect: Suspect, loss: Loss, less_work: np.ndarray | None, stretch: str | None = None
) -> Slowdown:
    """`stretch` names the steps of the loss in the message."""
    suspect = replace(suspect, excess=suspect.excess * loss.windows)
    source, stragglers = suspect.source, []
    if less_work is not None and (suspect.at_fault or suspect.kind == "one_rank_work"):
        rows = np.flatnonzero(np.isin(own.ranks, suspect.ranks) & (suspect.excess > 0).any(1))
        totals = suspect.excess[rows].clip(0).sum(1)
        hosts = dict(own.graph.tables.ranks.select("rank", "host").iter_rows())
        places = costliest_places(own, rows, less_work, loss.windows)
        for row, total, place in zip(rows, totals, places, strict=True):
            rank = int(own.ranks[row])
            # Ranks that are slow together lose the same time, each as far as its excess goes.
            lost = {
                "lost_ns": round(loss.lost_ns * total / totals.max()),
                "steps": own.steps_of(suspect.excess[row] > 0),
            }
            stragglers.append({"rank": rank, "host": hosts.get(rank), **lost, **place})
        source = source or (places[totals.argmax()]["source"] if places else None)
    by_window = suspect.excess.max(0)
    is_sporadic = suspect.is_diffuse and suspect.kind != "uneven_work"
    steps = own.steps_of(by_window > by_window.max() * _NOTABLE * is_sporadic)
    where = "that step" if len(steps) == 1 else "every step" if (by_window > 0).all() else "those steps"
    where = "the run" if own.steps is None or suspect.is_diffuse else where
    if own.graph.tables.ranks["dropped_collectives"].sum() and where in ("the run", "every step"):
        where = f"the {'time' if own.steps is None else 'steps'} whose calls were kept"
    bound = "at least " if suspect.is_lower_bound else "" if loss.is_replayed else "at most "
    description = suspect.description or _lag(own, suspect)
    message = f"{description}. That costs {bound}{loss.share:.0%} of {stretch or where}."
    stragglers = stragglers if suspect.at_fault else []
    figures = loss.lost_ns, loss.share, stragglers, suspect.is_diffuse
    return Slowdown(suspect.kind, suspect.ranks, steps, source, message, *figures)


def _lag(own: OwnWork, suspect: Suspect) -> str:
    named = suspect.excess[np.isin(own.ranks, suspect.ranks)]
    amounts = named if (named > 0).any() else suspect.excess
    return describe(suspect.kind, suspect.ranks, amounts[amounts > 0])
