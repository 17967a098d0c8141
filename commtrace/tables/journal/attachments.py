"""Finds the attachments of some records, without holding those of the others."""

from collections.abc import Mapping, Sequence

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Chunk, JournalFile, each
from commtrace.tables.journal.fragments import Values, join_fragments
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.sets import are_among

NO_VALUES = join_fragments([])[0]
OWNERS = (Stream.COLLECTIVES, Stream.REDISTRIBUTIONS, Stream.REPLAYS)

_BLOCK_CHUNKS = 16
_OF_REPLAYS = (Attachment.REPLAY_SEQS, Attachment.REPLAY_TIMES, Attachment.REPLAY_ERROR)
_BY_TIME = (Attachment.STACKS, Attachment.EVENT)


def owners(values: Values) -> np.ndarray:
    """The stream whose ids are the keys of each, or 0 where the key is a time."""
    streams = np.full(max(Attachment) + 2, Stream.COLLECTIVES, np.uint8)
    streams[Attachment.SHAPE] = Stream.REDISTRIBUTIONS
    streams[list(_OF_REPLAYS)] = Stream.REPLAYS
    streams[list(_BY_TIME)] = 0
    return streams.take(values.kinds, mode="clip")


def are_attached(values: Values, ids: Mapping[Stream, np.ndarray]) -> np.ndarray:
    """Whether each belongs to one of the records with those ids, which are in order."""
    streams, attached = owners(values), np.zeros(len(values.keys), bool)
    for stream in OWNERS:
        own = np.flatnonzero(streams == stream)
        attached[own] = are_among(values.keys[own], ids[stream])
    return attached


def only(values: Values, keep: np.ndarray) -> Values:
    """A copy that lets go of the bytes of the others."""
    if keep.all():
        return values
    sizes = (values.lengths[keep] + 7) // 8
    starts = np.cumsum(sizes) - sizes
    words = np.repeat(values.starts[keep] // 8 - starts, sizes) + np.arange(sizes.sum())
    data = np.frombuffer(values.data, "<i8")[words].tobytes()
    return Values(data, values.kinds[keep], values.keys[keep], starts * 8, values.lengths[keep])


def joined(pieces: Sequence[Values]) -> Values:
    pieces = [piece for piece in pieces if len(piece.keys)]
    if len(pieces) <= 1:
        return pieces[0] if pieces else NO_VALUES
    offsets = np.cumsum([0, *(len(piece.data) for piece in pieces)])
    return Values(
        b"".join(piece.data for piece in pieces),
        np.concatenate([piece.kinds for piece in pieces]),
        np.concatenate([piece.keys for piece in pieces]),
        np.concatenate([piece.starts + offset for piece, offset in zip(pieces, offsets, strict=False)]),
        np.concatenate([piece.lengths for piece in pieces]),
    )


class AttachmentIndex:
    """The lowest and highest keys in each block of chunks. It takes one pass: an error can come late."""

    def __init__(self, file: JournalFile, chunks: np.ndarray) -> None:
        self._chunks = chunks
        starts = range(0, len(chunks), _BLOCK_CHUNKS)
        self._keys = {stream: np.tile([0, -1], (len(starts), 1)) for stream in OWNERS}
        self.oldest_seqs = layout.MAX_COUNT  # the first replay that still has them
        self.splits = 0  # how many calls have them
        by_time = []
        for block in range(len(starts)):
            values = self._block(file, block)
            streams = owners(values)
            for stream in OWNERS:
                if len(keys := values.keys[streams == stream]):
                    self._keys[stream][block] = keys.min(), keys.max()
            seqs = values.keys[values.kinds == Attachment.REPLAY_SEQS]
            self.oldest_seqs = int(seqs.min(initial=self.oldest_seqs))
            self.splits += int(np.isin(values.kinds, (Attachment.SPLITS, Attachment.IN_SPLITS)).sum())
            by_time.append(only(values, streams == 0))
        self.by_time = joined(by_time)  # stacks and events

    def of(self, file: JournalFile, ids: Mapping[Stream, np.ndarray]) -> Values:
        """Those of the records with these ids, which are in order."""
        needed = np.any(
            [
                ids[stream].searchsorted(keys[:, 1], "right") > ids[stream].searchsorted(keys[:, 0])
                for stream, keys in self._keys.items()
            ],
            axis=0,
        )
        blocks = (self._block(file, block) for block in np.flatnonzero(needed).tolist())
        return joined([only(values, are_attached(values, ids)) for values in blocks])

    def _block(self, file: JournalFile, block: int) -> Values:
        """The values that begin in it."""
        end = (block + 1) * _BLOCK_CHUNKS
        chunks = list(each(self._chunks[end - _BLOCK_CHUNKS : end]))
        for index in range(end, len(self._chunks)):
            chunk = Chunk._make(self._chunks[index].tolist())
            head = file.body(chunk._replace(used=min(chunk.used, layout.FRAGMENT_HEADER.size)))
            length, _, marks, _ = layout.FRAGMENT_HEADER.unpack(
                head.ljust(layout.FRAGMENT_HEADER.size, b"\1")
            )
            if marks & layout.FIRST_FRAGMENT:
                break
            size = layout.FRAGMENT_HEADER.size + (length + 7) // 8 * 8
            chunks.append(chunk._replace(used=min(chunk.used, size)))
            if marks & layout.LAST_FRAGMENT:
                break
        return file.values(chunks)
