"""Watch a run's open journals, to tell working from hung and hung from dead.

Changes decide, and not the age of a heartbeat: this machine's clock need not agree with the hosts'.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from commtrace.analysis.calls import by_rank
from commtrace.analysis.problems.waits import SECOND, last_activity, patience_ns
from commtrace.errors import CommtraceError
from commtrace.tables.journal.header import Header, read_header
from commtrace.tables.journal.layout import Stream
from commtrace.tables.schema import Tables

_MISSED_BEATS = 5
_LONGEST_PERIOD_NS = 2 * SECOND
_POLL_SECONDS = 0.05
_LARGEST_SKEW_NS = 24 * 3600 * SECOND


@dataclass(frozen=True)
class Liveness:
    running: set[int]
    frozen: set[int]  # the process is there, but its heartbeat has stopped
    outdated: bool  # the tables must be read again to say what happened meanwhile


class Pulses:
    """Who is alive, from headers that are read again and again. Unlike `watch`, it never waits."""

    def __init__(self) -> None:
        self._beats: dict[int, tuple[int, float]] = {}  # each rank's last, and when it was first seen
        self.running: set[int] = set()  # or not yet silent for long enough to say
        self.frozen: set[int] = set()
        self.has_shown_life = False

    def update(self, headers: Mapping[int, Header], now: float) -> None:
        """`now` is in seconds, on any steady clock."""
        self.running, self.frozen = set(), set()
        for rank, header in headers.items():
            beat, since = self._beats.setdefault(rank, (header.end_ns, now))
            if header.end_ns != beat:
                self._beats[rank], since, self.has_shown_life = (header.end_ns, now), now, True
            if header.state != "open":
                continue
            if (now - since) * SECOND < _MISSED_BEATS * min(header.heartbeat_period_ns, _LONGEST_PERIOD_NS):
                self.running.add(rank)
            elif _is_mapped(header):
                self.frozen.add(rank)
                self.has_shown_life = True


def glance(tables: Tables) -> Liveness:
    """Who is alive, for judging the tables as they were read. Journals that are a day old are not watched."""
    before = _open_headers(tables)
    ages = (time.time_ns() - header.end_ns - header.to_unix_ns for header in before.values())
    if all(age > _LARGEST_SKEW_NS for age in ages) and not any(map(_is_mapped, before.values())):
        return Liveness(set(), set(), False)
    liveness = _listen(before, [])
    # Whatever has become of it since, a rank that went on was alive where the tables end.
    ahead = _ahead_of(tables, before)
    return Liveness(liveness.running | ahead, liveness.frozen - ahead, liveness.outdated)


def watch(tables: Tables) -> Liveness:
    """Returns once every rank has moved on, or has been silent or still for long enough to judge it."""
    before = _open_headers(tables)
    if not before:
        return Liveness(set(), set(), False)
    liveness = _listen(before, _patience_left(tables))
    # The job may have ended between the reading and the watching.
    has_ended = not liveness.running.issuperset(before) and bool(_ahead_of(tables, before))
    return replace(liveness, outdated=liveness.outdated or has_ended)


def _ahead_of(tables: Tables, headers: dict[int, Header]) -> set[int]:
    """The ranks that have closed their journals or made calls since the tables were read."""
    counts = {rank: calls["id"][-1] + 1 for rank, calls in by_rank(tables.collectives).items()}
    lost = dict(tables.ranks.select("rank", pl.col("lost_collectives").fill_null(0)).iter_rows())
    return {
        rank
        for rank, header in headers.items()
        if header.state != "open" or header.written[Stream.COLLECTIVES] > counts.get(rank, 0) + lost[rank]
    }


def _open_headers(tables: Tables) -> dict[int, Header]:
    ranks = tables.ranks.filter(pl.col("state") == "open", pl.col("path").is_not_null())
    return {
        rank: header for rank, path in ranks.select("rank", "path").iter_rows() if (header := _look(path))
    }


def _listen(before: dict[int, Header], remaining: list[int]) -> Liveness:
    period = min(max(header.heartbeat_period_ns for header in before.values()), _LONGEST_PERIOD_NS)
    # The extra periods let the heartbeat show the time that has passed, and the stacks be saved.
    stillness = max(remaining) + 3 * period if remaining else 0
    running: set[int] = set()
    moved: set[int] = set()
    closed = False
    began = time.monotonic_ns()
    while len(moved) < len(before):
        elapsed = time.monotonic_ns() - began
        silence = 0 if len(running) == len(before) else _MISSED_BEATS * period
        if elapsed >= max(silence, stillness if running else 0):
            break
        time.sleep(_POLL_SECONDS)
        for rank in before.keys() - moved:
            now = _look(before[rank].path) or before[rank]
            if now.written != before[rank].written or now.state != "open":
                moved.add(rank)
                closed |= now.state != "open"
            if rank in moved or now.end_ns != before[rank].end_ns:
                running.add(rank)
    present = {rank for rank in before.keys() - running if _is_mapped(before[rank])}
    if not running and len(present) == len(before):
        # A copy of a running job's journals, or a job that was suspended as a whole.
        return Liveness(present, set(), False)
    plainly_healthy = len(moved) == len(before) and min(remaining, default=1) > 0 and not closed
    return Liveness(running, present, bool(running) and not plainly_healthy)


def _patience_left(tables: Tables) -> list[int]:
    """How much longer each open rank must stand still to count as hung."""
    active = last_activity(tables)
    ranks = tables.ranks.filter(state="open").select("rank", "end_ns", "stall_after_ns")
    return [patience_ns(stall) - max(end - active[rank], 0) for rank, end, stall in ranks.iter_rows()]


def _look(path: str | Path) -> Header | None:
    try:
        return read_header(Path(path))
    except CommtraceError:
        return None


def _is_mapped(header: Header) -> bool:
    """Whether the journal's writer is a process on this machine. Unlike a pid, its name is never reused."""
    try:
        return header.path.name in Path(f"/proc/{header.pid}/maps").read_text(errors="replace")
    except OSError:
        return False
