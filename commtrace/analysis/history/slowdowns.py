"""The slowdowns of the whole run: those that only summaries show, joined with those that the calls show."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats, Ints
from commtrace.analysis.history.delays import Delay, Delays
from commtrace.analysis.history.history import History
from commtrace.analysis.history.stretches import Stretches, steps_within
from commtrace.analysis.select import Numbers
from commtrace.analysis.slowdowns import Slowdown, ranges_of
from commtrace.analysis.slowdowns.suspect import LEAST_SHARE
from commtrace.analysis.slowdowns.work import describe, describe_collections
from commtrace.tables.schema import Tables

_MOST_SLOWDOWNS = 20  # that only summaries show
_MOST_LISTED = 10_000  # steps; of more, only the ends of their ranges are listed
_NAMED_RANGES = 3
_UNBROKEN = 0.9  # of the steps from its first to its last: the gaps are then not worth naming
_FEWEST_STEPS = 10  # to compare a delay with
_PLACE = ("op", "group", "module", "phase", "source", "previous_source")


@dataclass(frozen=True)
class _Cost:
    """What a delay lost, by stretch."""

    first: Ints
    last: Ints
    lost: Floats
    length: Floats  # of the steps from `first` to `last`
    is_measured: bool  # or else it is all of the extra work, of which some may be hidden

    def within(self, steps: Numbers) -> tuple[float, float]:
        """The time lost in those steps, and how long the ones that it concerns took."""
        shares = steps_within(steps, self.first, self.last) / (self.last - self.first + 1)
        return max(float(self.lost @ shares), 0), float(self.length @ shares)


def with_history(recent: list[Slowdown], history: History) -> list[Slowdown]:
    """`recent` are from the calls. Ranks are judged on the whole run, and the chosen steps' losses count."""
    run, chosen = history.run, history.judged
    if len(run.ranks) < 2 or not run.usual_length > 0:
        return recent
    delays, recent = Delays(run), list(recent)
    found = list(
        delays.by_cause({rank for each in recent if each.kind == "slow_rank" for rank in each.ranks})
    )
    is_calm = np.ones(len(run.width), bool)
    for delay in found:
        is_calm &= ~(delay.amounts.any(0) & delay.at_fault)
    older = []
    for delay in found:
        cost = _cost(run, delays, delay, is_calm)
        ranks = run.ranks[delay.rows].tolist()
        sequel, unseen = _sequel(ranks, delay, recent), history.early | history.cut_up - _seen(ranks, recent)
        # The calls have the last word on a delay that was always there, and so cannot be measured.
        is_refuted = (
            not cost.is_measured
            and sequel is None
            and cost.within(chosen)[1] > (cost.within(unseen)[1] + _FEWEST_STEPS * run.usual_length)
        )
        if is_refuted or not cost.within(unseen)[1]:
            continue
        if slowdown := _slowdown(history, delays, delay, cost, sequel, unseen):
            if sequel is None:
                older.append(slowdown)
            else:
                recent[recent.index(sequel)] = slowdown
    older.sort(key=lambda slowdown: -slowdown.lost_ns)
    every = [*recent, *older[:_MOST_SLOWDOWNS]]
    kept = (each for each in every if not any(_is_misread(each, other, history.cut_up) for other in every))
    return sorted(kept, key=lambda slowdown: -slowdown.lost_ns)


def _seen(ranks: list[int], recent: list[Slowdown]) -> Numbers:
    """The steps in which the calls show a delay of one of those ranks."""
    delays = (each for each in recent if each.kind not in ("pipeline_imbalance", "slow_link"))
    return _steps_of(each for each in delays if not set(ranks).isdisjoint(each.ranks))


def _steps_of(slowdowns: Iterable[Slowdown]) -> Numbers:
    return Numbers.covering(
        ends for each in slowdowns for ends in ranges_of(each.steps, each.step_ranges).ranges
    )


