"""Rank those who made the others wait, by more than noise explains."""

from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.activity import Activity, activities
from commtrace.analysis.calls import IS_POINT_TO_POINT, Floats, batches, by_rank, integers
from commtrace.analysis.delays import MESSAGES, find_delays
from commtrace.tables.schema import Tables

# A busy scheduler or a garbage collection stays under this.
_NOTABLE_NS = 120e6
# Smaller delays add up if there are this many, the rank has this many times a typical peer's, and the
# difference is this share of the run.
_FEWEST_REPEATS, _TIMES_A_PEER, _SHARE_OF_RUN = 3, 3, 0.02

_PLACE = ("op", "group", "module", "phase", "source")


def find_stragglers(tables: Tables, steps: Collection[int] | None = None) -> list[dict[str, Any]]:
    """From whole, joined tables, worst first, as JSON values. `steps` keeps only the delays in those.

    The keys are `rank`, `host`, `lost_ns` and `steps`; the `op`, `group`, `module`, `phase` and `source` of
    the call before which it lost the most; and `previous_source`, of the call before that one.
    """
    delays = find_delays(tables)
    if delays.is_empty():
        return []
    habitual = _habitual(delays, tables).with_columns(habitual=True)
    delays = delays.join(habitual, ["rank", "stream"], "left").filter(
        pl.col("habitual").fill_null(False) | (pl.col("excess") - pl.col("allowance") >= _NOTABLE_NS)
    )
    if steps is not None:
        delays = delays.filter(pl.col("step").is_in(list(steps)))
    calls, hosts = by_rank(tables.collectives), dict(tables.ranks.select("rank", "host").iter_rows())
    found = []
    for (rank,), own in delays.group_by("rank"):
        (activity,) = activities(calls[rank], **{name: pl.col(name) for name in _PLACE})
        found.append({"rank": rank, "host": hosts.get(rank), **_describe(activity, _place(own, activity))})
    return sorted(found, key=lambda straggler: (-straggler["lost_ns"], straggler["rank"]))


def _habitual(delays: pl.DataFrame, tables: Tables) -> pl.DataFrame:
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
    totals = delays.group_by("rank", "stream").agg(total=excess.sum(), repeats=excess.sum() / excess.max())
    total = pl.col("total").fill_null(0)
    beyond_peers = total - _TIMES_A_PEER * total.quantile(0.49, "lower").over("stream")
    return (
        spans.join(totals, ["rank", "stream"], "left")
        .filter(
            pl.col("repeats") > _FEWEST_REPEATS - 1,
            beyond_peers >= (pl.col("span") * _SHARE_OF_RUN).clip(lower_bound=_NOTABLE_NS),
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
        so_far = np.cumsum(lost)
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
