"""Tells the dumps of a job that was under way from those of one that stood still.

A dump does not say when it was taken, but its file's time is no earlier. So a copy looks like a standstill.
"""

import polars as pl

from commtrace.tables.flight_recorder.failures import NEEDS_EVERY_MEMBER, calls_beyond_a_member
from commtrace.tables.flight_recorder.rank import RankDump

_LONGEST_WAIT_NS = 5 * 10**9
_CLOCK_TICK_NS = 10**7  # a file's time lags by up to this
_LEAST_CALLS = 200  # for a pace to show
_LEAST_REPEATS = 3  # of a pause, for it to be part of that pace


def was_under_way(
    calls: pl.DataFrame, dumps: dict[int, RankDump], counts: dict[str, dict[int, tuple[int, bool]]]
) -> bool:
    """No rank had waited long, and either some went on after another's dump or all kept their pace."""
    issued, status = pl.col("issue_ns"), pl.col("status")
    written = pl.col("rank").replace_strict(
        {r: d.written_ns for r, d in dumps.items()}, return_dtype=pl.Int64
    )
    ranks = calls.group_by("rank").agg(
        waited=written.first() - pl.min_horizontal(issued.filter(status == "pending").min(), issued.max()),
        timeout=pl.col("timeout_ms").filter(pl.col("timeout_ms") > 0).min().clip(0, 10**9) * 10**6,
        pause=pl.when(pl.len() >= _LEAST_CALLS).then(issued.diff().top_k(_LEAST_REPEATS).min()),
        has_failed=(status == "failed").any(),
    )
    waited = pl.col("waited")
    is_fresh = waited.is_between(-_CLOCK_TICK_NS, pl.min_horizontal("timeout", _LONGEST_WAIT_NS))
    if ranks.height < len(dumps) or not ranks.select((is_fresh & ~pl.col("has_failed")).all()).item():
        return False
    # On Gloo, one such call may have ended because the member did.
    ahead = calls.filter(NEEDS_EVERY_MEMBER, calls_beyond_a_member(counts), status == "done")
    keeps_pace = ranks.select((waited <= 2 * pl.col("pause")).fill_null(False).all()).item()
    return bool(keeps_pace or ahead["rank"].is_duplicated().any())
