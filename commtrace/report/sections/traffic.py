"""Bytes from each rank to each other."""

import heapq
from collections.abc import Iterator

from rich.console import RenderableType

from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun

_WIDEST_MATRIX = 8
_SHOWN_PAIRS = 5


def summarise(reported: ReportedRun) -> Report:
    traffic = reported.ledger.traffic
    rows = [row.tolist() if known else None for row, known in zip(traffic.bytes, traffic.known, strict=True)]
    return {"traffic": {"ranks_per_cell": traffic.block, "bytes": rows}}


def render(report: Report) -> Iterator[RenderableType]:
    block, matrix = report["traffic"]["ranks_per_cell"], report["traffic"]["bytes"]
    rows = {sender: row for sender, row in enumerate(matrix) if row is not None}
    if not any(map(any, rows.values())):
        return
    names = [f"{i * block}-{(i + 1) * block - 1}" if block > 1 else str(i) for i in range(len(matrix))]
    if len(matrix) <= _WIDEST_MATRIX:
        yield terminal.heading("Traffic", "as if every call sent its data directly")
        cells = ([f"rank {names[sender]}", *map(terminal.size, row)] for sender, row in rows.items())
        yield terminal.table("from", [f"to {name}" for name in names], cells)
        return
    pairs = ((size, sender, to) for sender, row in rows.items() for to, size in enumerate(row) if size)
    busiest = heapq.nlargest(_SHOWN_PAIRS, pairs, key=lambda pair: pair[0])
    yield terminal.heading("Traffic", "the busiest pairs of ranks; --json has the whole matrix")
    cells = ([f"{names[sender]} to {names[to]}", terminal.size(size)] for size, sender, to in busiest)
    yield terminal.table("ranks", ["bytes"], cells)
