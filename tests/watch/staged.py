"""A job whose journals grow on command, and a watch of it, both on a clock that the test turns."""

import random

import numpy as np

from commtrace.watch.watcher import Watcher
from tests.support.journal_writer import T0, JournalWriter

MS, SECOND = 10**6, 10**9
_NO_PROCESS = 5_000_000  # beyond Linux's pids
FORWARD, UPDATE, FETCH = "/job/train.py:12", "/job/train.py:13", "/job/train.py:9"


class Stage:
    """The watch has a round each second. `events` are (seconds, state, kind, ranks)."""

    def __init__(self, folder):
        self.folder, self.now, self.jobs = folder, 0, []
        self.events, self.messages, self.told, self.faults = [], [], [], []
        self.watcher = Watcher(folder, self.told.append, self.faults.append)

    def start(self, size=2, **options):
        self.jobs.append(Job(self, size, **options))
        return self.jobs[-1]

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for job in self.jobs:
                job.advance(T0 + self.now * SECOND)
            is_first = True
            while self.watcher.snapshot.state != "ended" and (is_first or self.watcher.cursor.behind):
                is_first = False
                for event in self.watcher.advance(self.now):
                    row = event.as_row()
                    self.events.append((self.now, row["state"], row["kind"], row["ranks"]))
                    self.messages.append(row["message"])
        return self.watcher.snapshot

    @property
    def story(self):
        return [event[1:] for event in self.events]


class Job:
    """Each step is a fetch, a forward pass and an all-reduce. `delays` lengthen ranks' fetches."""

    def __init__(self, stage, size, step_ns=200 * MS, seen=None, small_calls=0, **process):
        self.small_calls = small_calls  # more in each step, which take no time. Such a job has summaries
        self.clock, self.step, self.step_ns = T0 + stage.now * SECOND, 0, step_ns
        self.size, self.delays, self.pause, self._random = size, {}, {}, random.Random(0)
        self.alive, self.is_moving, self.journals, self._calls = set(seen or range(size)), True, {}, {}
        for rank in self.alive:
            pid = _NO_PROCESS + 100 * len(stage.jobs) + rank
            options = {
                "state": "open",
                "heartbeat_period_ns": SECOND // 2,
                "job": "job",
                "chunk_size": 8192,
                "pid": pid,
            }
            journal = JournalWriter(stage.folder, rank, size, start_ns=self.clock, **options | process)
            self.journals[rank], self._calls[rank] = (
                journal,
                {
                    "site": journal.site(
                        "all_reduce", group=journal.group("0", range(size)), reduce_op="sum"
                    ),
                    "context": journal.context(stack=[FORWARD], code="model(next_batch(step)).backward()"),
                    "in_numel": 4,
                },
            )

    def advance(self, until):
        while self.is_moving and self._take_step(until):
            pass
        for rank in self.alive:
            self.journals[rank].end_ns = until
            self.journals[rank].close()

    def _take_step(self, until):
        fetched = [self.clock + MS + self.delays.get(r, 0) + self.pause.get(r, 0) for r in range(self.size)]
        ready = [time + round(self.step_ns * self._random.gauss(1, 0.01)) for time in fetched]
        done = max(ready) + MS
        if done + MS > until:
            return False
        for rank, journal in self.journals.items():
            if self.small_calls:
                times = self.clock + np.arange(self.small_calls)
                journal.collectives(**self._calls[rank], issue_ns=times, step=self.step)
                journal.summaries(length_ns=[done + MS - self.clock], held_ns=done - ready[rank])
            journal.span("forward", fetched[rank], ready[rank], step=self.step, source=FORWARD)
            times = {"issue_ns": ready[rank], "wait_ns": ready[rank], "blocked_ns": done - ready[rank]}
            journal.collective(**self._calls[rank], **times, done_ns=done, step=self.step)
            journal.span("optimizer", done, done + MS, step=self.step, source=UPDATE)
            journal.step(self.step, self.clock, done + MS)
        self.clock, self.step, self.pause = done + MS, self.step + 1, {}
        return True

    def hang(self, culprit):
        """The others enter the next all-reduce."""
        self.is_moving = False
        for rank, journal in self.journals.items():
            if rank == culprit:
                journal.stacks(self.clock + 2 * SECOND, [(1, *FETCH.split(":"), "next_batch")])
            else:
                call = {"issue_ns": self.clock + MS, "status": "pending", "waiting": True, "step": self.step}
                journal.collective(**self._calls[rank], **call)

    def kill(self, *ranks):
        self.is_moving = False
        self.alive -= set(ranks or self.alive)

    def close(self, state="closed", message="", ranks=None):
        for rank in ranks or list(self.alive):
            self.journals[rank].state, self.journals[rank].message = state, message
            self.journals[rank].close()
            self.kill(rank)
