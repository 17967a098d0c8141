"""Data-parallel jobs of any length, written as the journals that a size limit would leave of them.

Each step is the rank's own work, and then blocking all-reduces, of which the first waits for the last rank.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.support.journal_writer import T0, JournalWriter

MS, SECOND = 10**6, 10**9
LOADER, REDUCE = "train.py:20", "train.py:30"
CALL_BYTES = 4 * 1_000_003


@dataclass(frozen=True)
class Extra:
    """Those ranks spend `size` of a usual step's work more, in those steps."""

    place: str  # work, data, gc or transfer
    size: float
    ranks: tuple[int, ...] | slice
    steps: slice


@dataclass(frozen=True)
class LongJob:
    ranks: int = 4
    steps: int = 3000
    kept_steps: int = 40  # the calls of the step before them are half gone
    kept_by_rank_0: int = 0  # so many steps more
    older_records: int = 5  # of steps, whose calls are gone
    rows_per_width: int = 64
    work_ns: int = 100 * MS
    calls: int = 4  # in a step
    noise: float = 0.01
    extras: tuple[Extra, ...] = ()
    seed: int = 0

    @cached_property
    def parts(self):
        """By place: matrices of ranks by steps."""
        chance, shape = np.random.default_rng(self.seed), (self.ranks, self.steps)
        shares = {
            "work": 0.97 + self.noise * (chance.gamma(4, 0.5, shape) - 2),
            "data": 0.03 * chance.uniform(0.8, 1.2, shape),
            "gc": np.zeros(shape),
            "transfer": np.full(shape, 0.2) * chance.uniform(0.97, 1.03, self.steps),
        }
        shares["work"][:, 0] += 5
        for extra in self.extras:
            ranks = extra.ranks if isinstance(extra.ranks, slice) else list(extra.ranks)
            shares[extra.place][ranks, extra.steps] += extra.size
        return {place: (share * self.work_ns).astype(np.int64) for place, share in shares.items()}

    @cached_property
    def work(self):
        return self.parts["work"] + self.parts["data"] + self.parts["gc"]

    @cached_property
    def call_ns(self):
        return self.parts["transfer"].max(0) // self.calls

    @cached_property
    def lengths(self):
        return self.work.max(0) + self.call_ns * self.calls

    def blocks(self):
        """The first step of each summary."""
        firsts, end, width = [], self.steps, 1
        while end > 1:
            begin = max((end - self.rows_per_width * width) // (2 * width) * (2 * width), 0)
            firsts += range(begin, end, width)
            end, width = begin, 2 * width
        return np.unique([0, 1, *firsts])

    def write(self, folder, *, limited=True):
        folder.mkdir(exist_ok=True)
        for rank in range(self.ranks):
            with JournalWriter(folder, rank, self.ranks) as journal:
                kept = self.kept_steps + self.kept_by_rank_0 * (rank == 0)
                dropped = (self.steps - kept) * self.calls - self.calls // 2
                self._write(journal, rank, dropped * limited)
        return folder

    def _write(self, journal, rank, dropped):
        site = journal.site("all_reduce", group=journal.group("0", range(self.ranks)))
        context = journal.context(stack=[REDUCE], phase="backward")
        work, held = self.work[rank], self.lengths - self.work[rank]
        starts = T0 + np.cumsum(self.lengths) - self.lengths
        cut, within = divmod(dropped, self.calls)
        kept = np.arange(cut, self.steps)
        later = self.call_ns[kept, None] * np.arange(self.calls)[::-1]
        done = (starts + self.lengths)[kept, None] - later
        issue = np.column_stack([(starts + work)[kept], done[:, :-1]]).ravel()[within:]
        done = done.ravel()[within:]
        if dropped:
            time = held.sum() - (done - issue).sum()
            sums = {"bytes": dropped * CALL_BYTES, "time_ns": time, "blocked_ns": time}
            journal.dropped_calls(dropped, site=site, context=context, **sums)
        steps = np.repeat(kept, self.calls)[within:]
        fields = {"site": site, "context": context, "in_numel": CALL_BYTES // 4, "step": steps}
        journal.collectives(issue_ns=issue, done_ns=done, blocked_ns=done - issue, **fields)
        for step in range(max(cut - self.older_records, 0) if dropped else 0, self.steps):
            journal.step(step, starts[step], starts[step] + self.lengths[step])
            fetched = starts[step] + self.parts["data"][rank, step]
            journal.span("data", starts[step], fetched, step=step, source=LOADER)
            if pause := self.parts["gc"][rank, step]:
                journal.span("gc", fetched, fetched + pause, step=step)
        firsts = self.blocks()
        widths = np.diff(firsts, append=self.steps)
        sums = {"length_ns": self.lengths, "held_ns": held, "blocked_ns": held, "time_ns": held}
        sums |= {f"{place}_ns": self.parts[place][rank] for place in ("data", "gc")}
        journal.summaries(
            steps=widths,
            calls=widths * self.calls,
            bytes=widths * self.calls * CALL_BYTES,
            longest_step=[
                self.lengths[first : first + n].argmax() for first, n in zip(firsts, widths, strict=True)
            ],
            longest_step_ns=np.maximum.reduceat(self.lengths, firsts),
            least_work_ns=np.minimum.reduceat(work, firsts),
            most_work_ns=np.maximum.reduceat(work, firsts),
            **{name: np.add.reduceat(values, firsts) for name, values in sums.items()},
        )
