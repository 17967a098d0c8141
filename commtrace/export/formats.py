"""Writes a run in the format that a file's name asks for."""

import os

from commtrace.errors import CommtraceError
from commtrace.export import table_files
from commtrace.export.output import replacing
from commtrace.tables.schema import Tables

TABLES = ("collectives", "redistributions", "groups")

_TABLE_WRITERS = {
    ".parquet": table_files.write_parquet,
    ".csv": table_files.write_csv,
    ".jsonl": table_files.write_jsonl,
}


def export(tables: Tables, path: str | os.PathLike[str], *, table: str | None = None) -> None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _TABLE_WRITERS or table not in (None, *TABLES):
        raise CommtraceError(f"cannot write {path}: its name must end in {', '.join(_TABLE_WRITERS)}")
    with replacing(path, tables.ranks["path"].drop_nulls()) as file:
        _TABLE_WRITERS[suffix](getattr(tables, table or "collectives"), file)
