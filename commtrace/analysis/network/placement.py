"""What a network needs to know of each call: its bytes, and how many ranks and hosts take part."""

from collections.abc import Iterable

import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, group_size, is_op
from commtrace.analysis.join.cost import MESSAGE_BYTES
from commtrace.tables.schema import Tables


class Placement:
    """Which ranks share a host. `guess` is the ranks on a host, for a run that does not say."""

    def __init__(self, tables: Tables, guess: int) -> None:
        self._tables = tables
        named = tables.ranks.drop_nulls(["rank", "host"])
        self.names: dict[int, str] = dict(named.select("rank", "host").iter_rows())
        world = tables.world_size or tables.ranks.height
        self._is_named = bool(self.names) and all(rank in self.names for rank in range(world))
        launched = max(tables.ranks["ranks_per_host"].drop_nulls(), default=0)
        seen = named.select(pl.len().over("host").max()).item() if named.height else 0
        # The ranks that left a trace show a whole host only if they reach beyond it.
        shown = seen if self._is_named or named["host"].n_unique() > 1 else 0
        self.is_guessed = not (launched or shown)
        self.ranks_per_host: int = shown if self._is_named else launched or shown or guess

    def host_of(self, rank: int) -> str:
        """Launchers number the ranks host by host."""
        return (
            self.names[rank]
            if self._is_named and rank in self.names
            else f"host {rank // self.ranks_per_host}"
        )

    def describe(self, calls: pl.DataFrame) -> pl.DataFrame:
        """`op`, `bytes`, `ranks` and `hosts` for these rows of `collectives`, each null where unknown."""
        groups = self._tables.groups.drop_nulls("group").unique("group")
        spread = [
            self._hosts_among(ranks or range(size or 0)) for ranks, size in groups["ranks", "size"].rows()
        ]
        of_groups = groups.select("group", of_group=pl.Series(spread, dtype=pl.Int32))
        calls = calls.select("rank", "peer", "op", "group", "in_bytes", "out_bytes").with_columns(
            size=group_size(groups), peer=pl.when(IS_POINT_TO_POINT).then("peer")
        )
        pairs = calls.select("rank", "peer").drop_nulls().unique()
        pairs = pairs.with_columns(
            of_pair=pl.Series(list(map(self._hosts_among, pairs.rows())), dtype=pl.Int32)
        )
        calls = calls.join(of_groups, "group", "left", maintain_order="left")
        return calls.join(pairs, ["rank", "peer"], "left", maintain_order="left").select(
            pl.col("op").cast(pl.String),
            bytes=pl.when(is_op("barrier")).then(0).otherwise(MESSAGE_BYTES),
            ranks="size",
            # A receive from any source is taken to cross hosts if its group does.
            hosts=pl.coalesce("of_pair", pl.col("of_group").clip(upper_bound="size")),
        )

    def _hosts_among(self, ranks: Iterable[int]) -> int | None:
        return len({self.host_of(rank) for rank in ranks if rank is not None}) or None
