"""Keeps some ranks, steps and seconds of a run. Join the ranks first: a wait is explained by its peers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from commtrace.analysis.calls import CALL_START
from commtrace.analysis.dropped import LAST_STEP, before_kept_calls, with_summaries
from commtrace.errors import CommtraceError
from commtrace.tables.part import LAST_NUMBER, merged
from commtrace.tables.schema import LONG, Tables

_SECOND = 10**9
# Later than any run ends, and still far from overflowing a time.
_MOST_SECONDS = 10**9


@dataclass(frozen=True)
class Numbers:
    """A list such as `0,4-7,16-`, whose ranges include both ends."""

    ranges: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> "Numbers":
        ranges = []
        for part in text.split(","):
            match = re.fullmatch(r"\s*([0-9]{1,18})\s*(-\s*([0-9]{1,18})?)?\s*", part)
            if match is None:
                raise CommtraceError(f"{text!r} is not a list of numbers and ranges, such as 0,4-7,16-")
            first, last = int(match[1]), int(match[3] or (LAST_NUMBER if match[2] else match[1]))
            if first > last:
                raise CommtraceError(f"the range {part.strip()} is empty; put the smaller number first")
            ranges.append((first, last))
        return cls(tuple(ranges))

    @classmethod
    def of(cls, numbers: pl.Series) -> "Numbers":
        ordered = numbers.drop_nulls().unique().sort()
        firsts, lasts = (ordered.filter(ordered.diff(n).abs().fill_null(0) != 1) for n in (1, -1))
        return cls(tuple(zip(firsts, lasts, strict=True)))

    @classmethod
    def covering(cls, ranges: Iterable[Sequence[int]]) -> "Numbers":
        """The union of those ranges, in order."""
        return cls(merged(tuple((int(first), int(last)) for first, last in ranges)))

    def __or__(self, other: "Numbers") -> "Numbers":
        return Numbers.covering((*self.ranges, *other.ranges))

    def __and__(self, other: "Numbers") -> "Numbers":
        pairs = ((max(a, c), min(b, d)) for a, b in self.ranges for c, d in other.ranges)
        return Numbers.covering((first, last) for first, last in pairs if first <= last)

    def __sub__(self, other: "Numbers") -> "Numbers":
        gaps = pairwise([(-1, -1), *merged(other.ranges), (LAST_NUMBER + 1, 0)])
        return self & Numbers(tuple((before[1] + 1, after[0] - 1) for before, after in gaps))

    def widened(self, reach: int) -> "Numbers":
        return Numbers.covering((max(first - reach, 0), last + reach) for first, last in self.ranges)

    @property
    def count(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    def as_lists(self) -> list[list[int]]:
        return [list(pair) for pair in self.ranges]

    def holds(self, column: str) -> pl.Expr:
        # An empty range stands for none: Polars cannot filter a large frame by what it makes of a constant.
        return pl.any_horizontal(pl.col(column).is_between(*ends) for ends in self.ranges or [(1, 0)])

    def abridged(self) -> str:
        return str(Numbers(self.ranges[:12])) + (" and more" if len(self.ranges) > 12 else "")

    def __str__(self) -> str:
        return ",".join(
            str(first) if first == last else f"{first}-{'' if last == LAST_NUMBER else last}"
            for first, last in self.ranges
        )


@dataclass(frozen=True)
class Period:
    """From `first` up to `last`, in seconds after `origin_ns`. None leaves that end open."""

    origin_ns: int
    first: float | None
    last: float | None

    @classmethod
    def of(cls, whole: Tables, first: float | None, last: float | None) -> "Period":
        """Counted from where the whole run's timeline begins."""
        starts = [whole.collectives.select(CALL_START.min()).item()]
        others = whole.steps, whole.redistributions, whole.replays, whole.step_summaries
        starts += [table["start_ns"].min() for table in others]
        return cls(min((start for start in starts if start is not None), default=0), first, last)

    @property
    def start_ns(self) -> int:
        return self._time(self.first or 0)

    @property
    def end_ns(self) -> int:
        return self._time(_MOST_SECONDS if self.last is None else self.last)

    def holds(self, time: pl.Expr) -> pl.Expr:
        return time.is_between(self.start_ns, self.end_ns, closed="left")

    def overlaps(self) -> pl.Expr:
        """For rows that last from `start_ns` to `end_ns`."""
        return (pl.col("end_ns") > self.start_ns) & (pl.col("start_ns") < self.end_ns)

    def _time(self, seconds: float) -> int:
        return self.origin_ns + round(min(seconds, _MOST_SECONDS) * _SECOND)

    def __str__(self) -> str:
        return f"from {self.first or 0:.12g} s " + ("on" if self.last is None else f"to {self.last:.12g} s")


