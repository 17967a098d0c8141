"""Decides which of a journal's replays become rows, and numbers its records around those rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Records, are_sound
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.graphs import Graph
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.layout import Stream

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
    def total(self) -> int:
        return int(self._totals[-1])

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
    kept: np.ndarray  # whether each gets rows

    @classmethod
    def of(cls, contents: Contents) -> "Replays":
        graphs = contents.graphs
        records = _sound(contents.records[Stream.REPLAYS], graphs)
        numberings = {stream: Numbering.of(records, graphs, stream) for stream in _COUNTERS}
        kept = records.ids >= contents.first_kept[Stream.REPLAYS]
        if contents.replays is not None:
            kept &= np.isin(records.ids, contents.replays)
        return cls(records, graphs, numberings, contents.first_kept, kept)

    def lost_rows(self, stream: Stream) -> int:
        """Those of damaged replays, as far as later replays tell."""
        numbering = self.numberings[stream]
        return int(numbering.gaps[numbering.first_ids > self.first_kept[stream]].sum())


def first_kept(
    header: Header,
    batches: Iterable[Records],
    graphs: dict[int, Graph],
    held: Mapping[Stream, tuple[int, int]],
    oldest_seqs: int,
) -> dict[Stream, int]:
    """For `Replays`, from all of a journal's replays in `batches`, the newest batch first.

    `held` says how many records each stream holds, and the id after its last. The replays before
    `oldest_seqs` have outlived their attachments, without which their calls match nothing.
    """
    dropped = header.dropped
    firsts = {Stream.REPLAYS: 0, **{stream: dropped[stream] for stream in _COUNTERS}}
    later_size, numberings = 0, dict[Stream, Numbering]()
    for replays in (_sound(batch, graphs) for batch in batches):
        if not len(replays.ids):
            continue
        is_newest = not numberings
        numberings = {stream: Numbering.of(replays, graphs, stream) for stream in _COUNTERS}
        # The bytes that the journal would have needed from each replay on, had its rows been records.
        sizes = _by_graph(replays, {key: graph.size for key, graph in graphs.items()})
        needed = np.cumsum(sizes[::-1])[::-1] + later_size
        later_size = int(needed[0])
        for stream, numbering in numberings.items():
            count, end = held[stream]
            needed += (end - numbering.records).clip(0, count) * layout.RECORDS[stream].itemsize
            firsts[stream] = max(firsts[stream], int(numbering.table_ids(np.array(dropped[stream] - 1))) + 1)
        is_out = needed > header.size_limit
        # The newest stays whatever its size, since a hang is in it. Its graph took as much room in the file.
        is_out[-1] &= not is_newest
        needs_seqs = _by_graph(replays, {key: graph.channels for key, graph in graphs.items()}) > 0
        is_out |= needs_seqs & (replays.ids < oldest_seqs)
        is_out |= numberings[Stream.COLLECTIVES].records < dropped[Stream.COLLECTIVES]
        if is_out.any():
            last = np.flatnonzero(is_out)[-1]
            firsts[Stream.REPLAYS] = int(replays.ids[last]) + 1
            for stream, numbering in numberings.items():
                firsts[stream] = max(firsts[stream], int(numbering.first_ids[last] + numbering.counts[last]))
            return firsts
    for stream, numbering in numberings.items() if dropped[Stream.REPLAYS] else ():
        # Nothing says which of the records before it came after the last dropped replay.
        firsts[stream] = max(firsts[stream], int(numbering.first_ids[0]))
    return firsts


def _by_graph(replays: Records, values: dict[int, int]) -> np.ndarray:
    if not len(replays.ids):
        return np.empty(0, np.int64)
    graphs, index = np.unique(replays.rows["graph"], return_inverse=True)
    return np.array([values[graph] for graph in graphs.tolist()], np.int64)[index]


def _sound(replays: Records, graphs: dict[int, Graph]) -> Records:
    """Without those that can only be damage. The rest give their rows rising ids."""
    rows = replays.rows
    if not len(rows):
        return replays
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
