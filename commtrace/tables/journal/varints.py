"""Decodes numbers that take as many bytes as they need: seven bits a byte, lowest first."""

import numpy as np

_MORE = 0x80
_LONGEST = 10


def decode_varints(data: bytes | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, as i64, and the position of each one's last byte. An unfinished one is left out."""
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < _MORE)
    numbers = octets[ends].astype(np.int64)
    lengths = np.diff(ends, prepend=-1)
    longer = np.flatnonzero(lengths > 1)
    for back in range(1, _LONGEST):
        numbers[longer] = numbers[longer] << 7 | octets[ends[longer] - back] & ~np.uint8(_MORE)
        longer = longer[lengths[longer] > back + 1]
    return numbers, ends
