"""Explain the differences in ranks' own work. Each cause takes its part, and the next sees what is left."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats, Ints
from commtrace.analysis.graph.model import Graph, step_split
from commtrace.analysis.slowdowns import outliers
from commtrace.analysis.slowdowns.episodes import episodes
from commtrace.analysis.slowdowns.outliers import median_of_others, quantile
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.slowdowns.planned import is_planned, longest_point, steps_that_make
from commtrace.analysis.slowdowns.suspect import LEAST_SHARE, Suspect, duration
from commtrace.tables.text import name_ranks

# Shares of a usual window.
SHORTEST_PAUSE = 0.1
_LONG_LOADING = 0.05
PLAIN_PAUSE, _PLAIN_PAUSE_IN_WARM_UP = 2, 4
FEWEST_COLLECTIONS = 3  # on one rank, before it is "always the same rank"
_FEWEST_UNEVEN_WINDOWS, _MANY_RANKS = 8, 8
_FEW_RANKS = 3  # among so few, one rank's pause shifts what the others are compared with


def work_suspects(own: OwnWork) -> Iterator[Suspect]:
    """In the order in which they took their parts."""
    left = own.work.copy()
    for cause in (_garbage_collection, _slow_ranks, _shared_loading, _heavy_stages, _uneven_work):
        for suspect in list(cause(own, left)):
            left -= suspect.excess
            yield suspect


def may_pause_in_warm_up(graph: Graph) -> bool:
    """A quick look at step 0, if it is not a steady one."""
    work = step_split(graph).filter(step=0)["compute_ns"].to_numpy()
    return 0 not in graph.steady_steps and len(work) > 1 and work.max() > _PLAIN_PAUSE_IN_WARM_UP * work.min()


def warm_up_suspects(own: OwnWork) -> Iterator[Suspect]:
    """Imports, loading and compiling vary so much that only a pause far beyond all of them counts."""
    excess = own.work - median_of_others(own.work)
    plenty = _PLAIN_PAUSE_IN_WARM_UP * float(
        quantile(own.work[:, 0], (len(excess) - 1.5) / max(len(excess) - 1, 1))
    )
    plenty = max(plenty, _PLAIN_PAUSE_IN_WARM_UP * own.unhindered_length)
    for row in np.flatnonzero(excess[:, 0] > plenty).tolist():
        # Before a call that the job does not go on making, it is set-up.
        if steps_that_make(own, row, longest_point(own, row, 0)[1]) > len(own.graph.steady_steps) / 2:
            ranks, amounts = [int(own.ranks[row])], np.where(excess > plenty, excess, 0)
            yield Suspect("slow_rank", ranks, amounts, None, at_fault=True)


def _garbage_collection(own: OwnWork, work: Floats) -> Iterator[Suspect]:
    spans = own.spans("gc")
    excess = own.beyond_peers(work, own.time_in(spans))
    excess[excess < LEAST_SHARE * own.usual_length] = 0
    if not excess.any():
        return
    totals = excess.sum(1)
    rows = np.flatnonzero(totals >= totals.max() / 10)
    at_fault = len(rows) == 1 and int(np.count_nonzero(excess[rows])) >= FEWEST_COLLECTIONS
    ranks = own.ranks[rows].tolist()
    text = describe_collections(ranks)
    yield Suspect("garbage_collection", ranks, excess, text, at_fault, _main_source(spans, excess))


def describe_collections(ranks: list[int]) -> str:
    how = "while the others wait" if len(ranks) == 1 else "in different steps, and each time the rest wait"
    return f"Garbage collection stops {name_ranks(ranks)} {how}"


def _main_source(spans: pl.DataFrame, excess: Floats) -> str | None:
    spans = spans.filter(excess[spans["row"].to_numpy(), spans["column"].to_numpy()] > 0)
    totals = spans.drop_nulls("source").group_by("source", maintain_order=True).agg(pl.sum("time"))
    return None if totals.is_empty() else totals.sort("time", maintain_order=True)["source"][-1]


def _slow_ranks(own: OwnWork, work: Floats) -> Iterator[Suspect]:
    expected = own.expected(work)
    excess = work - expected
    # Work that all ranks rarely do, such as compiling, takes a very different time on each.
    rare = expected - quantile(expected, 0.5, axis=1)[:, None]
    lasts, pauses = _late_cells(own, np.where(rare > np.fmax(excess, own.usual_length), np.nan, excess))
    excess = np.nan_to_num(excess).clip(0)
    spans = _fetches(own)
    loading = own.time_in(spans)
    loading = np.nan_to_num(loading - own.expected(loading))
    found = {"one_rank_work": _planned_on_top(own, excess, lasts)}
    excess = excess - found["one_rank_work"]
    for cells in (lasts, pauses):
        for row in np.flatnonzero(cells.any(1)).tolist():
            for kind, columns in _by_kind(own, row, np.flatnonzero(cells[row]), excess, loading):
                found.setdefault(kind, np.zeros_like(excess))[row, columns] += excess[row, columns]
    for kind, whole in found.items():
        for amounts in episodes(whole):
            # Beside a far slower rank, a slightly slow one costs nothing.
            named = amounts.sum(1) >= amounts.sum(1).max() / 4
            ranks = own.ranks[named].tolist()
            source = _main_source(spans, amounts) if kind == "data_loading" else None
            yield Suspect(kind, ranks, amounts, None, kind != "one_rank_work", source)


def _by_kind(
    own: OwnWork, row: int, columns: Ints, excess: Floats, loading: Floats
) -> Iterator[tuple[str, Ints]]:
    """A rank can be slow twice for different reasons, so each unbroken stretch is judged by itself."""
    stretch = np.cumsum(np.diff(columns, prepend=columns[0]) > 1)
    is_loading = (np.bincount(stretch, loading[row, columns] - excess[row, columns] / 2) >= 0)[stretch]
    if is_loading.any():
        yield "data_loading", columns[is_loading]
    if len(rest := columns[~is_loading]):
        yield "one_rank_work" if is_planned(own, row, rest, excess) else "slow_rank", rest


def _planned_on_top(own: OwnWork, excess: Floats, lasts: Flags) -> Floats:
    """The planned work of a rank that is slow too."""
    planned = np.zeros_like(excess)
    for row in np.flatnonzero(lasts.any(1)).tolist():
        beyond = (excess[row] - np.median(excess[row, lasts[row]])) * lasts[row]
        least = max(
            outliers.FAR_OUT * outliers.deviation(beyond[lasts[row]]), SHORTEST_PAUSE * own.usual_length
        )
        columns = np.flatnonzero(beyond > least)
        if len(columns) and is_planned(own, row, columns, excess):
            planned[row, columns] = beyond[columns]
    return planned


def _late_cells(own: OwnWork, excess: Floats) -> tuple[Flags, Flags]:
    """Those of lasting stretches, and the pauses outside them."""
    bounds = SHORTEST_PAUSE * own.usual_length, PLAIN_PAUSE * own.unhindered_length
    usable = np.ones(excess.shape[1], bool)
    if len(excess) <= _FEW_RANKS:
        paused = np.pad(outliers.pauses(excess, *bounds).any(0), 1)
        usable = ~paused[1:-1] | paused[:-2] | paused[2:]
    lasts = np.zeros(excess.shape, bool)
    lasts[:, usable] = outliers.lasting(excess[:, usable], LEAST_SHARE * own.usual_length)
    pauses = outliers.pauses(excess, *bounds, explained=lasts)
    if own.steps is not None and len(own.steps) < outliers.FEWEST_FOR_A_SPREAD:
        # So few steps say little of the noise. But noise is spread over a step, and a pause is in one piece.
        longest = own.longest_pieces()
        for rows in own.stages.values():
            longest[rows] -= median_of_others(longest[rows])
        is_plain = outliers.pauses(longest, own.unhindered_length, own.unhindered_length, explained=lasts)
        pauses |= is_plain & (excess > bounds[0]) & (own.steps > 0)
    return lasts, pauses


def describe(kind: str, ranks: list[int], amounts: Floats) -> str:
    who, (s, their) = name_ranks(ranks).capitalize(), ("s", "its") if len(ranks) == 1 else ("", "their")
    longer = f"{duration(np.median(amounts))} longer than {their} peers"
    return {
        "slow_rank": f"{who} work{s} {longer}",
        "data_loading": f"{who} wait{s} for data {longer}",
        "one_rank_work": f"{who} work{s} {longer} now and then, probably on a checkpoint or an evaluation",
    }[kind]


def _fetches(own: OwnWork) -> pl.DataFrame:
    """A fetch on a thread that does not train holds nothing up."""
    spans = own.spans("data")
    trainers = own.graph.tables.spans.filter(pl.col("kind").is_in(["forward", "optimizer"]))
    if trainers.is_empty():
        return spans
    return spans.join(
        trainers.select("rank", "thread").unique(), ["rank", "thread"], "semi", nulls_equal=True
    )


def _shared_loading(own: OwnWork, work: Floats) -> Iterator[Suspect]:
    """Fetches that stall now on one rank and now on another, or that are long on all."""
    spans = _fetches(own)
    time = (own.time_in(spans) - (own.work - work)).clip(0)
    # On a device, a fetch that every rank makes may be hidden behind queued work.
    on_host = own.graph.tables.collectives["device"].eq_missing("cpu").all()
    is_long = quantile(time, 0.5, axis=1) >= _LONG_LOADING * own.unhindered_length
    if on_host and is_long.any():
        # In a pipeline, only some stages may load data.
        ranks = own.ranks[is_long].tolist() if len(own.stages) > 1 and is_long.mean() <= 0.5 else []
        excess = np.nan_to_num(np.minimum(time, work))
        text = (
            f"Much of each step goes in waiting for data, on {name_ranks(ranks) if ranks else 'most ranks'}"
        )
        if ranks or is_long.mean() > 0.5:
            yield Suspect(
                "data_loading", ranks, excess, text, bool(ranks), _main_source(spans, excess), "start"
            )
            return
    excess = own.beyond_peers(work, time)
    excess[excess < LEAST_SHARE * own.usual_length] = 0
    if excess.any():
        text = "Ranks wait for data in different steps, and each time the rest wait for them"
        yield Suspect("data_loading", [], excess, text, source=_main_source(spans, excess))


def _heavy_stages(own: OwnWork, work: Floats) -> Iterator[Suspect]:
    if len(own.stages) < 2:
        return
    members = list(own.stages.values())
    means = np.array([_mean(work[rows]) for rows in members])
    beyond = work - _mean(means)
    levels = np.array([_median(beyond[rows]) for rows in members])
    residuals = np.concatenate([beyond[rows] - level for rows, level in zip(members, levels, strict=True)])
    error = outliers.deviation(residuals) / np.sqrt(work.shape[1])
    samples = (np.sum(~np.isnan(work)) - len(members)) * (1 - 1 / len(work))
    if not outliers.is_significant(float(np.nan_to_num(levels).max()), error, samples, len(members)):
        return
    usual = np.array([_median(row) for row in means])
    mean, excess = float(_mean(usual)), np.zeros_like(work)
    for rows, level in zip(members, usual, strict=True):
        excess[rows] = np.nan_to_num(work[rows] * (1 - mean / max(level, 1)))
    heavy = [
        stage for stage, level in zip(own.stages, levels, strict=True) if level >= np.nanmax(levels) * 0.6
    ]
    ranks = sorted(rank for stage in heavy for rank in own.ranks[own.stages[stage]].tolist())
    stages = f"Stage {heavy[0]} has" if len(heavy) == 1 else f"Stages {', '.join(map(str, heavy))} have up to"
    text = f"{stages} {np.nanmax(usual) / mean:.2f} times the mean stage's work, on {name_ranks(ranks)}"
    yield Suspect("pipeline_imbalance", ranks, excess, text, at_fault=True, place="throughout")


def _uneven_work(own: OwnWork, work: Floats) -> Iterator[Suspect]:
    excess = np.zeros_like(work)
    for rows in own.stages.values():
        # Ordinary differences would be shared out among the ranks, but a pause would be gone.
        peers = median_of_others(work[rows])
        is_pause = work[rows] - peers > outliers.FAR_OUT * outliers.deviation(work[rows] - peers)
        excess[rows] = np.nan_to_num(work[rows] - _mean(np.where(is_pause, peers, work[rows])))
    # The few steps of a wide job's part say as much as more steps of a few ranks.
    windows = _FEWEST_UNEVEN_WINDOWS if len(work) < _MANY_RANKS else outliers.FEWEST_FOR_A_SPREAD
    if work.shape[1] >= windows and excess.any():
        text = "Work is uneven: a different rank is last each time, and no rank is at fault"
        yield Suspect("uneven_work", [], excess, text, place="levelled")


def _mean(values: Floats) -> Floats:
    """Of each column's known values."""
    known = np.sum(~np.isnan(values), 0)
    return np.where(known > 0, np.nansum(values, 0) / np.maximum(known, 1), np.nan)


def _median(values: Floats) -> float:
    return float(quantile(values.ravel(), 0.5) - quantile(-values.ravel(), 0.5)) / 2
