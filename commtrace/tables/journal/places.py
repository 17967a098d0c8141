"""Gives each call of a journal a key that its peers' rows share, without decoding the rest of it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Records
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.definitions import Definitions, SiteKind
from commtrace.tables.journal.expansion import replayed_calls
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.replays import Replays
from commtrace.tables.journal.sets import are_among, distinct

# A key is the number of a channel, and in the bits below it a position there.
POSITION_BITS = 40
NO_KEY = -1
_PEER_BITS = 25
# Of a rank that leaves more than twice as many, the oldest and the newest tell the story.
MOST_UNFINISHED = 1024


@dataclass(frozen=True)
class Places:
    """An item for each call, those of replays last."""

    owners: np.ndarray  # the id of its record, or for a replayed call the complement of its replay's
    keys: np.ndarray
    # For a send or a receive that is matched by tag, a number for its channel, its side and its tag.
    tags: np.ndarray

    @property
    def channels(self) -> np.ndarray:
        return self.keys >> POSITION_BITS

    @cached_property
    def key_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest key of each channel, in order."""
        keys = np.sort(self.keys[self.keys != NO_KEY])
        turns = np.diff(keys >> POSITION_BITS, prepend=-1, append=-1) != 0
        return keys[turns[:-1]], keys[turns[1:]]


class Channels:
    """Numbers the run's channels: a group's collectives, its custom ones, and each pair's messages in it."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._numbers: dict[tuple[int, int, int], int] = {}
        # Those in which each group's members, and each end of a pair, must all have the same positions.
        self._of_group: dict[int, int] = {}
        self._of_pairs: dict[int, list[int]] = defaultdict(list)

    def of_rank(self, rank: int) -> list[int]:
        groups = self._definitions.starts_of(rank).keys() & self._of_group.keys()
        return sorted([*(self._of_group[group] for group in groups), *self._of_pairs[rank]])

    def places(self, contents: Contents) -> Places:
        records = contents.records[Stream.COLLECTIVES]
        fields = [(records.ids, *(records.rows[name] for name in ("site", "seq", "peer", "tag")))]
        if len(contents.records[Stream.REPLAYS].ids):
            for block in replayed_calls(Replays.of(contents), contents.attachments):
                own = (~block.replay_ids, *(block.fields[name] for name in ("site", "seq", "peer", "tag")))
                fields.append(tuple(np.broadcast_to(field, block.ids.shape).ravel() for field in own))
        owners, sites, seqs, peers, tags = (np.concatenate(column) for column in zip(*fields, strict=True))
        sites = contents.ids.sites(sites).astype(np.int64)

        # Few pairs of a site and a peer occur, so each is looked at once.
        ends = sites << _PEER_BITS | peers.clip(-1, layout.MAX_RANKS) + 1
        pairs = distinct(ends)
        rank = max(contents.header.rank, 0)
        described = [self._describe(rank, *divmod(end, 1 << _PEER_BITS)) for end in pairs.tolist()]
        channels, shifts, sides = np.array(described, np.int64).reshape(-1, 3).T[:, pairs.searchsorted(ends)]
        positions = seqs + shifts
        is_placed = (channels >= 0) & (seqs >= 0) & (positions >> POSITION_BITS == 0)
        tags = (channels << 1 | sides) << 32 | tags.astype(np.uint32)
        return Places(
            owners,
            np.where(is_placed, channels << POSITION_BITS | positions, NO_KEY),
            np.where(is_placed & (sides >= 0), tags, NO_KEY),
        )

    def _describe(self, rank: int, site: int, peer_after: int) -> tuple[int, int, int]:
        """The channel, what to add to a `seq` there, and which side of a message with a tag this is."""
        kind: SiteKind | None = self._definitions.site_kinds.get(site)
        if kind is None:
            return -1, 0, -1
        if kind.op in ("send", "recv"):
            ends = (rank, peer_after - 1) if kind.op == "send" else (peer_after - 1, rank)
            channel = self._number(kind.group, *ends) if peer_after else -1
            return channel, 0, int(kind.op == "send") if kind.has_tags else -1
        if kind.op == "custom":
            return self._number(kind.group, -2, -2), 0, -1
        # Members that began tracing at different calls are most likely as far apart as their starts.
        return self._number(kind.group, -1, -1), self._definitions.starts_of(rank).get(kind.group) or 0, -1

    def _number(self, group: int, sender: int, receiver: int) -> int:
        key = group, sender, receiver
        if key not in self._numbers:
            number = self._numbers[key] = len(self._numbers)
            if sender == -1:
                self._of_group[group] = number
            for end in {sender, receiver} if sender >= 0 else ():
                self._of_pairs[end].append(number)
        return self._numbers[key]


def are_unfinished(records: Records) -> np.ndarray:
    """Whether each call or replay is pending, failed or abandoned."""
    return (records.rows["status"] != layout.DONE) | (records.rows["flags"] & layout.ABANDONED != 0)


def note_last_calls(places: Places, last_calls: dict[int, tuple[int, int]]) -> None:
    """Updates the key and the owner of each channel's last call."""
    is_last = are_among(places.keys, places.key_ranges[1])
    for call in zip(places.keys[is_last].tolist(), places.owners[is_last].tolist(), strict=True):
        channel = call[0] >> POSITION_BITS
        last_calls[channel] = max(call, last_calls.get(channel, call))


def counted_on(tags: np.ndarray, counts: dict[int, int]) -> np.ndarray:
    """How many with the same tag came before each. `counts` has the earlier ones, and gains these."""
    order = np.argsort(tags, kind="stable")
    known, starts, sizes = np.unique(tags[order], return_index=True, return_counts=True)
    before = np.array([counts.get(tag, 0) for tag in known.tolist()], np.int64)
    counts.update(zip(known.tolist(), (before + sizes).tolist(), strict=True))
    numbers = np.empty(len(tags), np.int64)
    numbers[order] = np.arange(len(tags)) + np.repeat(before - starts, sizes)
    return numbers
