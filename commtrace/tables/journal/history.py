"""Reads what outlives a journal's records: the summaries of its steps, and its totals by call site."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal import layout
from commtrace.tables.journal.fragments import Values, join_fragments
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.layout import Kept, Stream
from commtrace.tables.journal.varints import decode_varints

COUNTED_STREAMS = (Stream.COLLECTIVES, Stream.REDISTRIBUTIONS, Stream.REPLAYS)
# A live writer can replace the generation that is being read.
_ATTEMPTS = 20


@dataclass(frozen=True)
class History:
    start_ns: int = 0
    complete_until_ns: int = 0
    summaries: np.ndarray = field(default_factory=lambda: np.empty((0, len(layout.SUMMARY)), np.int64))
    # The totals are those of all records with lower ids. This is empty until a record has to be dropped.
    counted: dict[Stream, int] = field(default_factory=dict)
    totals: np.ndarray = field(default_factory=lambda: np.empty((0, len(layout.TOTAL)), np.int64))


def read_history(header: Header) -> History:
    """To be read after the records, so that it counts all that were dropped meanwhile."""
    try:
        with header.path.open("rb", buffering=0) as file:
            for _ in range(_ATTEMPTS if header.state == "open" else 1):
                generations = _generations(file.fileno(), header.chunk_size)
                for number in sorted(generations, reverse=True):
                    bodies = _bodies(file.fileno(), header.chunk_size, number, generations[number])
                    if history := _parse(join_fragments(bodies)[0]):
                        return history
                if not generations:
                    break
    except OSError as error:
        raise CommtraceError(f"cannot read {header.path}: {error.strerror}") from None
    return History()


def _chunk_header(descriptor: int, offset: int) -> tuple[int, ...]:
    size = layout.CHUNK_HEADER.size
    return layout.CHUNK_HEADER.unpack(os.pread(descriptor, size, offset).ljust(size, b"\0"))[:4]


def _generations(descriptor: int, chunk_size: int) -> dict[int, dict[int, int]]:
    """The offsets of each one's chunks, by their position in it."""
    generations: dict[int, dict[int, int]] = defaultdict(dict)
    for offset in range(layout.HEADER_SIZE, os.fstat(descriptor).st_size, chunk_size):
        stream, _, number, position = _chunk_header(descriptor, offset)
        if stream == Stream.HISTORY:
            generations[number][position] = offset
    return generations


def _bodies(descriptor: int, chunk_size: int, number: int, offsets: dict[int, int]) -> list[bytes]:
    """Nothing if the writer has reused one of the chunks."""
    bodies: list[bytes] = []
    while (offset := offsets.get(len(bodies))) and len(bodies) * chunk_size < layout.MAX_VALUE_SIZE:
        before = _chunk_header(descriptor, offset)
        used = min(before[1], chunk_size - layout.CHUNK_HEADER.size)
        body = os.pread(descriptor, used, offset + layout.CHUNK_HEADER.size)
        for stream, _, *place in (before, _chunk_header(descriptor, offset)):
            if (stream, *place) != (Stream.HISTORY, number, len(bodies)):
                return []
        bodies.append(body)
    return bodies


def _parse(values: Values) -> History | None:
    """None for a generation whose first summaries, which follow its totals, are not whole."""
    times, rows, length = None, np.empty((0, len(layout.SUMMARY)), np.int64), 0
    for position, numbers in _numbers(values, Kept.SUMMARIES):
        new = _rows(numbers[2:], len(layout.SUMMARY))
        if new is None or len(numbers) < 2 or not 0 <= position <= length:
            break
        times, length = numbers[:2].tolist(), position + len(new)
        if length > len(rows):
            rows = np.resize(rows, (2 * length, len(layout.SUMMARY)))
        rows[position:length] = new
    if times is None:
        return None
    for _, value in list(values.items(Kept.TOTALS))[-1:]:
        ids, rest = np.split(decode_varints(value)[0], [len(COUNTED_STREAMS)])
        totals = _rows(rest, len(layout.TOTAL))
        if totals is not None and len(ids) == len(COUNTED_STREAMS):
            counted = dict(zip(COUNTED_STREAMS, ids.tolist(), strict=True))
            return History(times[0], times[1], rows[:length], counted, totals)
    return History(times[0], times[1], rows[:length])


def _numbers(values: Values, kind: Kept) -> list[tuple[int, np.ndarray]]:
    """Decoded all at once, since there can be a small value for each heartbeat of several hours."""
    items = list(values.items(kind))
    numbers, ends = decode_varints(b"".join(value for _, value in items))
    parts = np.split(numbers, ends.searchsorted(np.cumsum([len(value) for _, value in items])))
    return [(key, part) for (key, _), part in zip(items, parts, strict=False)]


def _rows(numbers: np.ndarray, width: int) -> np.ndarray | None:
    return None if len(numbers) % width else numbers.reshape(-1, width)
