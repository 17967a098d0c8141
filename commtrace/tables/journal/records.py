"""Turns the records of many journals into the collectives and redistributions tables."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Contents, Records
from commtrace.tables.journal.columns import Buffers, Column, Lists, assemble, looked_up, nullable
from commtrace.tables.journal.definitions import Definitions, Ids
from commtrace.tables.journal.layout import Attachment, Stream

_NO_TIME = np.iinfo(np.int64).min
_STATUSES = pl.DataFrame({"status": layout.STATUSES}, {"status": schema.COLLECTIVES["status"]})
_SHARED_FIELDS = {
    "rank": np.int32,
    "id": np.int64,
    "step": np.int32,
    "thread": np.uint32,
    "context": np.uint32,
    "status": np.uint8,
}


@dataclass(frozen=True)
class Source:
    """One journal, and its place in the run."""

    rank: int
    to_unix_ns: int
    contents: Contents
    ids: Ids


class _Table:
    """What both kinds of record have: ids, times, a status and a cause."""

    times: tuple[str, ...]  # the first is never unknown

    def __init__(self, fields: dict[str, type], capacity: int) -> None:
        self._buffers = Buffers({**_SHARED_FIELDS, **dict.fromkeys(self.times, np.int64), **fields}, capacity)

    def _sound(self, rows: np.ndarray) -> np.ndarray:
        """False for the records that can only be damage."""
        sound = (
            (rows["status"] < len(layout.STATUSES)) & (rows["step"] < 1 << 31) & (rows[self.times[0]] != 0)
        )
        for name in self.times:
            sound &= rows[name].view(np.uint64) < layout.MAX_MONOTONIC_NS
        return sound

    def _append(self, source: Source, records: Records) -> dict[str, np.ndarray]:
        rows = records.rows
        new = self._buffers.extend(len(rows))
        for name in new.keys() & set(rows.dtype.names or ()):
            new[name][:] = rows[name]
        for name in self.times:
            unknown = new[name] == 0
            new[name] += source.to_unix_ns
            new[name][unknown] = _NO_TIME
        new["rank"][:] = source.rank
        new["id"][:] = records.ids
        new["context"][:] = source.ids.contexts(new["context"])
        if source.contents.header.explicit_steps:
            new["step"][rows["flags"] & layout.EXPLICIT_STEP == 0] = 0
        return new

    def _positions(self, records: Records, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table's rows for the `keys` that name a record just appended, and which keys those are."""
        found = np.isin(keys, records.ids)
        return self._buffers.length - len(records.ids) + np.searchsorted(records.ids, keys[found]), found

    def _add_lists(self, lists: Lists, source: Source, records: Records, kind: Attachment) -> None:
        for keys, matrix in source.contents.attachments.numbers(kind):
            rows, found = self._positions(records, keys)
            lists.add(rows, matrix[found])

    def _shared_columns(
        self, definitions: Definitions, status: np.ndarray, names: Collection[str]
    ) -> dict[str, Column]:
        take = self._buffers.take
        return {
            **{name: pl.Series(take(name)) for name in ("rank", "id", "step", "thread")},
            **looked_up(_STATUSES, status, names),
            **looked_up(definitions.contexts(), take("context"), names),
        }


