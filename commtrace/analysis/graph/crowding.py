"""How much faster the other calls move once some are gone, with which they shared a link.

A trace does not say which groups share links. It shows it: a call takes longer beside the other than alone.
"""

import polars as pl

from commtrace.analysis.calls import Flags, Floats

_LIKE = ("group", "op", "bytes")


def uncrowded_factors(calls: pl.DataFrame, gone: Flags) -> Floats:
    """What multiplies the transfer of each of `calls`, which are as `transfers` gives them."""
    calls = calls.select("rank", "match", "entered", "end", "service", *_LIKE, gone=pl.Series(gone))
    calls = calls.with_columns(beside=_time_beside(calls)).with_columns(pl.max("beside").over("match"))
    crowded, service = pl.col("beside") > 0, pl.when(~pl.col("gone")).then("service")
    slowed = 1 - service.filter(~crowded).median() / service.filter(crowded).median()
    saved = pl.min_horizontal(
        slowed.over(_LIKE).fill_nan(0).fill_null(0), pl.col("beside") / pl.col("service")
    )
    return calls.select(1 - saved.clip(0, 1) * crowded).to_series().to_numpy()


def _time_beside(calls: pl.DataFrame) -> pl.Series:
    """For how long each call ran beside the last one that is gone from its rank. A group's own take turns."""
    gone = calls.filter("gone").select("rank", began="entered", ended="end", its_group="group").sort("began")
    pairs = (
        calls.with_row_index()
        .sort("end")
        .join_asof(gone, left_on="end", right_on="began", by="rank", check_sortedness=False)
        .sort("index")
    )
    shared = pl.min_horizontal("end", "ended") - pl.max_horizontal("entered", "began")
    is_other = pl.col("group") != pl.col("its_group")
    return pairs.select(pl.when(is_other).then(shared.clip(lower_bound=0)).otherwise(0.0)).to_series()
