"""Turns the records and replays of many journals into the collectives and redistributions tables."""

from collections.abc import Collection, Iterable
from itertools import chain

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Records, are_sound
from commtrace.tables.journal.columns import Column, Lists, assemble, looked_up, nullable
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.expansion import Block, replayed_calls, replayed_redistributions
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.splits import unpack_splits
from commtrace.tables.journal.table import CAUSE_FIELDS, NO_TIME, Appended, Errors, RankJournal, Table

_SPLITS = {"in_splits": Attachment.IN_SPLITS, "out_splits": Attachment.OUT_SPLITS}


class _Replayable(Table):
    """A table in which the rows of replays lie between those of records."""

    stream: Stream

    def __init__(self, fields: dict[str, type], capacity: int, lists: Iterable[Attachment]) -> None:
        super().__init__({**CAUSE_FIELDS, **fields}, capacity)
        self._lists = {kind: Lists() for kind in lists}
        self._replay_ids: list[tuple[np.ndarray, np.ndarray]] = []

    def _table_ids(self, source: RankJournal, record_ids: np.ndarray) -> np.ndarray:
        return source.replays.numberings[self.stream].table_ids(record_ids)

    def _kept(self, source: RankJournal, records: Records) -> Records:
        """Those that are not dropped, with the ids that they have in the table."""
        ids = self._table_ids(source, records.ids)
        return Records(ids, records.rows).where(ids >= source.replays.first_kept[self.stream])

    def _add_attached_lists(self, source: RankJournal, new: Appended) -> None:
        attachments = source.contents.attachments
        if not len(attachments.keys):
            return
        plain = ((kind, *lists) for kind in self._lists for lists in attachments.numbers(kind))
        for kind, keys, matrix in chain(plain, unpack_splits(attachments, self._lists)):
            rows, found = new.find(self._table_ids(source, keys))
            self._lists[kind].add(rows, matrix[found])

    def _add_block(self, block: Block, rows: np.ndarray) -> None:
        """What the block's `rows` have besides their fields."""
        self._replay_ids.append((rows, block.replay_ids))
        for kind, positions, matrix in block.template.lists:
            if kind in self._lists:
                self._lists[kind].add(rows[:, positions].ravel(), np.tile(matrix, (len(rows), 1)))

    def _sparse_column(self, numbers: list[tuple[np.ndarray, np.ndarray]]) -> Column:
        """From some rows and their numbers, and null in the others."""
        if not numbers:
            return pl.lit(None, pl.Int64)
        column = np.full(self._buffers.length, -1)
        for rows, values in numbers:
            column[rows] = values
        return nullable(column, column >= 0)


