"""Text that is safe to store and to print."""

from collections.abc import Iterable
from itertools import pairwise

_MOST_RANGES = 16


def clean(text: str) -> str:
    """`text` with escapes for the bytes that are not UTF-8, which Python keeps as lone surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3` or `ranks 0-2, 5`."""
    ranges: list[range] = []
    for rank in sorted(set(ranks)):
        start = ranges.pop().start if ranges and ranges[-1].stop == rank else rank
        ranges.append(range(start, rank + 1))
    return _name_ranges(ranges)


def name_absent_ranks(present: Iterable[int], world_size: int) -> str | None:
    """The same for the ranks that are not `present`, or None if all are."""
    edges = [-1, *sorted(rank for rank in set(present) if rank < world_size), world_size]
    ranges = [range(low + 1, high) for low, high in pairwise(edges) if high - low > 1]
    return _name_ranges(ranges) if ranges else None


def _name_ranges(ranges: list[range]) -> str:
    names = [str(part[0]) if len(part) == 1 else f"{part[0]}-{part[-1]}" for part in ranges[:_MOST_RANGES]]
    more = sum(map(len, ranges[_MOST_RANGES:]))
    noun = "rank" if sum(map(len, ranges)) == 1 else "ranks"
    return f"{noun} {', '.join(names)}" + (f" and {more:,} more" if more else "")
