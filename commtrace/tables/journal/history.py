"""Reads what outlives a journal's records: the summaries of its steps, and its totals by call site."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Chunk, read_chunk
from commtrace.tables.journal.fragments import Values, join_fragments, unfinished_value
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.layout import Kept, Stream
from commtrace.tables.journal.varints import decode_varints

COUNTED_STREAMS = (Stream.COLLECTIVES, Stream.REDISTRIBUTIONS, Stream.REPLAYS)
# A live writer can replace the generation that is being read.
_ATTEMPTS = 20
_FOLLOWED_ROWS = 256
_STEPS, _LENGTH = layout.SUMMARY.index("steps"), layout.SUMMARY.index("length_ns")


@dataclass(frozen=True)
class History:
    start_ns: int = 0
    complete_until_ns: int = 0
    summaries: np.ndarray = field(default_factory=lambda: np.empty((0, len(layout.SUMMARY)), np.int64))
    # The totals are those of all records with lower ids. This is empty until a record has to be dropped.
    counted: dict[Stream, int] = field(default_factory=dict)
    totals: np.ndarray = field(default_factory=lambda: np.empty((0, len(layout.TOTAL)), np.int64))
    # What the rows before `summaries` come to, where those are left out.
    rows_before: int = 0
    steps_before: int = 0
    time_before_ns: int = 0

    def last(self, count: int) -> "History":
        """So many rows of summaries, and no totals."""
        earlier = self.summaries[:-count]
        return History(
            self.start_ns,
            self.complete_until_ns,
            self.summaries[-count:].copy(),
            rows_before=self.rows_before + len(earlier),
            steps_before=self.steps_before + int(earlier[:, _STEPS].sum()),
            time_before_ns=self.time_before_ns + int(earlier[:, _LENGTH].sum()),
        )


def read_history(header: Header) -> History:
    """To be read after the records, so that it counts all that were dropped meanwhile."""
    try:
        with header.path.open("rb", buffering=0) as file:
            for _ in range(_ATTEMPTS if header.state == "open" else 1):
                offsets = range(layout.HEADER_SIZE, os.fstat(file.fileno()).st_size, header.chunk_size)
                generations = _generations(file.fileno(), offsets)
                for number in sorted(generations, reverse=True):
                    bodies = _bodies(file.fileno(), header.chunk_size, number, generations[number])
                    if history := _parse(join_fragments(bodies)[0], History()):
                        return history
                if not generations:
                    break
    except OSError as error:
        raise CommtraceError(f"cannot read {header.path}: {error.strerror}") from None
    return History()


class LatestSummaries:
    """Follows the end of a live journal's summaries, at a cost that does not grow with the job's age."""

    def __init__(self) -> None:
        self._history = History()
        self._generation = self._chunk = self._used = 0  # how far it has come

    def read(self, header: Header, offsets: Iterable[int]) -> History:
        """`offsets` include those of the history's chunks. It gives what it had while they cannot be read."""
        with suppress(OSError), header.path.open("rb", buffering=0) as file:
            generations = _generations(file.fileno(), offsets)
            for number in sorted(generations, reverse=True):
                bodies_from = partial(_bodies, file.fileno(), header.chunk_size, number, generations[number])
                goes_on = number == self._generation and self._take(
                    number, bodies_from(self._chunk), self._history, self._chunk, self._used
                )
                if goes_on or self._take(number, bodies_from(0), History(), 0, 0):
                    break
        return self._history

    def _take(self, generation: int, bodies: list[bytes], earlier: History, chunk: int, used: int) -> bool:
        """Whether the bodies, from that place on, are enough to go on from `earlier`."""
        if not bodies or unfinished_value(new := [bodies[0][used:], *bodies[1:]]):
            return used > 0  # it is being written, and will be read next time
        values = join_fragments(new)[0]
        if (values.keys[values.kinds == Kept.SUMMARIES] < earlier.rows_before).any():
            return False  # older rows were merged
        history = _parse(values, earlier) or (earlier if used else None)
        if history:
            self._history, self._generation = history.last(_FOLLOWED_ROWS), generation
            self._chunk, self._used = chunk + len(bodies) - 1, len(bodies[-1])
        return history is not None


def _place(chunk: Chunk | None) -> tuple[int, int] | None:
    """A chunk of the history has its generation and its position there for its serial and its first id."""
    return (chunk.serial, chunk.first_id) if chunk and chunk.stream == Stream.HISTORY else None


def _generations(descriptor: int, offsets: Iterable[int]) -> dict[int, dict[int, int]]:
    """The offsets of each one's chunks, by their position in it."""
    generations: dict[int, dict[int, int]] = defaultdict(dict)
    for offset in offsets:
        if place := _place(read_chunk(descriptor, offset)):
            generations[place[0]][place[1]] = offset
    return generations


def _bodies(
    descriptor: int, chunk_size: int, number: int, offsets: dict[int, int], first: int = 0
) -> list[bytes]:
    """Nothing if the writer has reused one of the chunks."""
    bodies: list[bytes] = []
    while (offset := offsets.get(first + len(bodies))) and len(bodies) * chunk_size < layout.MAX_VALUE_SIZE:
        place, before = (number, first + len(bodies)), read_chunk(descriptor, offset)
        if before is None or _place(before) != place:
            return []
        used = min(before.used, chunk_size - layout.CHUNK_HEADER.size)
        bodies.append(os.pread(descriptor, used, offset + layout.CHUNK_HEADER.size))
        if _place(read_chunk(descriptor, offset)) != place:
            return []
    return bodies


def _parse(values: Values, earlier: History) -> History | None:
    """None without a whole value of summaries. A generation's first follows its totals."""
    times, rows, length = None, earlier.summaries.copy(), len(earlier.summaries)
    for key, numbers in _numbers(values, Kept.SUMMARIES):
        position, new = key - earlier.rows_before, _rows(numbers[2:], len(layout.SUMMARY))
        if new is None or len(numbers) < 2 or not 0 <= position <= length:
            break
        times, length = numbers[:2].tolist(), position + len(new)
        if length > len(rows):
            rows = np.resize(rows, (2 * length, len(layout.SUMMARY)))
        rows[position:length] = new
    if times is None:
        return None
    history = replace(earlier, start_ns=times[0], complete_until_ns=times[1], summaries=rows[:length])
    for _, value in list(values.items(Kept.TOTALS))[-1:]:
        ids, rest = np.split(decode_varints(value)[0], [len(COUNTED_STREAMS)])
        totals = _rows(rest, len(layout.TOTAL))
        if totals is not None and len(ids) == len(COUNTED_STREAMS):
            counted = dict(zip(COUNTED_STREAMS, ids.tolist(), strict=True))
            return replace(history, counted=counted, totals=totals)
    return history


def _numbers(values: Values, kind: Kept) -> list[tuple[int, np.ndarray]]:
    """Decoded all at once, since there can be a small value for each heartbeat of several hours."""
    items = list(values.items(kind))
    numbers, ends = decode_varints(b"".join(value for _, value in items))
    parts = np.split(numbers, ends.searchsorted(np.cumsum([len(value) for _, value in items])))
    return [(key, part) for (key, _), part in zip(items, parts, strict=False)]


def _rows(numbers: np.ndarray, width: int) -> np.ndarray | None:
    return None if len(numbers) % width else numbers.reshape(-1, width)
