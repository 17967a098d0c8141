"""The arrows through each match: from one member to the next to arrive, and from a send to its recv."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from commtrace.analysis.calls import CALL_START, IS_BOUNDED, NEVER, is_op, match_count
from commtrace.tables.schema import Tables

_SORTED_ROWS = 32_768
# Each sort begins with a scan of all the calls, so past this many the sorts grow instead.
_MOST_SORTS = 256
_SAMPLES_A_SORT = 64

# A call's link is its place in its chain, times `_PLACE`, plus these flags.
_LEAVES, _ENTERS, _IS_LATE, _PLACE = 1, 2, 4, 8


def call_end(ranks: pl.DataFrame) -> pl.Expr:
    """A pending call is drawn up to its rank's last sign of life, unless nobody will ever learn its end.

    A bounded call is an instant at the start of its replay, whose own slice shows the span.
    """
    is_open = (pl.col("status") == "pending") & ~pl.col("_abandoned").fill_null(False)
    alive = ranks.select("rank", "end_ns").unique("rank")
    until = pl.col("rank").replace_strict(alive["rank"], alive["end_ns"], default=None, return_dtype=pl.Int64)
    end = pl.coalesce("done_ns", pl.when(is_open).then(until))
    return pl.max_horizontal(CALL_START, pl.when(~IS_BOUNDED).then(end))


class Chains:
    """Every call's place among the members of its match.

    Ranks are written one after another, so this is kept for the whole run. It takes a byte a call, or two
    once a match has more than 32 members.
    """

    def __init__(self, tables: Tables) -> None:
        calls = tables.collectives
        if "_match" not in calls.columns:
            calls = calls.clear().with_columns(_match=pl.lit(None, pl.Int64))
        self._match_ids, self._matches = calls["_match"], match_count(calls)
        self._links = np.zeros(calls.height, np.uint8)
        end = call_end(tables.ranks)
        needed = calls.select(sorted({"_match", "op", *end.meta.root_names()}))
        for rows in _whole_matches(self._match_ids):
            linked = _linked(needed[rows].with_columns(row=rows, end_ns=end))
            links = linked["link"].to_numpy()
            wide_enough = np.promote_types(self._links.dtype, np.min_scalar_type(links.max(initial=0)))
            self._links = self._links.astype(wide_enough, copy=False)
            self._links[linked["row"].to_numpy()] = links

    def arrows(self, rows: pl.Series) -> pl.DataFrame:
        """For rows of `collectives`: the number of the arrow that `enters`, whether that `is_late`, and the
        number of the one that `leaves`."""
        if not self._matches:
            calls = pl.DataFrame({"link": np.zeros(len(rows), np.int64)}).with_columns(_match=0)
        else:
            links = self._links[rows.to_numpy()].astype(np.int64)
            calls = pl.DataFrame({"link": links, "_match": self._match_ids.gather(rows)})
        link = pl.col("link")
        number = link // _PLACE * self._matches + pl.col("_match")
        return calls.select(
            enters=pl.when(link & _ENTERS != 0).then(number),
            leaves=pl.when(link & _LEAVES != 0).then(number + self._matches),
            is_late=link & _IS_LATE != 0,
        )


def _whole_matches(match_ids: pl.Series) -> Iterator[pl.Series]:
    """The rows that have a match, in sets of about equal size that split none."""
    sorts = min(math.ceil(len(match_ids) / _SORTED_ROWS), _MOST_SORTS)
    # At random, since evenly spaced rows of a job that repeats itself can all miss a group.
    sampled = np.random.default_rng(0).integers(max(1, len(match_ids)), size=sorts * _SAMPLES_A_SORT)
    edges = match_ids.gather(sampled).drop_nulls().sort().gather_every(_SAMPLES_A_SORT, _SAMPLES_A_SORT)
    for low, high in itertools.pairwise(sorted({0, *edges, NEVER})):
        yield ((match_ids >= low) & (match_ids < high)).arg_true()


def _linked(calls: pl.DataFrame) -> pl.DataFrame:
    """The `row` and `link` of each call that has an arrow."""
    # Members are chained in order of arrival, so that arrows end at the late rank. A recv follows its send.
    members = (
        calls.filter(~IS_BOUNDED)
        .select("row", "_match", "end_ns", start_ns=CALL_START, is_recv=is_op("recv"))
        .drop_nulls("start_ns")
        .sort("_match", "is_recv", "start_ns", "row")
        .with_row_index("position")
    )
    follows = pl.col("_match").eq_missing(pl.col("_match").shift())
    place = pl.col("position") - pl.when(~follows).then("position").forward_fill()
    before = pl.col("start_ns").shift()
    is_late = follows & pl.col("is_recv") & (pl.col("start_ns") <= before)
    # Clock error can end a recv before its send began. No viewer can draw that arrow.
    enters = follows & (~is_late | (pl.col("end_ns") > before + 1))
    leaves = enters.shift(-1, fill_value=False)
    link = place * _PLACE + leaves * _LEAVES + enters * _ENTERS + is_late * _IS_LATE
    return members.select("row", link=pl.when(enters | leaves).then(link)).drop_nulls()
