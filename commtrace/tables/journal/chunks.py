"""Copies chunks out of one journal, which may be growing, cut short or damaged.

The file is read, not mapped: a mapping of a file that shrinks would kill the reader.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal import layout
from commtrace.tables.journal.fragments import Values, is_inside_a_value, join_fragments
from commtrace.tables.journal.header import Header, parse_header
from commtrace.tables.journal.layout import Stream

DTYPES = layout.RECORDS | layout.ASIDES
CHUNK = np.dtype(
    [("stream", "<u4"), ("used", "<u4"), ("serial", "<u8"), ("first_id", "<u8"), ("offset", "<i8")]
)
# Those whose chunks are begun in one order, and reused in it.
STREAMS = (*DTYPES, Stream.ATTACHMENTS, Stream.DEFINITIONS)
_HEAD_SIZE = max(dtype.itemsize for dtype in DTYPES.values())


class Records(NamedTuple):
    ids: np.ndarray
    rows: np.ndarray

    @classmethod
    def none(cls, stream: Stream) -> "Records":
        return cls(np.empty(0, np.int64), np.empty(0, DTYPES[stream]))

    @classmethod
    def joined(cls, pieces: Sequence["Records"]) -> "Records":
        """Those of several, of which there is at least one, one after another."""
        if len(pieces) == 1:
            return pieces[0]
        # NumPy copies structured rows field by field, unless they are viewed as plain bytes.
        rows = np.concatenate([piece.rows.view(np.uint8) for piece in pieces]).view(pieces[0].rows.dtype)
        return cls(np.concatenate([piece.ids for piece in pieces]), rows)

    def where(self, keep: np.ndarray) -> "Records":
        return self if keep.all() else self.at(np.flatnonzero(keep))

    def at(self, positions: np.ndarray) -> "Records":
        return Records(self.ids[positions], self.rows.take(positions))

    def including(self, others: "Records") -> "Records":
        """Those of both, in order and each once."""
        if not len(others.ids):
            return self
        both = Records.joined([self, others])
        return both.at(np.unique(both.ids, return_index=True)[1])


def are_sound(rows: np.ndarray, times: tuple[str, ...]) -> np.ndarray:
    """False for the records that can only be damage. The first of their `times` is never unknown."""
    sound = (rows["step"] < 1 << 31) & (rows[times[0]] != 0)
    if "status" in (rows.dtype.names or ()):
        sound &= rows["status"] < len(layout.STATUSES)
    for name in times:
        sound &= rows[name].view(np.uint64) < layout.MAX_MONOTONIC_NS
    return sound


class Chunk(NamedTuple):
    """A row of an array of `CHUNK`."""

    stream: int
    used: int
    serial: int
    first_id: int
    offset: int


def read_chunk(descriptor: int, offset: int) -> Chunk | None:
    """Its header, or None past the end of the file."""
    data = os.pread(descriptor, layout.CHUNK_HEADER.size, offset)
    if len(data) < layout.CHUNK_HEADER.size:
        return None
    return Chunk._make((*layout.CHUNK_HEADER.unpack(data)[:4], offset))


def each(chunks: np.ndarray) -> Iterator[Chunk]:
    return map(Chunk._make, chunks.tolist())


@contextmanager
def opened(path: Path, header: Header | None = None) -> Iterator["JournalFile"]:
    """A `header` that has just been read saves parsing it again."""
    try:
        with path.open("rb", buffering=0) as file:
            yield JournalFile(file.fileno(), path, header)
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None


class JournalFile:
    """An open journal. `damaged` and `cut` say what was wrong with whatever has been read of it."""

    def __init__(self, descriptor: int, path: Path, header: Header | None) -> None:
        self._descriptor, self._path = descriptor, path
        self.header = header or self.read_header()
        # Whether the writer may have changed a chunk since it was listed.
        self.live = self.header.state == "open"
        self.damaged = False
        self.cut: Counter[Stream] = Counter()  # records that were listed, and lie past the end of the file

    def read_header(self) -> Header:
        return parse_header(self._path, os.pread(self._descriptor, layout.HEADER_SIZE, 0))

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def chunk_at(self, offset: int) -> Chunk | None:
        return read_chunk(self._descriptor, offset)

    def chunks(self) -> tuple[np.ndarray, np.ndarray]:
        """Those in use, oldest first, and for each a row with the first bytes of its body."""
        size, width = self.header.chunk_size, layout.CHUNK_HEADER.size + _HEAD_SIZE
        offsets = range(layout.HEADER_SIZE, self.size() - layout.CHUNK_HEADER.size + 1, size)
        # Where the file is not in memory, this lets the disk fetch many at once.
        for offset in offsets if hasattr(os, "posix_fadvise") else ():
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, offset, width, os.POSIX_FADV_WILLNEED)
        data = b"".join(os.pread(self._descriptor, width, offset).ljust(width, b"\0") for offset in offsets)
        table = np.frombuffer(data, np.uint8).reshape(-1, width)
        chunks = table[:, : layout.CHUNK_HEADER.size].copy().view(CHUNK).ravel()
        chunks["offset"] = offsets
        in_use = chunks["stream"] != 0
        possible = (chunks["stream"] <= max(Stream)) & (chunks["used"] <= size - layout.CHUNK_HEADER.size)
        self.damaged |= bool((in_use & ~possible).any())
        order = np.flatnonzero(in_use & possible & np.isin(chunks["stream"], STREAMS))
        order = order[np.argsort(chunks["serial"][order], kind="stable")]
        return chunks[order], table[order, layout.CHUNK_HEADER.size :]

    def body(self, chunk: Chunk, skip: int = 0) -> bytes:
        start = chunk.offset + layout.CHUNK_HEADER.size + skip
        return os.pread(self._descriptor, chunk.used - skip, start)

    def is_reused(self, chunk: Chunk) -> bool:
        """Whether the writer has put something else there since the chunk was listed."""
        if not self.live:
            return False
        now = self.chunk_at(chunk.offset)
        return now is None or now.used < chunk.used or now._replace(used=chunk.used) != chunk

    def records(self, stream: Stream, chunks: Iterable[Chunk], first_id: int = 0) -> Records:
        """Those from `first_id` on, of chunks that are in order. One that has been reused gives none."""
        dtype = DTYPES[stream]
        ids, bodies = [np.empty(0, np.int64)], []
        for chunk in chunks:
            first = max(first_id, chunk.first_id)
            body = self._settled_body(chunk, dtype, (first - chunk.first_id) * dtype.itemsize)
            if not self.is_reused(chunk):
                count = len(body) // dtype.itemsize
                self.cut[stream] += chunk.first_id + chunk.used // dtype.itemsize - first - count
                ids.append(np.arange(first, first + count, dtype=np.int64))
                bodies.append(body[: count * dtype.itemsize])
        return Records(np.concatenate(ids), np.frombuffer(b"".join(bodies), dtype))

    def _settled_body(self, chunk: Chunk, dtype: np.dtype, skip: int) -> bytes:
        """A copy in which no record is finished without its end time.

        The writer sets the status last, but a copy can pass the time before that and the status after. A
        second copy holds all that was written before the statuses of the first. So too for the flag of a
        wait, and the time that it blocked.
        """
        body = self.body(chunk, skip)
        if not self.live or "status" not in (dtype.names or ()):
            return body
        again = self.body(chunk, skip)
        if again == body:
            return body
        count = min(len(body), len(again)) // dtype.itemsize
        rows = np.frombuffer(again, dtype, count).copy()
        for name in ("status", "flags"):
            rows[name] = np.frombuffer(body, dtype, count)[name]
        return rows.tobytes()

    def values(self, chunks: Iterable[Chunk]) -> Values:
        """The attachments or definitions that lie wholly in those chunks."""
        copies, value_size = [], 0
        for chunk in chunks:
            body = self.body(chunk)
            copies.append((chunk, body))
            value_size = value_size + len(body) if is_inside_a_value(body) else 0
            if value_size > layout.MAX_VALUE_SIZE:
                limit = layout.MAX_VALUE_SIZE >> 20
                raise CommtraceError(f"{self._path} is damaged: it holds a value of more than {limit} MiB")
        values, whole = join_fragments([body for chunk, body in copies if not self.is_reused(chunk)])
        self.damaged |= not whole
        return values
