"""The records that a cursor holds of one journal, and which of them make up a window."""

from typing import NamedTuple

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import DTYPES, Records
from commtrace.tables.journal.index import ORDER
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.pieces import numbered_by_replays
from commtrace.tables.journal.places import MOST_UNFINISHED, are_unfinished
from commtrace.tables.journal.sets import are_among, positions_of

CALLS = (Stream.COLLECTIVES, Stream.REPLAYS)
# So many of a rank's last calls stay however old they are.
LAST_CALLS = 64
# A step is recorded when it ends.
_RECORDED = ORDER | {Stream.STEPS: "end_ns"}


class Chosen(NamedTuple):
    records: dict[Stream, Records]
    replays: np.ndarray  # the ids of those that get rows


class Held:
    def __init__(self) -> None:
        self.records = {stream: Records.none(stream) for stream in DTYPES}
        self.graph_sizes: dict[int, int] = {}
        self.last_calls = np.empty(0, np.int64)  # of each channel, by their owners as in `Places`
        self.complete_from_ns = 0  # no later record is missing

    def __len__(self) -> int:
        return sum(len(records.ids) for records in self.records.values())

    @property
    def last_activity_ns(self) -> int:
        streams = (*CALLS, Stream.REDISTRIBUTIONS, Stream.STEPS)
        times = (time for s in streams for time in self.records[s].rows[_RECORDED[s]][-1:].tolist())
        return max((time for time in times if time < layout.MAX_MONOTONIC_NS), default=0)

    def start_of_last(self, calls: int) -> int:
        """The time from which it has at most so many calls, and not many more of anything else."""
        start = self.complete_from_ns
        replays = self.records[Stream.REPLAYS].rows[-calls:]
        sizes = np.array([self.graph_sizes.get(graph, 0) for graph in replays["graph"].tolist()], np.int64)
        if len(replays):
            times = np.append(replays["issue_ns"], self.records[Stream.COLLECTIVES].rows["issue_ns"][-calls:])
            order = np.argsort(times)[::-1]
            so_far = np.cumsum(np.append(sizes, np.ones(len(times) - len(sizes), np.int64))[order])
            # The newest stays whatever its size.
            start = int(times[order[1:][so_far[1:] > calls]].max(initial=start - 1)) + 1
        for stream, name in _RECORDED.items():
            most = calls if stream in CALLS else 4 * calls
            before = self.records[stream].rows[name][-most - 1 : -most]
            start = max(start, int(before.max(initial=-1)) + 1)
        return min(start, self.last_activity_ns)

    def since(self, start_ns: int) -> Chosen:
        """Those from that time on, and the calls that stay however old they are."""
        keep = {stream: self.records[stream].rows[name] >= start_ns for stream, name in _RECORDED.items()}
        for stream, owners in zip(CALLS, (self.last_calls, ~self.last_calls), strict=True):
            records = self.records[stream]
            if len(records.ids):
                unfinished = np.flatnonzero(are_unfinished(records))
                keep[stream][unfinished[:MOST_UNFINISHED]] = keep[stream][unfinished[-MOST_UNFINISHED:]] = (
                    True
                )
                keep[stream][positions_of(owners, records.ids)] = True
        keep[Stream.COLLECTIVES][-LAST_CALLS:] = keep[Stream.REPLAYS][-1:] = True
        calls = self.records[Stream.COLLECTIVES].where(keep[Stream.COLLECTIVES])
        if len(waits := self.records[Stream.STREAM_WAITS].rows):
            keep[Stream.STREAM_WAITS] |= are_among(waits["collective_id"], calls.ids)
        if len(causes := self.records[Stream.REDISTRIBUTIONS].ids):
            keep[Stream.REDISTRIBUTIONS][positions_of(calls.rows["redistribution_id"], causes)] = True
        # The record of a step may correct the numbers of its calls.
        old_steps = calls.rows["step"][calls.rows["issue_ns"] < start_ns]
        keep[Stream.STEPS] |= are_among(self.records[Stream.STEPS].rows["step"] + 1, np.sort(old_steps))
        keep[Stream.STEPS][-2:] = True
        others: dict[Stream, Records] = {
            stream: self.records[stream].where(keep[stream])
            for stream in keep
            if stream != Stream.COLLECTIVES
        }
        return self.numbered({**self.records, **others, Stream.COLLECTIVES: calls})

    def numbered(self, own: dict[Stream, Records]) -> Chosen:
        """With the replay before each record, on which its id in the table depends, and the last."""
        replays = self.records[Stream.REPLAYS]
        if not len(replays.ids):
            return Chosen(own, replays.ids)
        needed = are_among(replays.ids, own[Stream.REPLAYS].ids)
        needed[-1] = True
        for counter, ids in numbered_by_replays(own):
            before = replays.rows[counter].searchsorted(ids, "right") - 1
            needed[before[before >= 0]] = True
        return Chosen(own | {Stream.REPLAYS: replays.where(needed)}, own[Stream.REPLAYS].ids)

    def let_go_before(self, start_ns: int) -> None:
        self.complete_from_ns = max(start_ns, self.complete_from_ns)
        self.records = self.since(self.complete_from_ns).records
