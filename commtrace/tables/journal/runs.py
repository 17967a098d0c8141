"""Sorts a folder's journals into runs, from their headers alone.

Ranks never talk to each other, so no id is shared by the journals of one run and by no others. Processes
are first gathered into launches, one clock at a time; the launches on different clocks are then paired;
and a launch whose processes traced several times is split.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from commtrace.tables.journal.commands import ranks_among
from commtrace.tables.journal.header import Header

_SECOND = 10**9
# How far two hosts' clocks may be apart, and how far if the lifetimes on both are alike too.
_LIKELY_SKEW_NS = 60 * _SECOND
_MAX_SKEW_NS = 24 * 3600 * _SECOND
_ALIKE_NS = 5 * _SECOND
# How far apart the lifetimes on two hosts may be once their clocks are lined up.
_SLACK_NS = _SECOND
_MOST_SKEWS_TRIED = 32

_Item = TypeVar("_Item")
_Process = list[Header]  # its journals, oldest first


@dataclass
class _Launch:
    """Processes that were all alive from `start_ns` to `end_ns`, Unix times on the first one's clock."""

    start_ns: int
    end_ns: int
    began_ns: int  # when the first of them started
    grace_ns: int  # how long the one that ended first may have lived after its last heartbeat
    processes: dict[int, _Process] = field(default_factory=dict)
    attempts: dict[str, int] = field(default_factory=dict)  # by launcher; each counts its own restarts

    def admits(self, other: "_Launch") -> bool:
        return self.processes.keys().isdisjoint(other.processes.keys()) and all(
            self.attempts.get(launcher, attempt) == attempt for launcher, attempt in other.attempts.items()
        )

    def distance(self, other: "_Launch") -> int:
        return abs(self.start_ns - other.start_ns) + abs(self.end_ns - other.end_ns)

    def absorb(self, other: "_Launch") -> None:
        self.processes |= other.processes
        self.attempts |= other.attempts

    def narrow_to(self, other: "_Launch") -> None:
        self.start_ns = max(self.start_ns, other.start_ns)
        self.end_ns, self.grace_ns = min((self.end_ns, self.grace_ns), (other.end_ns, other.grace_ns))


def split_runs(headers: Iterable[Header]) -> list[list[Header]]:
    """The runs, oldest first, each in rank order."""
    journals = ranks_among(_without_copies(headers))
    runs: list[tuple[int, list[Header]]] = []
    busy = [header for header in journals if not is_idle(header)]
    for job in _grouped(_of_one_size(busy or journals), lambda header: (header.job, header.world_size)):
        clocks = _grouped(sorted(job, key=lambda header: header.rank), lambda header: header.clock)
        launches: list[_Launch] = []
        for on_one in clocks:
            _pair(launches, _launches(on_one), _MAX_SKEW_NS if job[0].job else _LIKELY_SKEW_NS)
        for launch in launches:
            for run in _traces(launch):
                # A process's age does not depend on its host's clock.
                age = run[0].start_ns - run[0].process_start_ns
                runs.append((launch.began_ns + age, sorted(run, key=lambda header: header.rank)))
    return [run for _, run in sorted(runs, key=lambda timed: (timed[0], timed[1][0].path))]


def is_idle(header: Header) -> bool:
    """A launcher that was traced joins no group and records nothing. It is a run only if it is alone."""
    return header.rank < 0 and not any(header.written.values())


def main_run(runs: list[list[Header]]) -> int:
    """The index of the latest, or of a busier one that the same command had going at the time.

    Helpers, such as those that save checkpoints, join groups of their own after the ranks have.
    """
    latest = {header.command: header for header in runs[-1] if header.command}

    def ran_beside(run: list[Header]) -> bool:
        return any(header.overlaps(latest[header.command]) for header in run if header.command in latest)

    candidates = [len(runs) - 1, *(index for index, run in enumerate(runs[:-1]) if ran_beside(run))]
    return max(candidates, key=lambda index: sum(header.calls for header in runs[index]))


def could_be_confused(run: list[Header], other: list[Header]) -> bool:
    """Whether a rank of both ran at once, with nothing in the headers to say which run each belongs to."""

    def label(header: Header) -> Hashable:
        return header.rank, header.world_size, header.job, header.launcher, header.attempt

    twins = {label(header): header for header in other if header.world_size > 1}
    pairs = ((header, twins[label(header)]) for header in run if label(header) in twins)
    return any(one.pid != twin.pid and one.overlaps(twin) for one, twin in pairs)


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _of_one_size(journals: list[Header]) -> list[Header]:
    """Ranks of one launch that were told of different world sizes never meet, but they are one run."""
    resized = {}
    launched = (header for header in journals if header.job and header.launcher and header.world_size > 1)
    for launch in _grouped(launched, lambda header: (header.job, header.launcher, header.attempt)):
        model = max(launch, key=lambda header: (header.calls > 0, header.world_size))
        for header in launch:
            is_peer = header.rank != model.rank and header.rank < model.world_size and header.overlaps(model)
            if is_peer and not header.calls:
                resized[header] = replace(header, world_size=model.world_size)
    return [resized.get(header, header) for header in journals]


def _identity(header: Header) -> Hashable:
    return header.host, header.pid, header.clock, header.rank, header.launcher, header.attempt


def _without_copies(headers: Iterable[Header]) -> list[Header]:
    copies = _grouped(headers, lambda header: (_identity(header), header.start_ns, header.to_unix_ns))
    return [max(same, key=lambda header: header.end_ns) for same in copies]


