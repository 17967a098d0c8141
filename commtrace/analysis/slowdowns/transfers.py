"""One row for each timed transfer, with the link that carried it and the window in which it ran."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    IS_POINT_TO_POINT,
    Flags,
    Floats,
    batches,
    dependencies,
    integers,
    is_op,
    match_count,
)
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.tables.text import name_ranks


@dataclass(frozen=True)
class Link:
    name: str
    mesh_dim: str | None
    ranks: frozenset[int]
    hosts: frozenset[str]  # those that are known


@dataclass(frozen=True)
class Transfers:
    calls: pl.DataFrame
    # match_id, link, column, time, op, bytes, mesh_dim, source, and how many members and hosts it has
    matches: pl.DataFrame
    links: list[Link]
    hosts: dict[int, str]

    def by_call(self, cells: Floats) -> np.ndarray:
        """A matrix of links by windows as an array by call, with 1 for the rest."""
        by_match = np.ones(match_count(self.calls) + 1, np.float32)
        by_match[self.matches["_match"].to_numpy()] = self._by_match(cells)
        return np.concatenate([by_match[integers(batch["_match"], -1)] for batch in batches(self.calls)])

    def main_source(self, cells: Flags) -> str | None:
        totals = (
            self.matches.filter(self._by_match(cells))
            .group_by("source", maintain_order=True)
            .agg(pl.sum("time"))
        )
        source: str | None = totals.sort("time", maintain_order=True)["source"][-1]
        return source

    def _by_match(self, cells: np.ndarray) -> np.ndarray:
        return cells[self.matches["link"].to_numpy(), self.matches["column"].to_numpy()]


def timed_transfers(own: OwnWork) -> Transfers:
    tables = own.graph.tables
    calls, count, first = tables.collectives, match_count(tables.collectives), 0
    rows, times, seen = np.zeros(count, np.int64), np.zeros(count), np.zeros(count, np.int32)
    # A send may end once its data is in a buffer.
    is_timed = (
        dependencies(tables.groups)[1] & ~is_op("send") & pl.col("done_exact") & (pl.col("transfer_ns") > 0)
    )
    for batch in batches(calls):
        timed = (
            batch.lazy().with_row_index("row", first).filter(is_timed).select("row", "_match", "transfer_ns")
        )
        own_rows, ids, taken = (integers(column, 0) for column in timed.drop_nulls().collect())
        rows[ids] = own_rows
        np.add.at(times, ids, taken.astype(float))
        np.add.at(seen, ids, np.ones(len(ids), np.int32))
        first += batch.height
    needed = (
        "_match",
        "rank",
        "peer",
        "group",
        "op",
        "device",
        "mesh_dim",
        "source",
        "step",
        "start_ns",
        "in_bytes",
        "out_bytes",
    )
    matches = calls.select(needed)[rows[seen > 0]]
    pair = (
        pl.when(IS_POINT_TO_POINT).then(end("rank", "peer")) for end in (pl.min_horizontal, pl.max_horizontal)
    )
    matches = matches.select(
        "_match",
        "group",
        "op",
        "device",
        "mesh_dim",
        "source",
        **dict(zip(("low", "high"), pair, strict=True)),
        bytes=CALL_BYTES,
        time=pl.Series(times[seen > 0] / seen[seen > 0]),
        column=pl.Series(own.columns(matches["step"], matches["start_ns"])),
    ).filter(pl.col("column") >= 0)
    keys = ["group", "low", "high"]
    distinct = matches.group_by(keys, maintain_order=True).agg(pl.first("mesh_dim"))
    hosts = dict(tables.ranks.select("rank", "host").drop_nulls().iter_rows())
    members = dict(tables.groups.select("group", pl.col("ranks").list.drop_nulls()).iter_rows())
    links = []
    for group, low, high, mesh_dim in distinct.iter_rows():
        ranks = frozenset(members.get(group) or () if low is None else (low, high))
        name = (
            f"group {group}" if low is None else name_ranks(ranks).replace("-", " and ").replace(",", " and")
        )
        links.append(Link(name, mesh_dim, ranks, frozenset(hosts[rank] for rank in ranks if rank in hosts)))
    distinct = distinct.select(keys).with_columns(
        link=pl.int_range(pl.len()),
        members=pl.Series([len(link.ranks) for link in links], dtype=pl.Int32),
        hosts=pl.Series([len(link.hosts) for link in links], dtype=pl.Int32),
    )
    matches = matches.join(distinct, keys, nulls_equal=True, maintain_order="left").drop(keys)
    # Within a host, CPU tensors cross no link, and their time is that of the processors.
    matches = matches.filter((pl.col("hosts") != 1) | pl.col("device").ne_missing("cpu"))
    return Transfers(calls, matches, links, hosts)
