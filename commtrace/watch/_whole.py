"""Reads the folder whole in every round, behind the interface of a cursor."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables.journal.header import Header, read_header
from commtrace.tables.reader import read
from commtrace.tables.schema import Tables


class Cursor:
    def __init__(self, path: Path, seconds: float, calls: int, from_start: bool) -> None:
        self.path, self.seconds, self.run, self.behind = path, seconds, 0, False
        self.headers: dict[int, Header] = {}
        self.replaced: Tables | None = None
        self._tables: Tables | None = None

    def poll(self) -> None:
        try:
            tables = read(self.path)
        except CommtraceError:
            return
        headers = {rank: read_header(Path(path)) for rank, path in tables.ranks.select("rank", "path").rows()}
        if {h.pid for h in headers.values()}.isdisjoint(h.pid for h in self.headers.values()):
            self.run, self.replaced = self.run + 1, self._tables
        self.headers, self._tables = headers, tables

    def window(self, calls: int | None = None) -> Tables | None:
        if (tables := self._tables) is None:
            return None
        old = tables.steps.filter(pl.col("end_ns") < pl.max("start_ns") - int(self.seconds * 1e9))
        if old.is_empty():
            return tables
        kept = pl.col("step") > old["step"].max()
        return replace(
            tables,
            **{name: getattr(tables, name).filter(kept) for name in ("collectives", "steps", "spans")},
            ranks=tables.ranks.with_columns(dropped_collectives=pl.lit(1, pl.Int64)),
        )

    def news(self) -> Tables | None:
        return self._tables
