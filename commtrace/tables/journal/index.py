"""One journal as it was when it was opened: where its chunks are, and which steps and times they hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from commtrace.tables.journal import layout, replays
from commtrace.tables.journal.attachments import OWNERS, AttachmentIndex
from commtrace.tables.journal.chunks import DTYPES, JournalFile, Records, each, opened
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.graphs import read_graphs
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.history import read_history
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.sets import are_among
from commtrace.tables.part import LAST_NUMBER, Ranges, meet

# For each stream whose records have a step, the time by which they are in order.
ORDER = {
    Stream.COLLECTIVES: "issue_ns",
    Stream.REDISTRIBUTIONS: "start_ns",
    Stream.STEPS: "start_ns",
    Stream.REPLAYS: "issue_ns",
    Stream.STREAM_WAITS: "issue_ns",
    Stream.SPANS: "end_ns",
}
_REPLAY_COUNTERS = ("collective_records", "redistribution_records", "replayed_collectives")
_BATCH_CHUNKS = 256
_BLOCK_ROWS = 32_768


class StreamIndex:
    """The chunks of one stream of records, in order of their ids."""

    def __init__(self, file: JournalFile, stream: Stream, chunks: np.ndarray, heads: np.ndarray) -> None:
        """`heads` has the first bytes of each chunk's body."""
        dtype = DTYPES[stream]
        room = file.size() - chunks["offset"] - layout.CHUNK_HEADER.size
        counts = np.clip(room, 0, chunks["used"]) // dtype.itemsize
        order = _in_order(file, chunks, counts)
        self.chunks, self.counts = chunks[order], counts[order]
        self.chunks["used"] = self.counts * dtype.itemsize
        self.first_ids = self.chunks["first_id"].astype(np.int64)
        self.held = int(self.counts.sum())
        self.end = int(self.first_ids[-1] + self.counts[-1]) if len(order) else 0

        # The first record of each chunk and the very last stand for the rest, which lie between them.
        last = file.records(stream, each(self.chunks[-1:]), self.end - 1).rows
        firsts = heads[order, : dtype.itemsize].copy().view(dtype).ravel()
        self.marks: dict[str, np.ndarray] = {}
        if stream in ORDER:
            marks = np.concatenate([firsts, last if len(last) else firsts[-1:]])
            self.marks = _marks(marks, stream, file.header)

    def meeting(self, steps: Ranges, start_ns: int, end_ns: int) -> np.ndarray:
        """Whether each chunk may hold a record of those steps between those times."""
        step, time = self.marks["step"], self.marks["time"]
        # Where an optimizer steps in parts, a record can have the number of the step after its own.
        in_steps = meet(np.minimum(step[:-1], step[1:]) - 1, np.maximum(step[:-1], step[1:]), steps)
        early, late = np.minimum(time[:-1], time[1:]), np.maximum(time[:-1], time[1:])
        return in_steps & (early < end_ns) & (late >= start_ns)

    def holding(self, ids: np.ndarray) -> np.ndarray:
        """Whether each chunk holds one of those ids, which are in order."""
        return ids.searchsorted(self.first_ids + self.counts) > ids.searchsorted(self.first_ids)


