"""Unpacks the splits of all-to-all calls."""

from collections.abc import Collection, Iterator

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.layout import Attachment
from commtrace.tables.journal.varints import decode_varints

_BATCH_BYTES = 1 << 20


def unpack_splits(
    attachments: Values, sides: Collection[Attachment]
) -> Iterator[tuple[Attachment, np.ndarray, np.ndarray]]:
    """Some calls' keys and a matrix of their splits, for `IN_SPLITS` or `OUT_SPLITS`, until all have come."""
    chosen = np.flatnonzero(attachments.kinds == Attachment.SPLITS)
    if not len(chosen) or not {Attachment.IN_SPLITS, Attachment.OUT_SPLITS} & set(sides):
        return
    octets = np.frombuffer(attachments.data, np.uint8)
    batch_numbers = np.cumsum(attachments.lengths[chosen]) // _BATCH_BYTES
    for batch in np.split(chosen, np.flatnonzero(np.diff(batch_numbers)) + 1):
        lengths = attachments.lengths[batch]
        firsts = np.cumsum(lengths) - lengths
        packed = octets[np.arange(lengths.sum()) + np.repeat(attachments.starts[batch] - firsts, lengths)]
        # Or a damaged value's last number would run on into the next value.
        packed[(firsts + lengths - 1)[lengths > 0]] &= 0x7F
        numbers, ends = decode_varints(packed)
        bounds = ends.searchsorted(firsts), ends.searchsorted(firsts + lengths)
        yield from _sides(attachments.keys[batch], numbers, *bounds, sides)


def _sides(
    keys: np.ndarray, numbers: np.ndarray, place: np.ndarray, end: np.ndarray, sides: Collection[Attachment]
) -> Iterator[tuple[Attachment, np.ndarray, np.ndarray]]:
    """Each key's value lies in `numbers`, from its `place` to its `end`."""
    for side in (Attachment.IN_SPLITS, Attachment.OUT_SPLITS):
        keys, place, end = (column[place + 3 <= end] for column in (keys, place, end))
        members, least, unit = numbers[place] - 1, numbers[place + 1], numbers[place + 2]
        place = place + 3
        is_sound = (members >= -1) & (members <= np.where(unit == 0, layout.MAX_EVEN_SPLITS, end - place))
        for count in np.unique(members[is_sound & (members >= 0)]).tolist() if side in sides else ():
            even, uneven = (is_sound & (members == count) & kind for kind in (unit == 0, unit != 0))
            yield side, keys[even], np.broadcast_to(least[even, None], (even.sum(), count))
            units = numbers[place[uneven, None] + np.arange(count)]
            yield side, keys[uneven], least[uneven, None] + units * unit[uneven, None]
        place = np.where(is_sound, place + members.clip(0) * (unit != 0), end)