class Collectives(_Table):
    times = ("issue_ns", "start_ns", "done_ns", "wait_ns")
    _COUNTS = ("blocked_ns", "in_numel", "out_numel", "seq", "redistribution_id")

    def __init__(self, capacity: int, names: Collection[str]) -> None:
        fields = {"site": np.uint32, "peer": np.int32, "tag": np.int32, "flags": np.uint8}
        super().__init__({**dict.fromkeys(self._COUNTS, np.int64), **fields}, capacity)
        self._names = names
        self._splits = {"in_splits": Lists(), "out_splits": Lists()}
        self._bytes: list[tuple[np.ndarray, np.ndarray]] = []
        self._errors: dict[int, str] = {}

    def add(self, source: Source) -> Records:
        """Appends the journal's sound records, and returns them."""
        records = source.contents.records[Stream.COLLECTIVES]
        rows, sites = records.rows, source.ids.sites(records.rows["site"])
        sound = self._sound(rows) & (sites != 0) & (rows["peer"] < layout.MAX_RANKS)
        records = records.where(sound)
        self._append(source, records)["site"][:] = sites[sound]

        attachments = source.contents.attachments
        for name, kind in (("in_splits", Attachment.IN_SPLITS), ("out_splits", Attachment.OUT_SPLITS)):
            if name in self._names:
                self._add_lists(self._splits[name], source, records, kind)
        for keys, matrix in attachments.numbers(Attachment.BYTES):
            if matrix.shape[1] == 2:
                positions, found = self._positions(records, keys)
                self._bytes.append((positions, matrix[found]))
        if errors := dict(attachments.items(Attachment.ERROR)):
            keys = np.array(list(errors), np.int64)
            positions, found = self._positions(records, keys)
            for position, key in zip(positions.tolist(), keys[found].tolist(), strict=True):
                self._errors[position] = errors[key].decode(errors="backslashreplace")
        return records

    def table(self, definitions: Definitions) -> pl.DataFrame:
        take, names = self._buffers.take, self._names
        status, flags = take("status"), take("flags")
        columns = self._time_columns(status, flags)
        for name in ("blocked_ns", "seq", "redistribution_id", "peer"):
            values = take(name)
            columns[name] = nullable(values, values >= 0)
        columns["_waiting"] = pl.Series(flags & layout.WAITING != 0)
        columns["_abandoned"] = pl.Series(flags & layout.ABANDONED != 0)
        columns["error"] = self._error_column(status)
        # Unwanted arrays go before the next ones come.
        columns = {name: column for name, column in columns.items() if name in names}
        columns |= self._site_columns(definitions.sites())
        columns |= self._shared_columns(definitions, status, names)
        columns |= {name: lists.column(len(status)) for name, lists in self._splits.items()}
        return assemble(columns, names)

    def _time_columns(self, status: np.ndarray, flags: np.ndarray) -> dict[str, Column]:
        issue, start, done, wait = map(self._buffers.take, self.times)
        started, ended = start != _NO_TIME, (done != _NO_TIME) & (status != layout.PENDING)
        on_device = started & ended & (flags & layout.DEVICE_TIMES != 0)
        device = np.subtract(done, start, out=np.zeros(len(done), np.int64), where=on_device)
        return {
            "issue_ns": pl.Series(issue),
            "start_ns": nullable(start, started),
            "done_ns": nullable(done, ended),
            "done_exact": pl.Series(ended & (flags & layout.EXACT_END != 0)),
            "device_ns": nullable(device, on_device),
            "wait_ns": nullable(wait, wait != _NO_TIME),
        }

    def _site_columns(self, sites: pl.DataFrame) -> dict[str, Column]:
        take, site = self._buffers.take, self._buffers.take("site")
        tagged = sites["op"].cast(pl.String).is_in(["send", "recv"]).fill_null(False).to_numpy()
        columns = {"tag": nullable(take("tag"), tagged[site])}
        element_sizes = sites["element_size"].fill_null(0).to_numpy()
        for index, side in enumerate(("in", "out")):
            elements = take(f"{side}_numel")
            columns[f"{side}_numel"] = nullable(elements, elements >= 0)
            if f"{side}_bytes" in self._names:
                size = element_sizes[site]
                known = (elements == 0) | (elements > 0) & (size > 0)
                size *= elements
                for rows, matrix in self._bytes:
                    size[rows], known[rows] = matrix[:, index], True
                columns[f"{side}_bytes"] = nullable(size, known & (size >= 0))
        return columns | looked_up(sites, site, self._names)

    def _error_column(self, status: np.ndarray) -> Column:
        # A wait that timed out can succeed later, and its message then no longer applies.
        errors = {row: text for row, text in self._errors.items() if status[row] != layout.DONE}
        dtype = schema.COLLECTIVES["error"]
        if not errors:
            return pl.lit(None, dtype)
        numbers = np.zeros(len(status), np.uint32)
        numbers[list(errors)] = np.arange(1, len(errors) + 1)
        return pl.Series([None, *errors.values()], dtype=dtype).gather(numbers)


class Redistributions(_Table):
    times = ("start_ns", "end_ns")
    _TENSORS = ("input_id", "output_id", "input_version")

    def __init__(self, capacity: int) -> None:
        fields = {"layout": np.uint32, "digest": np.uint32}
        super().__init__({**dict.fromkeys(self._TENSORS, np.int64), **fields}, capacity)
        self._shapes = Lists()

    def add(self, source: Source) -> Records:
        """Appends the journal's sound records, and returns them."""
        records = source.contents.records[Stream.REDISTRIBUTIONS]
        layouts = source.ids.layouts(records.rows["layout"])
        sound = self._sound(records.rows) & (layouts != 0)
        records = records.where(sound)
        first = self._buffers.length
        self._append(source, records)["layout"][:] = layouts[sound]

        dimensions = records.rows["dimensions"]
        for count in np.unique(dimensions).tolist():
            if 0 <= count <= layout.INLINE_DIMENSIONS:
                rows = np.flatnonzero(dimensions == count)
                self._shapes.add(first + rows, records.rows["shape"][rows, :count])
        self._add_lists(self._shapes, source, records, Attachment.SHAPE)
        return records

    def table(self, definitions: Definitions) -> pl.DataFrame:
        take, names = self._buffers.take, schema.REDISTRIBUTIONS.names()
        status, end, digest = take("status"), take("end_ns"), take("digest")
        columns = {
            "start_ns": pl.Series(take("start_ns")),
            "end_ns": nullable(end, (end != _NO_TIME) & (status != layout.PENDING)),
            "shape": self._shapes.column(len(status)),
            "_input_digest": nullable(digest, digest != 0),
            **looked_up(definitions.layouts(), take("layout"), names),
            **self._shared_columns(definitions, status, names),
        }
        for name in self._TENSORS:
            values = take(name)
            columns[name] = nullable(values, values >= 0)
        return assemble(columns, names)
