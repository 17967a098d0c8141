"""Find the delays that a rank caused itself: time that it spent, its peers did not, and they then waited.

Only a rank's own time counts, never the time it was held in calls. A rank that is late because it waited
for another has no more own time than its peers, so the blame stays with the one that began the chain.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commtrace.analysis.calls import (
    ALWAYS,
    IS_BOUNDED,
    IS_DONE,
    IS_POINT_TO_POINT,
    NEVER,
    SHARED_NUMEL,
    Floats,
    Ints,
    dependencies,
    integers,
    match_count,
)
from commtrace.analysis.graph.activity import Activity, activities, new_time
from commtrace.tables.schema import Tables

MESSAGES = -1  # the stream of all sends and receives. Any other is the code of a group

# A delay lies between calls `first` and `last`, which are positions in the rank's `Activity`.
# A `first` of -1 is the start of its trace.
DELAYS = pl.Schema(
    {
        "rank": pl.Int32,
        "stream": pl.Int32,
        "step": pl.Int32,
        "first": pl.Int32,
        "last": pl.Int32,
        "excess": pl.Float32,
        "allowance": pl.Float32,  # how much of it the work that the peers did at the time could explain
    }
)

_SMALLEST_NS = 200_000
# Ranks differ this many times more in work that they rarely do, such as imports and compilation.
_SPREAD_OF_RARE_WORK, _SPREAD_IN_FIRST_STEP = 1, 2
_SPREAD_AT_START_UP = 8  # making a group takes far longer on some members than on others
# Pipeline stages differ by design. One is at fault only with this many times its partners' own time in a
# step, time beyond its usual, or longest gap.
_STAGE_MEASURES = {"own": 2, "unusual": 2, "longest": 4}


@dataclass(frozen=True)
class _RankHistory:
    """What is kept of a rank's `Activity`, which is too large to keep for all ranks."""

    rank: int
    complete: bool  # no record is dropped or lost
    start_up: int | None  # from the start of its trace to its first call
    start: Ints
    own: Ints  # its own time so far, at each start
    match: NDArray[np.int32]  # -1 for none, here and below
    partner: NDArray[np.int32] | None  # None if the rank never sends or receives
    step: NDArray[np.int32]

    @classmethod
    def of(cls, activity: Activity, complete: bool, began_ns: int | None) -> "_RankHistory":
        match, partner, step = (
            integers(activity.calls[name], missing).astype(np.int32)
            for name, missing in (("match_id", -1), ("partner", -1), ("step", 0))
        )
        own, partners = np.cumsum(activity.own_gaps()), partner if partner.max() >= 0 else None
        start_up = None if began_ns is None else max(int(activity.start[0]) - began_ns, 0)
        return cls(activity.rank, complete, start_up, activity.start.copy(), own, match, partners, step)


