"""Turns the records that are no sign of progress into the tables of spans and of stall samples."""

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import are_sound
from commtrace.tables.journal.columns import assemble, looked_up, nullable
from commtrace.tables.journal.definitions import IdMap
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.table import RankJournal, Table

_KINDS = pl.DataFrame({"kind": layout.SPAN_KINDS}, {"kind": schema.SPANS["kind"]})


class Spans(Table):
    times = ("start_ns", "end_ns")

    def __init__(self) -> None:
        fields = {"kind": np.uint8, "source": np.uint32, "module": np.uint32}
        super().__init__({**fields, "stage": np.int32, "microbatch": np.int32}, capacity=0)
        self._texts: dict[str | None, int] = {None: 0}

    def add(self, source: RankJournal) -> None:
        records = source.contents.records[Stream.SPANS]
        if not len(rows := records.rows):
            return
        is_known = (rows["kind"] < len(layout.SPAN_KINDS)) & (rows["start_ns"] <= rows["end_ns"])
        records = records.where(are_sound(rows, self.times) & is_known)
        # They are written as they end.
        order = np.argsort(records.rows["start_ns"], kind="stable")
        new = self._append(source, records._replace(rows=records.rows[order])).fields
        for name in ("source", "module"):
            texts = {key: source.ids.strings.get(key) for key in np.unique(new[name]).tolist()}
            numbers = {key: self._texts.setdefault(text, len(self._texts)) for key, text in texts.items()}
            new[name][:] = IdMap(numbers)(new[name])

    def table(self) -> pl.DataFrame:
        take = self._buffers.take
        columns = self._plain_columns(*self.times) | looked_up(_KINDS, take("kind"), ["kind"])
        for name in ("source", "module"):
            columns[name] = pl.Series(list(self._texts), dtype=schema.SPANS[name]).gather(take(name))
        for name in ("stage", "microbatch"):
            values = take(name)
            columns[name] = nullable(values, values >= 0)
        return assemble(columns, schema.SPANS.names())


def stall_samples(source: RankJournal) -> list[tuple[int | None, ...]]:
    rows = source.contents.records[Stream.SAMPLES].rows
    rows = np.sort(rows[(rows["time_ns"] > 0) & (rows["time_ns"] < layout.MAX_MONOTONIC_NS)], order="time_ns")
    return [
        (source.rank, time + source.to_unix_ns, thread or None, *(None if n < 0 else n for n in counts))
        for time, *counts, thread, _ in rows.tolist()
    ]
