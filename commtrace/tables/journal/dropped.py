"""Works out the totals of what the size limit dropped.

A journal stores the totals of all its records up to some ids, which lie a little past the oldest that it
still has. Taking away the rows that the tables have leaves exactly the rest, whenever the file was read or
its writer killed. Rows beyond those ids that the tables leave out, as they do old replays, are added.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import are_sound
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.history import COUNTED_STREAMS, History
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.records import Collectives, Redistributions
from commtrace.tables.journal.table import RankJournal

_KEYS, _SUMS = layout.TOTAL[:5], layout.TOTAL[5:]
# Orphans are calls that still have rows, but whose redistribution has none.
_ENTRY = pl.Schema({**dict.fromkeys(layout.TOTAL, pl.Int64), "is_orphan": pl.Boolean})


class DroppedTotals:
    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []

    def add(self, source: RankJournal, history: History, oldest: Iterable[RankJournal]) -> None:
        """`oldest` share out the journal's records, at least up to the first that is kept and not counted."""
        counted = dict.fromkeys(COUNTED_STREAMS, 0) | history.counted
        dropped = source.contents.header.dropped
        if any(dropped[stream] > counted[stream] for stream in counted):
            return  # it keeps no history, and a part of the totals would mislead
        if not history.counted and not any(source.replays.first_kept.values()):
            return
        stored = pl.DataFrame(history.totals, layout.TOTAL, orient="row").with_columns(is_orphan=False)
        corrections = (entry for piece in oldest for entry in _Corrections(piece, counted).entries())
        own = pl.concat([_ENTRY.to_frame(), *corrections])
        entries = pl.concat([stored, _under_stored_keys(own, stored)])
        entries = entries.group_by(*_KEYS, "is_orphan", maintain_order=True).sum()
        entries = entries.filter((pl.col("count") > 0) | (pl.col("bytes") > 0))
        ids = source.ids
        numbers = {"site": ids.sites, "context": ids.contexts, "layout": ids.layouts}
        self._parts.append(
            entries.with_columns(
                pl.col(_SUMS).clip(lower_bound=0),
                **{name: pl.Series(number(entries[name].to_numpy())) for name, number in numbers.items()},
                rank=source.rank,
                is_call=pl.col("op") != 0,
                has_layout=pl.col("layout") != 0,
                op=pl.Series([ids.strings.get(op) for op in entries["op"]], dtype=pl.String),
            )
        )

    def table(self, definitions: Definitions) -> pl.DataFrame:
        if not self._parts:
            return schema.DROPPED_TOTALS.to_frame()
        entries = pl.concat(self._parts)
        entries = entries.hstack(definitions.contexts()[entries["context"]])
        is_call, count, time = pl.col("is_call"), pl.col("count"), pl.col("time_ns")
        entries = entries.with_columns(
            pl.when(is_call, time > 0).then(time),
            calls=count * is_call,
            redistributions=count * ~is_call,
            span_ns=time * ~is_call,
            time_exact=pl.col("inexact") == 0,
        )
        calls = entries.filter(is_call, ~pl.col("is_orphan"))
        calls = calls.hstack(definitions.sites()[calls["site"]].drop("op")).with_columns(
            is_redistribution=False,
            peer=pl.when(pl.col("peer").is_between(1, layout.MAX_RANKS)).then(pl.col("peer") - 1),
        )
        changes = entries.filter(~is_call | pl.col("has_layout")).drop("op", "peer")
        changes = changes.hstack(definitions.layouts()[changes["layout"]]).with_columns(
            is_redistribution=True
        )
        rows = pl.concat([calls, changes], how="diagonal").sort("rank", maintain_order=True)
        return rows.select(schema.DROPPED_TOTALS.names()).cast(schema.DROPPED_TOTALS)


