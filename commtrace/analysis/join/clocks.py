"""Put all ranks on the clock of the first, by what the matched calls say about their order."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    IS_DONE,
    NEVER,
    Floats,
    Ints,
    batches,
    by_rank,
    clock_numbers,
    dependencies,
    integers,
    match_count,
)
from commtrace.analysis.join.clock_fit import ClockSamples, Offset, fit_offset
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_TIMES = {
    "collectives": ("issue_ns", "start_ns", "done_ns", "wait_ns"),
    "redistributions": ("start_ns", "end_ns"),
    "replays": ("issue_ns", "start_ns", "done_ns"),
    "stream_waits": ("issue_ns", "reached_ns"),
    "steps": ("start_ns", "end_ns"),
    "step_summaries": ("start_ns", "end_ns"),
    "ranks": ("start_ns", "end_ns"),
    "stall_frames": ("time_ns",),
    "stall_samples": ("time_ns",),
    "spans": ("start_ns", "end_ns"),
    "group_creations": ("start_ns", "end_ns"),
    "missing_gradients": ("time_ns",),
}
_COLUMNS = {"clock_offset_ns": pl.Int64, "clock_drift_ppm": pl.Float64, "clock_uncertainty_ns": pl.Int64}
_NO_OFFSET = Offset(np.zeros(1), np.zeros(1), 0.0, 0.0)


def on_one_clock(tables: Tables) -> Tables:
    """Move every time, and add each rank's offset, drift and uncertainty to `ranks`. Needs `_match`."""
    clocks = clock_numbers(tables.ranks)
    # Floats keep nanoseconds only when they count from somewhere near.
    origin = tables.collectives.select(pl.col("start_ns").min().fill_null(0)).item()
    offsets = _fit_clocks(tables, clocks, origin)
    known = {rank: offsets[clock] for rank, clock in clocks.items() if clock in offsets}
    moved = {rank: offset for rank, offset in known.items() if offset is not _NO_OFFSET}
    changes = {name: _move(getattr(tables, name), times, moved, origin) for name, times in _TIMES.items()}
    described = [_describe(known.get(rank)) for rank in tables.ranks["rank"]]
    changes["ranks"] = changes["ranks"].with_columns(pl.DataFrame(described, _COLUMNS, orient="row"))
    notes = tables.notes
    if adrift := sorted(clocks.keys() - known.keys()):
        notes += (
            f"No finished call ties the clock of {name_ranks(adrift)} to that of rank {min(known)}. "
            "Those times are left on their host's wall clock, and waits between the two are unknown.",
        )
    return replace(tables, notes=notes, **changes)  # type: ignore[arg-type]


class ClockErrors:
    """How far the difference between two ranks' times can be from the truth."""

    def __init__(self, ranks: pl.DataFrame) -> None:
        clocks = clock_numbers(ranks)
        errors = dict(ranks.select("rank", pl.col("clock_uncertainty_ns").fill_null(NEVER)).iter_rows())
        self._ranks = np.array([*sorted(clocks), NEVER])
        self._clocks = np.array([*(clocks[rank] for rank in sorted(clocks)), NEVER])
        self._errors = np.array([*(errors[rank] for rank in sorted(clocks)), 0])

    def between(self, ranks: Ints, others: Ints) -> Ints:
        """At least NEVER if one of two different clocks is not aligned."""
        one, other = np.searchsorted(self._ranks, ranks), np.searchsorted(self._ranks, others)
        return np.where(self._clocks[one] == self._clocks[other], 0, self._errors[one] + self._errors[other])


def _describe(offset: Offset | None) -> tuple[int | None, float | None, int | None]:
    if offset is None:
        return None, None, None
    drift = None if offset.drift is None else offset.drift * 1e6
    return round(offset.values[0]), drift, int(np.ceil(offset.uncertainty))


