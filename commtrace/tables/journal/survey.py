"""What only a pass over all of a journal's calls can tell. It is made once, if a part needs it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from commtrace.tables.journal.attachments import NO_VALUES
from commtrace.tables.journal.chunks import JournalFile
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.index import Journal
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.places import (
    MOST_UNFINISHED,
    NO_KEY,
    Channels,
    Places,
    are_unfinished,
    counted_on,
    note_last_calls,
)
from commtrace.tables.journal.sets import are_among


class _Block(NamedTuple):
    stream: Stream
    chunks: slice
    # For each of its channels, in order.
    lowest_keys: np.ndarray
    highest_keys: np.ndarray
    # Each tag of its messages, and how many came before with that one.
    tags: np.ndarray
    earlier: np.ndarray


class Survey:
    """Calls are named by their owners, as in `Places`."""

    def __init__(self, journal: Journal, channels: Channels) -> None:
        self._journal, self._channels = journal, channels
        self._blocks: list[_Block] = []
        unfinished, counts = np.empty(0, np.int64), dict[int, int]()
        last_calls: dict[int, tuple[int, int]] = {}
        with journal.opened() as file:
            for stream, chunks in self._slices():
                contents = self._copy(file, stream, chunks)
                records, places = contents.records[stream], channels.places(contents)
                ids = records.ids[are_unfinished(records)]
                unfinished = np.append(unfinished, ids if stream == Stream.COLLECTIVES else ~ids)
                if len(unfinished) > 2 * MOST_UNFINISHED:
                    unfinished = np.append(unfinished[:MOST_UNFINISHED], unfinished[-MOST_UNFINISHED:])

                note_last_calls(places, last_calls)
                messages = _messages(places)[1]
                tags, firsts = np.unique(messages, return_index=True)
                earlier = counted_on(messages, counts)[firsts]
                self._blocks.append(_Block(stream, chunks, *places.key_ranges, tags, earlier))
        self.unfinished = unfinished
        self.last_calls = np.array([owner for _, owner in last_calls.values()], np.int64)  # of each channel

    def find(self, file: JournalFile, keys: np.ndarray) -> np.ndarray:
        """The calls that have those keys, which are in order."""
        found = [np.empty(0, np.int64)]
        for block in self._blocks:
            if (keys.searchsorted(block.highest_keys, "right") > keys.searchsorted(block.lowest_keys)).any():
                places = self._channels.places(self._copy(file, block.stream, block.chunks))
                found.append(places.owners[are_among(places.keys, keys)])
        return np.concatenate(found)

    def messages(self, file: JournalFile, ids: np.ndarray) -> np.ndarray:
        """Ids of sends and receives, those in `ids` among them, and how many with its tag precede each."""
        holding, numbered = self._journal.streams[Stream.COLLECTIVES].holding(ids), []
        for block in self._blocks:
            if len(block.tags) and holding[block.chunks].any():
                owners, tags = _messages(self._channels.places(self._copy(file, block.stream, block.chunks)))
                earlier = dict(zip(block.tags.tolist(), block.earlier.tolist(), strict=True))
                numbered.append([owners, counted_on(tags, earlier)])
        return np.hstack([np.empty((2, 0), np.int64), *numbered])

    def _slices(self) -> Iterator[tuple[Stream, slice]]:
        journal = self._journal
        for stream in (Stream.COLLECTIVES, Stream.REPLAYS):
            index, size = journal.streams[stream], journal.block_chunks(stream)
            oldest = journal.oldest_kept[stream]
            for first in range(
                int((index.first_ids + index.counts <= oldest).sum()), len(index.chunks), size
            ):
                yield stream, slice(first, first + size)

    def _copy(self, file: JournalFile, stream: Stream, chunks: slice) -> Contents:
        records = {stream: self._journal.records(file, stream, chunks)}
        # A replay's `seq` is in an attachment.
        attachments = self._journal.attached_to(file, records) if stream == Stream.REPLAYS else NO_VALUES
        return self._journal.contents(file, records, attachments)


def _messages(places: Places) -> tuple[np.ndarray, np.ndarray]:
    has_tag = (places.tags != NO_KEY) & (places.owners >= 0)
    return places.owners[has_tag], places.tags[has_tag]
