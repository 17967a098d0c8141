"""Copies a part of a run out of its journals: the rows that it asks for, and a margin that explains them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import JournalFile, Records, are_sound
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.index import ORDER, Journal
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.pieces import completed
from commtrace.tables.journal.places import NO_KEY, POSITION_BITS, Channels, Places
from commtrace.tables.journal.sets import are_among, distinct
from commtrace.tables.journal.steps import Steps
from commtrace.tables.journal.survey import Survey
from commtrace.tables.part import Part, Ranges, meet, merged

_CALLS = (Stream.COLLECTIVES, Stream.REPLAYS)
_BEGINS = ORDER | {Stream.SPANS: "start_ns"}
# The margin is a step on either side, but at most a chunk and this share of what was asked for.
_MARGIN_SHARE = 1 / 8
# A chunk of each rank is too much in a wide job. There the ranks share out this many calls in its place.
_MARGIN_CALLS, _FEWEST_MARGIN_CALLS_A_RANK = 25_000, 16
_NONE = np.empty(0, np.int64)


class PartCopier:
    def __init__(self, definitions: Definitions, to_unix_ns: dict[Journal, int]) -> None:
        self._to_unix_ns = to_unix_ns
        self._channels = Channels(definitions)
        self._surveys: dict[Journal, Survey] = {}

    def copies(self, part: Part) -> Iterator[Callable[[], Contents]]:
        """For each journal in turn, a function that copies its share or raises CommtraceError."""

        def share(journal: Journal) -> _Share:
            survey = partial(self._survey, journal)
            return _Share(journal, part, self._to_unix_ns[journal], self._channels, survey)

        # Each share is copied twice, since all of them together would take as much memory as the tables.
        keys = (share(journal).wanted_keys() for journal in self._to_unix_ns if part.has_rank(journal.rank))
        wanted = distinct(np.concatenate([_NONE, *keys]))
        wanted = wanted[wanted != NO_KEY]
        for journal in self._to_unix_ns:
            yield partial(share(journal).contents, wanted)

    def _survey(self, journal: Journal) -> Survey:
        if journal not in self._surveys:
            self._surveys[journal] = Survey(journal, self._channels)
        return self._surveys[journal]


class _Share:
    """One journal's rows of a part."""

    def __init__(
        self, journal: Journal, part: Part, to_unix_ns: int, channels: Channels, survey: Callable[[], Survey]
    ) -> None:
        self._journal, self._part, self._channels, self._survey = journal, part, channels, survey
        self._start_ns, self._end_ns = (time - to_unix_ns for time in part.period(journal.rank))
        self._records: dict[Stream, Records] = {}
        self._steps: Ranges = ()
        self._asked = _NONE  # calls, by their owners

    def wanted_keys(self) -> np.ndarray:
        """Those of the calls that are asked for."""
        try:
            with self._journal.opened() as file:
                places = self._copy(file)
        except CommtraceError:
            return _NONE  # it fails again in its turn
        return places.keys[are_among(places.owners, np.sort(self._asked))]

    def contents(self, wanted: np.ndarray) -> Contents:
        """With the rank's own row for each of the `wanted` keys, which are in order."""
        journal = self._journal
        with journal.opened() as file:
            places = self._copy(file)
            missing = self._missing(wanted, places)
            if not self._part.has_rank(journal.rank):
                self._keep_calls(places.owners[are_among(places.channels, wanted >> POSITION_BITS)])
            if len(missing):
                self._add_calls(file, self._survey().find(file, missing))
            causes = self._records[Stream.COLLECTIVES].rows["redistribution_id"]
            self._add(file, Stream.REDISTRIBUTIONS, causes)
            contents = replace(completed(journal, file, self._records, self._steps), steps=self._steps)
            if (places.tags != NO_KEY).any() or len(missing):
                ids = contents.records[Stream.COLLECTIVES].ids
                contents = replace(contents, messages=self._survey().messages(file, ids))
        return contents

    def _copy(self, file: JournalFile) -> Places:
        self._copy_stretch(file)
        if self._part.unfinished and self._part.has_rank(self._journal.rank):
            # How far a rank has come in a group is told by its last call there.
            older = np.append(self._survey().unfinished, self._survey().last_calls)
            self._add_calls(file, older)
            self._asked = np.append(self._asked, older)
        return self._places(file)

    def _copy_stretch(self, file: JournalFile) -> None:
        """The records of the part's steps and times, whatever its ranks are, and those near them."""
        journal, ranges = self._journal, self._part.step_ranges()
        for stream in ORDER:
            chunks = journal.streams[stream].meeting(ranges, self._start_ns, self._end_ns)
            reach = 1 + int(chunks.sum() * _MARGIN_SHARE)
            self._records[stream] = journal.records(
                file, stream, _within(reach, chunks, np.ones(len(chunks)))
            )
        steps = Steps(journal.header, self._records.pop(Stream.STEPS))

        numbers, asked = {}, {}
        for stream, (_, rows) in self._records.items():
            times, numbers[stream] = rows[_BEGINS[stream]], rows["step"].astype(np.int64)
            steps.correct(numbers[stream], times, rows["flags"])
            in_period = (times >= self._start_ns) & (times < self._end_ns)
            asked[stream] = in_period & meet(numbers[stream], numbers[stream], ranges)
        if self._part.times is not None:
            seen = [numbers[stream][asked[stream]] for stream in asked]
            present = np.concatenate([steps.during(self._start_ns, self._end_ns), *seen])
            ranges = _among(ranges, int(present.min()), int(present.max())) if len(present) else ()
        self._steps = merged(tuple((first - 1, last + 1) for first, last in ranges))

        calls, replays = (self._records[stream].ids[asked[stream]] for stream in _CALLS)
        self._asked = np.append(calls, ~replays)
        near = {stream: meet(numbers[stream], numbers[stream], self._steps) for stream in numbers}
        near[Stream.REPLAYS] &= self._near_replays(asked[Stream.REPLAYS])
        for stream in (Stream.COLLECTIVES, Stream.REDISTRIBUTIONS):
            near[stream] &= self._near_in_a_wide_job(asked[stream])
        for stream, records in self._records.items():
            # Damage hides where a record belongs. It stays, to be counted as lost.
            near[stream] |= ~are_sound(records.rows, (_BEGINS[stream],))
        waits = self._records[Stream.STREAM_WAITS]
        near[Stream.STREAM_WAITS] |= are_among(waits.rows["collective_id"], calls)
        self._records = {stream: records.where(near[stream]) for stream, records in self._records.items()}

    def _near_in_a_wide_job(self, asked: np.ndarray) -> np.ndarray | bool:
        header = self._journal.header
        share = max(_MARGIN_CALLS // max(header.world_size, 1), _FEWEST_MARGIN_CALLS_A_RANK)
        if share >= header.chunk_size // layout.COLLECTIVE.itemsize or not asked.any():
            return True
        return _within(max(share, int(asked.sum() * _MARGIN_SHARE)), asked, np.ones(len(asked)))

    def _near_replays(self, asked: np.ndarray) -> np.ndarray:
        """A chunk of replays can stand for a million calls, so their margin is counted in calls."""
        graphs = self._records[Stream.REPLAYS].rows["graph"].tolist()
        calls = np.array([self._journal.graph_sizes.get(graph, 0) for graph in graphs], np.int64)
        chunk = self._journal.header.chunk_size // layout.COLLECTIVE.itemsize
        return _within(chunk + int(calls[asked].sum() * _MARGIN_SHARE), asked, calls)

    def _places(self, file: JournalFile) -> Places:
        replays = {Stream.REPLAYS: self._records[Stream.REPLAYS]}
        attachments = self._journal.attached_to(file, replays)
        return self._channels.places(self._journal.contents(file, self._records, attachments))

    def _missing(self, wanted: np.ndarray, places: Places) -> np.ndarray:
        """The wanted keys that this rank should have, and that are not among its places."""
        channels = np.array(self._channels.of_rank(self._journal.rank), np.int64)
        starts, ends = (wanted.searchsorted(edge << POSITION_BITS) for edge in (channels, channels + 1))
        own = np.concatenate([_NONE, *(wanted[start:end] for start, end in zip(starts, ends, strict=True))])
        return own[~are_among(own, np.sort(places.keys))]

    def _keep_calls(self, owners: np.ndarray) -> None:
        """Lets go of all else."""
        self._records = {
            stream: self._records[stream].where(are_among(self._records[stream].ids, np.sort(ids)))
            for stream, ids in zip(_CALLS, (owners, ~owners), strict=True)
        }

    def _add_calls(self, file: JournalFile, owners: np.ndarray) -> None:
        for stream, ids in zip(_CALLS, (owners, ~owners), strict=True):
            self._add(file, stream, ids)

    def _add(self, file: JournalFile, stream: Stream, ids: np.ndarray) -> None:
        own = self._records.get(stream, Records.none(stream))
        self._records[stream] = own.including(
            self._journal.with_ids(file, stream, distinct(ids[~are_among(ids, own.ids)]))
        )


def _within(reach: int, chosen: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether less than `reach` lies between each of some adjoining things and a chosen one."""
    ends = np.cumsum(sizes)
    starts = ends - sizes
    return starts[chosen].searchsorted(ends + reach) > ends[chosen].searchsorted(starts - reach, "right")


def _among(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple(
        (max(first, low), min(last, high)) for first, last in ranges if first <= high and last >= low
    )
