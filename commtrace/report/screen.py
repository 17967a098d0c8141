"""Fits blocks of a report into a number of lines, however long their text is."""

from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

from commtrace.report import terminal

_Lines = list[list[Segment]]


def print_within(console: Console, blocks: Sequence[Iterable[RenderableType]], room: int) -> None:
    """Blocks get equal shares of the `room`, and what a short one leaves goes to the longer ones."""
    wrapped = [[console.render_lines(piece, pad=False) for piece in block] for block in blocks]
    (ellipsis,) = console.render_lines(terminal.plain("... more with --all", "dim"), pad=False)
    shortest_first = sorted(range(len(wrapped)), key=lambda index: sum(map(len, wrapped[index])))
    kept: dict[int, _Lines] = {}
    for index in shortest_first:
        kept[index] = _cut(wrapped[index], room // (len(wrapped) - len(kept)), ellipsis)
        room -= len(kept[index])
    for index in sorted(kept):
        for line in kept[index]:
            console.print(Segments([*line, Segment.line()]))


def _cut(pieces: list[_Lines], room: int, ellipsis: list[Segment]) -> _Lines:
    """Cuts between pieces, such as findings, unless that would leave half of the room unused."""
    lines = [line for piece in pieces for line in piece]
    if len(lines) <= room:
        return lines
    whole = 0
    for piece in pieces:
        if whole + len(piece) >= room:
            break
        whole += len(piece)
    return [*lines[: whole if 2 * whole > room else room - 1], ellipsis]