def _fit_clocks(tables: Tables, clocks: dict[int, int], origin: int) -> dict[int, Offset]:
    members = defaultdict(list)
    for rank in sorted(clocks):
        members[clocks[rank]].append(rank)
    if len(members) < 2:
        return dict.fromkeys(members, _NO_OFFSET)
    if not (tables.collectives["start_ns"].count() and tables.collectives["done_ns"].count()):
        return {next(iter(members)): _NO_OFFSET}
    supplies, depends = dependencies(tables.groups)
    start, done = pl.col("start_ns") - origin, pl.col("done_ns") - origin
    columns = {
        "supplied": pl.when(supplies).then(start),
        "satisfied": pl.when(depends & IS_DONE).then(done),
        "ended": pl.when(supplies & depends & IS_DONE & pl.col("done_exact")).then(done),
    }
    calls = by_rank(tables.collectives)

    def observe(clock: int) -> pl.DataFrame:
        own = pl.concat([tables.collectives.clear(), *(calls[r] for r in members[clock] if r in calls)])
        return (
            own.lazy()
            .select("_match", **columns)
            .group_by("_match")
            .agg(pl.col("supplied").max(), pl.col("satisfied", "ended").min())
            .filter(pl.col("_match").is_not_null(), pl.coalesce("supplied", "satisfied").is_not_null())
            .collect()
        )

    anchors = _Anchors(tables.collectives)
    reference = next((clock for clock in members if observe(clock).height), next(iter(members)))
    anchors.add(observe(reference), _NO_OFFSET)
    offsets, fitted = {reference: _NO_OFFSET}, 0
    # A host that shares no call with the first is reached through others, perhaps only on a later pass.
    while len(offsets) > fitted:
        fitted = len(offsets)
        for clock in [clock for clock in members if clock not in offsets]:
            seen = observe(clock)
            if offset := fit_offset(anchors.compare(seen)):
                offsets[clock] = offset
                anchors.add(seen, offset)
    return offsets


class _Anchors:
    """What the hosts that are aligned so far know about each call, on the common clock."""

    def __init__(self, calls: pl.DataFrame) -> None:
        matches = match_count(calls)
        self._supplied, self._satisfied, self._ended, self._uncertainty = np.full((4, matches), np.nan)
        # The member that came last waited for nobody, so the shortest duration is the transfer, on any clock.
        self._transfer = np.full(matches, np.inf)
        for batch in batches(calls):
            timed = batch.select("_match", (pl.col("done_ns") - pl.col("start_ns")).cast(pl.Float64))
            np.minimum.at(self._transfer, *(column.to_numpy() for column in timed.drop_nulls()))

    def add(self, seen: pl.DataFrame, offset: Offset) -> None:
        ids, times = seen["_match"].to_numpy(), _times(seen)
        supplied, satisfied, ended = times - offset.at(times)
        self._supplied[ids] = np.fmax(self._supplied[ids], supplied - offset.uncertainty)
        self._satisfied[ids] = np.fmin(self._satisfied[ids], satisfied + offset.uncertainty)
        new = np.isnan(self._ended[ids])
        self._ended[ids[new]], self._uncertainty[ids[new]] = ended[new], offset.uncertainty

    def compare(self, seen: pl.DataFrame) -> ClockSamples:
        ids, times = seen["_match"].to_numpy(), _times(seen)
        when = np.fmax(times[0], times[1])
        shared = np.flatnonzero(~np.isnan(self._uncertainty[ids]))
        shared = shared[np.argsort(when[shared])]
        ids, (supplied, satisfied, ended) = ids[shared], times[:, shared]
        return ClockSamples(
            time=when[shared],
            low=np.fmax(supplied - self._satisfied[ids], -np.inf),
            high=np.fmin(satisfied - self._supplied[ids], np.inf),
            apart=ended - self._ended[ids],
            transfer=self._transfer[ids],
            inherited=self._uncertainty[ids],
        )


def _times(seen: pl.DataFrame) -> Floats:
    return seen.select(pl.col("supplied", "satisfied", "ended").cast(pl.Float64)).to_numpy().T


def _move(
    table: pl.DataFrame, names: tuple[str, ...], offsets: dict[int, Offset], origin: int
) -> pl.DataFrame:
    if not offsets or table.is_empty():
        return table
    if not table["rank"].is_sorted():
        table = table.sort("rank", maintain_order=True)
    slices = by_rank(table.select("rank", *names))

    def moved(rank: int, times: pl.Series) -> pl.Series:
        if rank not in offsets:
            return times
        elapsed = (integers(times, origin) - origin).astype(float)
        return times - pl.Series(np.rint(offsets[rank].at(elapsed)).astype(np.int64))

    return table.with_columns(
        pl.concat([moved(rank, rows[name]) for rank, rows in slices.items()], rechunk=True) for name in names
    )