def _processes(journals: list[Header]) -> list[_Process]:
    processes: list[_Process] = []
    for same_pid in _grouped(sorted(journals, key=lambda header: header.start_ns), _identity):
        processes.append([same_pid[0]])
        for earlier, header in pairwise(same_pid):
            # Containers give every launch the same pids.
            if header.ordinal > earlier.ordinal and header.process_start_ns <= earlier.end_ns:
                processes[-1].append(header)
            else:
                processes.append([header])
    return processes


def _launches(journals: list[Header]) -> list[_Launch]:
    """The launches among journals of one job on one clock, oldest first."""
    to_unix = journals[0].to_unix_ns
    launches = []
    for process in _processes(journals):
        first, last = process[0], process[-1]
        start, grace = first.process_start_ns + to_unix, last.heartbeat_period_ns * (last.state == "open")
        attempts = {first.launcher: first.attempt} if first.launcher else {}
        launches.append(_Launch(start, last.end_ns + to_unix, start, grace, {first.rank: process}, attempts))
    if journals[0].world_size <= 1:
        return launches
    # The surest evidence comes first, so that a doubtful process cannot take the place of a certain one.
    by_launcher = _grouped(launches, lambda launch: tuple(launch.attempts.items()))
    launches = [launch for same in by_launcher for launch in _merged_nearest_first(same)]
    return _merged(_merged_nearest_first(launches), math.inf, with_grace=True)


def _merged_nearest_first(launches: list[_Launch]) -> list[_Launch]:
    for reach in (_SECOND / 2, 2 * _SECOND, 8 * _SECOND, math.inf):
        launches = _merged(launches, reach, with_grace=False)
    return launches


def _merged(parts: list[_Launch], reach_ns: float, *, with_grace: bool) -> list[_Launch]:
    """Joins those that were alive at once, if their starts and ends differ by `reach_ns` at most."""
    launches: list[_Launch] = []
    alive: list[_Launch] = []
    for part in sorted(parts, key=lambda part: part.start_ns):
        alive = [launch for launch in alive if part.start_ns <= launch.end_ns + with_grace * launch.grace_ns]
        near = [launch for launch in alive if part.distance(launch) <= reach_ns and launch.admits(part)]
        if near:
            launch = min(near, key=part.distance)
            launch.absorb(part)
            launch.narrow_to(part)
        else:
            launches.append(part)
            alive.append(part)
    return launches


def _pair(launches: list[_Launch], parts: list[_Launch], max_skew_ns: int) -> None:
    """Adds the launches on one more clock, shifted by the skew that explains the most of them."""
    skew, pairs = 0, dict[int, int]()
    if launches:
        fits = np.array([[launch.admits(part) for launch in launches] for part in parts])
        starts, ends = (np.array([getattr(c, name) for c in launches]) for name in ("start_ns", "end_ns"))
        skews = {0}
        for index in {0, len(parts) // 2, len(parts) - 1}:
            by_start, by_end = starts - parts[index].start_ns, ends - parts[index].end_ns
            limits = np.where(np.abs(by_start - by_end) <= _ALIKE_NS, max_skew_ns, _LIKELY_SKEW_NS)
            for differences in (by_start, by_end):
                possible = differences[fits[index] & (np.abs(differences) <= limits)]
                skews.update(sorted(possible.tolist(), key=abs)[:_MOST_SKEWS_TRIED])
        options = [(*_pairs_at(skew, parts, starts, ends, fits), skew) for skew in sorted(skews)]
        pairs, _, skew = min(options, key=lambda option: (-len(option[0]), option[1] + abs(option[2]) / 2))
    for index, part in enumerate(parts):
        if index in pairs:
            launches[pairs[index]].absorb(part)
        else:
            part.start_ns += skew
            part.end_ns += skew
            part.began_ns += skew
            launches.append(part)


def _pairs_at(
    skew_ns: int, parts: list[_Launch], starts: np.ndarray, ends: np.ndarray, fits: np.ndarray
) -> tuple[dict[int, int], float]:
    """Which launch each part belongs to, nearest first, and how far they are apart in all."""
    part_starts = np.array([[float(part.start_ns + skew_ns)] for part in parts])
    part_ends = np.array([[float(part.end_ns + skew_ns)] for part in parts])
    overlap = np.minimum(ends, part_ends) - np.maximum(starts, part_starts)
    distances = np.abs(starts - part_starts) + np.abs(ends - part_ends)
    pairs: dict[int, int] = {}
    taken, total = set(), 0.0
    for part, launch in sorted(
        np.argwhere(fits & (overlap >= -_SLACK_NS)).tolist(), key=lambda p: distances[p[0], p[1]]
    ):
        if part not in pairs and launch not in taken:
            pairs[part] = launch
            taken.add(launch)
            total += distances[part, launch]
    return pairs, total


def _traces(launch: _Launch) -> list[list[Header]]:
    """Splits a launch into one run for each time that its processes traced."""
    model, *others = sorted(launch.processes.values(), key=len, reverse=True)
    runs = [[header] for header in model]
    for process in others:
        if [header.ordinal for header in process] == [header.ordinal for header in model]:
            for run, header in zip(runs, process, strict=False):
                run.append(header)
            continue
        # A file is gone, or this rank sat out a trace, which shifts its ordinals. One clock can tell which.
        free = list(runs)
        for header in process:
            overlapping = [run for run in free if header.overlaps(run[0])]
            if overlapping:
                run = min(overlapping, key=lambda run: abs(run[0].end_ns - header.end_ns))
            else:
                run = next((run for run in free if run[0].ordinal == header.ordinal), [])
            if not run:
                runs.append(run)
            free = [other for other in free if other is not run]
            run.append(header)
    return runs
