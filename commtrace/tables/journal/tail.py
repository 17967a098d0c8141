"""Follows one live journal: copies its new records, and again those that could still change."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal import attachments, layout
from commtrace.tables.journal.chunks import DTYPES, Chunk, JournalFile, Records, opened
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.graphs import Graph, read_graphs
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.held import CALLS, LAST_CALLS, Chosen, Held
from commtrace.tables.journal.history import History, LatestSummaries
from commtrace.tables.journal.index import ORDER, Journal
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.places import NO_KEY, Channels, counted_on, note_last_calls
from commtrace.tables.journal.ring import NewValues, Ring, still_there
from commtrace.tables.journal.sets import are_among, distinct, positions_of
from commtrace.tables.part import LAST_NUMBER, Ranges, merged

# How many of the latest stay, however old they are.
_KEPT_BY_TIME = {Attachment.STACKS: 8, Attachment.EVENT: 4096}
# A job with more tags than this uses each once, and its messages are then aligned as if records were missing.
_MOST_TAGS = 10_000
_NONE = np.empty(0, np.int64)
_NO_RECORDS = {stream: Records.none(stream) for stream in DTYPES}


def identity(header: Header) -> tuple[object, ...]:
    """What stays when a process joins its group, and its journal gets a rank and another name."""
    return header.host, header.pid, header.clock, header.start_ns, header.to_unix_ns


class Tail:
    def __init__(self, header: Header, definitions: Definitions, channels: Channels) -> None:
        self.header, self.held, self.behind = header, Held(), False
        # Stacks and events. This and the samples are replaced only when they change.
        self.by_time = attachments.NO_VALUES
        # If it had dropped records when it was first seen, the journal as it was then.
        self.began_with: Journal | None = None
        self._definitions, self._channels = definitions, channels
        self._defined = self._attachments = attachments.NO_VALUES
        self.ids, self._graphs = definitions.add(max(header.rank, 0), self._defined), dict[int, Graph]()
        self._ring: Ring | None = None
        self._summaries = LatestSummaries()
        self._new_definitions, self._new_attachments = (
            NewValues(Stream.DEFINITIONS),
            NewValues(Stream.ATTACHMENTS),
        )
        self._next = dict.fromkeys(DTYPES, 0)
        self._unsettled = dict.fromkeys(DTYPES, _NONE)
        self._fresh = dict(_NO_RECORDS)  # what the last poll found
        # Records that it never saw, because the writer was quicker or the file is damaged.
        self._dropped, self._lost = dict.fromkeys(layout.RECORDS, 0), dict.fromkeys(layout.RECORDS, 0)
        self._truncated = self._damaged = self._has_ended = False
        self._misses, self._tidy_size = 0, 0
        self._last_calls: dict[int, tuple[int, int]] = {}
        self._tag_counts: dict[int, int] = {}
        self._messages = np.empty((2, 0), np.int64)

    def poll(self, header: Header | None, calls: int, window_ns: int) -> None:
        """Copies about `calls` at most, and lets go of what lies before as many or before the window.

        `header` has just been read, or is None if that failed.
        """
        if self.has_news:
            self._fresh = dict(_NO_RECORDS)
            self._tidy(calls, window_ns)
        self.behind = False
        if self._has_ended:
            return
        self._truncated = True  # unless the copy comes to its end
        if header is not None:
            with suppress(CommtraceError), opened(header.path, header) as file:
                self._copy(file, calls)

    @property
    def has_news(self) -> bool:
        return any(len(records.ids) for records in self._fresh.values())

    def window(self, start_ns: int) -> Contents:
        chosen = self.held.since(start_ns)
        steps = chosen.records[Stream.STEPS].rows
        inside, before = steps["step"][steps["end_ns"] >= start_ns], steps["step"][-1:] + 1
        first = int(inside[0]) if len(inside) else int(before.max(initial=0))
        return self._contents(chosen, self._attachments, ((first, LAST_NUMBER),))

    def news(self) -> Contents:
        steps = self._fresh[Stream.STEPS].rows["step"].tolist()
        chosen = self.held.numbered(self._fresh | {Stream.STEPS: self.held.records[Stream.STEPS]})
        return self._contents(chosen, self._attachments, merged(tuple(zip(steps, steps, strict=True))))

    def summaries(self) -> History:
        """The last rows, as they are now."""
        return self._summaries.read(self.header, self._ring.history if self._ring else ())

    def small(self, by_time: Values, *streams: Stream) -> Contents:
        """For the tables of stacks, events and samples."""
        records = {s: self.held.records[s] if s in streams else Records.none(s) for s in DTYPES}
        return self._contents(Chosen(records, _NONE), by_time, ())

    def _contents(self, chosen: Chosen, values: Values, steps: Ranges) -> Contents:
        first_kept = self.began_with.first_kept if self.began_with else dict.fromkeys(attachments.OWNERS, 0)
        return Contents(
            header=replace(self.header, dropped=self._dropped),
            ids=self.ids,
            graphs=self._graphs,
            records=chosen.records,
            attachments=values,
            first_kept=first_kept,
            missing=self._lost,
            truncated=self._truncated,
            damaged=self._damaged,
            steps=steps,
            replays=chosen.replays,
            messages=self._messages,
        )

    def _copy(self, file: JournalFile, calls: int) -> None:
        header = self.header = file.header
        if self._ring is None:
            self._begin(header)
            self._ring = Ring(file)
        self._ring.update(file)
        limit, cut_serial = self._limit(self._ring, calls)
        changed = {stream: self._copy_again(file, self._ring, stream) for stream in DTYPES}
        new = {stream: self._copy_new(file, self._ring, stream, cut_serial) for stream in DTYPES}
        if limit is not None and len(new[limit].ids):
            # The attachments of later calls, which a chunk that fills slowly may hold, are not read yet.
            until_ns = new[limit].rows[ORDER[limit]][-1]
            for stream in set(CALLS) - {limit}:
                new[stream] = new[stream].where(
                    np.logical_and.accumulate(new[stream].rows["issue_ns"] <= until_ns)
                )
        # What a record points to is written before it, so it must be read after it.
        if file.live and any(len(records.ids) for records in new.values()):
            self._ring.update(file)
        self._add_values(file, self._ring, cut_serial)

        self.behind = limit is not None
        for stream in DTYPES:
            self._add_records(file, stream, changed[stream], new[stream])
        if len(self._fresh[Stream.COLLECTIVES].ids) or len(self._fresh[Stream.REPLAYS].ids):
            self._place_fresh_calls()
        self._truncated = file.size() < layout.HEADER_SIZE + header.chunks * header.chunk_size
        self._damaged |= file.damaged
        if not self.behind:
            self._check_counts(file, self._ring, header)

    def _begin(self, header: Header) -> None:
        """Starts at the oldest call that a whole read would have, so that the dropped totals fit."""
        if any(header.dropped.values()):
            self.began_with = Journal(header, self._definitions)
            self._next |= self.began_with.oldest_kept
            self._dropped |= {stream: self._next[stream] for stream in CALLS}

    def _limit(self, ring: Ring, calls: int) -> tuple[Stream | None, int]:
        """The stream, if any, with too much for one poll, and the serial of the last chunk to read."""
        limits: list[tuple[int, Stream]] = []
        for stream in ORDER:
            if len(ring.chunks[stream]) <= 2:
                continue
            rows = (self.header.chunk_size - layout.CHUNK_HEADER.size) // DTYPES[stream].itemsize
            rows *= max([1, *self.held.graph_sizes.values()]) if stream == Stream.REPLAYS else 1
            first_unread = ring.from_id(stream, self._next[stream])[calls // rows + 2 :][:1]
            limits += [(serial - 1, stream) for serial in first_unread["serial"].tolist()]
        return (min(limits)[1], min(limits)[0]) if limits else (None, layout.MAX_COUNT)

    def _copy_new(self, file: JournalFile, ring: Ring, stream: Stream, last_serial: int) -> Records:
        if not len(ring.chunks[stream]):
            return _NO_RECORDS[stream]
        chunks, first = ring.from_id(stream, self._next[stream]), self._next[stream]
        unread, size = list[Chunk](), DTYPES[stream].itemsize
        for chunk in still_there(file, chunks[chunks["serial"] <= last_serial]):
            end = chunk.first_id + chunk.used // size
            if (
                end > first
                and (not unread or chunk.first_id >= first)
                and self._is_plausible(stream, chunk.first_id)
            ):
                unread.append(chunk)
                first = end
        return file.records(stream, unread, self._next[stream]) if unread else _NO_RECORDS[stream]

    def _is_plausible(self, stream: Stream, first_id: int) -> bool:
        """One damaged id must not put all later records in the past."""
        return first_id < max(self.header.written.get(stream, 0), self._next[stream]) + (1 << 32)

    def _copy_again(self, file: JournalFile, ring: Ring, stream: Stream) -> Records:
        """Updates the held records that have changed, and returns those."""
        held = self.held.records[stream]
        ids = self._unsettled[stream]
        if not len(ids):
            return _NO_RECORDS[stream]
        ids = held.ids[positions_of(ids, held.ids)]
        size, first = DTYPES[stream].itemsize, int(ids.min(initial=layout.MAX_COUNT))
        chunks = ring.from_id(stream, first)
        holding = distinct(chunks["first_id"].astype(np.int64).searchsorted(ids, "right") - 1)
        pieces = (
            chunk._replace(used=min(chunk.used, max(self._next[stream] - chunk.first_id, 0) * size))
            for chunk in still_there(file, chunks[holding[holding >= 0]])
        )
        now = file.records(stream, (c for c in pieces if c.first_id + c.used // size > first), first)
        now = now.at(positions_of(ids, now.ids))
        places = held.ids.searchsorted(now.ids)
        differs = (_bytes(held.rows.take(places)) != _bytes(now.rows)).any(axis=1)
        if differs.any():
            held = Records(held.ids, _bytes(held.rows).copy().view(held.rows.dtype).ravel())
            held.rows[places[differs]] = now.rows[differs]
        if len(now.ids) < len(ids) and stream in attachments.OWNERS:
            # Its chunk is gone, so nothing would ever say that it has ended.
            is_orphaned = np.isin(held.ids, np.setdiff1d(ids, now.ids)) & (
                held.rows["status"] == layout.PENDING
            )
            held = held.where(~is_orphaned | (stream == Stream.REPLAYS))
        self.held.records[stream] = held
        self._unsettled[stream] = now.ids[self._can_change(stream, now)]
        return now.where(differs)

    def _can_change(self, stream: Stream, records: Records) -> np.ndarray:
        rows = records.rows
        if stream == Stream.COLLECTIVES:
            flags = rows["flags"]
            # A blocking call on a device needs no wait. Elsewhere its wait follows in a moment.
            may_wait = (rows["wait_ns"] == 0) & (flags & layout.ABANDONED == 0)
            old = np.flatnonzero(may_wait & (records.ids < self._next[stream] - LAST_CALLS))
            may_wait[old] = self.ids.is_async(rows["site"][old])
            return np.asarray((rows["status"] != layout.DONE) | (flags & layout.WAITING != 0) | may_wait)
        if stream == Stream.STREAM_WAITS:
            return np.asarray(rows["reached_ns"] == 0)
        if stream in attachments.OWNERS:
            return np.asarray(rows["status"] != layout.DONE)
        return np.full(len(rows), stream == Stream.SAMPLES)

    def _add_values(self, file: JournalFile, ring: Ring, last_serial: int) -> None:
        values = self._new_attachments.read(file, ring, last_serial)
        if len(values.keys):
            has_owner = attachments.owners(values) != 0
            self._attachments = attachments.joined([self._attachments, attachments.only(values, has_owner)])
            if not has_owner.all():
                both = attachments.joined([self.by_time, attachments.only(values, ~has_owner)])
                keep = np.zeros(len(both.keys), bool)
                for kind, count in _KEPT_BY_TIME.items():
                    keep[np.flatnonzero(both.kinds == kind)[-count:]] = True
                self.by_time = attachments.only(both, keep)
        values = self._new_definitions.read(file, ring)
        if len(values.keys):
            self._defined = attachments.joined([self._defined, values])
            self.header = file.read_header()  # it may have got its rank with its first group
            self.ids = self._definitions.add(max(self.header.rank, 0), self._defined)
            self._graphs = read_graphs(self._defined, self.ids)
            self.held.graph_sizes = {key: graph.calls for key, graph in self._graphs.items()}

    def _add_records(self, file: JournalFile, stream: Stream, changed: Records, new: Records) -> None:
        self._fresh[stream] = changed
        if not len(new.ids):
            return
        skipped = int(new.ids[-1]) + 1 - self._next[stream] - len(new.ids)
        if skipped and stream in self._dropped:
            after = int(np.flatnonzero(np.diff(new.ids, prepend=self._next[stream] - 1) > 1)[-1])
            was_dropped = new.ids[after] <= file.read_header().dropped[stream]
            (self._dropped if was_dropped else self._lost)[stream] += skipped
            if was_dropped and stream in CALLS:
                self.held.complete_from_ns = max(self.held.complete_from_ns, int(new.rows["issue_ns"][after]))
        self._next[stream] = int(new.ids[-1]) + 1
        self.held.records[stream] = Records.joined([self.held.records[stream], new])
        self._unsettled[stream] = np.append(self._unsettled[stream], new.ids[self._can_change(stream, new)])
        self._fresh[stream] = Records.joined([changed, new]) if len(changed.ids) else new

    def _place_fresh_calls(self) -> None:
        chosen = Chosen(self._fresh, self._fresh[Stream.REPLAYS].ids)
        places = self._channels.places(self._contents(chosen, self._attachments, ()))
        note_last_calls(places, self._last_calls)
        self.held.last_calls = np.array([owner for _, owner in self._last_calls.values()], np.int64)
        is_message = (places.tags != NO_KEY) & (places.owners >= 0)
        if len(self._tag_counts) > _MOST_TAGS:
            self._messages = self._messages[:, :0]
        elif is_message.any():
            is_message &= ~are_among(places.owners, np.sort(self._messages[0]))
            numbers = counted_on(places.tags[is_message], self._tag_counts)
            self._messages = np.hstack([self._messages, [places.owners[is_message], numbers]])

    def _check_counts(self, file: JournalFile, ring: Ring, header: Header) -> None:
        """`header` was read first, so all that it counts should have been found."""
        unseen = {s: count - self._next[s] for s, count in header.written.items() if count > self._next[s]}
        self._misses = self._misses + 1 if unseen else 0
        if unseen and self._misses.bit_count() == 1:
            ring.list_all(file)
            self.behind = self._misses == 1
        elif not file.live:
            self._has_ended = True
            for stream, count in unseen.items():
                self._lost[stream] += count

    def _tidy(self, calls: int, window_ns: int) -> None:
        """Only when it has grown by half, since it copies all that stays."""
        if len(self.held) <= self._tidy_size + self._tidy_size // 2:
            return
        self.held.let_go_before(max(self.held.start_of_last(calls), self.held.last_activity_ns - window_ns))
        self._tidy_size = len(self.held)
        ids = {stream: self.held.records[stream].ids for stream in attachments.OWNERS}
        values, owners = self._attachments, attachments.owners(self._attachments)
        keep = attachments.are_attached(values, ids)
        for stream in ids:
            keep |= (owners == stream) & (values.keys >= self._next[stream])
        self._attachments = attachments.only(values, keep)
        self._messages = self._messages[:, are_among(self._messages[0], ids[Stream.COLLECTIVES])]


def _bytes(rows: np.ndarray) -> np.ndarray:
    return rows.view(np.uint8).reshape(len(rows), rows.dtype.itemsize)