def _is_misread(slowdown: Slowdown, culprit: Slowdown, cut_up: Numbers) -> bool:
    """In so few steps, or in a piece of one, a rank that is late every time looks like nobody's fault."""
    if slowdown.ranks or not culprit.stragglers or slowdown.kind not in ("uneven_work", culprit.kind):
        return False
    # A period can begin and end within a step.
    explained = (cut_up & _steps_of([culprit])).widened(1) & _steps_of([slowdown])
    return 2 * explained.count > len(slowdown.steps) and slowdown.lost_ns < 2 * culprit.lost_ns


def _cost(run: Stretches, delays: Delays, delay: Delay, is_calm: Flags) -> _Cost:
    """Extra work is hidden as far as the rank is then held less than when all is well."""
    columns = np.flatnonzero(delay.amounts.any(0))
    cells = delay.amounts[:, columns].argmax(0), columns
    first, last, width = delays.first[cells], delays.last[cells], run.width[columns]
    extra, length = delay.amounts[cells] * width, np.nan_to_num(run.length[cells]) * width
    # Where only some of a stretch's steps were slow, all of the extra time is in those.
    length = (length - extra).clip(0) * (last - first + 1) / width + extra
    is_calm = is_calm & ~delay.amounts.any(0)
    if run.width[is_calm].sum() < _FEWEST_STEPS:
        return _Cost(first, last, extra, length, False)
    rows, which = np.unique(cells[0], return_inverse=True)
    usual_held = np.array([run.quantile(run.held[row], 0.5, is_calm) for row in rows])[which]
    lost = extra + np.nan_to_num(run.held[cells] - usual_held) * width
    # One pause is lost in the noise of a wide stretch's sums, but not in its longest step.
    paused = np.minimum(np.nan_to_num(run.longest[cells] - run.usual_length), extra)
    lost = np.where(delays.steady[cells] > 0, lost, np.maximum(lost, paused))
    return _Cost(first, last, extra * np.clip(lost.sum() / extra.sum(), 0, 1), length, True)


def _sequel(ranks: list[int], delay: Delay, recent: list[Slowdown]) -> Slowdown | None:
    """The same slowdown among the calls. There, a stage of one rank that became slow looks too heavy."""
    alike = (each for each in recent if each.kind == delay.kind and not set(ranks).isdisjoint(each.ranks))
    goes_on = delay.at_fault and delay.amounts[:, -2:].any()
    heavy = (each for each in recent if goes_on and each.kind == "pipeline_imbalance" and each.ranks == ranks)
    return next(alike, None) or next(heavy, None)


def _slowdown(
    history: History, delays: Delays, delay: Delay, cost: _Cost, sequel: Slowdown | None, unseen: Numbers
) -> Slowdown | None:
    """None if it costs too little to report. The calls do not show it in the `unseen` steps."""
    run, tables, chosen = history.run, history.whole, history.judged
    adds_up = sequel is not None and sequel.kind == delay.kind
    counted = unseen if adds_up else chosen
    lost, length = cost.within(counted)
    own_lost, ranks = lost, run.ranks[delay.rows].tolist()
    steps = Numbers.covering(zip(cost.first, cost.last, strict=True)) & counted
    if sequel is not None and adds_up:
        if not cost.is_measured and (later := cost.within(chosen)[0] - lost) > 0:
            own_lost = lost = lost * min(sequel.lost_ns / later, 1)
        lost, length = lost + sequel.lost_ns, length + sequel.lost_ns / max(sequel.step_share, 1e-9)
        steps, ranks = steps | ranges_of(sequel.steps, sequel.step_ranges), sorted({*ranks, *sequel.ranks})
    is_diffuse = not delay.at_fault and delay.kind != "one_rank_work"
    if is_diffuse:
        length = steps_within(chosen, run.first, run.last) @ np.nanmean(run.length, 0)
    if lost < LEAST_SHARE * length or not length:
        return None
    share = min(lost / length, 1)
    is_bound = not cost.is_measured and sequel is None
    bound = "at least " if is_diffuse else "at most " if is_bound else ""
    where = "the run" if is_diffuse else "that step" if steps.count == 1 else "those steps"
    message = f"{_description(run, delays, delay, ranks, steps)}. That costs {bound}{share:.0%} of {where}."
    source = sequel.source if sequel else None
    source = source or (_loader(tables, ranks) if delay.kind == "data_loading" else None)
    stragglers = _stragglers(run, delays, delay, own_lost, counted, tables) if delay.at_fault else []
    if sequel is not None:
        stragglers = _joined(stragglers, sequel.stragglers, adds_up)
    return Slowdown(
        delay.kind, ranks, _listed(steps), source, message, round(lost), share, stragglers, is_diffuse, steps
    )


