"""The benchmark's results, for the terminal and as a file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from rich.console import Console, RenderableType
from rich.text import Text

from commtrace.errors import CommtraceError
from commtrace.export import table_files
from commtrace.output import replacing
from commtrace.report import terminal
from commtrace.report.sections import Report, Row, described, listed

_WRITERS = {".csv": table_files.write_csv, ".parquet": table_files.write_parquet}
TABLE_FORMATS = tuple(_WRITERS)
# Here, so that a name can be checked without importing Matplotlib, which is slow.
PLOT_FORMATS = (".png", ".svg", ".pdf")

_TIME_HEADINGS = ["time", "spread", "raw", "overhead", "ratio"]
_BANDWIDTHS = ["algbw", "busbw"]


def format_among(suffixes: Sequence[str], path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise CommtraceError(f"cannot write {path}: unknown format; end the name in {' or '.join(suffixes)}")
    return suffix


def write_table(results: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        _WRITERS[format_among(TABLE_FORMATS, path)](results, file)


def render(report: Report, console: Console) -> None:
    for piece in _pieces(report, wide=console.width >= terminal.WIDTH):
        console.print(piece)


def setting(report: Report) -> str:
    ranks = f"{report['world_size']:,} rank{'s' * (report['world_size'] != 1)}"
    return f"{ranks}, {report['backend']} on {report['device']}, torch {report['torch_version']}"


def mesh_name(mesh_shape: Sequence[int]) -> str:
    return "Mesh " + "x".join(map(str, mesh_shape))


def tensor_name(row: Row) -> str:
    shards = "even shards" if row["even"] else "uneven shards"
    return listed(f"{row['dtype']}{row['shape']}", terminal.size(row["tensor_bytes"]), shards)


def _pieces(report: Report, wide: bool) -> Iterator[RenderableType]:
    blocks: dict[tuple[str, str], list[Row]] = {}
    for row in report["cases"]:
        blocks.setdefault((mesh_name(row["mesh_shape"]), tensor_name(row)), []).append(row)
    for (mesh, tensor), rows in blocks.items():
        yield terminal.heading(f"{mesh}, {tensor}")
        headings = _TIME_HEADINGS + _BANDWIDTHS * wide
        yield terminal.table("placements and collectives", headings, [_cells(row, wide) for row in rows])
    yield terminal.heading("Summary", setting(report))
    yield terminal.plain(
        "Times are the slowest rank's median, and spread is the interquartile range. Raw is the same "
        "collectives alone. Overhead is time - raw, and ratio is time / raw. Bandwidths are in GB/s.",
        "dim",
    )
    for note in report["notes"]:
        yield terminal.plain(f"Note: {note}")
    total, wrong = len(report["cases"]), sum(not row["correct"] for row in report["cases"])
    if wrong:
        yield terminal.plain(f"Results that differ from the full tensor: {wrong:,} of {total:,}.", "bold red")
    else:
        yield terminal.plain(f"Results that match the full tensor: {total:,} of {total:,}.")


def _cells(row: Row, wide: bool) -> list[str | Text]:
    """On a narrow terminal, the bandwidths go on the line below."""
    calls = zip(row["collectives"], row["collective_bytes"], strict=True)
    issued = listed(*(f"{op} {terminal.size(size)}" for op, size in calls))
    rates = {name: _rate(row[f"{name}_gbps"]) for name in _BANDWIDTHS}
    below = None if wide or not row["bytes"] else listed(*(f"{name} {rate}" for name, rate in rates.items()))
    label = described(f"{row['src']} -> {row['dst']}", issued, below)
    if not row["correct"]:
        label.append("\nWRONG: the result differs from the full tensor", "bold red")
    return [
        label,
        terminal.duration(row["time_ns"]),
        terminal.duration(row["spread_ns"]),
        terminal.duration(row["raw_ns"]) if row["collectives"] else "-",
        _microseconds(row["overhead_ns"]),
        "-" if row["ratio"] is None else f"{row['ratio']:,.2f}x",
        *(rates.values() if wide else ()),
    ]


def _microseconds(nanoseconds: int | None) -> str:
    if nanoseconds is None:
        return "-"
    return f"{nanoseconds / 1000:,.{1 if abs(nanoseconds) < 99_950 else 0}f} us"


def _rate(gigabytes: float | None) -> str:
    return "-" if gigabytes is None else f"{gigabytes:,.{4 if gigabytes < 1 else 2}f}"
