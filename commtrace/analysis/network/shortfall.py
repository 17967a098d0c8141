"""Finds groups whose transfers fall well short of a network's, as on a link that was never well."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from commtrace.analysis.graph.model import Graph, step_split
from commtrace.analysis.graph.replay import Change, Replayer
from commtrace.analysis.network.call_times import CallTimes, call_times
from commtrace.analysis.network.curves import LARGE_TIME_OVER_LATENCY
from commtrace.analysis.network.measured import timed_calls
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.placement import Placement
from commtrace.analysis.slowdowns import Slowdown
from commtrace.tables.text import name_ranks

_LEAST_RATIO = 1.5
_FEWEST_CALLS = 3
# Where the latency is high, or was measured on a busy host, a call of this size still shows a bad link.
_LARGE_BYTES = 1_000_000
_NAMED = 3


class Shortfall(NamedTuple):
    compared: int  # how many groups had enough large calls
    slowdowns: list[Slowdown]


def slower_than(graph: Graph, network: Network, steps: Collection[int] | None = None) -> list[Slowdown]:
    """At most two `slow_link` slowdowns, for the groups within hosts and across them, worst first."""
    return shortfall(graph, call_times(graph.tables, network), network.name, steps).slowdowns


def shortfall(graph: Graph, times: CallTimes, name: str, steps: Collection[int] | None) -> Shortfall:
    steps = sorted(graph.steady_steps if steps is None else steps)
    replayer = Replayer(graph, steps)
    calls = timed_calls(graph, replayer, times.placement)
    if calls is None:
        return Shortfall(0, [])
    rows = calls["row"].to_numpy()
    calls = calls.with_columns(
        due=pl.Series(times.time_ns[rows], nan_to_null=True), least=times.latency_ns[rows]
    )
    # Latency says more about a host's load than about its link, so a call's leeway is that of a large one.
    large = LARGE_TIME_OVER_LATENCY * pl.col("least")
    limit = pl.col("due") + (_LEAST_RATIO - 1) * pl.max_horizontal("due", large)
    # Computation and other calls slow some transfers. A bad link slows even the best of them.
    links = (
        calls.drop_nulls("due")
        .filter((pl.col("due") > large) | (pl.col("bytes") >= _LARGE_BYTES))
        .group_by("members", maintain_order=True)
        .agg(
            pl.first("hosts", "mesh_dim", "group"),
            is_slow=(pl.col("service") / limit).quantile(0.25, "lower") >= 1,
            ratio=(pl.col("service") / pl.col("due")).quantile(0.25, "lower"),
            excess=(pl.col("service") - pl.col("due")).max(),
            source=pl.col("source").get((pl.col("service") - pl.col("due")).arg_max()),
            matches="match",
        )
        .filter(pl.col("matches").list.len() >= _FEWEST_CALLS)
    )
    found = []
    for _, alike in links.group_by(crosses=pl.col("hosts") > 1):
        slow = alike.filter("is_slow").sort("excess", descending=True)
        if slow.is_empty():
            continue
        ranks, blame = _suspects(slow, alike.filter(is_slow=False), times.placement)
        share = _lost_share(replayer, times, slow["matches"].explode())
        split = step_split(graph).filter(pl.col("step").is_in(steps))
        length = split.group_by("step").agg(pl.mean("total_ns"))["total_ns"].sum()
        message = (
            f"Transfers of {_names(slow)} take {slow['ratio'].to_numpy().mean():.1f} times as long as "
            f"{name} predicts. {blame}. That costs {share:.0%} of the step."
        )
        lost = round(share * float(length))
        found.append(Slowdown("slow_link", ranks, steps, slow["source"][0], message, lost, share, []))
    return Shortfall(links.height, sorted(found, key=lambda slowdown: -slowdown.lost_ns))


def _suspects(slow: pl.DataFrame, well: pl.DataFrame, placement: Placement) -> tuple[list[int], str]:
    """The slow groups' ranks on the hosts that all of them have, and that no group which is well has."""
    spans = [set(map(placement.host_of, members)) for members in slow["members"].to_list()]
    cleared = {placement.host_of(rank) for members in well["members"].to_list() for rank in members}
    common = set.intersection(*spans)
    hosts = common - cleared or common or set.union(*spans)
    ranks = sorted(rank for rank in slow["members"].explode().unique() if placement.host_of(rank) in hosts)
    if len(hosts) == 1:
        return ranks, f"They have {min(hosts)} in common, with {name_ranks(ranks)}"
    return ranks, f"The groups do not show which host of {name_ranks(ranks)} is at fault"


def _lost_share(replayer: Replayer, times: CallTimes, matches: pl.Series) -> float:
    assert replayer.edges is not None
    calls = replayer.edges.calls.filter(pl.col("match").is_in(matches.implode()))
    rows, factors = calls["row"].to_numpy(), np.ones(len(times.time_ns))
    factors[rows] = np.fmin(times.time_ns[rows] / calls["service"].to_numpy().clip(1), 1)
    steps = replayer.run(Change(transfer_factor=factors))
    recorded, predicted = steps.select(pl.sum("recorded_ns", "predicted_ns")).row(0)
    return round(max(recorded - predicted, 0) / max(recorded, 1), 4)


def _names(links: pl.DataFrame) -> str:
    names = [
        f"{dimension or 'the group'} ({name_ranks(members)})"
        for dimension, members in links.head(_NAMED).select("mesh_dim", "members").iter_rows()
    ]
    return ", ".join(names) + (f" and {links.height - _NAMED:,} more" if links.height > _NAMED else "")