def select(
    tables: Tables, ranks: Numbers | None = None, steps: Numbers | None = None, period: Period | None = None
) -> Tables:
    """The rows of those ranks in those steps and that period, with a note that says so."""
    blocks = Numbers(()) if steps is None else whole_blocks(tables, steps, period)
    for column, wanted in (("rank", ranks), ("step", steps)):
        if wanted is not None:
            tables = rows_with(_noting(tables, column, wanted, wanted | blocks), column, wanted)
    return tables if period is None else rows_during(_noting_period(tables, period), period)


def whole_blocks(tables: Tables, steps: Numbers | None, period: Period | None) -> Numbers:
    """The steps of the summaries whose dropped calls are selected, on any rank."""
    lost = before_kept_calls(tables).filter("is_reached")
    if period is not None:
        lost = lost.filter(period.overlaps())
    if steps is None:
        return summarised_steps(lost)
    blocks = Numbers(())
    # One rank's block can hold several of another's.
    while (wider := summarised_steps(lost.filter(summarises(steps | blocks)))) != blocks:
        blocks = wider
    return blocks


def without_margin(tables: Tables) -> Tables:
    """Of a part, only the rows that it asked for."""
    if tables.part is None:
        return tables
    own = {name: _own_rows(getattr(tables, name)) for name in LONG}
    return replace(tables, **own)  # type: ignore[arg-type]


def _own_rows(table: pl.DataFrame) -> pl.DataFrame:
    """They lie in about one stretch for each rank, so slices save a copy of the table."""
    edges = np.flatnonzero(np.diff(~table["_margin"].to_numpy(), prepend=False, append=False))
    return pl.concat(
        [table.clear(), *(table[first:end] for first, end in edges.reshape(-1, 2))], rechunk=False
    )


def rows_with(tables: Tables, column: str, wanted: Numbers) -> Tables:
    """Those of some ranks or steps."""
    narrowed = {name: frame.filter(wanted.holds(column)) for name, frame in _having(tables, column).items()}
    if column == "step":
        narrowed["step_summaries"] = tables.step_summaries.filter(summarises(wanted))
    return replace(tables, **narrowed)  # type: ignore[arg-type]


def rows_during(tables: Tables, period: Period) -> Tables:
    """What starts in the period. A step that crosses an end is cut there, and is no longer complete."""
    calls = tables.collectives.filter(period.holds(CALL_START))
    start, end = pl.col("start_ns"), pl.col("end_ns")
    steps = tables.steps.filter(period.overlaps()).with_columns(
        pl.col("start_ns", "end_ns").clip(period.start_ns, period.end_ns),
        pl.col("complete") & (start >= period.start_ns) & (end <= period.end_ns),
    )
    # Kernels stay on their own rank's clock.
    offsets = tables.ranks.select("rank", offset=pl.col("clock_offset_ns").cast(pl.Int64))
    kernels = tables.kernels.join(offsets, on="rank", how="left", maintain_order="left")
    kept = calls.select("rank", collective_id="id")
    return replace(
        tables,
        collectives=calls,
        redistributions=tables.redistributions.filter(period.holds(start)),
        spans=tables.spans.filter(period.holds(start)),
        replays=tables.replays.filter(period.holds(CALL_START)),
        stream_waits=tables.stream_waits.join(kept, on=kept.columns, how="semi", maintain_order="left"),
        steps=steps,
        step_summaries=tables.step_summaries.filter(period.overlaps()),
        kernels=kernels.filter(period.holds(start - pl.col("offset").fill_null(0))).drop("offset"),
    )


