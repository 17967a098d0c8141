"""Turns windows of one rank's calls and redistributions into slices: their track, name, span and arrows."""

from typing import NamedTuple

import polars as pl

from commtrace.analysis.calls import CALL_START, IS_BOUNDED
from commtrace.analysis.totals.sums import CALL_BYTES, rows_of_rank
from commtrace.export.timeline.bounds import ENDS_AT_A_BOUND
from commtrace.export.timeline.chains import Chains, call_end
from commtrace.export.timeline.lanes import ARROWS, Slices
from commtrace.export.windows import window_at
from commtrace.tables.schema import Tables

_CALL_COLUMNS = (
    *(
        "rank",
        "id",
        "op",
        "status",
        "thread",
        "mesh_dim",
        "group",
        "is_async",
        "redistribution_id",
        "_abandoned",
    ),
    *("issue_ns", "start_ns", "done_ns", "device_ns", "in_bytes", "out_bytes", "replay_id", "_bounded"),
    "done_exact",
)
_IS_REPLAYED = pl.col("replay_id").is_not_null()
_STATUS = pl.col("status").cast(pl.String)
_STATUS_SUFFIX = pl.when(_STATUS != "done").then(" (" + _STATUS + ")").otherwise(pl.lit(""))


class TrackKey(NamedTuple):
    """A track: a thread's, the replays', or one of calls in flight on a mesh dimension or else on a group."""

    on_thread: bool
    thread: int | None = None
    mesh_dim: str | None = None
    group: str | None = None
    replayed: bool = False
    at_most: bool = False  # its calls may have ended sooner than they are drawn

    @property
    def name(self) -> str:
        if self.on_thread:
            return "calls" if self.thread is None else f"thread {self.thread}"
        if self.replayed:
            return "graph replays"
        state = "in flight, upper bound" if self.at_most else "in flight"
        if self.mesh_dim is not None:
            return f"{state}: {self.mesh_dim}"
        return state if self.group is None else f"{state}: group {self.group}"

    @property
    def may_hold(self) -> pl.Expr:
        """A quick test that all its calls pass, and some others."""
        if self.on_thread:
            return pl.col("thread").eq_missing(self.thread)
        if self.replayed:
            return _IS_REPLAYED
        on_dim = pl.col("mesh_dim").eq_missing(self.mesh_dim)
        return on_dim & pl.col("group").eq_missing(self.group) if self.mesh_dim is None else on_dim


