"""A run that has been found, and of which any part can be read."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

import polars as pl

from commtrace.tables import schema
from commtrace.tables.part import Part

Progress = Callable[[int, int], None]
WHOLE = Part()

# Of the calls that each rank still has. Times are on its own clock, and the ends are null if it has none.
EXTENTS = pl.Schema(
    {
        "rank": pl.Int32,
        "calls": pl.Int64,
        "first_step": pl.Int32,
        "last_step": pl.Int32,
        "first_ns": pl.Int64,
        "last_ns": pl.Int64,
        "first_recorded_step": pl.Int32,  # a step's own record can outlive its calls
    }
)


class StoredRun:
    """This one is read at once and never in parts, as profiler traces and dumps are. Journals do better."""

    reads_parts = False

    def __init__(self, tables: schema.Tables) -> None:
        self._tables = tables

    @cached_property
    def outline(self) -> schema.Tables:
        """The tables that stay small however long the run is. The others are empty."""
        return replace(self._tables, **{name: getattr(self._tables, name).clear() for name in schema.LONG})

    @cached_property
    def extents(self) -> pl.DataFrame:
        step, time = pl.col("step"), pl.coalesce("issue_ns", "start_ns")
        ends = self._tables.collectives.group_by("rank").agg(
            calls=pl.len(),
            first_step=step.min(),
            last_step=step.max(),
            first_ns=time.min(),
            last_ns=time.max(),
        )
        ends = self._tables.ranks.select("rank").join(ends, "rank", "left", maintain_order="left")
        steps = self._tables.steps.filter("complete").group_by("rank").agg(first_recorded_step=step.min())
        ends = ends.join(steps, "rank", "left", maintain_order="left")
        return ends.with_columns(pl.col("calls").fill_null(0)).cast(EXTENTS)

    def read(
        self, part: Part = WHOLE, *, columns: Collection[str] | None = None, progress: Progress | None = None
    ) -> schema.Tables:
        """At least the rows of `part`. Unless they are the whole run, the result's `part` says so."""
        if progress:
            progress(1, 1)
        return replace(self._tables, collectives=self._tables.collectives.select(column_names(columns)))

    def calls_in(self, part: Part) -> int:
        """About how many calls it asks for."""
        return self._tables.collectives.height

    def parts(self, calls: int, within: Part = WHOLE) -> list[Part]:
        """Parts of about so many calls, oldest first. Each row of `within` is asked for by one of them."""
        return [within]

    def ending(self, calls: int) -> Part:
        """About so many calls, each rank's last, and the unfinished ones however old."""
        return WHOLE


def column_names(columns: Collection[str] | None) -> list[str]:
    """Those of `collectives`, by default all. `rank` and `id` always stay."""
    names = [name for name in schema.COLLECTIVES if columns is None or name in ("rank", "id", *columns)]
    if unknown := set(columns or ()) - set(names):
        raise ValueError(f"collectives has no columns {sorted(unknown)}")
    return names
