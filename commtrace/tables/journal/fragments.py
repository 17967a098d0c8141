"""Puts the fragments of attachments and definitions back together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commtrace.tables.journal import layout

_WHOLE = layout.FIRST_FRAGMENT | layout.LAST_FRAGMENT
_HEADER_WORDS = layout.FRAGMENT_HEADER.size // 8


@dataclass(frozen=True)
class Values:
    """Arrays, since a journal can hold two attachments for each collective. In the order of writing."""

    data: bytes
    kinds: np.ndarray
    keys: np.ndarray
    starts: np.ndarray  # in `data`, and multiples of 8
    lengths: np.ndarray

    def items(self, kind: int) -> Iterator[tuple[int, bytes]]:
        chosen = self.kinds == kind
        columns = (column[chosen].tolist() for column in (self.keys, self.starts, self.lengths))
        for key, start, length in zip(*columns, strict=True):
            yield key, self.data[start : start + length]

    def numbers(self, kind: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Keys and a matrix of i64 with a row for each, once for each length of row."""
        chosen = np.flatnonzero((self.kinds == kind) & (self.lengths % 8 == 0))
        words = np.frombuffer(self.data, "<i8")
        for length in np.unique(self.lengths[chosen]).tolist():
            alike = chosen[self.lengths[chosen] == length]
            yield self.keys[alike], words[self.starts[alike, None] // 8 + np.arange(length // 8)]

    def latest(self, kind: int, keys: np.ndarray) -> np.ndarray:
        """The position of the last value with each of `keys`, which are in order, or -1."""
        positions = np.full(len(keys), -1)
        own = np.flatnonzero(self.kinds == kind)
        own = own[np.isin(self.keys[own], keys)]
        np.maximum.at(positions, np.searchsorted(keys, self.keys[own]), own)
        return positions

    def matrix(self, positions: np.ndarray, width: int, missing: int) -> np.ndarray:
        """The first `width` i64 of each of those values. An absent or short one gives `missing`."""
        matrix = np.full((len(positions), width), missing)
        rows = np.flatnonzero(positions >= 0)
        rows = rows[self.lengths[positions[rows]] >= 8 * width]
        words = np.frombuffer(self.data, "<i8")
        matrix[rows] = words[self.starts[positions[rows], None] // 8 + np.arange(width)]
        return matrix


def is_inside_a_value(body: bytes) -> bool:
    """Whether a chunk's body goes on with a value that neither begins nor ends in it."""
    return (
        len(body) >= layout.FRAGMENT_HEADER.size and not layout.FRAGMENT_HEADER.unpack_from(body)[2] & _WHOLE
    )


def unfinished_value(bodies: list[bytes]) -> list[bytes]:
    """The fragments at the end that lack their value's last. Each of those reaches the end of its chunk."""
    fragments: list[bytes] = []
    for body in reversed(bodies):
        start = end = 0
        marks = layout.LAST_FRAGMENT
        while end + layout.FRAGMENT_HEADER.size <= len(body):
            length, _, marks, _ = layout.FRAGMENT_HEADER.unpack_from(body, end)
            start, end = end, end + layout.FRAGMENT_HEADER.size + (length + 7) // 8 * 8
        if marks & layout.LAST_FRAGMENT or len(fragments) * len(body) > layout.MAX_VALUE_SIZE:
            break
        fragments.append(body[start:])
        if marks & layout.FIRST_FRAGMENT:
            return fragments[::-1]
    return []


def join_fragments(bodies: list[bytes]) -> tuple[Values, bool]:
    """The complete values in the bodies of a stream's chunks, and whether every body could be read."""
    bodies = [body[: len(body) // 8 * 8] for body in bodies]
    data = b"".join(bodies)
    heads, whole = _find_heads(data, bodies)
    words = np.frombuffer(data, "<i8")
    packed, keys = words[heads], words[heads + 1]
    lengths, kinds, marks = packed & 0xFFFFFFFF, packed >> 32 & 0xFFFF, packed >> 48 & _WHOLE
    starts = (heads + _HEADER_WORDS) * 8
    complete = marks == _WHOLE

    # A value of several fragments is copied to the end of `data`, and takes the place of its last one.
    joined, size = [data], len(data)
    pieces: list[bytes] = []
    for index in np.flatnonzero(~complete).tolist():
        if marks[index] & layout.FIRST_FRAGMENT:
            pieces = []
        elif (
            not pieces
            or complete[index - 1]
            or (kinds[index], keys[index]) != (kinds[index - 1], keys[index - 1])
        ):
            pieces = []  # its beginning was dropped
            continue
        pieces.append(data[starts[index] : starts[index] + lengths[index]])
        if marks[index] & layout.LAST_FRAGMENT:
            value, pieces = b"".join(pieces), []
            starts[index], lengths[index], complete[index] = size, len(value), True
            joined.append(value + bytes(-len(value) % 8))
            size += len(joined[-1])
    columns = (column[complete] for column in (kinds, keys, starts, lengths))
    return Values(b"".join(joined), *columns), whole


def _find_heads(data: bytes, bodies: list[bytes]) -> tuple[np.ndarray, bool]:
    """Where each fragment begins, in words of 8 bytes."""
    halves = memoryview(data).cast("I")
    heads, whole, end = [], True, 0
    for body in bodies:
        word, end = end, end + len(body) // 8
        while word < end:
            heads.append(word)
            word += _HEADER_WORDS + (halves[2 * word] + 7) // 8
        if word > end:
            heads.pop()
            whole = False
    return np.array(heads, np.int64), whole
