"""The calls in which a rank may be held at the end of its journal."""

import polars as pl

from commtrace.analysis.calls import IS_DONE, IS_POINT_TO_POINT, batches, group_size, is_op, on_backend
from commtrace.analysis.problems.failures import IS_NETWORK_ERROR
from commtrace.tables.schema import Tables

_MOST_CALLS_A_RANK = 16


def unfinished_calls(tables: Tables) -> pl.DataFrame:
    """The calls that can be holding a rank, or that it failed in for good."""
    status, waiting = pl.col("status"), pl.col("_waiting").fill_null(False)
    # Gloo shows the end of these only to wait(), so without one they look pending in a healthy job too.
    silent = on_backend(tables.groups, "gloo") & is_op("send", "recv")
    pending = status.eq_missing("pending") & (waiting | ~(silent | pl.col("_abandoned").fill_null(False)))
    recovered = pl.col("issue_ns").filter(IS_DONE).max().over("rank") > pl.col("done_ns")
    failed = status.eq_missing("failed") & ~recovered.fill_null(False)
    # A call that failed at once has no number. It waited for nobody, unless it is a message to a lost peer.
    counted = pl.col("seq").is_not_null() | (is_op("recv") & pl.col("peer").is_null())
    counted |= IS_POINT_TO_POINT & IS_NETWORK_ERROR
    wanted = (pending | failed) & counted
    early = pl.int_range(pl.len()).over("rank") < _MOST_CALLS_A_RANK
    parts = [tables.collectives.clear()]
    for batch in batches(tables.collectives):
        if not batch.select(IS_DONE.all()).item():
            parts.append(batch.filter(wanted))
    calls = pl.concat(parts)
    return calls.filter(_stands_for_its_replay(tables, calls)).filter(early | waiting)


def _stands_for_its_replay(tables: Tables, unfinished: pl.DataFrame) -> pl.Expr:
    """All of a graph's calls are unfinished at once, and later replays queue up behind them.

    Of a rank's replayed calls on one channel, the first is enough, and the first that some member lacks.
    """
    if not unfinished["replay_id"].count():
        return pl.lit(True)
    ids = unfinished["_match"].drop_nulls().implode()
    seen = tables.collectives.select(pl.col("_match").filter(pl.col("_match").is_in(ids))).to_series()
    members = pl.col("_match").replace_strict(*seen.value_counts(), default=None, return_dtype=pl.Int64)
    is_eager = pl.col("replay_id").is_null()
    channel = pl.struct(
        "rank",
        "group",
        is_eager=is_eager,
        peer=pl.when(IS_POINT_TO_POINT).then("peer"),
        sends=is_op("send"),
        lacks_member=members < group_size(tables.groups),
    )
    return is_eager | channel.is_first_distinct()
