"""Running totals of one run's calls, which count each call once however often its row is read."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import CALL_START, IS_BOUNDED, Ints
from commtrace.analysis.totals.sums import CALL_BYTES, without_numbers
from commtrace.tables.schema import Tables
from commtrace.watch.metrics.labels import Kinds, Labels, value

_KIND = ("op", "mesh_dim", "cause")
_SITE = ("op", "module", "source")
_ID_BITS = 40
# These bound the memory, in a job that never waits for its sends or that makes up names as it goes.
_MOST_PENDING = 1 << 18
_MOST_REMEMBERED_SITES = 10_000


@dataclass
class Sum:
    calls: int = 0
    bytes: int = 0
    time_ns: int = 0


class Counts:
    """A call and its bytes count once it is issued, as in a report, and its time once it has ended."""

    def __init__(self, kinds: Kinds) -> None:
        self.by_kind: defaultdict[Labels, Sum] = defaultdict(Sum)  # the rank, then the kind's labels
        self.site_ns: Counter[Labels] = Counter()  # over all ranks
        self._kinds = kinds
        self._last_ids: dict[int, int] = {}
        self._pending: Ints = np.zeros(0, np.int64)

    def add(self, tables: Tables) -> None:
        """Each rank's calls must come for the first time in order of id."""
        if tables.collectives.is_empty():
            return
        # Only what the size limit dropped before a rank was first read has not been counted call by call.
        unread = [rank for rank in tables.collectives["rank"].unique() if rank not in self._last_ids]
        if unread:
            self._add_totals(
                tables.dropped_totals.filter(~pl.col("is_redistribution"), pl.col("rank").is_in(unread))
            )
        self._add_calls(tables.collectives)

    def forget_cheap_sites(self, but: set[Labels]) -> None:
        if len(self.site_ns) > _MOST_REMEMBERED_SITES:
            kept = but.union(site for site, _ in self.site_ns.most_common(_MOST_REMEMBERED_SITES // 2))
            self.site_ns = Counter({site: self.site_ns[site] for site in kept})

    def _add_calls(self, calls: pl.DataFrame) -> None:
        last_id = pl.col("rank").replace_strict(self._last_ids, default=-1, return_dtype=pl.Int64)
        rows = calls.select(
            "rank",
            "id",
            *{*_KIND, *_SITE},
            key=pl.col("rank").cast(pl.Int64) * (1 << _ID_BITS) + pl.col("id"),
            is_new=pl.col("id") > last_id,
            is_pending=pl.col("status").eq_missing("pending"),
            bytes=CALL_BYTES,
            time_ns=pl.when(~IS_BOUNDED).then(pl.col("done_ns") - CALL_START),
        )
        is_new, is_pending = pl.col("is_new"), pl.col("is_pending")
        ended = ~is_pending & (is_new | pl.col("key").is_in(pl.Series(self._pending).implode()))
        self._add_totals(
            rows.select(
                "rank",
                *{*_KIND, *_SITE},
                calls=is_new.cast(pl.Int64),
                bytes=pl.when(is_new).then("bytes"),
                time_ns=pl.when(ended).then("time_ns"),
            )
        )
        for rank, last in rows.group_by("rank").agg(pl.max("id")).iter_rows():
            self._last_ids[rank] = max(last, self._last_ids.get(rank, -1))
        over = rows["key"].filter(~rows["is_new"] & ~rows["is_pending"]).to_numpy()
        begun = rows["key"].filter(rows["is_new"] & rows["is_pending"]).to_numpy()
        self._pending = np.append(self._pending[~np.isin(self._pending, over)], begun)[-_MOST_PENDING:]

    def _add_totals(self, totals: pl.DataFrame) -> None:
        """Rows with a `rank`, the columns that give labels, and `calls`, `bytes` and `time_ns`."""
        sums = pl.col("calls", "bytes", "time_ns").sum().clip(lower_bound=0)
        # The costliest kinds come first, in case there is no room for all.
        by_kind = totals.group_by("rank", *_KIND).agg(sums).sort("time_ns", descending=True)
        for rank, op, mesh_dim, cause, calls, size, time in by_kind.iter_rows():
            total = self.by_kind[(str(rank), *self._kinds.labels(op, mesh_dim, cause))]
            total.calls += calls
            total.bytes += size
            total.time_ns += time
        sites = totals.group_by(_SITE).agg(pl.sum("time_ns")).filter(pl.col("time_ns") > 0)
        sites = sites.with_columns(without_numbers(sites["module"])).group_by(_SITE).sum()
        for *site, time in sites.iter_rows():
            self.site_ns[tuple(map(value, site))] += time
