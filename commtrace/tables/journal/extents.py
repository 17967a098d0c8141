"""Estimates how many calls lie in which steps and times, from the index alone, and cuts a run into parts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.journal.chunks import are_sound
from commtrace.tables.journal.index import Journal
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.pieces import completed
from commtrace.tables.journal.steps import Steps
from commtrace.tables.part import ALL_TIME, Part

# Besides those that begin a chunk, so many evenly spaced steps are tried as the start of a part.
_EVEN_CUTS = 4096
_END = np.dtype([("step", np.int64), ("issue_ns", np.int64), ("flags", np.int64)])


class _Curve(NamedTuple):
    """How many calls of one stream came before some of its records. The rest lie evenly between them."""

    steps: np.ndarray
    times: np.ndarray
    calls: np.ndarray


class Extent:
    """The calls that one journal still has. Times are Unix times on its own clock."""

    def __init__(self, journal: Journal, to_unix_ns: int) -> None:
        self.rank, self._journal, self._to_unix_ns = journal.rank, journal, to_unix_ns
        self._curves: list[_Curve] = []
        self._ends: dict[Stream, np.ndarray] = {}  # the ids of the first record that is kept, and of the last
        for stream, oldest in journal.oldest_kept.items():
            index = journal.streams[stream]
            if index.end <= oldest:
                continue
            ids = np.append(index.first_ids, index.end - 1)
            oldest = max(oldest, int(ids[0]))
            counts = index.marks.get("replayed_collectives", np.append(0, np.cumsum(index.counts)))
            steps, times, calls = (
                np.maximum.accumulate(
                    np.append(round(np.interp(oldest, ids, values)), values[1:][ids[1:] >= oldest])
                )
                for values in (index.marks["step"], index.marks["time"], counts)
            )
            self._curves.append(_Curve(steps, times, calls - calls[0]))
            self._ends[stream] = np.array([oldest, index.end - 1])
        self.calls = sum(int(curve.calls[-1]) for curve in self._curves)
        none = np.empty(0, np.int64)
        self.steps = np.concatenate([none, *(curve.steps for curve in self._curves)])
        self._times = np.sort(np.concatenate([none, *(curve.times for curve in self._curves)]))

    def row(self) -> dict[str, Any]:
        """Of `EXTENTS`. The ends are exact, unless their records can no longer be read."""
        recorded = self._journal.streams[Stream.STEPS].marks["step"]
        row = {
            "rank": self.rank,
            "calls": self.calls,
            "first_recorded_step": next(iter(recorded.tolist()), None),
        }
        if not self._curves:
            return row
        steps, times = self.steps, self._times
        with suppress(CommtraceError), self._journal.opened() as file:
            ends = {stream: self._journal.with_ids(file, stream, ids) for stream, ids in self._ends.items()}
            calls = np.concatenate(
                [rows[["step", "issue_ns", "flags"]].astype(_END) for _, rows in ends.values()]
            )
            if (
                len(calls) == sum(len(set(ids)) for ids in self._ends.values())
                and are_sound(calls, ("issue_ns",)).all()
            ):
                steps, times = calls["step"], calls["issue_ns"]
                records = completed(self._journal, file, ends).records[Stream.STEPS]
                Steps(self._journal.header, records).correct(steps, times, calls["flags"])
        row |= {"first_step": int(steps.min()), "last_step": int(steps.max())}
        return row | {
            "first_ns": int(times.min()) + self._to_unix_ns,
            "last_ns": int(times.max()) + self._to_unix_ns,
        }

    def before(self, steps: np.ndarray, part: Part) -> np.ndarray:
        """The calls before each of those steps, held between those at the ends of the part's period."""
        period = np.array([float(time - self._to_unix_ns) for time in part.period(self.rank)])
        calls = np.zeros(len(steps))
        for curve in self._curves:
            bounds = np.interp(period - 0.5, curve.times, curve.calls)
            calls += np.interp(steps - 0.5, curve.steps, curve.calls).clip(*bounds)
        return calls

    def time_after(self, calls: float) -> int:
        """When about so many calls had been made."""
        if not self._curves:
            return 0
        so_far = sum(np.interp(self._times, curve.times, curve.calls) for curve in self._curves)
        elapsed = np.interp(calls, so_far, self._times - self._times[0]) if calls > 0 else 0
        return int(self._times[0]) + round(elapsed) + self._to_unix_ns


def calls_in(extents: list[Extent], part: Part) -> int:
    edges = np.array([(first, last + 1) for first, last in part.step_ranges()], np.int64).ravel()
    before = sum((extent.before(edges, part) for extent in extents if part.has_rank(extent.rank)), edges * 0)
    return round((before[1::2] - before[::2]).sum())


def cut(extents: list[Extent], calls: int, within: Part) -> list[Part]:
    """Every rank's calls count, since those of a peer are read too."""
    if calls_in(extents, replace(within, ranks=None)) <= calls:
        return [within]
    marked = np.concatenate([extent.steps for extent in extents])
    even = np.linspace(marked.min(), marked.max(), _EVEN_CUTS).astype(np.int64)
    parts: list[Part] = []
    for first, last in within.step_ranges():
        starts = np.unique(
            np.concatenate([marked, marked + 1, even, [first, last + 1]]).clip(first, last + 1)
        )
        before = np.sum([extent.before(starts, within) for extent in extents], axis=0)
        here = 0
        while here < len(starts) - 1:
            # Steps without calls join a neighbour.
            least = int(before.searchsorted(before[here], "right"))
            most = int(before.searchsorted(before[here] + calls, "right")) - 1
            there = int(before.searchsorted(before[min(max(least, most), len(starts) - 1)], "right")) - 1
            part = replace(within, steps=((int(starts[here]), int(starts[there]) - 1),))
            pieces = math.ceil((before[there] - before[here]) / calls)
            parts += _cut_by_time(extents, part, pieces) if pieces > 1 else [part]
            here = there
    return parts


def _cut_by_time(extents: list[Extent], part: Part, pieces: int) -> Iterator[Part]:
    """Each rank's calls are shared out evenly, which needs no common clock."""
    ((first, last),) = part.step_ranges()
    periods = {}
    for extent in extents:
        start, end = part.period(extent.rank)
        before, after = extent.before(np.array([first, last + 1]), part)
        shares = np.linspace(before, after, pieces + 1)[1:-1]
        cuts = (min(max(extent.time_after(calls), start), end) for calls in shares)
        periods[extent.rank] = list(pairwise([start, *cuts, end]))
    for piece in range(pieces):
        times = {rank: own[piece] for rank, own in periods.items()}
        yield replace(part, times=times, continues=part.continues or piece > 0)


def ending(extents: list[Extent], calls: int) -> Part:
    total = sum(extent.calls for extent in extents)
    if total <= calls:
        return Part()
    starts = {extent.rank: extent.time_after(extent.calls * (1 - calls / total)) for extent in extents}
    return Part(times={rank: (start, ALL_TIME[1]) for rank, start in starts.items()}, unfinished=True)
