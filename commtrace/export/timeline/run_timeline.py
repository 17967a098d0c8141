"""Lays a run out as a timeline: each rank's steps, activities, threads, calls in flight, and the arrows.

A first pass over a rank notes only when each window's part of each track begins. A track's slices are then
made window by window, as the writer asks for them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from commtrace.analysis.calls import CALL_START
from commtrace.analysis.join.outside_steps import NAMES, set_apart
from commtrace.analysis.totals.sums import rows_of_rank
from commtrace.export.timeline.activities import activity_tracks
from commtrace.export.timeline.bounds import delivery
from commtrace.export.timeline.chains import Chains
from commtrace.export.timeline.lanes import Arguments, Slices, in_lanes, table_in_lanes
from commtrace.export.timeline.model import Counter, Lanes, Rank, Timeline, Track
from commtrace.export.timeline.rank_slices import RankSlices, TrackKey
from commtrace.export.windows import Piece, TrackPart, in_time_order, merged, windows
from commtrace.tables.schema import Tables

_START = pl.col("start_ns")


def lay_out(tables: Tables, extra_tracks: Iterable[Track] = (), whole: Tables | None = None) -> Timeline:
    """`extra_tracks` keep their order. `tables` may be a part of `whole`."""
    whole = whole or tables
    extras = defaultdict(list)
    starts = [calls.select(CALL_START.min()).item() for _, calls in windows(tables.collectives)]
    starts += [tables.replays.select(CALL_START.min()).item()]
    starts += [table["start_ns"].min() for table in (tables.redistributions, tables.steps, tables.spans)]
    for track in extra_tracks:
        extras[track.rank].append(track)
        starts.append(track.slices["start_ns"].min())
    frames = (tables.collectives, tables.redistributions, tables.steps, tables.ranks)
    seen = {rank for frame in frames for _, rows in windows(frame) for rank in rows["rank"].unique()}
    ranks = sorted({*extras, *seen})

    def each_rank() -> Iterator[Rank]:
        chains, delivered = Chains(tables), delivery(whole.collectives)
        for rank in ranks:
            yield _rank(tables, rank, RankSlices(tables, rank, chains, delivered), extras[rank])

    start_ns = min((start for start in starts if start is not None), default=0)
    return Timeline(start_ns, max(ranks, default=0), each_rank())


def _rank(tables: Tables, rank: int, slices: RankSlices, extra_tracks: list[Track]) -> Rank:
    pieces, changes = _survey(slices)
    threads = [place for place in pieces if place.on_thread]
    threads.sort(key=lambda place: min(piece.start_ns for piece in pieces[place]))
    in_flight = sorted(
        (place for place in pieces if not place.on_thread), key=lambda place: (place.at_most, place.name)
    )
    arguments = Arguments(slices.sources)
    tracks = [
        _steps(tables, rank, slices),
        *(_extra(track) for track in extra_tracks if track.leads),
        *activity_tracks(slices.calls, rows_of_rank(tables.spans, rank)),
        *(
            Lanes(place.name, in_lanes(pieces[place], arguments, place.on_thread or place.replayed))
            for place in threads + in_flight
        ),
        *(_extra(track) for track in extra_tracks if not track.leads),
    ]
    return Rank(rank, tracks, [Counter("bytes in flight", _running_total(changes))])


def _survey(slices: RankSlices) -> tuple[dict[TrackKey, list[Piece[Slices]]], list[Piece[pl.DataFrame]]]:
    """The pieces of each track, and those of the bytes in flight."""
    shares: dict[TrackKey, list[TrackPart]] = defaultdict(list)
    changes: list[Piece[pl.DataFrame]] = []
    outlived = {}  # for a window of calls, the lowest and the highest row among the causes that they outlive
    for first, window in windows(slices.calls):
        calls = slices.placed(first)
        starts = calls.group_by(TrackKey._fields, maintain_order=True).agg(_START.min())
        for *key, start_ns in starts.iter_rows():
            size = window.select(TrackKey(*key).may_hold.sum()).item()
            shares[TrackKey(*key)].append(TrackPart(range(first, first + window.height), size, start_ns))
        if starts.height:
            changes.append(Piece(min(starts["start_ns"]), partial(_byte_changes, slices, first)))
        if len(rows := calls["cause_row"].filter(calls["outlives"]).to_numpy()):
            outlived[first] = rows.min(), rows.max()
    pieces: dict[TrackKey, list[Piece[Slices]]] = defaultdict(list)
    for place, own in shares.items():
        for share in merged(own):
            pieces[place].append(Piece(share.start_ns, partial(slices.call_slices, share.rows, place)))
    for first, replays in windows(slices.replays):
        start_ns = replays.select(CALL_START.min()).item()
        pieces[TrackKey(False, replayed=True)].append(Piece(start_ns, partial(slices.replay_slices, first)))
    for first, causes in windows(slices.causes):
        row = slices.replays.height + first
        outliving = [
            window for window, (low, high) in outlived.items() if low < row + causes.height and high >= row
        ]
        starts = causes.group_by("thread", maintain_order=True).agg(_START.min()).drop_nulls("start_ns")
        for thread, start_ns in starts.iter_rows():
            make = partial(slices.cause_slices, first, thread, outliving)
            pieces[TrackKey(True, thread)].append(Piece(start_ns, make))
    return pieces, changes


def _steps(tables: Tables, rank: int, slices: RankSlices) -> Lanes:
    own = tables.steps.filter(rank=rank)
    steps = set_apart(replace(tables, collectives=tables.collectives.clear(), steps=own)).steps
    unfinished = own.filter(pl.col("complete").ne_missing(True))["step"].drop_nulls()
    # Only the last is unfinished, unless a period cuts the first too.
    busy = any((rows["step"] == step).any() for step in unfinished for rows in (slices.calls, slices.causes))
    ending = pl.when("complete").then(pl.lit("")).otherwise(pl.lit(" (unfinished)"))
    batches = table_in_lanes(
        steps,
        steps.with_columns(step=pl.when(pl.col("step") >= 0).then("step")),
        nested=False,
        name=pl.col("step")
        .replace_strict(NAMES, default=pl.format("step {}{}", "step", ending))
        .fill_null("unnamed"),
        category=pl.lit("step"),
        start_ns=pl.when(pl.col("complete") | pl.lit(busy)).then(_START),
    )
    return Lanes("steps", batches)


def _extra(track: Track) -> Lanes:
    category = pl.col("category") if "category" in track.slices.columns else pl.lit(None)
    batches = table_in_lanes(
        track.slices,
        track.arguments,
        name=pl.col("name").cast(pl.String).fill_null("unnamed"),
        category=category.cast(pl.String).fill_null(track.name),
    )
    return Lanes(track.name, batches)


def _byte_changes(slices: RankSlices, first: int) -> pl.DataFrame:
    moving = slices.placed(first).filter(pl.col("bytes") > 0, pl.col("end_ns") > _START)
    ended = moving.filter(pl.col("status").ne_missing("pending"))
    return pl.concat(
        [moving.select(time_ns=_START, value="bytes"), ended.select(time_ns="end_ns", value=-pl.col("bytes"))]
    )


def _running_total(changes: list[Piece[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    total, waiting = 0, pl.DataFrame(schema={"time_ns": pl.Int64, "value": pl.Int64})
    for more, until_ns in in_time_order(changes):
        waiting = pl.concat([waiting, more])
        due = waiting.filter(pl.col("time_ns") < until_ns).group_by("time_ns").sum().sort("time_ns")
        waiting = waiting.filter(pl.col("time_ns") >= until_ns)
        if due.height:
            samples = due.with_columns(pl.col("value").cum_sum() + total)
            total = samples["value"][-1]
            yield samples
