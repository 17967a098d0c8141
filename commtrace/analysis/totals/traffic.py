"""How many bytes each rank had for each other, as if every call sent them directly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_DONE, IS_ROOT, Floats, Ints, batches, group_size, is_op
from commtrace.tables.schema import COLLECTIVES, Tables

_SUPPLIED = pl.col("in_bytes")
_IS_UNEVEN = is_op("all_to_all", "reduce_scatter", "scatter") & pl.col("in_splits").is_not_null()
_TO_PEER = is_op("send", "reduce", "gather")


@dataclass(frozen=True)
class Traffic:
    """`bytes[i, j]` went from the `block` ranks that begin at `i * block` to those at `j * block`."""

    block: int
    amounts: Floats  # a member's share of a call need not be whole bytes
    known: list[bool]  # False for a row whose ranks left no journal

    @property
    def bytes(self) -> Ints:
        return np.rint(self.amounts).astype(np.int64)

    def __add__(self, other: "Traffic") -> "Traffic":
        """Of two parts of one run."""
        size = max(len(self.known), len(other.known))
        total, known = np.zeros((size, size)), np.zeros(size, bool)
        for part in (self, other):
            rows = len(part.known)
            total[:rows, :rows] += part.amounts
            known[:rows] |= np.array(part.known, bool)
        return Traffic(self.block, total, known.tolist())


def traffic_matrix(tables: Tables, most_rows: int = 1024) -> Traffic:
    """Counted at the sender. What a rank keeps, and calls of unknown members or size, are left out."""
    members = {
        group: np.array(ranks, np.int64)
        for group, ranks in tables.groups.select("group", "ranks").iter_rows()
        if ranks and min(ranks) >= 0
    }
    senders = {*tables.ranks["rank"].drop_nulls(), *tables.collectives["rank"].unique()}
    world = max(
        tables.world_size or 0, max(senders, default=-1) + 1, *(m.max() + 1 for m in members.values())
    )
    block = max(1, -(-int(world) // most_rows))
    matrix = np.zeros((-(-int(world) // block),) * 2)

    def add(rank: int, receivers: Ints, amounts: Floats | float) -> None:
        others = (receivers != rank) & (receivers < world)
        if rank >= 0:
            np.add.at(matrix[rank // block], receivers[others] // block, (amounts * others)[others])

    to_each = _to_each_member(group_size(tables.groups))
    for batch in _sent(tables):
        calls = batch.filter(_SUPPLIED > 0)
        even = calls.filter(~_IS_UNEVEN).group_by("rank", "group").agg(to_each.sum().alias("bytes"))
        direct = calls.filter(_TO_PEER, pl.col("peer") >= 0).group_by("rank", "peer").agg(_SUPPLIED.sum())
        uneven = calls.filter(_IS_UNEVEN).select(
            "rank", "group", "in_splits", width=_SUPPLIED / pl.col("in_numel")
        )
        for rank, group, amount in even.collect().iter_rows():
            if amount and group in members:
                add(rank, members[group], amount)
        for (rank,), rows in direct.collect().group_by("rank"):
            add(rank, rows["peer"].to_numpy(), rows["in_bytes"].to_numpy())
        for (rank, group), rows in uneven.drop_nulls().collect().group_by("rank", "group"):
            if group in members:
                rows = rows.filter(
                    pl.col("in_splits").list.len() == len(members[group]), pl.col("width").is_finite()
                )
                splits = rows["in_splits"].list.to_array(len(members[group])).to_numpy()
                add(rank, members[group], rows["width"].to_numpy() @ splits)
    blocks = {rank // block for rank in senders}
    return Traffic(block, matrix, [row in blocks for row in range(len(matrix))])


def _sent(tables: Tables) -> Iterator[pl.LazyFrame]:
    """The dropped calls of a site count as one large call, whose splits are even."""
    for batch in batches(tables.collectives):
        yield batch.lazy().filter(IS_DONE | pl.col("_abandoned").fill_null(False))
    if tables.dropped_totals.height:
        unknown = {name: pl.lit(None, COLLECTIVES[name]) for name in ("in_splits", "in_numel")}
        yield tables.dropped_totals.lazy().filter(~pl.col("is_redistribution")).with_columns(**unknown)


def _to_each_member(size: pl.Expr) -> pl.Expr:
    """An all-reduce counts as a reduce-scatter and an all-gather, as it does for bus bandwidth."""
    return (
        pl.when(is_op("all_reduce"))
        .then(2 * _SUPPLIED / size)
        .when(is_op("reduce_scatter", "all_to_all") | (is_op("scatter") & IS_ROOT))
        .then(_SUPPLIED / size)
        .when(is_op("all_gather") | (is_op("broadcast") & IS_ROOT))
        .then(_SUPPLIED)
    )
