"""The sums behind every total. They are small, and those of a run's parts add up to the run's."""

from dataclasses import dataclass, replace

import polars as pl

from commtrace.analysis.totals import sums
from commtrace.analysis.totals.dropped import dropped_calls, dropped_redistributions
from commtrace.analysis.totals.traffic import Traffic, traffic_matrix
from commtrace.tables.schema import Tables


@dataclass(frozen=True)
class Ledger:
    calls: pl.DataFrame  # a row for each rank and kind of call
    redistributions: pl.DataFrame  # the same for redistributions
    traffic: Traffic

    @classmethod
    def of(cls, tables: Tables, around: Tables, critical: pl.DataFrame | None = None) -> "Ledger":
        """Of `tables`, which were cut out of `around`, with what was dropped.

        `critical` gives some calls, by `rank` and `id`, their `_critical` time.
        """
        calls = sums.subtotals(tables, critical)
        # A redistribution counts where it starts, with the calls that it makes beyond a cut.
        uncut = replace(tables, collectives=around.collectives)
        redistributions = sums.redistribution_subtotals(uncut, critical)
        if tables.dropped_totals.height:
            calls = sums.merged(calls, dropped_calls(tables.dropped_totals))
            redistributions = sums.merged(redistributions, dropped_redistributions(tables.dropped_totals))
        return cls(calls, redistributions, traffic_matrix(tables))

    def __add__(self, other: "Ledger") -> "Ledger":
        """Neither part may hold a replay whose calls are in the other."""
        return Ledger(
            sums.merged(self.calls, other.calls),
            sums.merged(self.redistributions, other.redistributions),
            self.traffic + other.traffic,
        )

    def with_path_of(self, part: "Ledger") -> "Ledger":
        """With the critical path that was found in one of its parts."""
        return Ledger(
            sums.with_path_of(self.calls, part.calls),
            sums.with_path_of(self.redistributions, part.redistributions),
            self.traffic,
        )

    @property
    def ranks(self) -> list[int]:
        """Those that made a call."""
        return self.calls["rank"].unique().sort().to_list()

    def total(self, column: str) -> int:
        """Over all ranks: `calls`, `bytes`, or the calls `_pending`, `_failed`, `_bounded` or `_dropped`."""
        return int(self.calls[column].sum()) if column in self.calls.columns else 0
