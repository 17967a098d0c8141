"""`commtrace export`: the run as one timeline, or one of its tables."""

import argparse

from commtrace.cli import _runs
from commtrace.export.formats import TABLES, export, format_of, is_timeline, size_warning
from commtrace.export.serve import UI


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="a timeline (.pftrace, .json, .json.gz) or a table (.parquet, .csv, .jsonl)",
    )
    parser.add_argument("--table", choices=TABLES, help="the table to write (default: collectives)")
    _runs.add_selection_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    output = arguments.output
    write(arguments, output, arguments.table)
    _runs.tell(f"Wrote {output}" + (f"; open it at {UI}" if is_timeline(output) else ""))
    return 0


def write(arguments: argparse.Namespace, output: str, table: str | None = None) -> None:
    format_of(output, table)
    tables = _runs.read_selected(arguments)[0]
    for note in tables.notes:
        _runs.tell(f"Note: {note}")
    if is_timeline(output) and (warning := size_warning(tables)):
        _runs.tell(warning)
    with _runs.progress("Writing") as advance:
        export(tables, output, table=table, progress=advance)