def _in_order(file: JournalFile, chunks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The positions of the chunks that hold records, without those whose ids can only be damage."""
    order, next_id = [], 0
    first_ids, sizes = chunks["first_id"].tolist(), counts.tolist()
    for position in np.argsort(chunks["first_id"], kind="stable").tolist():
        if next_id <= first_ids[position] < layout.MAX_COUNT:
            next_id = first_ids[position] + sizes[position]
            order += [position] * (sizes[position] > 0)
        elif not file.is_reused(next(each(chunks[position : position + 1]))):
            file.damaged = True
    return np.array(order, np.int64)


def _marks(records: np.ndarray, stream: Stream, header: Header) -> dict[str, np.ndarray]:
    steps, times = records["step"].astype(np.int64), records[ORDER[stream]]
    sound = (steps < 1 << 31) & (times > 0) & (times < layout.MAX_MONOTONIC_NS)
    if header.explicit_steps:
        steps[records["flags"] & layout.EXPLICIT_STEP == 0] = 0
    marks = {"step": steps, "time": times}
    if stream == Stream.REPLAYS:
        marks |= {name: records[name].clip(0, layout.MAX_ROWS) for name in _REPLAY_COUNTERS}
    # A damaged record takes the place of the last sound one, which widens the chunk that it begins.
    stand_ins = np.maximum.accumulate(np.where(sound, np.arange(len(sound)), -1))
    marks = {name: np.append(values, 0)[stand_ins] for name, values in marks.items()}
    if stream == Stream.SPANS:  # the first began before it ended
        marks["time"][:1] = 0
    if stream == Stream.STEPS:  # the last tells of the one that has not ended
        marks["step"][-1:], marks["time"][-1:] = LAST_NUMBER, layout.MAX_MONOTONIC_NS
    return marks


class Journal:
    def __init__(self, header: Header, definitions: Definitions) -> None:
        self.rank = max(header.rank, 0)
        with opened(header.path) as file:
            before, size = file.header, file.size()
            chunks, heads = file.chunks()
            self.streams = {
                stream: StreamIndex(file, stream, chunks[own], heads[own])
                for stream in DTYPES
                for own in [chunks["stream"] == stream]
            }
            # What a record points to is written before it, so it must be listed after it.
            chunks = file.chunks()[0] if file.live else chunks
            self._attachment_chunks = chunks[chunks["stream"] == Stream.ATTACHMENTS]
            defined = file.values(each(chunks[chunks["stream"] == Stream.DEFINITIONS]))
            self.header = file.read_header() if file.live else before
            self._live, self._damaged = file.live, file.damaged
            # A chunk is written whole before the header counts it.
            ends = chunks["offset"] + layout.CHUNK_HEADER.size + chunks["used"]
            needed = max(layout.HEADER_SIZE + before.chunks * before.chunk_size, int(ends.max(initial=0)))
            self._truncated = max(size, file.size()) < needed
        # The counters of a file that moved on say nothing about what the list should hold.
        is_still = (self.header.written, self.header.dropped) == (before.written, before.dropped)
        self._missing = {
            stream: max(written - before.dropped[stream] - self.streams[stream].held, 0) * is_still
            for stream, written in before.written.items()
        }
        has_gaps = len(chunks) > 0 and int(chunks["serial"][-1]) > len(chunks)
        self._reused = has_gaps and not (self._truncated or self._damaged)
        self.ids = definitions.add(self.rank, defined)
        self.graphs = read_graphs(defined, self.ids)
        self.graph_sizes = {key: graph.calls for key, graph in self.graphs.items()}

    @contextmanager
    def opened(self) -> Iterator[JournalFile]:
        with opened(self.header.path) as file:
            file.live |= self._live
            yield file

    def records(self, file: JournalFile, stream: Stream, chunks: np.ndarray | slice) -> Records:
        """Those of the chunks that `chunks` picks from the stream's."""
        return file.records(stream, each(self.streams[stream].chunks[chunks]))

    def block_chunks(self, stream: Stream) -> int:
        """How many chunks to take at a time in a pass over the stream. A replay stands for many calls."""
        rows = int(self.streams[stream].counts.max(initial=1))
        if stream == Stream.REPLAYS:
            rows *= max([1, *self.graph_sizes.values()])
        return max(_BLOCK_ROWS // rows, 1)

    def with_ids(self, file: JournalFile, stream: Stream, ids: np.ndarray) -> Records:
        """Those that it has of these ids, which are in order. They may lie far apart, a few in each chunk."""
        chunks = np.flatnonzero(self.streams[stream].holding(ids))
        batches = np.split(chunks, range(_BATCH_CHUNKS, len(chunks), _BATCH_CHUNKS))
        copies = (self.records(file, stream, batch) for batch in batches)
        return Records.joined([records.where(are_among(records.ids, ids)) for records in copies])

    @cached_property
    def attachments(self) -> AttachmentIndex:
        with self.opened() as file:
            index = AttachmentIndex(file, self._attachment_chunks)
        self._damaged |= file.damaged
        return index

    def attached_to(self, file: JournalFile, records: Mapping[Stream, Records]) -> Values:
        ids = {stream: records.get(stream, Records.none(stream)).ids for stream in OWNERS}
        return self.attachments.of(file, ids)

    @cached_property
    def first_kept(self) -> dict[Stream, int]:
        count = len(self.streams[Stream.REPLAYS].chunks)
        oldest_seqs = self.attachments.oldest_seqs if self._reused and count else 0
        held = {stream: (index.held, index.end) for stream, index in self.streams.items()}
        with self.opened() as file:
            batches = (
                self.records(file, Stream.REPLAYS, slice(max(end - _BATCH_CHUNKS, 0), end))
                for end in range(count, 0, -_BATCH_CHUNKS)
            )
            return replays.first_kept(self.header, batches, self.graphs, held, oldest_seqs)

    @cached_property
    def oldest_kept(self) -> dict[Stream, int]:
        """The ids of the first records of calls and of replays that get rows."""
        first = self.first_kept[Stream.REPLAYS]
        if first:
            with self.opened() as file:
                before = self.with_ids(file, Stream.REPLAYS, np.array([first - 1])).rows["collective_records"]
        else:
            before = self.streams[Stream.REPLAYS].marks["collective_records"][
                : self.header.dropped[Stream.REPLAYS] > 0
            ]
        return {Stream.COLLECTIVES: int(before.max(initial=0)), Stream.REPLAYS: first}

    def whole(self) -> Contents:
        with self.opened() as file:
            records = {stream: self.records(file, stream, slice(None)) for stream in DTYPES}
            contents = self.contents(file, records, file.values(each(self._attachment_chunks)))
        return replace(contents, history=read_history(self.header))

    def contents(self, file: JournalFile, records: Mapping[Stream, Records], attachments: Values) -> Contents:
        """Those copies, with what else it takes to decode them."""
        # A live writer may have dropped more since.
        header = replace(self.header, dropped=file.read_header().dropped) if self._live else self.header
        return Contents(
            header=header,
            ids=self.ids,
            graphs=self.graphs,
            records={stream: records.get(stream, Records.none(stream)) for stream in DTYPES},
            attachments=attachments,
            first_kept=self.first_kept,
            missing={stream: count + file.cut[stream] for stream, count in self._missing.items()},
            truncated=self._truncated or any(file.cut.values()),
            damaged=self._damaged or file.damaged,
        )
