"""Lays a run out as a timeline: each rank's steps, threads, calls in flight, and the arrows between them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl

from commtrace.analysis.totals import CALL_BYTES, CALL_START, rows_of_rank
from commtrace.export.timeline import ARROWS, Counter, Rank, Timeline, Track
from commtrace.tables.schema import Tables

_SLICE = ("name", "category", "start_ns", "end_ns")
_STATUS = pl.col("status").cast(pl.String)
_STATUS_SUFFIX = pl.when(_STATUS != "done").then(" (" + _STATUS + ")").otherwise(pl.lit(""))


def lay_out(tables: Tables, extra_tracks: Iterable[Track] = ()) -> Timeline:
    """`extra_tracks` go below their rank's own, in the order given."""
    extras = defaultdict(list)
    starts = [tables.collectives.select(CALL_START.min()).item()]
    starts += [tables.redistributions["start_ns"].min(), tables.steps["start_ns"].min()]
    for track in extra_tracks:
        extras[track.rank].append(track)
        starts.append(track.slices["start_ns"].min())
    frames = (tables.collectives, tables.redistributions, tables.steps, tables.ranks)
    ranks = sorted({*extras, *(rank for frame in frames for rank in frame["rank"].unique())})

    def each_rank() -> Iterator[Rank]:
        spans = _call_spans(tables)
        for rank in ranks:
            yield _rank(tables, rank, rows_of_rank(spans, rank), extras[rank])

    start_ns = min((start for start in starts if start is not None), default=0)
    return Timeline(start_ns, max(ranks, default=0), each_rank())


def _call_spans(tables: Tables) -> pl.DataFrame:
    """For each collective, where its slice lies, and its place in the chain of arrows through its match."""
    calls = tables.collectives
    # A pending call is drawn up to its rank's last sign of life, unless nobody will ever learn its end.
    is_open = (pl.col("status") == "pending") & ~pl.col("_abandoned").fill_null(False)
    alive = tables.ranks.select("rank", "end_ns").unique("rank")
    until = pl.col("rank").replace_strict(alive["rank"], alive["end_ns"], default=None, return_dtype=pl.Int64)
    end = pl.coalesce("done_ns", pl.when(is_open).then(until))
    spans = calls.select(
        "rank",
        start_ns=CALL_START,
        end_ns=pl.when(CALL_START.is_not_null()).then(pl.max_horizontal(CALL_START, end)),
        match_id=pl.col("match_id") if "match_id" in calls.columns else pl.lit(None, pl.Int64),
        is_recv=(pl.col("op") == "recv").fill_null(False),
    ).with_row_index("row")

    # Members are chained in order of arrival, so that arrows end at the late rank. A recv follows its send.
    before = pl.col("start_ns").shift()
    is_late = pl.col("is_recv") & (pl.col("start_ns") <= before)
    # Clock error can end a recv before its send began. No viewer can draw that arrow.
    is_linked = (pl.col("match_id") == pl.col("match_id").shift()) & (
        ~is_late | (pl.col("end_ns") > before + 1)
    )
    chain = (
        spans.drop("rank")
        .drop_nulls(["match_id", "start_ns"])
        .sort("match_id", "is_recv", "start_ns", "row")
        .select("row", is_late=is_late, enters=pl.when(is_linked).then("row"))
        .with_columns(leaves=pl.col("enters").shift(-1))
    )
    return spans.drop("match_id", "is_recv").join(chain, on="row", how="left", maintain_order="left")


def _rank(tables: Tables, rank: int, spans: pl.DataFrame, extra_tracks: list[Track]) -> Rank:
    calls = rows_of_rank(tables.collectives, rank)
    redistributions = rows_of_rank(tables.redistributions, rank)
    busy_steps = pl.concat([calls["step"], redistributions["step"]]).unique().implode()
    steps = tables.steps.filter(pl.col("complete") | pl.col("step").is_in(busy_steps), rank=rank)
    last_seen = tables.ranks.filter(rank=rank)["end_ns"].max()

    causes = redistributions.select(
        "id",
        "thread",
        "start_ns",
        name=pl.format("{} -> {}", pl.col("src").fill_null("?"), pl.col("dst").fill_null("?"))
        + _STATUS_SUFFIX,
        category=pl.lit("redistribution"),
        end_ns=pl.coalesce("end_ns", pl.when(pl.col("status") == "pending").then(pl.lit(last_seen))),
    ).with_row_index("position")
    placed = _place_calls(calls, spans, causes)

    ending = pl.when("complete").then(pl.lit("")).otherwise(pl.lit(" (unfinished)"))
    step_slices = steps.select(
        "start_ns", "end_ns", name=pl.format("step {}{}", "step", ending), category=pl.lit("step")
    )
    tracks = [Track(rank, "steps", step_slices, steps, nested=False)]
    on_thread = placed.filter("on_thread")
    first_seen = pl.concat([causes.select("thread", "start_ns"), on_thread.select("thread", "start_ns")])
    for thread in first_seen.sort("start_ns")["thread"].unique(maintain_order=True):
        is_here = pl.col("thread").eq_missing(thread)
        own_causes, own_calls = causes.filter(is_here), on_thread.filter(is_here)
        arrows = [_arrows_from_causes(own_causes, placed), _arrows_at_calls(own_calls, own_causes.height)]
        # Causes come first, so that one still encloses a call with the very same times.
        slices = pl.concat(
            [
                own_causes.select(*_SLICE, row="position"),
                own_calls.select(*_SLICE, row=pl.col("position") + redistributions.height),
            ]
        )
        name = "calls" if thread is None else f"thread {thread}"
        tracks.append(Track(rank, name, slices, [redistributions, calls], pl.concat(arrows)))
    in_flight = placed.filter(~pl.col("on_thread")).partition_by("track")
    for own_calls in sorted(in_flight, key=lambda part: part["track"][0]):
        slices = own_calls.select(*_SLICE, row="position")
        tracks.append(
            Track(rank, own_calls["track"][0], slices, [calls], _arrows_at_calls(own_calls), nested=False)
        )
    return Rank(rank, tracks + extra_tracks, [_bytes_in_flight(placed)])


