"""Rank those who made the others wait, by more than noise explains."""

from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    IS_POINT_TO_POINT,
    Floats,
    batches,
    by_rank,
    dependencies,
    integers,
    match_count,
)
from commtrace.analysis.graph.activity import Activity, activities
from commtrace.analysis.select import Period
from commtrace.analysis.slowdowns.delays import MESSAGES, find_delays
from commtrace.tables.schema import Tables

# One delay counts from the first figure, which a garbage collection stays under. Noise raises that.
_NOTABLE_NS, _ALWAYS_NOTABLE_NS = 120e6, 200e6
_TIMES_THE_NOISE = 4
# A rank's n smaller delays in one group add up if no single one dominates, and if their sum stands out from
# its peers', from noise, which grows with the root of n, and from the length of the run:
#
#     sum > _TIMES_THE_LARGEST * largest
#     sum - _TIMES_A_PEER * a typical peer's sum >= max(_NOTABLE_NS + noise * sqrt(n), _SHARE_OF_RUN * run)
_TIMES_THE_LARGEST, _TIMES_A_PEER, _SHARE_OF_RUN = 2, 3, 0.02
_NOISE_SAMPLES = 2000

_PLACE = ("op", "group", "module", "phase", "source")


def find_stragglers(
    tables: Tables, steps: Collection[int] | None = None, period: Period | None = None
) -> list[dict[str, Any]]:
    """From whole, joined tables, worst first, as JSON values. `steps` and `period` keep the delays in them.

    The keys are `rank`, `host`, `lost_ns` and `steps`; the `op`, `group`, `module`, `phase` and `source` of
    the call before which it lost the most; and `previous_source`, of the call before that one.
    """
    delays = find_delays(tables)
    if delays.is_empty():
        return []
    noise = _TIMES_THE_NOISE * _scheduling_noise(tables)
    habitual = _habitual(delays, tables, noise).with_columns(habitual=True)
    warm_up = pl.when(pl.col("step") == 0).then("allowance").otherwise(0)
    notable = pl.col("excess") - warm_up >= min(_NOTABLE_NS + noise, _ALWAYS_NOTABLE_NS)
    delays = delays.join(habitual, ["rank", "stream"], "left").filter(pl.col("habitual") | notable)
    if steps is not None:
        delays = delays.filter(pl.col("step").is_in(list(steps)))
    calls, hosts = by_rank(tables.collectives), dict(tables.ranks.select("rank", "host").iter_rows())
    found = []
    for (rank,), own in delays.group_by("rank"):
        (activity,) = activities(calls[rank], **{name: pl.col(name) for name in _PLACE})
        if period is not None:
            # A delay belongs to the call that it made late.
            own = own.filter(period.holds(pl.lit(pl.Series(activity.start[own["last"].to_numpy()]))))
            if own.is_empty():
                continue
        found.append({"rank": rank, "host": hosts.get(rank), **_describe(activity, _place(own, activity))})
    return sorted(found, key=lambda straggler: (-straggler["lost_ns"], straggler["rank"]))


def _scheduling_noise(tables: Tables) -> float:
    """How far apart members end a call that ends for all at once. A late start does not change that."""
    supplies, depends = dependencies(tables.groups)
    stride = match_count(tables.collectives) // _NOISE_SAMPLES + 1
    sample = tables.collectives.lazy().filter(pl.col("match_id") % stride == 0)
    ends = sample.select(
        "match_id",
        "done_ns",
        usable=supplies & depends & pl.col("done_exact") & pl.col("transfer_ns").is_not_null(),
    )
    spreads = (
        ends.filter("usable")
        .group_by("match_id")
        .agg(spread=(pl.col("done_ns") - pl.min("done_ns")).quantile(0.5, "higher"), seen=pl.len())
    )
    return float(
        spreads.filter(pl.col("seen") > 1).select(pl.col("spread").quantile(0.75)).collect().item() or 0
    )


def _habitual(delays: pl.DataFrame, tables: Tables, noise: float) -> pl.DataFrame:
    """The ranks and streams whose delays add up to far more than their peers'. Noise hits all alike."""
    stream = pl.when(IS_POINT_TO_POINT).then(MESSAGES).otherwise(pl.col("group").to_physical().cast(pl.Int32))
    spans = pl.concat(
        batch.lazy()
        .group_by("rank", stream=stream.cast(pl.Int32))
        .agg(span=pl.col("start_ns").max() - pl.col("start_ns").min())
        .collect()
        for batch in batches(tables.collectives)
    )
    excess = pl.col("excess").cast(pl.Float64)
    totals = delays.group_by("rank", "stream").agg(total=excess.sum(), largest=excess.max(), repeats=pl.len())
    total = pl.col("total").fill_null(0)
    beyond_peers = total - _TIMES_A_PEER * total.quantile(0.49, "lower").over("stream")
    return (
        spans.join(totals, ["rank", "stream"], "left")
        .filter(
            total > _TIMES_THE_LARGEST * pl.col("largest"),
            beyond_peers >= _NOTABLE_NS + noise * pl.col("repeats").sqrt(),
            beyond_peers >= pl.col("span") * _SHARE_OF_RUN,
        )
        .select("rank", "stream")
    )


def _place(delays: pl.DataFrame, activity: Activity) -> Floats:
    """The time lost before each call. Every group of a rank sees the same delay, but it counts once."""
    gaps, lost = activity.own_gaps(), np.zeros(len(activity.start))
    positions = np.arange(len(gaps))
    # The stream that meets most often locates a delay best.
    reach = (pl.col("last") - pl.col("first")).mean().over("stream")
    for stream in delays.sort(reach, "stream", "last").partition_by("stream"):
        first, last = stream["first"].to_numpy(), stream["last"].to_numpy()
        so_far = np.append(np.cumsum(lost), 0)  # the last entry is for a `first` of -1
        new = np.maximum(stream["excess"].to_numpy() - (so_far[last] - so_far[first]), 0)
        owner = np.searchsorted(last, positions).clip(max=len(last) - 1)
        inside = np.flatnonzero((first[owner] < positions) & (positions <= last[owner]))
        inside = inside[np.lexsort((gaps[inside], owner[inside]))]
        longest = inside[np.diff(owner[inside], append=-1) != 0]
        lost[longest] += new[owner[longest]]
    return lost


def _describe(activity: Activity, lost: Floats) -> dict[str, Any]:
    calls = activity.calls.select(*_PLACE, previous_source=pl.col("source").shift())
    places = calls.with_columns(lost=lost).group_by(calls.columns, maintain_order=True).sum()
    steps, index = np.unique(integers(activity.calls["step"], -1), return_inverse=True)
    by_step = np.bincount(index, lost)
    # A rank that is slow by habit also has its share of noise in the other steps.
    notable = (by_step >= min(_NOTABLE_NS, by_step[by_step > 0].mean() / 3)) & (steps >= 0)
    worst = places.drop("lost").row(int(places["lost"].to_numpy().argmax()), named=True)
    return {"lost_ns": round(lost.sum()), "steps": steps[notable].tolist(), **worst}
