"""Turns some ranks, steps and seconds into the part of a stored run to read, without reading the rest."""

from dataclasses import dataclass, replace

import polars as pl

from commtrace.analysis.calls import CALL_START
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, Period, rows_during, rows_with, select, whole_blocks
from commtrace.tables import schema
from commtrace.tables.part import ALL_TIME, LAST_NUMBER, Part
from commtrace.tables.stored import WHOLE, StoredRun

# So many calls of a rank show where its clock is. A part with fewer, by the index's estimate, may have none.
_FEW_CALLS = 512
_LEAST_SLACK_NS = 1_000_000


@dataclass(frozen=True)
class Selection:
    """Does for the parts of a run what `select` does for the whole."""

    ranks: Numbers | None = None
    steps: Numbers | None = None
    period: Period | None = None
    part: Part = WHOLE  # holds all that is selected, and a little more at the ends of a period
    blocks: Numbers | None = None  # the steps of the summaries whose dropped calls are selected
    # What `select` says of the whole run, and leaves of its dropped calls.
    _notes: tuple[str, ...] = ()
    _dropped_totals: pl.DataFrame | None = None

    @classmethod
    def of(
        cls,
        stored: StoredRun,
        ranks: Numbers | None = None,
        steps: Numbers | None = None,
        first: float | None = None,
        last: float | None = None,
    ) -> "Selection":
        """`first` and `last` are seconds into the run. It raises CommtraceError if nothing matches."""
        has_period = first is not None or last is not None
        if ranks is None and steps is None and not has_period:
            return cls()
        if not stored.reads_parts:
            sample = join_ranks(stored.read()) if has_period else stored.read()
            period, part = Period.of(sample, first, last) if has_period else None, WHOLE
        else:
            period, part = None, Part(as_ranges(steps), as_ranges(ranks))
            beginning = stored.outline
            if has_period:
                beginning = join_ranks(stored.read(_beginning(stored)))
                period = Period.of(beginning, first, last)
                part = replace(part, times=_own_times(stored, beginning, period))
            sample = _sketch(stored, beginning, part, period)
        selected = select(sample, ranks, steps, period)
        blocks, notes = whole_blocks(sample, steps, period), selected.notes[len(sample.notes) :]
        return cls(ranks, steps, period, part, blocks, notes, selected.dropped_totals)

    def with_whole_blocks(self) -> "Selection":
        """For totals. Where one rank's summary counts whole, so must the calls that another has kept."""
        if self.steps is None or self.blocks is None or not self.blocks.ranges:
            return self
        steps = self.steps | self.blocks
        return replace(self, steps=steps, part=replace(self.part, steps=as_ranges(steps)))

    @property
    def summarised(self) -> Numbers | None:
        """The steps for which the selected summaries may speak, or None for all of theirs."""
        if self.period is not None and self.blocks is not None and not self.blocks.ranges:
            return self.blocks
        return self.steps

    @property
    def is_everything(self) -> bool:
        return self.ranks is None and self.steps is None and self.period is None

    def narrow(self, joined: schema.Tables) -> schema.Tables:
        """The selected rows of any part, which may be none. The notes are the same for every part."""
        if self._dropped_totals is None:
            return joined
        for column, wanted in (("rank", self.ranks), ("step", self.steps)):
            joined = joined if wanted is None else rows_with(joined, column, wanted)
        joined = joined if self.period is None else rows_during(joined, self.period)
        return replace(joined, dropped_totals=self._dropped_totals, notes=(*joined.notes, *self._notes))


def as_ranges(numbers: Numbers | None) -> tuple[tuple[int, int], ...] | None:
    return None if numbers is None else (numbers & Numbers(((0, LAST_NUMBER),))).ranges


