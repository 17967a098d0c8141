"""Follows a folder from before its job starts until after it ends, one short round at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import polars as pl

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.network.model import Network
from commtrace.analysis.problems.liveness import Pulses
from commtrace.tables.journal.cursor import Cursor
from commtrace.tables.journal.header import Header, NewerFormatError
from commtrace.tables.journal.layout import Stream
from commtrace.tables.schema import Tables
from commtrace.watch.budget import Budget, Turn
from commtrace.watch.events import Alerts, Event
from commtrace.watch.launcher import Launchers
from commtrace.watch.problems import Standing
from commtrace.watch.slowdowns import Pace, SlowdownFinder, serious_in
from commtrace.watch.snapshot import JobState, Snapshot
from commtrace.watch.summaries import last_summaries

# The window holds this much time, or this many steps if they take longer, but never more calls than these.
_WINDOW_SECONDS = 30.0
_WINDOW_STEPS = 20
_WINDOW_CALLS = 400_000
_DIAGNOSED_CALLS = 40_000
_SUMMARISED_STEPS = 64
# Each analysis runs at most this often, and less where it would take more than its share of a core.
_TURN_SECONDS = 1.9
_CALM_TURN_SECONDS = 4.9  # of the diagnosis, while the job moves and every rank lives
_KEEN_TURN_SECONDS = 0.9  # of the slowdowns, while one is about to be serious
_PROBLEMS_PART = 0.25  # of the analyses' share, while the job moves
_SUMMARIES_PART = 0.25  # in a job so busy that its calls can be judged only now and then
_NEW_JOB_SECONDS = 20.0
_PROGRESS = (Stream.COLLECTIVES, Stream.REPLAYS, Stream.STEPS)


class Watcher:
    """`tell` hears what the watch is waiting for. `on_fault` hears of a round that failed, and it goes on."""

    def __init__(
        self,
        path: Path,
        tell: Callable[[str], None],
        on_fault: Callable[[BaseException], None],
        network: Network | None = None,
    ) -> None:
        self.cursor = Cursor(path, seconds=_WINDOW_SECONDS, calls=_WINDOW_CALLS)
        self.snapshot, self.budget = Snapshot(), Budget()
        self._path, self._tell, self._on_fault, self._network = path, tell, on_fault, network
        self._run: _Run | None = None
        self._has_looked = False

    def advance(self, now: float) -> list[Event]:
        """One round. `now` is in seconds, on any steady clock."""
        events: list[Event] = []
        self.budget.begin_round(now)
        with self.surviving():
            self.cursor.poll()
            if self.cursor.run != (self._run.number if self._run else 0):
                events += self._change_run(now)
            if not (self._has_looked or self._run):
                self._tell(f"Waiting for a job to write to {self._path}")
            self._has_looked = True
            if self._run and not self.cursor.behind:
                events += self._judge(self._run, now)
        return events

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except NewerFormatError:
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            self._on_fault(error)

    def _change_run(self, now: float) -> list[Event]:
        finder = SlowdownFinder(self._network, self._on_fault)
        old, self._run = self._run, _Run(self.cursor.run, finder, is_inherited=not self._has_looked)
        self.cursor.seconds = _WINDOW_SECONDS
        self.snapshot = Snapshot("running", self._run.number)
        if old is None or old.is_stale:
            return []
        events: list[Event] = []
        is_restart = _attempt(self.cursor.headers) > old.attempt
        # A launcher can start the next attempt before the last one's heartbeats are missed.
        if self.cursor.replaced and (is_restart or not old.pulses.running):
            with self.surviving():
                events += old.find_problems(self.cursor.replaced, now, is_final=True)
        return events + old.end("The job was restarted." if is_restart else "A newer run has begun.")

    def _judge(self, run: "_Run", now: float) -> list[Event]:
        run.note(self.cursor.headers, now)
        state = self._state(run, now)
        is_final, events = state == "ended", []
        analyses = [(run.problems_turn, self._find_problems), (run.slowdowns_turn, self._find_slowdowns)]
        if not is_final:
            analyses.append((run.summaries_turn, self._skim_summaries))
            # One a round, so that each sees fresh calls, and its events go out at once.
            due = run.due_times(now, self.budget.share_for_analyses)
            analyses = [analyses[due.index(min(due))]] if min(due) <= now and not run.is_stale else []
        for turn, analyse in analyses:
            with self.surviving(), self.budget.taking(turn, now):
                events += analyse(run, now, is_final)
        self.snapshot = run.snapshot(state)
        return events + (run.end("The job has ended.") if is_final else [])

    def _find_problems(self, run: "_Run", now: float, is_final: bool) -> list[Event]:
        tables = self.cursor.window(_DIAGNOSED_CALLS)
        return run.find_problems(tables, now, is_final=is_final) if tables else []

    def _find_slowdowns(self, run: "_Run", now: float, is_final: bool) -> list[Event]:
        if run.progress != run.judged_progress and (tables := self.cursor.window()):
            run.judged_progress = run.progress
            is_full = 2 * tables.collectives.height > self.cursor.calls
            summaries = partial(last_summaries, self.cursor, _SUMMARISED_STEPS)
            run.pace = run.finder.judge(join_ranks(tables), summaries if is_full else None)
            self.cursor.seconds = max(_WINDOW_SECONDS, _WINDOW_STEPS * median(run.pace.steps_ns or [0]) / 1e9)
        return run.slowdowns.update(list(run.pace.sightings), now)

    def _skim_summaries(self, run: "_Run", now: float, is_final: bool) -> list[Event]:
        assert run.pace.layout
        summaries = last_summaries(self.cursor, _SUMMARISED_STEPS)
        return run.slowdowns.add(serious_in(summaries, run.pace.layout), now)

    def _state(self, run: "_Run", now: float) -> JobState:
        patience = run.launchers.seconds_to_wait(self.cursor.headers.values())
        if run.pulses.running or run.pulses.frozen:
            run.over_since = None
            return "waiting" if run.is_stale else "running"
        may_be_reused = run.is_stale and patience < math.inf
        if run.over_since is None:
            run.over_since = now
            if may_be_reused:
                self._tell(
                    f"The latest run in {self._path} has ended. Waiting {_NEW_JOB_SECONDS:g} s for another"
                )
        if may_be_reused:
            # The folder may be about to be used again, and then what it holds now is of no interest.
            return "waiting" if now - run.over_since < _NEW_JOB_SECONDS else "ended"
        run.is_inherited = False
        return "restarting" if now - run.over_since < patience else "ended"


class _Run:
    """What is known of one attempt. `is_inherited`: it was in the folder when the watch began."""

    def __init__(self, number: int, finder: SlowdownFinder, *, is_inherited: bool) -> None:
        self.number, self.is_inherited, self.attempt = number, is_inherited, 0
        self.pulses, self.launchers = Pulses(), Launchers()
        self.over_since: float | None = None
        self.problems, self.slowdowns = Alerts(), Alerts()
        self.problems_turn, self.slowdowns_turn, self.summaries_turn = Turn(), Turn(), Turn()
        self.standing, self.pace = Standing(), Pace()
        self.progress = self.judged_progress = 0  # records in the journals, now and when `pace` was judged
        self._progress_time = 0.0
        self._lacks_a_rank = False
        self.finder = finder
        self._world_size: int | None = None

    @property
    def is_stale(self) -> bool:
        """It may have ended long ago."""
        return self.is_inherited and not self.pulses.has_shown_life

    def note(self, headers: dict[int, Header], now: float) -> None:
        self.pulses.update(headers, now)
        self.attempt, self._lacks_a_rank = _attempt(headers), len(self.pulses.running) < len(headers)
        progress = sum(header.written[stream] for header in headers.values() for stream in _PROGRESS)
        if progress != self.progress:
            self.progress, self._progress_time = progress, now

    def due_times(self, now: float, share: float) -> list[float]:
        """Of the turns of the problems, the slowdowns and the summaries."""
        is_still = now - self._progress_time >= _TURN_SECONDS
        is_calm = not (is_still or self._lacks_a_rank or self.standing.sightings or self.problems.troubles)
        is_keen = not all(self.slowdowns.covers(each.trouble) for each in self.pace.sightings)
        # A job that stands still has no new steps to judge, so its diagnosis gets the whole share.
        part = 1 if is_still else _PROBLEMS_PART
        skimming = _SUMMARIES_PART if self.pace.layout and not is_still else 0
        return [
            self.problems_turn.next_time(part * share, _CALM_TURN_SECONDS if is_calm else _TURN_SECONDS),
            self.slowdowns_turn.next_time(
                (1 - _PROBLEMS_PART - skimming) * share,
                _KEEN_TURN_SECONDS if is_keen and not is_still else _TURN_SECONDS,
            ),
            self.summaries_turn.next_time(skimming * share, _TURN_SECONDS) if skimming else math.inf,
        ]

    def find_problems(self, tables: Tables, now: float, *, is_final: bool) -> list[Event]:
        running, frozen = ((), ()) if is_final else (self.pulses.running, self.pulses.frozen)
        self.standing, self._world_size = Standing.of(join_ranks(tables), running, frozen), tables.world_size
        return self.problems.update(list(self.standing.sightings), now, is_final=is_final)

    def end(self, reason: str) -> list[Event]:
        return self.slowdowns.end_all(reason) + self.problems.end_all(reason)

    def snapshot(self, state: JobState) -> Snapshot:
        troubles = (*self.problems.troubles, *self.slowdowns.troubles)
        slight = (each.trouble for each in self.pace.sightings if not self.slowdowns.covers(each.trouble))
        return Snapshot(
            state,
            self.number,
            self.attempt,
            self._world_size,
            tuple(replace(rank, step_time=self.pace.by_rank.get(rank.rank)) for rank in self.standing.ranks),
            troubles,
            (*self.standing.suspicions, *slight),
            self.pace.step_time,
            self.pace.steps_ns,
            self.standing.notes,
        )


def _attempt(headers: dict[int, Header]) -> int:
    return max((header.attempt for header in headers.values()), default=0)
