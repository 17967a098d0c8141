"""The picture in a terminal: each box is indented under one that it waits for."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from rich.text import Text

from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.report import terminal
from commtrace.report.wait_picture.boxes import Box, Picture, short_name
from commtrace.tables.schema import Tables


def render(tables: Tables, diagnosis: Diagnosis) -> Iterator[Text]:
    """Nothing unless the job has a problem, and some rank is in a call."""
    if (picture := Picture.of(tables, diagnosis)) is None:
        return
    below = defaultdict(list)
    for above, row in pairwise(picture.rows):
        for box in row:
            # The last row can stand for a long chain, whose far end waits for no row above.
            below[next((target for target in box.targets if target in above), above[0])].append(box)

    def branch(box: Box, depth: int) -> Iterator[Text]:
        yield from _lines(box, "  " + "   " * (depth - 1) + "<- " * (depth > 0))
        for waiter in below[box]:
            yield from branch(waiter, depth + 1)

    yield terminal.heading("Who waits for whom")
    for box in (*picture.rows[0], *picture.others):
        yield from branch(box, 0)


def _lines(box: Box, indent: str) -> Iterator[Text]:
    name = terminal.plain(short_name(box.ranks), "bold red" if box.at_fault else "bold")
    words = " ".join(filter(None, ["(at fault)" * box.at_fault, box.waiting, box.doing]))
    line = Text.assemble(indent, name, " ", terminal.plain(words))
    details = terminal.plain(", ".join(box.details), "dim")
    if details and line.cell_len + 2 + details.cell_len <= terminal.WIDTH:
        yield Text.assemble(line, "  ", details)
        return
    yield line
    if details:
        yield Text.assemble(" " * (len(indent) + 2), details)