class _Waits:
    """For each match, from when to when some member was held for want of another.

    The same pass over the ranks gathers their `histories`.
    """

    def __init__(self, tables: Tables) -> None:
        count = match_count(tables.collectives) + 1
        # The last entry stands for the calls that have no match.
        self.begin, self.end = np.full(count, NEVER), np.full(count, ALWAYS)
        self.stream, self.site = np.full(count, MESSAGES), np.zeros(count, np.int64)
        self.is_meeting = np.zeros(count, bool)
        self.ends_start_up = np.ones(count, bool)  # it is every member's first call, and not part of set-up
        aligned = tables.ranks.filter(pl.col("clock_uncertainty_ns").is_not_null())["rank"]
        supplies, depends = dependencies(tables.groups)
        # Where a journal is missing, the members that are there still cannot have ended without each other.
        gate = (
            pl.when(pl.col("transfer_ns").is_not_null())
            .then(pl.col("done_ns") - pl.col("transfer_ns"))
            .when(IS_DONE & ~IS_BOUNDED & supplies & depends & pl.col("rank").is_in(aligned.implode()))
            .then("done_ns")
        )
        site = pl.struct(pl.col("op", "source", "module").to_physical(), SHARED_NUMEL.alias("numel"))
        columns = {
            "match_id": pl.col("match_id"),
            "gate": gate,
            "partner": pl.when(IS_POINT_TO_POINT).then("peer"),
            "mutual": supplies & depends,
            "stream": pl.when(~IS_POINT_TO_POINT).then(pl.col("group").to_physical()),
            "site": site.hash().reinterpret(signed=True),
        }
        gaps = pl.col("dropped_collectives").fill_null(0) + pl.col("lost_collectives").fill_null(0)
        incomplete = set(tables.ranks.filter(gaps > 0)["rank"])
        began = dict(tables.ranks.select("rank", "start_ns").iter_rows())
        self.histories = []
        for activity in activities(tables.collectives, **columns):
            history = _RankHistory.of(activity, activity.rank not in incomplete, began.get(activity.rank))
            self.histories.append(history)
            ids, gates = integers(activity.calls["match_id"], -1), integers(activity.calls["gate"], ALWAYS)
            waited = (activity.held < gates) & (ids >= 0)
            np.minimum.at(self.begin, ids[waited], activity.held[waited])
            np.maximum.at(self.end, ids[waited], gates[waited])
            in_step = (activity.held == gates) & activity.calls["mutual"].to_numpy() & (ids >= 0)
            self.is_meeting[ids[waited | in_step]] = True
            self.stream[ids] = integers(activity.calls["stream"], MESSAGES)
            self.site[ids] = sites = integers(activity.calls["site"], 0)
            # A call that a job makes once, ahead of its steps, is set-up: sharing a checkpoint, say.
            is_set_up = history.step[-1] > 0 and sites[0] not in sites[1:]
            self.ends_start_up[ids if is_set_up or history.start_up is None else ids[1:]] = False
        # A call that held nobody leaves its members as far apart as it found them.
        self.is_meeting &= self.stream != MESSAGES
        meetings = np.flatnonzero(self.is_meeting)
        self.previous = np.full(count, -1)
        same_group = np.diff(self.stream[meetings]) == 0
        self.previous[meetings[1:][same_group]] = meetings[:-1][same_group]

    def caused(self, ids: NDArray[np.int32], starts: Ints) -> Ints:
        """How long others were held before each of these entries."""
        return np.where(starts <= self.end[ids], np.maximum(starts - self.begin[ids], 0), 0)


def find_delays(tables: Tables) -> pl.DataFrame:
    """Rows of `DELAYS`, from joined tables. Noise is among them."""
    waits = _Waits(tables)
    if not (waits.begin < waits.end).any():
        return DELAYS.to_frame()
    stages = [_steps_of_stage(history, waits) for history in waits.histories if history.partner is not None]
    parts = [DELAYS.to_frame(), *([_stage_delays(pl.concat(stages))] if stages else [])]
    typical, rare = _typical_work(waits)
    for history in waits.histories:
        first, last, own = _between_meetings(history, waits)
        ids, steps = history.match[last], history.step[last]
        excess = np.minimum(own - typical[ids], waits.caused(ids, history.start[last]))
        spread = np.where(steps == 0, _SPREAD_IN_FIRST_STEP, _SPREAD_OF_RARE_WORK)
        allowance = rare[ids] * np.where(first < 0, _SPREAD_AT_START_UP, spread)
        values = np.full(len(ids), history.rank), waits.stream[ids], steps, first, last, excess, allowance
        real = (excess > allowance) & (excess > _SMALLEST_NS)
        parts.append(pl.DataFrame([column[real] for column in values], schema=DELAYS, orient="col"))
    return pl.concat(parts)


def _between_meetings(history: _RankHistory, waits: _Waits) -> tuple[Ints, Ints, Ints]:
    """The rank's own time from each call at which its group met to the next, and the positions of both."""
    last = np.flatnonzero(waits.is_meeting[history.match])
    last = last[np.argsort(history.match[last], kind="stable")]
    ids = history.match[last]
    follows = waits.previous[ids] == np.roll(ids, 1)
    opens = (waits.previous[ids] < 0) & history.complete
    first = np.where(follows, np.roll(last, 1), np.where(waits.ends_start_up[ids], -1, 0))
    usable = (follows | opens) & (first < last)
    first, last = first[usable], last[usable]
    return first, last, np.where(first < 0, history.start_up or 0, history.own[last] - history.own[first])