def _place_calls(calls: pl.DataFrame, spans: pl.DataFrame, causes: pl.DataFrame) -> pl.DataFrame:
    """Each call's slice: on its thread if it ended before the thread moved on, and otherwise in flight."""
    slices = calls.select(
        "thread",
        "redistribution_id",
        name=pl.col("op").cast(pl.String).fill_null("collective") + _STATUS_SUFFIX,
        category=pl.lit("collective"),
        track=pl.coalesce(
            pl.format("in flight: {}", "mesh_dim"),
            pl.format("in flight: group {}", "group"),
            pl.lit("in flight"),
        ).cast(pl.Categorical),
        is_blocking=~pl.col("is_async") & pl.col("device_ns").is_null(),
        is_pending=pl.col("status") == "pending",
        bytes=CALL_BYTES,
    )
    causes = causes.drop_nulls("start_ns").select(
        redistribution_id="id", cause_thread="thread", cause_start="start_ns", cause_end="end_ns"
    )
    is_inside = (
        (pl.col("start_ns") >= pl.col("cause_start"))
        & (pl.col("end_ns") <= pl.col("cause_end"))
        & pl.col("thread").eq_missing(pl.col("cause_thread"))
    ).fill_null(False)
    has_cause = pl.col("cause_start").is_not_null()
    return (
        slices.hstack(spans.drop("rank"))
        .with_row_index("position")
        .drop_nulls("start_ns")
        .join(causes.unique("redistribution_id"), on="redistribution_id", how="left", maintain_order="left")
        .with_columns(
            on_thread=pl.when(has_cause).then(is_inside).otherwise("is_blocking").fill_null(False),
            outlives=has_cause & ~is_inside & (pl.col("end_ns") > pl.col("cause_start") + 1),
        )
    )


# An arrow's id comes from the row of the call that it enters. A call has two at most, and 0 is no id.
def _chain_id(row: str) -> pl.Expr:
    return 2 * pl.col(row).cast(pl.Int64) + 1


_CAUSE_ID = pl.when("outlives").then(_chain_id("row") + 1)


def _ends(slices: pl.DataFrame, arrow: pl.Expr, role: pl.Expr) -> pl.DataFrame:
    return slices.select("slice", id=arrow, role=role.cast(ARROWS["role"])).drop_nulls("id")


def _arrows_from_causes(causes: pl.DataFrame, placed: pl.DataFrame) -> pl.DataFrame:
    sources = causes.select(redistribution_id="id").with_row_index("slice").unique("redistribution_id")
    return _ends(sources.join(placed, on="redistribution_id"), _CAUSE_ID, pl.lit("leaves"))


def _arrows_at_calls(placed: pl.DataFrame, first_slice: int = 0) -> pl.DataFrame:
    def entering(is_late: pl.Expr) -> pl.Expr:
        return pl.when(is_late).then(pl.lit("enters_late")).otherwise(pl.lit("enters"))

    placed = placed.with_row_index("slice", first_slice)
    return pl.concat(
        [
            _ends(placed, _CAUSE_ID, entering(pl.col("start_ns") <= pl.col("cause_start"))),
            _ends(placed, _chain_id("enters"), entering(pl.col("is_late"))),
            _ends(placed, _chain_id("leaves"), pl.lit("leaves")),
        ]
    )


def _bytes_in_flight(placed: pl.DataFrame) -> Counter:
    moving = placed.filter(pl.col("bytes") > 0, pl.col("end_ns") > pl.col("start_ns"))
    ended = moving.filter(~pl.col("is_pending").fill_null(False))
    changes = [
        moving.select(time_ns="start_ns", value="bytes"),
        ended.select(time_ns="end_ns", value=-pl.col("bytes")),
    ]
    samples = pl.concat(changes).group_by("time_ns").sum().sort("time_ns")
    return Counter("bytes in flight", samples.with_columns(pl.col("value").cum_sum()))
