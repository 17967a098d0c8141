"""Puts a track's slices in order and in lanes, a window at a time, and gives them their arguments."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import polars as pl

from commtrace.analysis.calls import NEVER
from commtrace.export.timeline.model import Batch
from commtrace.export.windows import Piece, in_time_order, windows
from commtrace.tables.schema import public

_BATCH_CELLS = 200_000

_SLICES = pl.Schema(
    {"row": pl.Int64, "name": pl.String, "category": pl.String, "start_ns": pl.Int64, "end_ns": pl.Int64}
)
_IN_LANES = pl.Schema({**_SLICES, "lane": pl.UInt32(), "is_mark": pl.Boolean()})
ARROWS = pl.Schema(
    {"row": pl.Int64(), "id": pl.Int64(), "role": pl.Enum(["leaves", "enters", "enters_late"])}
)


class Slices(NamedTuple):
    """Some slices of a track, in any order. One with no start is left out, and one with no end is an instant.

    `arrows` has a row for each end of an arrow, which `leaves` one slice and `enters` a later one. Perfetto
    turns round an arrow into a slice that began earlier, so one that `enters_late` gets a mark to point at,
    just before that slice's end.
    """

    # row, name, category, start_ns, end_ns; of two with equal times, the lower row encloses
    spans: pl.DataFrame
    arrows: pl.DataFrame = ARROWS.to_frame()


class Arguments:
    """The tables that describe a track's slices. A slice's `row` counts through them all, to spare a copy."""

    def __init__(self, tables: Sequence[pl.DataFrame]) -> None:
        self._tables = tables
        self.batch_rows = max(1, _BATCH_CELLS // (10 + sum(map(_most_cells, tables))))

    def of(self, rows: pl.Series) -> pl.DataFrame:
        """A row for each of these, all null where it is. Columns with nothing to show are left out."""
        parts, first = [], 0
        for table in self._tables:
            is_own = (rows >= first) & (rows < first + table.height)
            if is_own.any():
                own = _gather(table, rows.filter(is_own) - first)
                known = [column for column in own if column.null_count() < own.height]
                parts.append(pl.DataFrame([*known, is_own.arg_true().alias("_position")]))
            first += table.height
        if rows.has_nulls():
            parts.append(rows.is_null().arg_true().to_frame("_position"))
        if not parts:
            return pl.DataFrame()
        arguments = public(pl.concat(parts, how="diagonal").sort("_position") if parts[1:] else parts[0])
        # In JSON, one NaN costs a slice all its later arguments.
        floats = pl.col(pl.Float32, pl.Float64)
        return arguments.with_columns(pl.when(floats.is_finite()).then(floats))


def _gather(table: pl.DataFrame, rows: pl.Series) -> pl.DataFrame:
    # Polars first copies a list column that is in many chunks, so it is shown no more than it needs.
    numbers = rows.to_numpy()
    return table[numbers.min() : numbers.max() + 1][rows - numbers.min()]


def _most_cells(table: pl.DataFrame) -> int:
    """Counts list items too: on a thousand ranks, one all-to-all's splits outweigh fifty plain calls."""
    lists = table.select(name for name, dtype in table.schema.items() if dtype == pl.List)
    longest = (rows.select(pl.all().list.len().max().fill_null(0)).row(0) for _, rows in windows(lists))
    return table.width + max(map(sum, longest), default=0)


