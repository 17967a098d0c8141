"""Cuts tables into windows of rows, so that an export works on a few at a time however long the run is.

What still grows with the run:

- each call's place among the members of its match: 1 byte a call, or 2 once a match has over 32 members;
- the steps of the rank being written: about 25 bytes a step;
- the graph and the critical path, unless the timeline is too long to have one;
- the sends whose ends are only bounds: 16 bytes each;
- the phases and modules of the longest step, while they are pieced together;
- the size warning, until the writing begins: about 250 bytes for each step of each rank;
- calls that start after later ones, as on a device that lags its host, which are held until their time.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import polars as pl

from commtrace.analysis.calls import NEVER

_WINDOW_ROWS = 16_384
_MOST_MERGED = 16

_Content = TypeVar("_Content")


def windows(table: pl.DataFrame) -> Iterator[tuple[int, pl.DataFrame]]:
    """Views of consecutive rows, each with the number of its first."""
    return ((first, window_at(table, first)) for first in range(0, table.height, _WINDOW_ROWS))


def windows_of_steps(table: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The same for one rank's rows, but each view runs on to the end of a step."""
    first = end = 0
    for length in table["step"].rle().struct.field("len"):
        end += length
        if end - first >= _WINDOW_ROWS or end == table.height:
            yield table.slice(first, end - first)
            first = end


def window_at(table: pl.DataFrame, first: int) -> pl.DataFrame:
    return table.slice(first, _WINDOW_ROWS)


class TrackPart(NamedTuple):
    """A track's part of some consecutive rows."""

    rows: range
    size: int  # at most this many of them are its own
    start_ns: int


def merged(shares: list[TrackPart]) -> list[TrackPart]:
    """Joins neighbours up to a window's size. Each has a fixed cost, which many sparse tracks multiply."""
    result = shares[:1]
    for share in shares[1:]:
        last = result[-1]
        rows, size = range(last.rows.start, share.rows.stop), last.size + share.size
        is_small = size <= _WINDOW_ROWS and len(rows) <= _MOST_MERGED * _WINDOW_ROWS
        if is_small and last.rows.stop == share.rows.start:
            result[-1] = TrackPart(rows, size, min(last.start_ns, share.start_ns))
        else:
            result.append(share)
    return result


@dataclass(frozen=True)
class Piece(Generic[_Content]):
    """What some rows add to a track or a counter. It is made only when its time comes."""

    start_ns: int  # nothing in it is earlier
    make: Callable[[], _Content]


def in_time_order(pieces: Iterable[Piece[_Content]]) -> Iterator[tuple[_Content, int]]:
    """Each piece's content, and the time before which no later piece has anything.

    Rows are in order of issue, which is only nearly that of time. Whoever holds back the rows at or after
    that time, until the next piece, sees them all in order.
    """
    ordered = sorted(pieces, key=lambda piece: piece.start_ns)
    for following, piece in enumerate(ordered, 1):
        yield piece.make(), ordered[following].start_ns if following < len(ordered) else NEVER