def _few_calls(stored: StoredRun) -> dict[int, tuple[int, int, int]]:
    """By rank: the times of its first and last calls, and about how long it takes to make a few."""
    rows = stored.extents.select("rank", "first_ns", "last_ns", "calls").drop_nulls().iter_rows()
    return {
        rank: (first, last, (last - first) * _FEW_CALLS // max(calls, 1) + 1)
        for rank, first, last, calls in rows
    }


def _beginning(stored: StoredRun) -> Part:
    ends = {rank: first + length for rank, (first, _, length) in _few_calls(stored).items()}
    return Part(times={rank: (ALL_TIME[0], ends.get(rank, ALL_TIME[1])) for rank in stored.extents["rank"]})


def _offsets(joined: schema.Tables) -> dict[int, int]:
    return dict(joined.ranks.select("rank", pl.col("clock_offset_ns").fill_null(0)).iter_rows())


def _own_times(stored: StoredRun, beginning: schema.Tables, period: Period) -> dict[int, tuple[int, int]]:
    """By rank, the times of issue on its own clock that may be those of a call that starts in the period."""
    early, late = ALL_TIME
    starts = _near(stored, beginning, period.start_ns, -1) if period.first else {}
    ends = _near(stored, beginning, period.end_ns, 1) if period.last is not None else {}
    return {rank: (starts.get(rank, early), ends.get(rank, late)) for rank in stored.extents["rank"]}


def _near(stored: StoredRun, beginning: schema.Tables, time_ns: int, side: int) -> dict[int, int]:
    """Each rank's own time, safely before (-1) or after (1) that one. Clocks drift, and a device lags."""
    offsets, times = _offsets(beginning), {}
    for rank, (first, last, length) in _few_calls(stored).items():
        own = min(max(time_ns + offsets.get(rank, 0), first), last)
        times[rank] = own - length // 2, own + length // 2 + 1
    is_plain = beginning.ranks["clock"].n_unique() == 1 and not _lag_ns(beginning)
    there = beginning if is_plain else join_ranks(stored.read(Part(times=times)))
    doubt = there.ranks.select(pl.max("clock_uncertainty_ns")).item() or 0
    slack = _LEAST_SLACK_NS + 4 * doubt + 2 * _lag_ns(there) * (side < 0)
    drifted = _offsets(there)
    choose = max if side > 0 else min
    return {
        rank: time_ns + choose(offset, drifted.get(rank, offset)) + side * slack
        for rank, offset in offsets.items()
    }


def _lag_ns(tables: schema.Tables) -> int:
    return max(tables.collectives.select((CALL_START - pl.col("issue_ns")).max()).item() or 0, 0)


def _sketch(stored: StoredRun, beginning: schema.Tables, part: Part, period: Period | None) -> schema.Tables:
    """Stands for the whole run before `select`, which looks only at its ends and for one selected call."""
    extents = stored.extents.join(beginning.ranks.select("rank", "_last_step"), "rank")
    offsets = {} if period is None else _offsets(beginning)
    ends = [
        {"rank": rank, "step": step, "issue_ns": time - offsets.get(rank, 0)}
        for end in ("first", "last")
        for rank, step, time in extents.select("rank", f"{end}_step", f"{end}_ns").drop_nulls().iter_rows()
    ]
    calls = schema.from_rows(schema.COLLECTIVES, ends)
    ends = [end for end in ends if part.has_rank(end["rank"])]
    extents = extents.filter(Part(ranks=part.ranks).asks_for("first_ns"))
    if period is not None and stored.calls_in(part) > _FEW_CALLS * extents.height:
        step = max(part.step_ranges()[0][0], ends[0]["step"])
        time = min(max(period.start_ns, ends[0]["issue_ns"]), period.end_ns - 1)
        one = {"rank": ends[0]["rank"], "step": step, "issue_ns": time}
        calls = pl.concat([calls, schema.from_rows(schema.COLLECTIVES, [one])])
    elif period is not None:
        calls = pl.concat([calls, join_ranks(stored.read(part)).collectives.select(calls.columns)])

    steps = schema.STEPS.to_frame()
    first, last = extents.select(
        first=pl.min_horizontal("first_step", "first_recorded_step").min(),
        last=pl.max_horizontal("last_step", "_last_step").max(),
    ).row(0)
    if part.steps is not None and None not in (first, last):
        numbers = pl.select(step=pl.int_range(first, last + 1, dtype=pl.Int32))
        steps = numbers.with_columns(rank=extents["rank"][0], start_ns=None, end_ns=None, complete=True)
    empty = {name: getattr(stored.outline, name) for name in schema.LONG}
    return replace(beginning, **{**empty, "collectives": calls, "steps": steps.cast(schema.STEPS)})
