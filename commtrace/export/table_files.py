"""A table as Parquet, CSV or JSON Lines, converted to its public form a batch at a time."""

import codecs
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import polars as pl
from polars.io.plugins import register_io_source

from commtrace.export.windows import windows
from commtrace.tables.schema import public

_BATCH_ROWS = 8192
# A row group is encoded whole, and leaves about 200 kB in memory until the file's footer is written.
_ROW_GROUP_ROWS = 65_536

# What makes a spreadsheet evaluate a cell. The apostrophe is there so that the guard can be undone.
_NEEDS_GUARD = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|['\t\r\n])"


class _Sink(io.RawIOBase):
    """Keeps a failed write from Polars, which calls it a malformed file, and in 1.32 aborts at exit."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                return self._file.write(data)
            except OSError as error:
                self.error = error
        return len(data)


def write_parquet(table: pl.DataFrame, file: BinaryIO) -> None:
    sink = _Sink(file)
    # Given the table itself, Polars converts far ahead of what it has written.
    batches = itertools.takewhile(lambda _: sink.error is None, _batches(table))
    source = register_io_source(lambda *_: batches, schema=public(table.clear()).schema)
    source.sink_parquet(cast(BinaryIO, sink), row_group_size=_ROW_GROUP_ROWS)
    if sink.error is not None:
        raise sink.error


def write_jsonl(table: pl.DataFrame, file: BinaryIO) -> None:
    for batch in _batches(table):
        file.write(batch.write_ndjson().encode())


def write_csv(table: pl.DataFrame, file: BinaryIO) -> None:
    # Excel reads UTF-8 only after a byte order mark, which trips other readers: add it only when needed.
    if not _is_ascii(table):
        file.write(codecs.BOM_UTF8)
    file.write((",".join(public(table.clear()).columns) + "\n").encode())
    for batch in _batches(table):
        lists = [_as_json(column) for column in batch if column.dtype == pl.List]
        cells = batch.with_columns(pl.col(pl.String).str.replace(_NEEDS_GUARD, "'${1}"), *lists)
        buffer = io.BytesIO()
        cells.write_csv(buffer, include_header=False, quote_style="non_numeric")
        file.write(buffer.getbuffer())


def _batches(table: pl.DataFrame) -> Iterator[pl.DataFrame]:
    return map(public, table.iter_slices(_BATCH_ROWS))


def _is_ascii(table: pl.DataFrame) -> bool:
    texts = table.select(pl.col(pl.Categorical, pl.String)).select(pl.exclude("^_.*$"))
    columns = itertools.chain.from_iterable(rows for _, rows in windows(texts))
    return all(text.isascii() for column in columns for text in column.unique().drop_nulls())


def _as_json(lists: pl.Series) -> pl.Series:
    if lists.dtype == pl.List(pl.String):
        items = lists.explode().unique().drop_nulls()
        quoted = [json.dumps(item, ensure_ascii=False) for item in items]
        lists = lists.list.eval(pl.element().replace(items.to_list(), quoted)) if quoted else lists
    return ("[" + lists.cast(pl.List(pl.String)).list.join(", ") + "]").alias(lists.name)
