"""Checks what outlives a journal's records against the rows of a journal that kept them all."""

import polars as pl
from polars.testing import assert_frame_equal

SITE = ("op", "group", "peer", "module", "phase", "cause", "source")
LAYOUT = ("src", "dst", "kind")
_BYTES = pl.max_horizontal("in_bytes", "out_bytes")
_TIME = pl.when(~pl.col("_bounded")).then(pl.col("done_ns") - pl.coalesce("start_ns", "issue_ns"))


def _summed(parts, keys, sums):
    columns = [pl.col("rank", *keys).cast(pl.String), pl.col(sums).cast(pl.Int64)]
    rows = pl.concat(part.select(columns) for part in parts)
    return rows.group_by("rank", *keys).sum().sort("rank", *keys)


def call_totals(tables, keys=SITE, sums=("calls", "bytes", "in_bytes")):
    """Retained and dropped together."""
    retained = tables.collectives.with_columns(calls=1, bytes=_BYTES, time_ns=_TIME)
    return _summed([retained, tables.dropped_totals.filter(is_redistribution=False)], keys, sums)


def redistribution_totals(tables, keys=LAYOUT):
    calls = tables.collectives.group_by("rank", id="redistribution_id").agg(
        calls=pl.len(), bytes=_BYTES.sum()
    )
    retained = tables.redistributions.join(calls, ["rank", "id"], "left").with_columns(redistributions=1)
    parts = [retained, tables.dropped_totals.filter("is_redistribution")]
    return _summed(parts, keys, ("redistributions", "calls", "bytes"))


def assert_true_totals(limited, whole, sums=("calls", "bytes", "in_bytes", "time_ns", "blocked_ns")):
    assert whole.dropped_totals.is_empty() and limited.ranks["dropped_collectives"].min() > 0
    assert_frame_equal(call_totals(limited, sums=sums), call_totals(whole, sums=sums))
    assert_frame_equal(redistribution_totals(limited), redistribution_totals(whole))


def assert_true_summaries(limited, whole):
    """Rows of finished steps have the sums of those steps, and the slices have the rest between them."""
    for (rank,), rows in limited.step_summaries.partition_by("rank", as_dict=True).items():
        assert rows["complete"].all() and rows["start_ns"][1:].to_list() == rows["end_ns"][:-1].to_list()
        firsts = rows["first_step"].unique(maintain_order=True)

        def by_row(table, rank=rank, firsts=firsts):
            table = table.filter(rank=rank)
            return table.with_columns(
                first_step=firsts.gather(firsts.search_sorted(table["step"], "right") - 1)
            )

        sums = ("calls", "bytes", "time_ns", "blocked_ns", "redistributions", "steps")
        calls = by_row(whole.collectives).with_columns(calls=1, bytes=_BYTES, time_ns=_TIME)
        changes = by_row(whole.redistributions).select("rank", "first_step", redistributions=1)
        steps = by_row(whole.steps).select("rank", "first_step", steps="complete")
        truth = pl.concat([calls, changes, steps], how="diagonal")
        assert_frame_equal(_summed([rows], ["first_step"], sums), _summed([truth], ["first_step"], sums))