class RankSlices:
    """Windows are named by their `first` row. A slice's `row` counts through `sources`, so that a replay
    or a cause still encloses a call with the very same times."""

    def __init__(self, tables: Tables, rank: int, chains: Chains, delivered: pl.Expr) -> None:
        self.calls = rows_of_rank(tables.collectives, rank)
        self.causes = rows_of_rank(tables.redistributions, rank)
        self.replays = rows_of_rank(tables.replays, rank)
        self.sources = [self.replays, self.causes, self.calls]
        self._first_call = self.replays.height + self.causes.height
        self._chains = chains
        self._call_shift = pl.when(IS_BOUNDED).then(_position_in_replay(self.calls)).otherwise(0)
        self._cause_shift = _position_in_replay(self.causes)
        self._row_in_run = pl.col("row") - self._first_call + tables.collectives["rank"].search_sorted(rank)
        life = tables.ranks.filter(rank=rank)
        self._call_end = pl.max_horizontal(CALL_START, pl.min_horizontal(call_end(life), delivered))
        self._columns = sorted({*_CALL_COLUMNS, *delivered.meta.root_names()})
        last_seen = pl.lit(life["end_ns"].max(), pl.Int64)
        self._pending_end = pl.when(pl.col("status") == "pending").then(last_seen)
        self._cause_end = pl.coalesce("end_ns", self._pending_end)
        self._last_placed: tuple[int, pl.DataFrame] | None = None

    def placed(self, first: int) -> pl.DataFrame:
        """Each call's slice: on its thread if it ended before the thread moved on, or else in flight."""
        # Every track asks again, and a short rank has only the one window.
        if self._last_placed is None or self._last_placed[0] != first:
            self._last_placed = (
                first,
                self._place(self._numbered(window_at(self.calls, first), first).collect()),
            )
        return self._last_placed[1]

    def call_slices(self, rows: range, place: TrackKey) -> Slices:
        """Those of one track, among the rows of one window or of several."""
        among = self.calls[rows.start : rows.stop]
        if among.height == window_at(among, 0).height:
            calls = self.placed(rows.start)
        else:
            calls = self._place(self._numbered(among, rows.start).filter(place.may_hold).collect())
        calls = calls.filter(pl.col(key).eq_missing(own) for key, own in place._asdict().items())
        spans = calls.select(
            "row",
            "start_ns",
            "end_ns",
            name=pl.col("op").cast(pl.String).fill_null("collective") + _STATUS_SUFFIX,
            category=pl.lit("collective"),
        )
        calls = calls.hstack(self._chains.arrows(calls.select(self._row_in_run).to_series()))
        ends = [
            _ends(calls, self._cause_arrow, _entering(pl.col("start_ns") <= pl.col("cause_start"))),
            _ends(calls, _chain_arrow("enters"), _entering(pl.col("is_late"))),
            _ends(calls, _chain_arrow("leaves"), pl.lit("leaves")),
        ]
        return Slices(spans, pl.concat(ends))

    def replay_slices(self, first: int) -> Slices:
        return Slices(
            window_at(self.replays, first).select(
                row=pl.int_range(pl.len()) + first,
                start_ns=CALL_START,
                end_ns=pl.coalesce("done_ns", self._pending_end),
                name=pl.format("replay of graph {}", "graph")
                + pl.when(ENDS_AT_A_BOUND).then(pl.lit(" (upper bound)")).otherwise(_STATUS_SUFFIX),
                category=pl.lit("replay"),
            )
        )

    def cause_slices(self, first: int, thread: int | None, outliving: list[int]) -> Slices:
        """`outliving` are the windows that may have calls which outlive these redistributions."""
        src, dst = pl.col("src").fill_null("?"), pl.col("dst").fill_null("?")
        spans = (
            window_at(self.causes, first)
            .lazy()
            .with_columns(row=pl.int_range(pl.len()) + self.replays.height + first)
            .filter(pl.col("thread").eq_missing(thread))
            .select(
                "row",
                start_ns=pl.col("start_ns") + self._cause_shift,
                end_ns=self._cause_end + self._cause_shift,
                name=pl.format("{} -> {}", src, dst) + _STATUS_SUFFIX,
                category=pl.lit("redistribution"),
            )
            .collect()
        )
        is_own = pl.col("cause_row").is_in(spans["row"].implode())
        ends = [
            _ends(self.placed(window).filter(is_own), self._cause_arrow, pl.lit("leaves"), "cause_row")
            for window in outliving
        ]
        return Slices(spans, pl.concat([ARROWS.to_frame(), *ends]))

    @property
    def _cause_arrow(self) -> pl.Expr:
        return pl.when("outlives").then(2 * self._row_in_run + 2)

    def _numbered(self, calls: pl.DataFrame, first: int) -> pl.LazyFrame:
        return calls.lazy().select(self._columns).with_row_index("row", self._first_call + first)

    def _place(self, calls: pl.DataFrame) -> pl.DataFrame:
        is_inside = (
            (pl.col("start_ns") >= pl.col("cause_start"))
            & (pl.col("end_ns") <= pl.col("cause_end"))
            & pl.col("thread").eq_missing(pl.col("cause_thread"))
        ).fill_null(False)
        has_cause = pl.col("cause_start").is_not_null()
        is_blocking = ~pl.col("is_async") & pl.col("device_ns").is_null()
        on_thread = pl.col("on_thread")
        in_flight = ~on_thread & ~_IS_REPLAYED
        return (
            calls.hstack(self._causes_of(calls["redistribution_id"]))
            .lazy()
            .with_columns(pl.col("row").cast(pl.Int64), start_ns=CALL_START, end_ns=self._call_end)
            .with_columns(
                on_thread=pl.when(has_cause).then(is_inside).otherwise(is_blocking).fill_null(False)
                & ~_IS_REPLAYED
            )
            .select(
                *("row", "op", "status", "cause_row", "cause_start", "on_thread"),
                start_ns=pl.col("start_ns") + self._call_shift,
                end_ns=pl.col("end_ns") + self._call_shift,
                thread=pl.when(on_thread).then("thread"),
                mesh_dim=pl.when(in_flight).then("mesh_dim"),
                group=pl.when(in_flight & pl.col("mesh_dim").is_null()).then("group"),
                replayed=_IS_REPLAYED,
                at_most=in_flight & ENDS_AT_A_BOUND,
                outlives=has_cause & ~is_inside & (pl.col("end_ns") > pl.col("cause_start") + 1),
                bytes=CALL_BYTES,
            )
            .drop_nulls("start_ns")
            .collect()
        )

    def _causes_of(self, ids: pl.Series) -> pl.DataFrame:
        """A row for each id, of nulls where the redistribution was dropped or is not selected."""
        known = self.causes["id"]
        rows = known.search_sorted(ids).cast(pl.Int64)
        rows = pl.select(pl.when(rows < len(known)).then(rows)).to_series()
        rows = pl.select(pl.when(known.gather(rows) == ids).then(rows)).to_series()
        return self.causes.select(pl.col("thread", "start_ns", "end_ns", "status").gather(rows)).select(
            cause_row=rows + self.replays.height,
            cause_thread="thread",
            cause_start="start_ns",
            cause_end=self._cause_end,
        )


def _position_in_replay(table: pl.DataFrame) -> pl.Expr:
    """0 outside any. A replay's instants are drawn a nanosecond apart, or viewers would stack them all."""
    if not table["replay_id"].count():
        return pl.lit(0)
    firsts = table.lazy().drop_nulls("replay_id").group_by("replay_id").agg(pl.min("id")).sort("id").collect()
    replay = pl.lit(firsts["replay_id"]).search_sorted(pl.col("replay_id").fill_null(0))
    return pl.when(_IS_REPLAYED).then(pl.col("id") - pl.lit(firsts["id"]).gather(replay)).otherwise(0)


# Arrows from causes have the even ids, and 0 is no id.
def _chain_arrow(number: str) -> pl.Expr:
    return 2 * pl.col(number) + 1


def _entering(is_late: pl.Expr) -> pl.Expr:
    return pl.when(is_late).then(pl.lit("enters_late")).otherwise(pl.lit("enters"))


def _ends(calls: pl.DataFrame, arrow: pl.Expr, role: pl.Expr, row: str = "row") -> pl.DataFrame:
    return calls.select(row=row, id=arrow, role=role.cast(ARROWS["role"])).drop_nulls("id")
