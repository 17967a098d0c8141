"""Calls, bytes and time, added up."""

import polars as pl

# The larger of what a rank supplies and what it gets, which is the size that nccl-tests reports.
CALL_BYTES = pl.max_horizontal("in_bytes", "out_bytes")
# A call that never reached the device has only the time at which it was issued.
CALL_START = pl.coalesce("start_ns", "issue_ns")


def rows_of_rank(table: pl.DataFrame, rank: int) -> pl.DataFrame:
    """One rank's rows of a table that is ordered by rank, without a copy."""
    first, end = table["rank"].search_sorted(rank, "left"), table["rank"].search_sorted(rank, "right")
    return table.slice(first, end - first)