class Collectives(_Replayable):
    stream = Stream.COLLECTIVES
    times = ("issue_ns", "start_ns", "done_ns", "wait_ns")
    _COUNTS = ("blocked_ns", "in_numel", "out_numel", "seq", "redistribution_id")

    def __init__(self, capacity: int, names: Collection[str]) -> None:
        fields = {"site": np.uint32, "peer": np.int32, "tag": np.int32, "stream": np.uint16}
        splits = [kind for name, kind in _SPLITS.items() if name in names]
        super().__init__({**dict.fromkeys(self._COUNTS, np.int64), **fields}, capacity, splits)
        self._names = names
        self._bytes: list[tuple[np.ndarray, np.ndarray]] = []
        self._messages: list[tuple[np.ndarray, np.ndarray]] = []
        self._errors = Errors()

    def add(self, source: RankJournal) -> Records:
        """Appends the journal's calls, and returns its sound records."""
        records, attachments = source.contents.records[self.stream], source.contents.attachments
        has_site = source.ids.sites(records.rows["site"]) != 0
        is_rank = records.rows["peer"] < layout.MAX_RANKS
        records = records.where(are_sound(records.rows, self.times) & has_site & is_rank)
        kept, blocks = self._kept(source, records), list(replayed_calls(source.replays, attachments))
        new = self._append(source, kept, blocks)
        new.fields["site"][:] = source.ids.sites(new.fields["site"])
        if len(source.replays.records.ids):
            causes = source.replays.numberings[Stream.REDISTRIBUTIONS].table_ids(
                kept.rows["redistribution_id"]
            )
            new.fields["redistribution_id"][new.rows(kept.ids) - new.first] = causes

        self._add_attached_lists(source, new)
        for keys, matrix in attachments.numbers(Attachment.BYTES):
            if matrix.shape[1] == 2:
                rows, found = new.find(self._table_ids(source, keys))
                self._bytes.append((rows, matrix[found]))
        keys, numbers = source.contents.messages
        if len(keys):
            rows, found = new.find(self._table_ids(source, keys))
            self._messages.append((rows, numbers[found]))
        errors = dict(attachments.items(Attachment.ERROR))
        ids = self._table_ids(source, np.array(list(errors), np.int64))
        self._errors.attach(new, dict(zip(ids.tolist(), errors.values(), strict=True)))

        replay_errors = dict(attachments.items(Attachment.REPLAY_ERROR))
        for block in blocks:
            rows, call = new.rows(block.ids), block.template.fields
            self._add_block(block, rows)
            self._bytes.append((rows, np.column_stack([call["in_bytes"], call["out_bytes"]])))
            for line in np.flatnonzero(np.isin(block.replay_ids, list(replay_errors))):
                self._errors.add(rows[line], replay_errors[block.replay_ids[line, 0]])
        return records

    def table(self, definitions: Definitions) -> pl.DataFrame:
        take, names = self._buffers.take, self._names
        status, flags, wait = take("status"), take("flags"), take("wait_ns")
        columns = self._device_columns(status, flags) | self._plain_columns("issue_ns")
        columns["wait_ns"] = nullable(wait, wait != NO_TIME)
        del wait
        for name in ("blocked_ns", "seq", "redistribution_id", "peer"):
            values = take(name)
            columns[name] = nullable(values, values >= 0)
        columns["_waiting"] = pl.Series(flags & layout.WAITING != 0)
        columns["_abandoned"] = pl.Series(flags & layout.ABANDONED != 0)
        columns["_bounded"] = pl.Series(flags & layout.BOUNDED != 0)
        columns["error"] = self._errors.column(status)
        columns["replay_id"] = self._sparse_column(self._replay_ids)
        columns["_message"] = self._sparse_column(self._messages)
        # Unwanted arrays go before the next ones come.
        columns = {name: column for name, column in columns.items() if name in names}
        columns |= self._site_columns(definitions.sites())
        columns |= self._cause_columns(definitions, status, names)
        columns |= {
            name: self._lists[kind].column(len(status)) for name, kind in _SPLITS.items() if name in names
        }
        return assemble(columns, names)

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


class Redistributions(_Replayable):
    stream = Stream.REDISTRIBUTIONS
    times = ("start_ns", "end_ns")
    _TENSORS = ("input_id", "output_id", "input_version")

    def __init__(self, capacity: int) -> None:
        fields = {"layout": np.uint32, "digest": np.uint32}
        super().__init__({**dict.fromkeys(self._TENSORS, np.int64), **fields}, capacity, [Attachment.SHAPE])

    def add(self, source: RankJournal) -> Records:
        """Appends the journal's redistributions, and returns its sound records."""
        records = source.contents.records[self.stream]
        if not (len(records.ids) or len(source.replays.kept)):
            return records
        has_layout = source.ids.layouts(records.rows["layout"]) != 0
        records = records.where(are_sound(records.rows, self.times) & has_layout)
        kept, blocks = self._kept(source, records), list(replayed_redistributions(source.replays))
        new = self._append(source, kept, blocks)
        new.fields["layout"][:] = source.ids.layouts(new.fields["layout"])

        dimensions = kept.rows["dimensions"]
        for count in np.unique(dimensions).tolist():
            if 0 <= count <= layout.INLINE_DIMENSIONS:
                alike = dimensions == count
                self._lists[Attachment.SHAPE].add(
                    new.rows(kept.ids[alike]), kept.rows["shape"][alike, :count]
                )
        self._add_attached_lists(source, new)
        for block in blocks:
            self._add_block(block, new.rows(block.ids))
        return records

    def table(self, definitions: Definitions) -> pl.DataFrame:
        take, names = self._buffers.take, schema.REDISTRIBUTIONS.names()
        status, end, digest = take("status"), take("end_ns"), take("digest")
        columns = {
            "end_ns": nullable(end, (end != NO_TIME) & (status != layout.PENDING)),
            "shape": self._lists[Attachment.SHAPE].column(len(status)),
            "replay_id": self._sparse_column(self._replay_ids),
            "_input_digest": nullable(digest, digest != 0),
            **looked_up(definitions.layouts(), take("layout"), names),
            **self._plain_columns("start_ns"),
            **self._cause_columns(definitions, status, names),
        }
        for name in self._TENSORS:
            values = take(name)
            columns[name] = nullable(values, values >= 0)
        return assemble(columns, names)
