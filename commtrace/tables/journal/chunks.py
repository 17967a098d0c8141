"""Copies the streams out of one journal, which may be growing, cut short or damaged.

The file is read, not mapped: a mapping of a file that shrinks would kill the reader.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal import layout
from commtrace.tables.journal.fragments import Values, is_inside_a_value, join_fragments
from commtrace.tables.journal.header import Header, parse_header
from commtrace.tables.journal.layout import Stream


class Records(NamedTuple):
    ids: np.ndarray
    rows: np.ndarray

    def where(self, keep: np.ndarray) -> "Records":
        return self if keep.all() else Records(self.ids[keep], self.rows[keep])


def are_sound(rows: np.ndarray, times: tuple[str, ...]) -> np.ndarray:
    """False for the records that can only be damage. The first of their `times` is never unknown."""
    sound = (rows["step"] < 1 << 31) & (rows[times[0]] != 0)
    if "status" in (rows.dtype.names or ()):
        sound &= rows["status"] < len(layout.STATUSES)
    for name in times:
        sound &= rows[name].view(np.uint64) < layout.MAX_MONOTONIC_NS
    return sound


@dataclass(frozen=True)
class Contents:
    header: Header  # as it was after the records were copied
    records: dict[Stream, Records]
    expected: dict[Stream, int]  # how many records a whole file would have given
    attachments: Values
    definitions: Values
    reused: bool  # chunks have been, at the size limit
    truncated: bool
    damaged: bool


class _Chunk(NamedTuple):
    offset: int
    stream: int
    used: int
    serial: int
    first_id: int


def read_contents(header: Header) -> Contents:
    try:
        with header.path.open("rb", buffering=0) as file:
            return _Copier(file.fileno(), header).copy()
    except OSError as error:
        raise CommtraceError(f"cannot read {header.path}: {error.strerror}") from None


class _Copier:
    def __init__(self, descriptor: int, header: Header) -> None:
        self._descriptor = descriptor
        self._path = header.path
        self._before = self._header()
        self._live = self._before.state == "open"
        self._damaged = False

    def copy(self) -> Contents:
        before = self._before
        size = os.fstat(self._descriptor).st_size
        chunks = self._chunks()
        dtypes = layout.RECORDS | layout.ASIDES
        records = {stream: self._records(chunks, stream, dtype) for stream, dtype in dtypes.items()}
        # What a record points to is written before it, so it must be read after it.
        chunks = self._chunks() if self._live else chunks
        attachments, definitions = (self._values(chunks, s) for s in (Stream.ATTACHMENTS, Stream.DEFINITIONS))
        after = self._header() if self._live else before
        expected = {stream: before.written[stream] - before.dropped[stream] for stream in layout.RECORDS}
        if (after.written, after.dropped) != (before.written, before.dropped):
            # The counters of a file that moved on say nothing about what the copy should hold.
            expected = {stream: len(records[stream].ids) for stream in expected}
        # A chunk is written whole before the header counts it.
        ends = [chunk.offset + layout.CHUNK_HEADER.size + chunk.used for chunk in chunks]
        needed = max([layout.HEADER_SIZE + before.chunks * before.chunk_size, *ends])
        truncated = max(size, os.fstat(self._descriptor).st_size) < needed
        reused = not (truncated or self._damaged) and bool(chunks) and chunks[-1].serial > len(chunks)
        return Contents(after, records, expected, attachments, definitions, reused, truncated, self._damaged)

    def _header(self) -> Header:
        return parse_header(self._path, os.pread(self._descriptor, layout.HEADER_SIZE, 0))

    def _chunk_at(self, offset: int) -> _Chunk | None:
        data = os.pread(self._descriptor, layout.CHUNK_HEADER.size, offset)
        if len(data) < layout.CHUNK_HEADER.size:
            return None
        return _Chunk(offset, *layout.CHUNK_HEADER.unpack(data)[:4])

    def _chunks(self) -> list[_Chunk]:
        """Those in use, oldest first."""
        size, chunk_size = os.fstat(self._descriptor).st_size, self._before.chunk_size
        chunks = []
        for offset in range(layout.HEADER_SIZE, size, chunk_size):
            chunk = self._chunk_at(offset)
            if chunk is None or chunk.stream in (0, Stream.HISTORY):
                continue
            if chunk.stream > max(Stream) or chunk.used > chunk_size - layout.CHUNK_HEADER.size:
                self._damaged = True
            else:
                chunks.append(chunk)
        return sorted(chunks, key=lambda chunk: chunk.serial)

    def _body(self, chunk: _Chunk) -> bytes:
        start = chunk.offset + layout.CHUNK_HEADER.size
        available = max(0, os.fstat(self._descriptor).st_size - start)
        return os.pread(self._descriptor, min(chunk.used, available), start)

    def _reused(self, chunk: _Chunk) -> bool:
        """Whether the writer has put something else there since the chunk was listed."""
        if not self._live:
            return False
        now = self._chunk_at(chunk.offset)
        return now is None or now.used < chunk.used or now._replace(used=chunk.used) != chunk

    def _records(self, chunks: list[_Chunk], stream: Stream, dtype: np.dtype) -> Records:
        ids, bodies, next_id = [np.empty(0, np.int64)], [], 0
        for chunk in sorted((c for c in chunks if c.stream == stream), key=lambda chunk: chunk.first_id):
            body = self._settled_body(chunk, dtype)
            if self._reused(chunk):
                continue
            if not next_id <= chunk.first_id < layout.MAX_COUNT:
                self._damaged = True
                continue
            count = len(body) // dtype.itemsize
            next_id = chunk.first_id + count
            ids.append(np.arange(chunk.first_id, next_id, dtype=np.int64))
            bodies.append(body[: count * dtype.itemsize])
        return Records(np.concatenate(ids), np.frombuffer(b"".join(bodies), dtype))

    def _settled_body(self, chunk: _Chunk, dtype: np.dtype) -> bytes:
        """A copy in which no record is finished without its end time.

        The writer sets the status last, but a copy can pass the time before that and the status after. A
        second copy holds all that was written before the statuses of the first.
        """
        body = self._body(chunk)
        if not self._live or "status" not in (dtype.names or ()):
            return body
        again = self._body(chunk)
        if again == body:
            return body
        count = min(len(body), len(again)) // dtype.itemsize
        rows = np.frombuffer(again, dtype, count).copy()
        rows["status"] = np.frombuffer(body, dtype, count)["status"]
        return rows.tobytes()

    def _values(self, chunks: list[_Chunk], stream: Stream) -> Values:
        copies, value_size = [], 0
        for chunk in (chunk for chunk in chunks if chunk.stream == stream):
            body = self._body(chunk)
            copies.append((chunk, body))
            value_size = value_size + len(body) if is_inside_a_value(body) else 0
            if value_size > layout.MAX_VALUE_SIZE:
                limit = layout.MAX_VALUE_SIZE >> 20
                raise CommtraceError(f"{self._path} is damaged: it holds a value of more than {limit} MiB")
        values, whole = join_fragments([body for chunk, body in copies if not self._reused(chunk)])
        self._damaged |= not whole
        return values
