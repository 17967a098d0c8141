"""`commtrace export`: the run as one timeline, or one of its tables."""

import argparse

from commtrace.cli import _runs
from commtrace.errors import CommtraceError
from commtrace.export.formats import TABLES, export, format_of, is_timeline, size_warning
from commtrace.export.timeline.path_tracks import is_too_long_for_path
from commtrace.export.timeline.profile_overlay import Overlay, read_overlay
from commtrace.export.timeline.serve import UI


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
    parser.add_argument(
        "--with-profile",
        metavar="TRACES",
        help="add the operators and kernels of these torch.profiler traces",
    )
    _runs.add_selection_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    output = arguments.output
    write(arguments, output, arguments.table, arguments.with_profile)
    _runs.tell(f"Wrote {output}" + (f"; open it at {UI}" if is_timeline(output) else ""))
    return 0


def write(
    arguments: argparse.Namespace, output: str, table: str | None = None, profile: str | None = None
) -> None:
    format_of(output, table)
    if profile is not None and not is_timeline(output):
        raise CommtraceError(f"cannot write {output}: --with-profile needs a timeline, such as .pftrace")
    selected = _runs.read_selected(arguments)
    tables = selected.tables
    with _runs.progress("Reading the profile") as advance:
        overlay = Overlay() if profile is None else read_overlay(profile, tables, selected.whole, advance)
    for note in (*tables.notes, *overlay.notes):
        _runs.tell(f"Note: {note}")
    if is_timeline(output) and (warning := size_warning(tables, overlay.tracks)):
        _runs.tell(warning)
    elif is_timeline(output) and is_too_long_for_path(tables):
        _runs.tell("Note: A timeline this long has no critical path. Narrow it with --steps to see one.")
    with _runs.progress("Writing") as advance:
        export(
            tables,
            output,
            table=table,
            extra_tracks=overlay.tracks,
            extra_inputs=overlay.files,
            whole=selected.whole,
            progress=advance,
        )
