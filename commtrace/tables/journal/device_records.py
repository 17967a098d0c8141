"""Turns the records of many journals into the tables of replays and of stream waits."""

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import replays
from commtrace.tables.journal.chunks import Records, are_sound
from commtrace.tables.journal.columns import assemble, nullable
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.table import CAUSE_FIELDS, NO_TIME, Errors, RankJournal, Table


class Launches(Table):
    """The `replays` table, which has a row for each launch of a graph."""

    times = replays.TIMES

    def __init__(self, capacity: int) -> None:
        super().__init__(
            {**CAUSE_FIELDS, "graph": np.int64, "calls": np.int64, "stream": np.uint16}, capacity
        )
        self._errors = Errors()

    def add(self, source: RankJournal) -> Records:
        """Appends the replays whose calls have rows, and returns the journal's sound ones."""
        records, kept = source.replays.records, source.replays.kept
        if not kept.any():
            return records
        new = self._append(source, records.where(kept))
        new.fields["calls"][:] = source.replays.numberings[Stream.COLLECTIVES].counts[kept]
        self._errors.attach(new, dict(source.contents.attachments.items(Attachment.REPLAY_ERROR)))
        return records

    def table(self, definitions: Definitions) -> pl.DataFrame:
        status, names = self._buffers.take("status"), schema.REPLAYS.names()
        columns = {
            "error": self._errors.column(status),
            **self._plain_columns("graph", "calls", "issue_ns"),
            **self._device_columns(status, self._buffers.take("flags")),
            **self._cause_columns(definitions, status, names),
        }
        return assemble(columns, names)


class StreamWaits(Table):
    times = ("issue_ns", "reached_ns")

    def __init__(self, capacity: int) -> None:
        super().__init__({"collective_id": np.int64, "stream": np.uint16}, capacity)

    def add(self, source: RankJournal) -> Records:
        """Appends the waits for calls that are not dropped, and returns the journal's sound ones."""
        records = source.contents.records[Stream.STREAM_WAITS]
        if not len(records.ids):
            return records
        records = records.where(are_sound(records.rows, self.times) & (records.rows["collective_id"] >= 0))
        calls = source.replays.numberings[Stream.COLLECTIVES].table_ids(records.rows["collective_id"])
        kept = calls >= source.replays.first_kept[Stream.COLLECTIVES]
        self._append(source, records.where(kept)).fields["collective_id"][:] = calls[kept]
        return records

    def table(self) -> pl.DataFrame:
        reached = self._buffers.take("reached_ns")
        columns = self._plain_columns("collective_id", "stream", "issue_ns")
        columns["reached_ns"] = nullable(reached, reached != NO_TIME)
        return assemble(columns, schema.STREAM_WAITS.names())
