"""The timeline that the Perfetto and Chrome writers both consume: a stream of ranks, each with its tracks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from commtrace.tables.schema import public

_BATCH_CELLS = 200_000

_ROLE = pl.Enum(["leaves", "enters", "enters_late"])
ARROWS = pl.Schema({"slice": pl.UInt32(), "id": pl.Int64(), "role": _ROLE})


@dataclass(frozen=True)
class Batch:
    """Consecutive slices of one lane, each after those that enclose it."""

    slices: pl.DataFrame  # name, category, start_ns, end_ns
    arguments: pl.DataFrame  # in public form: a row a slice, or no columns
    arrows: pl.DataFrame  # `slice` counts from the start of the batch; whatever does not leave it enters


@dataclass(frozen=True)
class Track:
    """Slices of one rank, in any order.

    `slices` has `name`, `start_ns`, `end_ns` and, optionally, `category`. A slice with no start is left out,
    and one with no end is an instant. Slices inside others nest, unless `nested` is false; those that cannot
    go to further lanes. `arguments` has a row for each slice; nulls and private columns are not shown.
    To spare a copy it may be several tables, and `slices` then has a `row` that counts through them all.

    `arrows` has a row for each end of an arrow, which `leaves` one slice and `enters` a later one. Perfetto
    turns round an arrow into a slice that began earlier, so one that `enters_late` gets a mark to point at,
    just before that slice's end.
    """

    rank: int
    name: str
    slices: pl.DataFrame
    arguments: pl.DataFrame | Sequence[pl.DataFrame] | None = None
    arrows: pl.DataFrame | None = None
    nested: bool = True

    def lanes(self) -> Iterator[Iterator[Batch]]:
        """The slices, split so that none partly overlaps another in its lane. Viewers garble those."""
        category = pl.col("category") if "category" in self.slices.columns else pl.lit(self.name)
        slices = (
            self.slices.with_row_index("slice")
            .drop_nulls("start_ns")
            .select(
                "slice",
                row=pl.col("row" if isinstance(self.arguments, Sequence) else "slice").cast(pl.Int64),
                name=pl.col("name").cast(pl.String).fill_null("unnamed"),
                category=category.cast(pl.String).fill_null(self.name),
                start_ns=pl.col("start_ns").cast(pl.Int64),
                end_ns=pl.max_horizontal("start_ns", "end_ns").cast(pl.Int64),
            )
            .sort("start_ns", "end_ns", "slice", descending=[False, True, False])
        )
        lanes = pl.Series("lane", _assign_lanes(slices["start_ns"], slices["end_ns"], self.nested), pl.UInt32)
        slices = slices.with_columns(lanes, is_mark=False)
        if self.arrows is not None:
            late = slices.join(self.arrows.filter(role="enters_late"), on="slice", how="semi")
            last_ns = pl.max_horizontal("start_ns", pl.col("end_ns") - 1)
            marks = late.with_columns(
                name=pl.lit("ends"), category=pl.lit("mark"), start_ns=last_ns, end_ns=last_ns, is_mark=True
            )
            slices = pl.concat([slices, marks]).sort("start_ns", maintain_order=True)
        rows = self._batch_rows()
        for lane in slices.partition_by("lane", include_key=False):
            yield map(self._batch, lane.iter_slices(rows))

    def _tables(self) -> Sequence[pl.DataFrame]:
        return [self.arguments] if isinstance(self.arguments, pl.DataFrame) else self.arguments or []

    def _arguments(self, rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.with_row_index("_position")
        parts, first = [rows.filter(pl.col("row").is_null()).select("_position")], 0
        for table in self._tables():
            own = rows.filter(pl.col("row").is_between(first, first + table.height, closed="left"))
            if own.height and table.width:
                parts.append(table[own["row"] - first].with_columns(own["_position"]))
            first += table.height
        arguments = public(pl.concat(parts, how="diagonal").sort("_position"))
        # In JSON, one NaN costs a slice all its later arguments.
        floats = pl.col(pl.Float32, pl.Float64)
        return arguments.with_columns(pl.when(floats.is_finite()).then(floats))

    def _batch_rows(self) -> int:
        """Counts list items too: on a thousand ranks, one all-to-all's splits outweigh fifty plain calls."""
        cells = 10
        for column in itertools.chain.from_iterable(self._tables()):
            longest = column.list.len().max() if column.dtype == pl.List else 1
            cells += longest if isinstance(longest, int) else 1
        return max(1, _BATCH_CELLS // cells)

    def _batch(self, slices: pl.DataFrame) -> Batch:
        arguments = self._arguments(slices.select(row=pl.when(~pl.col("is_mark")).then("row")))
        arrows = ARROWS.to_frame()
        if self.arrows is not None:
            ends = self.arrows.with_columns(is_mark=pl.col("role") == "enters_late")
            positions = slices.select("slice", "is_mark").with_row_index("position")
            arrows = positions.join(ends, on=["slice", "is_mark"]).select(
                pl.col("position").alias("slice"), "id", "role"
            )
        return Batch(slices.drop("slice", "row", "is_mark"), arguments, arrows.sort("slice", "id"))


@dataclass(frozen=True)
class Counter:
    """A value that holds from each `time_ns` until the next."""

    name: str
    samples: pl.DataFrame  # time_ns and value, both integers


@dataclass(frozen=True)
class Rank:
    number: int
    tracks: Iterable[Track]  # from the top down
    counters: Iterable[Counter]


@dataclass(frozen=True)
class Timeline:
    start_ns: int  # nothing is earlier
    last_rank: int
    ranks: Iterable[Rank]  # in numeric order, and made one at a time


def _assign_lanes(starts: pl.Series, ends: pl.Series, nested: bool) -> list[int]:
    """The first lane that can hold each slice. They come ordered by start, and then longest first."""
    if (starts.slice(1) >= ends.head(-1)).all():
        return [0] * len(starts)
    open_ends: list[list[int]] = []  # for each lane, the ends of its open slices, outermost first
    lanes = []
    for start, end in zip(starts, ends, strict=True):
        for lane, stack in enumerate(open_ends):  # noqa: B007
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or (nested and end <= stack[-1]):
                stack.append(end)
                break
        else:
            lane = len(open_ends)
            open_ends.append([end])
        lanes.append(lane)
    return lanes
