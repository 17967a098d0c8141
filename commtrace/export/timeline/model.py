"""The timeline that the Perfetto and Chrome writers both consume: a stream of ranks, each with its tracks."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class Track:
    """Slices to show below a rank's own, or right below its steps if the track `leads`, in any order.

    `slices` has `name`, `start_ns`, `end_ns` and, optionally, `category`. A slice with no start is left out,
    and one with no end is an instant. `arguments` has a row for each slice; nulls and private columns are not
    shown.
    """

    rank: int
    name: str
    slices: pl.DataFrame
    arguments: pl.DataFrame | None = None
    leads: bool = False


@dataclass(frozen=True)
class Batch:
    """Consecutive slices of one track, each after those that enclose it."""

    slices: pl.DataFrame  # lane, name, category, start_ns, end_ns
    arguments: pl.DataFrame  # in public form: a row a slice, or no columns
    # slice, id, role; `slice` counts from the batch's start, and what does not leave enters
    arrows: pl.DataFrame
    lanes: int  # how many the track has needed so far


@dataclass(frozen=True)
class Lanes:
    """A track, split so that no slice partly overlaps another in its lane. Viewers garble those."""

    name: str
    batches: Iterable[Batch]


@dataclass(frozen=True)
class Counter:
    """A value that holds from each `time_ns` until the next."""

    name: str
    batches: Iterable[pl.DataFrame]  # time_ns and value, both integers; none is empty


@dataclass(frozen=True)
class Rank:
    number: int
    tracks: Iterable[Lanes]  # from the top down
    counters: Iterable[Counter]


@dataclass(frozen=True)
class Timeline:
    start_ns: int  # nothing is earlier
    last_rank: int
    ranks: Iterable[Rank]  # in numeric order, and made one at a time