def _noting_period(tables: Tables, period: Period) -> Tables:
    tables, note = _summarised(tables, period.overlaps())
    if not (note or tables.collectives.select(period.holds(CALL_START).any()).item()):
        seconds = (CALL_START - period.origin_ns) / _SECOND
        first, last = tables.collectives.select(first=seconds.min(), last=seconds.max()).row(0)
        choice = "there are none" if first is None else f"they start from {first:.3f} s to {last:.3f} s"
        raise CommtraceError(f"no call starts {period}; {choice}")
    return replace(tables, notes=(*tables.notes, f"Only what starts {period} is included.{note}"))


def summarised_steps(summaries: pl.DataFrame) -> Numbers:
    ranges = summaries.lazy().group_by("first_step").agg(last=LAST_STEP.max()).collect()
    return Numbers.covering(ranges.iter_rows())


def _summarised(tables: Tables, is_chosen: pl.Expr) -> tuple[Tables, str]:
    """Narrows the summaries and the dropped calls. The sentence is empty unless some of those are chosen."""
    narrowed, lost = with_summaries(tables, is_chosen)
    if lost.is_empty():
        return narrowed, ""
    if narrowed.dropped_totals is tables.dropped_totals:
        return narrowed, " So are all the dropped calls."
    if lost["steps"].sum():
        extent = f"steps {summarised_steps(lost).abridged()}"
    else:
        origin = pl.lit(tables.step_summaries["start_ns"].min())
        first, last = lost.select(
            (pl.min("start_ns") - origin) / _SECOND, (pl.max("end_ns") - origin) / _SECOND
        ).row(0)
        extent = f"{first:.3f} s to {last:.3f} s"
    return (
        narrowed,
        f" The summaries of {extent} count whole, and do not say what their dropped calls were.",
    )


def _cut_steps(tables: Tables) -> Numbers:
    """Those that began before the oldest call that some rank kept. A step's own record outlives its calls."""
    limited = tables.ranks.filter(pl.col("dropped_collectives") > 0)["rank"]
    calls = tables.collectives.lazy().filter(pl.col("rank").is_in(limited.implode()))
    last = calls.group_by("rank").agg(pl.min("step")).select(pl.max("step")).collect().item()
    return Numbers(() if last is None else ((0, last),))


def _having(tables: Tables, column: str) -> dict[str, pl.DataFrame]:
    frames = vars(tables).items()
    return {
        name: frame for name, frame in frames if isinstance(frame, pl.DataFrame) and column in frame.columns
    }


def summarises(steps: Numbers) -> pl.Expr:
    return pl.any_horizontal(
        pl.col("first_step").le(last) & LAST_STEP.ge(first) for first, last in steps.ranges
    )


def _noting(tables: Tables, column: str, wanted: Numbers, summarised: Numbers) -> Tables:
    frames = _having(tables, column)
    # The stretch after a job's last step is a step only if something happened in it.
    evidence = {**frames, "steps": tables.steps.filter("complete"), "spans": tables.spans.clear()}
    present = pl.concat(frame.select(pl.col(column).unique()) for frame in evidence.values())
    there, about_dropped = Numbers.of(present[column]), ""
    if column == "step":
        there |= summarised_steps(tables.step_summaries.filter((pl.col("steps") > 0) | (pl.col("calls") > 0)))
        has_summaries = tables.step_summaries.height > 0
        tables, about_dropped = _summarised(tables, summarises(summarised))
    shown = there & wanted
    if not shown.ranges:
        choice = f"choose among {there.abridged()}" if there.ranges else f"the run has no {column}s"
        raise CommtraceError(f"no {column} matches {wanted}; {choice}")
    subject = f"{column} {shown} is" if shown.count == 1 else f"{column}s {shown.abridged()} are"
    note = f"Only {subject} included."
    absent = [part for part in wanted.ranges if not (shown & Numbers((part,))).ranges]
    if absent:
        note += f" No {column} matches {Numbers(tuple(absent))}."
    note += about_dropped
    if column == "step" and not has_summaries and (cut := _cut_steps(tables) & shown).ranges:
        note += f" Dropped calls may leave these incomplete or empty: {cut.abridged()}."
    return replace(tables, notes=(*tables.notes, note))
