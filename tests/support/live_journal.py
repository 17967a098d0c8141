"""A generated journal that grows in place while it is read, as a running rank's does."""

import os
import struct
import time

from tests.support.journal_writer import (
    _DEFINITIONS,
    _HISTORY,
    _RECORD_SIZES,
    _SUMMARY,
    JournalWriter,
    _varints,
)

_HEADER_SIZE, _CHUNK_HEAD = 4096, 32


class LiveJournal(JournalWriter):
    """On this machine's clock. At its size limit it reuses the oldest chunk, and keeps no totals of it."""

    def __init__(self, folder, rank, world_size, **options):
        clock = {"start_ns": time.monotonic_ns(), "unix_start_ns": time.time_ns()}
        super().__init__(folder, rank, world_size, state="open", **(clock | options))
        self._file = os.open(super().close(), os.O_WRONLY)
        self._slots, self._serial = 0, 0
        self._places = {}  # of each chunk that may still grow: its slot, and how much of it is in the file
        self._reusable = []  # the slot, stream and length of each full chunk, oldest first
        self._generation, self._history_length, self._rows_stored = 1, 0, 0

    def store_summaries(self, now_ns, first_row=None):
        """Publishes the rows from that one on, by default the new ones. Row 0 begins a generation."""
        first_row = self._rows_stored if first_row is None else first_row
        if first_row == 0 and self._rows_stored:
            self._finished.append(self._current.pop(_HISTORY))
            self._generation, self._history_length = self._generation + 1, 0
        numbers = [self.start_ns, now_ns, *self._summaries[first_row * len(_SUMMARY) :]]
        self._fragments(_HISTORY, 1, first_row, _varints(numbers))
        self._rows_stored = len(self._summaries) // len(_SUMMARY)
        self.flush(now_ns)

    def flush(self, now_ns):
        """Publishes what has been added, and a heartbeat."""
        for chunk in sorted(self._chunks, key=lambda chunk: chunk[0] != _DEFINITIONS):
            stream, first, body = chunk
            slot, published = self._places.get(id(chunk)) or (self._begin_chunk(stream, first), 0)
            if published < len(body):
                self._write(slot, _CHUNK_HEAD + published, body[published:])
                self._write(slot, 4, struct.pack("<I", len(body)))
            self._places[id(chunk)] = slot, len(body)
        for chunk in self._finished:
            slot, length = self._places.pop(id(chunk))
            self._reusable += [(slot, chunk[0], length)] * (chunk[0] not in (_DEFINITIONS, _HISTORY))
        self._chunks, self._finished = list(self._current.values()), []
        counts = [each[stream] for each in (self._written, self._dropped) for stream in range(1, 17)]
        os.pwrite(self._file, struct.pack("<34Q", self._slots, self.size_limit, *counts), 72)
        os.pwrite(self._file, struct.pack("<q", now_ns), 48)

    def close(self):
        self.flush(time.monotonic_ns())
        os.pwrite(self._file, struct.pack("<I", 1), 24)
        os.close(self._file)
        return self.path

    def _begin_chunk(self, stream, first):
        if (self._slots + 1) * self.chunk_size > self.size_limit and self._reusable:
            slot, old, length = self._reusable.pop(0)
            self._dropped[old] += length // _RECORD_SIZES[old] if old in _RECORD_SIZES else 0
        else:
            slot, self._slots = self._slots, self._slots + 1
            os.ftruncate(self._file, _HEADER_SIZE + self._slots * self.chunk_size)
        self._serial += 1
        place = (self._generation, self._history_length) if stream == _HISTORY else (self._serial, first)
        self._history_length += stream == _HISTORY
        self._write(slot, 0, struct.pack("<IIQQ", 0, 0, *place))
        self._write(slot, 0, struct.pack("<I", stream))
        return slot

    def _write(self, slot, offset, data):
        os.pwrite(self._file, data, _HEADER_SIZE + slot * self.chunk_size + offset)