def _description(run: Stretches, delays: Delays, delay: Delay, ranks: list[int], steps: Numbers) -> str:
    cells = delay.amounts > 0
    if delay.kind == "garbage_collection":
        text = describe_collections(ranks)
    else:
        sizes = np.where(delays.steady > 0, delays.size, np.maximum(delays.size, delay.amounts))
        if delay.kind == "one_rank_work":
            sizes = (run.most_work - run.work + delay.amounts).clip(0)
        text = describe(delay.kind, ranks, sizes[cells])
    if not delay.at_fault:
        return text
    if steps.count > 1 and not delays.steady[cells].any():
        text += " now and then"
    is_pause = delays.first == delays.last
    # Within a thinned stretch, only its longest step is known by number.
    is_rough = (cells & ~is_pause & (run.width > 1)).any()
    step = "about step" if is_rough else "step"
    begin, end = steps.ranges[0][0], steps.ranges[-1][1]
    if steps.count >= _UNBROKEN * (end - begin + 1):
        steps = Numbers(((begin, end),))
    if len(steps.ranges) > _NAMED_RANGES:
        return f"{text}, first in {step} {begin:,} and last in {end:,}"
    named = (
        f"in step {first:,}" if first == last else f"from {step} {first:,} to {last:,}"
        for first, last in steps.ranges
    )
    return f"{text}, {' and '.join(named)}"


def _listed(steps: Numbers, most: int = _MOST_LISTED) -> list[int]:
    if steps.count > most:
        return sorted({end for pair in steps.ranges for end in pair})
    return [step for first, last in steps.ranges for step in range(first, last + 1)]


def _loader(tables: Tables, ranks: list[int]) -> str | None:
    """The line from which those ranks fetch their data, if there is only one."""
    fetches = tables.spans.filter(pl.col("rank").is_in(ranks), kind="data")["source"].drop_nulls().unique()
    return fetches[0] if len(fetches) == 1 else None


def _stragglers(
    run: Stretches, delays: Delays, delay: Delay, lost: float, counted: Numbers, tables: Tables
) -> list[dict[str, Any]]:
    hosts, rows = dict(tables.ranks.select("rank", "host").iter_rows()), []
    totals = delay.amounts @ steps_within(counted, run.first, run.last)
    for row in delay.rows[totals[delay.rows] > 0].tolist():
        rank, cells = int(run.ranks[row]), delay.amounts[row] > 0
        steps = (
            Numbers.covering(zip(delays.first[row, cells], delays.last[row, cells], strict=True)) & counted
        )
        rows.append(
            {
                "rank": rank,
                "host": hosts.get(rank),
                # Ranks that are slow together lose the same time, each as far as its excess goes.
                "lost_ns": round(lost * totals[row] / totals.max()),
                "steps": _listed(steps, _MOST_LISTED // len(delay.rows)),
                **dict.fromkeys(_PLACE),
                "step_ranges": steps,
            }
        )
    return rows


def _joined(older: list[dict[str, Any]], later: list[dict[str, Any]], adds_up: bool) -> list[dict[str, Any]]:
    """Only the later rows know the call to which a rank was late."""
    rows = {row["rank"]: row for row in later}
    for row in older:
        if sequel := rows.get(row["rank"]):
            steps = row["step_ranges"] | ranges_of(sequel["steps"], sequel.get("step_ranges"))
            lost = row["lost_ns"] + sequel["lost_ns"] * adds_up
            row = sequel | {
                "lost_ns": lost,
                "steps": _listed(steps, _MOST_LISTED // len(older)),
                "step_ranges": steps,
            }
        rows[row["rank"]] = row
    return list(rows.values())