def _under_stored_keys(own: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """The writer counted a record under the finest of its keys that it has stored."""
    known = set(stored.select(_KEYS).iter_rows())
    rows = []
    for op, site, peer, context, form, *rest in own.iter_rows():
        keys = [
            (op, site, peer, context, form),
            (op, site, 0, 0, form),
            (op, 0, 0, 0, form and layout.ANY_LAYOUT),
        ]
        is_taken_away = rest[0] < 0
        rows.append((*next((key for key in keys if is_taken_away and key in known), keys[0]), *rest))
    return pl.DataFrame(rows, _ENTRY, orient="row")


def _entries(weights: np.ndarray, is_orphan: bool = False, **fields: Any) -> pl.DataFrame:
    """Sums by key, in which each row counts `weights` times. Fields that are left out are 0."""
    chosen = weights != 0
    columns = {name: np.broadcast_to(fields.get(name, 0), weights.shape)[chosen] for name in layout.TOTAL}
    rows = pl.DataFrame(columns).cast(pl.Int64).with_columns(pl.col(_SUMS) * pl.Series(weights[chosen]))
    return rows.group_by(_KEYS).sum().with_columns(is_orphan=is_orphan)


def _lengths(rows: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    has_ended = (rows["status"] != layout.PENDING) & (rows["flags"] & layout.UNTIMED == 0)
    return np.where(has_ended & (start > 0), end - start, 0).clip(min=0)


class _Corrections:
    """Counts records as the writer does: -1 times if counted and kept, and once if neither."""

    def __init__(self, source: RankJournal, counted: dict[Stream, int]) -> None:
        self._source, self._counted, self._replays = source, counted, source.replays
        self._attachments = source.contents.attachments

    def entries(self) -> Iterator[pl.DataFrame]:
        yield from self._calls()
        yield self._redistributions()
        for graph in np.unique(self._replays.records.rows["graph"]).tolist():
            yield from self._replayed(graph)

    def _is_kept(self, stream: Stream, ids: np.ndarray) -> np.ndarray:
        return self._replays.numberings[stream].table_ids(ids) >= self._replays.first_kept[stream]

    def _weights(self, stream: Stream, ids: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
        return (ids >= self._counted[stream]).astype(np.int8) - is_kept

    def _calls(self) -> Iterator[pl.DataFrame]:
        ids, rows = self._source.contents.records[Stream.COLLECTIVES]
        is_kept = self._is_kept(Stream.COLLECTIVES, ids)
        weights, causes = self._weights(Stream.COLLECTIVES, ids, is_kept), rows["redistribution_id"]
        is_orphan = is_kept & (causes >= 0) & ~self._is_kept(Stream.REDISTRIBUTIONS, causes)
        chosen = np.flatnonzero((weights != 0) | is_orphan)
        known = self._source.ids
        chosen = chosen[are_sound(rows[chosen], Collectives.times) & (known.sites(rows["site"][chosen]) != 0)]
        ids, rows = ids[chosen], rows[chosen]

        sizes = np.column_stack([rows["in_numel"], rows["out_numel"]])
        sizes *= known.element_sizes(rows["site"])[:, None]
        attached = self._attachments.latest(Attachment.BYTES, ids)
        sizes = np.where(attached[:, None] >= 0, self._attachments.matrix(attached, 2, 0), sizes).clip(min=0)
        is_timed = rows["flags"] & layout.UNTIMED == 0
        fields = {
            "op": known.ops(rows["site"]),
            "site": rows["site"],
            "peer": rows["peer"].clip(min=-1) + 1,
            "context": rows["context"],
            "layout": rows["flags"] >> layout.LAYOUT_SHIFT,
            "count": 1,
            "bytes": sizes.max(axis=1, initial=0),
            "in_bytes": sizes[:, 0],
            "time_ns": _lengths(
                rows, np.where(rows["start_ns"], rows["start_ns"], rows["issue_ns"]), rows["done_ns"]
            ),
            "blocked_ns": rows["blocked_ns"].clip(min=0) * is_timed,
            "inexact": ~is_timed | (rows["flags"] & layout.EXACT_END == 0),
        }
        yield _entries(weights[chosen], **fields)
        yield _entries(is_orphan[chosen].astype(np.int8), True, **fields)

    def _redistributions(self) -> pl.DataFrame:
        ids, rows = self._source.contents.records[Stream.REDISTRIBUTIONS]
        weights = self._weights(Stream.REDISTRIBUTIONS, ids, self._is_kept(Stream.REDISTRIBUTIONS, ids))
        rows, weights = rows[weights != 0], weights[weights != 0]
        weights *= are_sound(rows, Redistributions.times) & (self._source.ids.layouts(rows["layout"]) != 0)
        time = _lengths(rows, rows["start_ns"], rows["end_ns"])
        return _entries(weights, context=rows["context"], layout=rows["layout"], count=1, time_ns=time)

    def _replayed(self, graph: int) -> Iterator[pl.DataFrame]:
        replays = self._replays
        is_own = replays.records.rows["graph"] == graph
        if (shown := self._source.contents.replays) is not None:
            is_own &= np.isin(replays.records.ids, shown)
        ids = replays.records.ids[is_own]
        calls_kept, causes_kept = (
            (replays.numberings[stream].first_ids >= replays.first_kept[stream])[is_own]
            for stream in (Stream.COLLECTIVES, Stream.REDISTRIBUTIONS)
        )
        call, cause = (
            replays.graphs[graph].templates[stream].fields
            for stream in (Stream.COLLECTIVES, Stream.REDISTRIBUTIONS)
        )
        count = self._weights(Stream.REPLAYS, ids, causes_kept).sum()
        yield _entries(
            np.full(len(cause["layout"]), count), context=cause["context"], layout=cause["layout"], count=1
        )

        layouts = np.append(cause["layout"], 0)[call["redistribution"].clip(min=-1)]
        keys = {"site": call["site"], "peer": call["peer"].clip(min=-1) + 1, "context": call["context"]}
        keys |= {"op": self._source.ids.ops(call["site"]), "layout": layouts}
        in_bytes = call["in_bytes"].clip(min=0)
        weights, rows = self._weights(Stream.REPLAYS, ids, calls_kept), replays.records.rows[is_own]
        # The two signs stay apart, since only what is taken away falls back to coarser keys.
        for chosen, sign, is_orphan in (
            (weights > 0, 1, False),
            (weights < 0, -1, False),
            (calls_kept & ~causes_kept, 1, True),
        ):
            if (count := chosen.sum()) and len(layouts):
                yield _entries(
                    np.where(is_orphan & (layouts == 0), 0, sign),
                    is_orphan,
                    **keys,
                    **self._replayed_times(ids[chosen], rows[chosen], len(layouts)),
                    count=count,
                    bytes=count * np.maximum(in_bytes, call["out_bytes"]),
                    in_bytes=count * in_bytes,
                )

    def _replayed_times(self, ids: np.ndarray, rows: np.ndarray, calls: int) -> dict[str, np.ndarray]:
        """For each of a graph's calls, the sums over these replays of it."""
        shares = _lengths(rows, rows["start_ns"], rows["done_ns"]) // calls
        attached = self._attachments.latest(Attachment.REPLAY_TIMES, ids)
        has_times = (attached >= 0) & (rows["flags"] & layout.UNTIMED == 0)
        times = self._attachments.matrix(attached[has_times], 2 * calls, missing=0)
        start, end = times[:, 0::2], times[:, 1::2]
        is_timed = (start > 0) & (start <= end)
        own = np.where(is_timed, end - start, shares[has_times, None]).sum(axis=0)
        return {"time_ns": own + shares[~has_times].sum(), "inexact": len(ids) - is_timed.sum(axis=0)}