def _typical_work(waits: _Waits) -> tuple[Floats, Floats]:
    """By match: the own time of a typical member, and how much more that is than usual at that call."""
    parts = []
    for history in waits.histories:
        _, last, own = _between_meetings(history, waits)
        parts.append(pl.DataFrame({"id": history.match[last], "own": own.astype(np.float32)}))
    spent = pl.concat(parts, rechunk=True)
    # Just under the median, so that up to half of the members can be slow together.
    matches = (
        spent.group_by("id").agg(pl.col("own").quantile(0.49, "lower"), pl.len()).filter(pl.col("len") > 1)
    )
    ids = matches["id"].to_numpy()
    matches = matches.with_columns(stream=waits.stream[ids], site=waits.site[ids])
    usual = (
        pl.when(pl.len() > 1).then(pl.col("own").quantile(0.5, "lower")).otherwise(0).over("stream", "site")
    )
    typical, rare = np.full((2, len(waits.site)), np.inf)
    typical[ids] = matches["own"].to_numpy()
    rare[ids] = matches.select((pl.col("own") - usual).clip(lower_bound=0)).to_series().to_numpy()
    return typical, rare


def _steps_of_stage(history: _RankHistory, waits: _Waits) -> pl.DataFrame:
    """For each step in which a rank sent or received: its own time, and how long partners waited for it."""
    begins = history.start - waits.caused(history.match, history.start) * (
        waits.stream[history.match] == MESSAGES
    )
    order, caused = np.argsort(begins, kind="stable"), np.zeros(len(begins), np.int64)
    caused[order] = new_time(begins[order], history.start[order])
    columns = {
        "step": history.step,
        "partner": history.partner,
        "own": np.diff(history.own, prepend=0),
        "caused": caused,
    }
    steps = (
        pl.DataFrame(columns)
        .with_columns(rank=pl.lit(history.rank, pl.Int32), position=pl.int_range(pl.len()))
        .group_by("rank", "step", maintain_order=True)
        .agg(
            pl.col("own", "caused").sum(),
            pl.col("partner").filter(pl.col("partner") >= 0).unique(),
            longest=pl.col("own").max(),
            first=(pl.col("position").min() - 1).clip(lower_bound=0),
            last=pl.col("position").max(),
        )
        .filter(pl.col("partner").list.len() > 0)
    )
    # A stage whose first call is a message may have warmed up before it.
    unseen = (history.start_up or 0) * (history.partner is not None and history.partner[0] >= 0)
    steps = steps.with_columns(warming_up=(pl.len() > 1) & (pl.col("step") == 0), unseen=float(unseen))
    return steps.filter((pl.len() == 1) | (pl.col("step") > pl.col("step").min()) | history.complete)


def _warm_up_delays(steps: pl.DataFrame) -> pl.DataFrame:
    """Stages warm up in turn, and each keeps the rest waiting. Only one far slower than all is at fault."""
    runner_up = (pl.col("own") + pl.col("unseen")).top_k(2).min()
    return steps.filter(pl.col("step") == 0).with_columns(
        excess=pl.min_horizontal(pl.col("own") - runner_up, "caused"),
        allowance=runner_up * _SPREAD_IN_FIRST_STEP,
    )


def _stage_delays(steps: pl.DataFrame) -> pl.DataFrame:
    """Bubbles make single messages late by design, so stages are compared over whole steps."""
    candidates = [_warm_up_delays(steps).filter("warming_up")]
    steps = steps.filter(~pl.col("warming_up"))
    steps = steps.with_columns(unusual=pl.col("own") - pl.col("own").quantile(0.5, "lower").over("rank"))
    measures = list(_STAGE_MEASURES)
    partners = (
        steps.select("rank", "step", "partner")
        .explode("partner")
        .join(steps.select("step", *measures, partner="rank"), ["step", "partner"])
        .group_by("rank", "step")
        .agg(pl.col(measures).quantile(0.5, "higher").clip(lower_bound=0).name.suffix("_there"))
    )
    steps = steps.join(partners, ["rank", "step"])
    # Without other steps to say what is usual, a pause shows only as one long gap between two calls.
    steps = steps.with_columns(longest=pl.when(pl.len().over("rank") == 1).then("longest").otherwise(0))
    for measure, times in _STAGE_MEASURES.items():
        there = pl.col(f"{measure}_there")
        excess = pl.min_horizontal(pl.col(measure) - there, "caused")
        candidates.append(steps.with_columns(excess=excess, allowance=there * (times - 1)))
    return (
        pl.concat(candidates, how="diagonal_relaxed")
        .filter(pl.col("excess") > pl.col("allowance"), pl.col("excess") > _SMALLEST_NS)
        .sort(pl.col("excess") - pl.col("allowance"))
        .unique(["rank", "step"], keep="last")
        .with_columns(stream=MESSAGES)
        .select(pl.col(name).cast(kind) for name, kind in DELAYS.items())
    )
