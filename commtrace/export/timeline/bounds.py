"""Ends that are only upper bounds, and how far a send's can be tightened."""

import polars as pl

from commtrace.analysis.calls import IS_DONE, is_op
from commtrace.export.windows import windows

ENDS_AT_A_BOUND = IS_DONE & pl.col("done_exact").eq_missing(False)

_IS_LOOSE_SEND = is_op("send") & ENDS_AT_A_BOUND


def delivery(calls: pl.DataFrame) -> pl.Expr:
    """For a send whose end is a bound: the end of its recv, which is among `calls`. Otherwise null.

    A pipeline waits for all its sends at the end of the step, long after their data arrived.
    """
    if "_match" not in calls.columns or calls.is_empty():
        return pl.lit(None, pl.Int64)

    def matched(is_chosen: pl.Expr) -> pl.DataFrame:
        parts = (rows.select(pl.col("_match", "done_ns").filter(is_chosen)) for _, rows in windows(calls))
        return pl.concat(parts).drop_nulls()

    sends = matched(_IS_LOOSE_SEND)
    if sends.is_empty():
        return pl.lit(None, pl.Int64)
    recvs = sends.select("_match").join(matched(is_op("recv") & IS_DONE), "_match", "left").sort("_match")
    row = pl.lit(recvs["_match"]).search_sorted(pl.col("_match").fill_null(0)).clip(0, recvs.height - 1)
    is_found = pl.lit(recvs["_match"]).gather(row) == pl.col("_match")
    return pl.when(_IS_LOOSE_SEND & is_found).then(pl.lit(recvs["done_ns"]).gather(row))
