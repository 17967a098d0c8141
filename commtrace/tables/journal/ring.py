"""Keeps track of a live journal's chunks, without listing them all again and again."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.attachments import NO_VALUES
from commtrace.tables.journal.chunks import CHUNK, STREAMS, Chunk, JournalFile, each
from commtrace.tables.journal.fragments import Values, join_fragments, unfinished_value
from commtrace.tables.journal.layout import Stream


class Ring:
    """A new chunk lies at the end of the file, or takes the place of some stream's oldest."""

    def __init__(self, file: JournalFile) -> None:
        self.history: set[int] = set()  # the offsets of the chunks that have held it
        self.list_all(file)

    def list_all(self, file: JournalFile) -> None:
        size = file.header.chunk_size
        offsets = np.arange(layout.HEADER_SIZE, file.size() - layout.CHUNK_HEADER.size + 1, size)
        chunks = file.chunks()[0]
        self.chunks = {stream: chunks[chunks["stream"] == stream] for stream in STREAMS}  # oldest first
        self._end = layout.HEADER_SIZE + len(offsets) * size
        self._unused = np.setdiff1d(offsets, chunks["offset"]).tolist()  # such as one that is being begun

    def update(self, file: JournalFile) -> None:
        size, offsets = file.header.chunk_size, self._unused
        added = range(self._end, file.size() - layout.CHUNK_HEADER.size + 1, size)
        offsets += added
        self._end += len(added) * size
        for stream, chunks in self.chunks.items():
            gone = 0
            while gone < len(chunks) and current(file, Chunk._make(chunks[gone].tolist())) is None:
                gone += 1
            offsets += chunks["offset"][:gone].tolist()
            self.chunks[stream] = chunks[gone:]
        found, self._unused = [], []
        for offset in offsets:
            chunk = file.chunk_at(offset)
            if chunk is None or chunk.stream == 0:
                self._unused.append(offset)
            elif chunk.stream in self.chunks:
                found.append(chunk)
            elif chunk.stream == Stream.HISTORY:
                self.history.add(offset)
        for number in {chunk.stream for chunk in found}:
            stream, new = (
                Stream(number),
                np.array([chunk for chunk in found if chunk.stream == number], CHUNK),
            )
            chunks = np.concatenate([self.chunks[stream].view(np.uint8), new.view(np.uint8)]).view(CHUNK)
            # Whatever was begun since the last update is newer than all but the last few.
            recent = chunks[-2 * len(new) - 1 :]
            recent[:] = recent[np.argsort(recent["serial"], kind="stable")]
            self.chunks[stream] = chunks

    def from_id(self, stream: Stream, record: int) -> np.ndarray:
        """The chunk that holds that record or will, and the later ones."""
        chunks = self.chunks[stream]
        return chunks[max(_last_up_to(chunks["first_id"], record), 0) :]


def _last_up_to(numbers: np.ndarray, number: int) -> int:
    """NumPy's own search would first copy a column whose items do not adjoin."""
    return bisect_right(numbers, number) - 1


def current(file: JournalFile, chunk: Chunk) -> Chunk | None:
    """The chunk with as much as it holds now, or None if it is no longer there."""
    now = file.chunk_at(chunk.offset)
    if now is None or now._replace(used=chunk.used) != chunk:
        return None
    return now if now.used <= file.header.chunk_size - layout.CHUNK_HEADER.size else None


def still_there(file: JournalFile, chunks: np.ndarray) -> Iterator[Chunk]:
    return filter(None, (current(file, chunk) for chunk in each(chunks)))


class NewValues:
    """Reads each value of a stream of fragments once."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._serial, self._used = 0, 0  # how far it has come
        self._begun: list[bytes] = []  # the fragments of a value whose last has not come

    def read(self, file: JournalFile, ring: Ring, before_serial: int = layout.MAX_COUNT) -> Values:
        chunks, bodies = ring.chunks[self._stream], []
        unread = slice(
            _last_up_to(chunks["serial"], self._serial - 1) + 1,
            _last_up_to(chunks["serial"], before_serial) + 1,
        )
        for chunk in still_there(file, chunks[unread]):
            skip = min(self._used, chunk.used) if chunk.serial == self._serial else 0
            body = file.body(chunk, skip)
            if body and not file.is_reused(chunk):
                bodies.append(body)
                self._serial, self._used = chunk.serial, skip + len(body)
        if not bodies:
            return NO_VALUES
        bodies = [*self._begun, *bodies]
        is_full = self._used == file.header.chunk_size - layout.CHUNK_HEADER.size
        self._begun = unfinished_value(bodies) if is_full else []
        values, is_whole = join_fragments(bodies)
        file.damaged |= not is_whole
        return values
