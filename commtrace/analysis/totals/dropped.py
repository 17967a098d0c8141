"""The totals of what the size limit dropped, in the shape of the sums over what it kept."""

import polars as pl

from commtrace.analysis.totals.sums import CALL_KEYS, REDISTRIBUTION_KEYS

_IS_BOUND = ~pl.col("time_exact").fill_null(True)


def dropped_calls(totals: pl.DataFrame) -> pl.DataFrame:
    """`_dropped` counts the calls of a row whose waits for peers are unknown."""
    return totals.filter(~pl.col("is_redistribution")).select(
        *("rank", *CALL_KEYS, "_code", "_function", "calls", "time_ns", "blocked_ns"),
        pl.col("bytes").cast(pl.Int128),
        is_bound=_IS_BOUND,
        _dropped="calls",
    )


def dropped_redistributions(totals: pl.DataFrame) -> pl.DataFrame:
    """Its own span, less the time for which its calls held the thread, is outside them.

    That is negative where calls were dropped before their redistribution, whose kept row then has too much.
    """
    inside = pl.when(pl.col("calls") == 0).then(0).otherwise("time_ns")
    outside = pl.col("span_ns") - pl.col("blocked_ns").fill_null(0)
    return totals.filter("is_redistribution").select(
        *("rank", *REDISTRIBUTION_KEYS, "module", "calls", "bytes"),
        count="redistributions",
        time_ns=inside + outside,
        inside_ns=inside,
        outside_ns=outside,
        is_bound=_IS_BOUND,
    )
