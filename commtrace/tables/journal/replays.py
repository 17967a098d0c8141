"""Decides which of a journal's replays become rows, and numbers its records around those rows."""

from dataclasses import dataclass

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Contents, Records, are_sound
from commtrace.tables.journal.graphs import Graph
from commtrace.tables.journal.layout import Attachment, Stream

TIMES = ("issue_ns", "start_ns", "done_ns")
# For each stream that replays add rows to: the fields that count its records, and its replayed rows.
_COUNTERS = {
    Stream.COLLECTIVES: ("collective_records", "replayed_collectives"),
    Stream.REDISTRIBUTIONS: ("redistribution_records", "replayed_redistributions"),
}


@dataclass(frozen=True)
class Numbering:
    """Where replays lie among the records of one stream. Each array has an item for each replay."""

    records: np.ndarray  # written before it
    replayed: np.ndarray  # rows of earlier replays
    counts: np.ndarray  # its own rows

    @classmethod
    def of(cls, replays: Records, graphs: dict[int, Graph], stream: Stream) -> "Numbering":
        counts = {key: graph.templates[stream].count for key, graph in graphs.items()}
        records, replayed = (replays.rows[name] for name in _COUNTERS[stream])
        return cls(records, replayed, _by_graph(replays, counts))

    @property
    def first_ids(self) -> np.ndarray:
        return self.records + self.replayed

    @property
    def _totals(self) -> np.ndarray:
        """The replayed rows so far: before any replay, and then after each."""
        return np.append(0, self.replayed + self.counts)

    @property
    def gaps(self) -> np.ndarray:
        """The rows of replays that are missing just before each."""
        return self.replayed - self._totals[:-1]

    def table_ids(self, record_ids: np.ndarray) -> np.ndarray:
        """A negative id stands for none, and stays."""
        if not len(self.records):
            return record_ids
        return record_ids + self._totals[np.searchsorted(self.records, record_ids, "right")]


@dataclass(frozen=True)
class Replays:
    records: Records  # the sound ones, including those that are dropped
    graphs: dict[int, Graph]
    numberings: dict[Stream, Numbering]
    # By stream, the lowest id in its table. Rows before a hole are dropped with those in it.
    first_kept: dict[Stream, int]

    @classmethod
    def of(cls, contents: Contents, graphs: dict[int, Graph]) -> "Replays":
        records = _sound(contents.records[Stream.REPLAYS], graphs)
        numberings = {stream: Numbering.of(records, graphs, stream) for stream in _COUNTERS}
        dropped = contents.header.dropped
        skipped = max(
            _beyond_limit(contents, records, graphs, numberings),
            _without_seqs(contents, records, graphs),
            int(np.searchsorted(numberings[Stream.COLLECTIVES].records, dropped[Stream.COLLECTIVES])),
        )
        first_kept = {Stream.REPLAYS: int(records.ids[skipped - 1]) + 1 if skipped else 0}
        for stream, numbering in numberings.items():
            first_kept[stream] = int(numbering.table_ids(np.array(dropped[stream] - 1))) + 1
            if skipped:
                after = numbering.first_ids[skipped - 1] + numbering.counts[skipped - 1]
                first_kept[stream] = max(first_kept[stream], int(after))
            elif dropped[Stream.REPLAYS] and len(records.ids):
                # Nothing says which of the records before it came after the last dropped replay.
                first_kept[stream] = max(first_kept[stream], int(numbering.first_ids[0]))
        return cls(records, graphs, numberings, first_kept)

    @property
    def kept(self) -> np.ndarray:
        return self.records.ids >= self.first_kept[Stream.REPLAYS]

    def lost_rows(self, stream: Stream) -> int:
        """Those of damaged replays, as far as later replays tell."""
        numbering = self.numberings[stream]
        return int(numbering.gaps[numbering.first_ids > self.first_kept[stream]].sum())


def _by_graph(replays: Records, values: dict[int, int]) -> np.ndarray:
    graphs, index = np.unique(replays.rows["graph"], return_inverse=True)
    return np.array([values[graph] for graph in graphs.tolist()], np.int64)[index]


def _sound(replays: Records, graphs: dict[int, Graph]) -> Records:
    """Without those that can only be damage. The rest give their rows rising ids."""
    rows = replays.rows
    sound = are_sound(rows, TIMES) & np.isin(rows["graph"], list(graphs))
    for names in _COUNTERS.values():
        for name in names:
            sound &= rows[name].view(np.uint64) < layout.MAX_ROWS
    replays = replays.where(sound)
    for stream in _COUNTERS:
        # Counts that are too high go first, or one of them would put all later replays out of order.
        numbering = Numbering.of(replays, graphs, stream)
        too_high = (np.diff(replays.ids, prepend=-1) == 1) & (numbering.gaps > 0)
        too_high[:-1] |= (numbering.gaps[1:] < 0) | (np.diff(numbering.records) < 0)
        replays = replays.where(~too_high)
        numbering = Numbering.of(replays, graphs, stream)
        in_order = numbering.records >= np.maximum.accumulate(numbering.records)
        in_order[1:] &= (
            numbering.replayed[1:] >= np.maximum.accumulate(numbering.replayed + numbering.counts)[:-1]
        )
        replays = replays.where(in_order)
    return replays


def _beyond_limit(
    contents: Contents, replays: Records, graphs: dict[int, Graph], numberings: dict[Stream, Numbering]
) -> int:
    """How many of the oldest would not have fitted in the journal, had their rows been records."""
    sizes = _by_graph(replays, {key: graph.size for key, graph in graphs.items()})
    from_here = np.cumsum(sizes[::-1])[::-1]
    for stream, numbering in numberings.items():
        ids = contents.records[stream].ids
        from_here += (len(ids) - np.searchsorted(ids, numbering.records)) * layout.RECORDS[stream].itemsize
    # The newest stays whatever its size, since a hang is in it. Its graph took as much room in the file.
    return int((from_here[:-1] > contents.header.size_limit).sum())


def _without_seqs(contents: Contents, replays: Records, graphs: dict[int, Graph]) -> int:
    """How many of the oldest have outlived their attachments, without which their calls match nothing."""
    if not contents.reused:
        return 0
    has_seqs = contents.attachments.latest(Attachment.REPLAY_SEQS, replays.ids) >= 0
    needs_seqs = _by_graph(replays, {key: graph.channels for key, graph in graphs.items()}) > 0
    bare = np.flatnonzero(needs_seqs & ~np.logical_or.accumulate(has_seqs))
    return int(bare.max(initial=-1)) + 1
