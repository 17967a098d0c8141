"""A slow link in a group that has nothing to be compared with.

Over equal links, the members of an all-reduce end it together. Behind one slow link the data arrives late, so
the same member ends last every time, by a good part of the transfer.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.slowdowns import outliers
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.slowdowns.suspect import Suspect, duration
from commtrace.analysis.slowdowns.transfers import Transfers

_LEAST_LAG = 0.15  # as a share of the transfer
_SMALLEST_BYTES = 1 << 16  # a smaller call is in the sockets' buffers at once, whatever the link
_MOST_CALLS = 200_000
_MOST_GROUPS = 8
_MOST_OF_THE_RUN = 0.7


def lopsided_groups(own: OwnWork, transfers: Transfers, numbers: list[int]) -> Iterator[Suspect]:
    large = transfers.matches.filter(
        pl.col("link").is_in(numbers),
        is_op("all_reduce", "all_gather", "reduce_scatter"),
        pl.col("bytes") >= _SMALLEST_BYTES,
        pl.col("hosts") > 1,
    )
    busiest = large.group_by("link").agg(pl.sum("time")).sort("time", "link").tail(_MOST_GROUPS)["link"]
    if busiest.is_empty():
        return
    large = large.filter(pl.col("link").is_in(busiest.implode()))
    large = large.gather_every(int(large["members"].sum()) // _MOST_CALLS + 1)
    ends = (
        transfers.calls.select("_match", "rank", "done_ns", "done_exact")
        .filter(pl.col("_match").is_in(large["_match"].implode()), "done_exact")
        .join(large, "_match")
        .with_columns(lag=pl.col("done_ns") - pl.min("done_ns").over("_match"))
        .group_by("link", "rank", "column")
        .agg(pl.sum("lag", "time"), count=pl.len())
        .sort("link")
    )
    for (number,), cells in ends.group_by("link", maintain_order=True):
        if suspect := _judge(own, transfers, number, cells):
            yield suspect


def _judge(own: OwnWork, transfers: Transfers, number: int, cells: pl.DataFrame) -> Suspect | None:
    ranks, rows = np.unique(cells["rank"].to_numpy(), return_inverse=True)
    lags, times, counts = np.full((3, len(ranks), own.work.shape[1]), np.nan)
    for matrix, name in ((lags, "lag"), (times, "time"), (counts, "count")):
        matrix[rows, cells["column"].to_numpy()] = cells[name].to_numpy()
    # Clocks that are wrong by this much would look the same.
    doubt = own.graph.tables.ranks.filter(pl.col("rank").is_in(ranks))["clock_uncertainty_ns"].max()
    shares = (lags - outliers.quantile(lags, 0) - 2 * counts * (doubt or 0)) / times
    is_last = outliers.lasting(shares, _LEAST_LAG)
    # A link that slows down in the run is found by comparing its windows.
    is_last[is_last.mean(1) < _MOST_OF_THE_RUN] = False
    if not is_last.any():
        return None
    row = int(np.nansum(shares * is_last, 1).argmax())
    share, link = np.nan_to_num(shares[row] * is_last[row]).clip(0, 1), transfers.links[number]
    excess, factors = np.zeros((2, len(transfers.links), len(share)))
    excess[number], factors[number] = np.nan_to_num(times[row]) * share, share / 2
    last, host = int(ranks[row]), transfers.hosts.get(int(ranks[row]))
    text = (
        f"In {link.name}, rank {last}{f' on {host}' if host else ''} always ends last, "
        f"{duration(np.median((lags / counts)[row, is_last[row]]))} after the first. "
        "Its link, or that of a member that sends to it, is probably slow"
    )
    return Suspect(
        "slow_link",
        sorted(link.ranks),
        excess,
        text,
        source=transfers.main_source(excess > 0),
        transfer_factor=transfers.by_call(1 - factors),
        is_lower_bound=True,
    )