def in_lanes(pieces: Iterable[Piece[Slices]], arguments: Arguments, nested: bool) -> Iterator[Batch]:
    """Slices inside others nest, unless `nested` is false. Those that cannot go to further lanes."""
    lanes = _OpenSlices(nested)
    waiting, marks, arrows = _SLICES.to_frame(), _IN_LANES.to_frame(), ARROWS.to_frame()
    for piece, until_ns in in_time_order(pieces):
        spans = (
            piece.spans.lazy()
            .drop_nulls("start_ns")
            .with_columns(end_ns=pl.max_horizontal("start_ns", "end_ns"))
        )
        waiting = pl.concat([waiting, spans.select(_SLICES.names()).cast(_SLICES).collect()])
        arrows = pl.concat([arrows, piece.arrows])
        # Small pieces are gathered first, since every batch has a fixed cost.
        if waiting.height < arguments.batch_rows and until_ns != NEVER:
            continue
        due, waiting = _split(waiting, until_ns)
        due = due.sort("start_ns", "end_ns", "row", descending=[False, True, False])
        due = due.with_columns(lane=lanes.assign(due["start_ns"], due["end_ns"]), is_mark=False)
        late = arrows["row"].filter(arrows["role"] == "enters_late")
        if len(late) or marks.height:
            due_marks, marks = _split(pl.concat([marks, _marks(due, late)]), until_ns)
            due = pl.concat([due, due_marks]).sort("start_ns", maintain_order=True)
        for slices in due.iter_slices(arguments.batch_rows):
            yield _batch(slices, arguments, arrows, len(lanes))
        if until_ns != NEVER:
            arrows = arrows.filter(pl.col("row").is_in(pl.concat([waiting["row"], marks["row"]]).implode()))


def table_in_lanes(
    table: pl.DataFrame, arguments: pl.DataFrame | None, nested: bool = True, **columns: pl.Expr
) -> Iterator[Batch]:
    """For a table whose rows, with these `columns`, are slices that have no arrows."""

    def slices(first: int, rows: pl.DataFrame) -> Slices:
        return Slices(rows.with_columns(row=pl.int_range(pl.len()) + first, **columns))

    starts = ((rows["start_ns"].min(), partial(slices, first, rows)) for first, rows in windows(table))
    pieces = [Piece(start_ns, make) for start_ns, make in starts if isinstance(start_ns, int)]
    if pieces:
        yield from in_lanes(pieces, Arguments([] if arguments is None else [arguments]), nested)


def _split(slices: pl.DataFrame, time_ns: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    if time_ns == NEVER:
        return slices, slices.clear()
    is_earlier = slices["start_ns"] < time_ns
    return slices.filter(is_earlier), slices.filter(~is_earlier)


def _marks(slices: pl.DataFrame, late: pl.Series) -> pl.DataFrame:
    last_ns = pl.max_horizontal("start_ns", pl.col("end_ns") - 1)
    return slices.filter(pl.col("row").is_in(late.implode())).with_columns(
        name=pl.lit("ends"), category=pl.lit("mark"), start_ns=last_ns, end_ns=last_ns, is_mark=True
    )


def _batch(slices: pl.DataFrame, arguments: Arguments, arrows: pl.DataFrame, lanes: int) -> Batch:
    ends = arrows.with_columns(is_mark=pl.col("role") == "enters_late")
    ends = slices.select("row", "is_mark").with_row_index("slice").join(ends, on=["row", "is_mark"])
    return Batch(
        slices.drop("row", "is_mark"),
        arguments.of(slices.select(pl.when(~pl.col("is_mark")).then("row")).to_series()),
        ends.select("slice", "id", "role").sort("slice", "id"),
        lanes,
    )


class _OpenSlices:
    """For each lane, the ends of the slices that may still be open in it, outermost first."""

    def __init__(self, nested: bool) -> None:
        self._nested = nested
        self._lanes: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._lanes)

    def assign(self, starts: pl.Series, ends: pl.Series) -> pl.Series:
        """The first lane that can hold each slice. They come ordered by start, and then longest first."""
        is_free = len(starts) and (not self._lanes or self._lanes[0][0] <= starts[0])
        if is_free and (starts.slice(1) >= ends.head(-1)).all():
            self._lanes[:1] = [[ends[-1]]]
            return pl.zeros(len(starts), pl.UInt32, eager=True)
        lanes = []
        for start, end in zip(starts.to_list(), ends.to_list(), strict=True):
            for lane, stack in enumerate(self._lanes):  # noqa: B007
                while stack and stack[-1] <= start:
                    stack.pop()
                if not stack or (self._nested and end <= stack[-1]):
                    stack.append(end)
                    break
            else:
                lane = len(self._lanes)
                self._lanes.append([end])
            lanes.append(lane)
        return pl.Series(lanes, dtype=pl.UInt32)
