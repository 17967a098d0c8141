"""The time of each of a run's calls on a network."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats, batches, integers, match_count
from commtrace.analysis.network.curves import Shape
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.placement import Placement
from commtrace.errors import CommtraceError
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted

_KIND = ("op", "ranks", "hosts")


@dataclass(frozen=True)
class CallTimes:
    """Arrays by row of `collectives`."""

    time_ns: Floats  # NaN where the network cannot say
    latency_ns: Floats
    is_interpolated: Flags
    placement: Placement
    notes: list[str]


def call_times(tables: Tables, network: Network, bandwidth: float = 1.0) -> CallTimes:
    """`bandwidth` multiplies the rate of every link."""
    placement = Placement(tables, network.largest_host)
    count = tables.collectives.height
    moving, latency, is_interpolated = np.full(count, np.nan), np.zeros(count), np.zeros(count, bool)
    first, shapes, guessed = 0, set(), set()
    for batch in batches(tables.collectives):
        calls = placement.describe(batch).with_row_index("row", first).drop_nulls()
        first += batch.height
        for (op, ranks, hosts), alike in calls.group_by(_KIND):
            shape, rows = Shape(ranks, hosts), alike["row"].to_numpy()
            shapes.add(shape)
            sizes = alike["bytes"].to_numpy().clip(0).astype(float)
            if (estimate := network.estimate(op, shape, sizes)) is not None:
                latency[rows], moving[rows], is_interpolated[rows] = estimate
                if network.lacks_rate(shape, sizes.max()):
                    guessed.add("across hosts" if hosts > 1 else "within a host")
    if network.link is None and not network.across_hosts and any(shape.hosts > 1 for shape in shapes):
        raise CommtraceError(
            f"{network.name} was measured within one host, and this run's groups span several; "
            "give the rate between hosts with --link, such as --link 400Gbit"
        )
    time = _of_slowest_member(latency + moving / bandwidth, tables.collectives)
    notes = [*network.notes, *_doubts(network, placement, shapes, int(np.isnan(time).sum()))]
    notes += [
        f"{network.name} has only small calls {where}, so the times of large ones may be far off."
        for where in sorted(guessed)
    ]
    return CallTimes(time, latency, is_interpolated, placement, notes)


def _of_slowest_member(time: Floats, calls: pl.DataFrame) -> Floats:
    """The members of an uneven all-to-all move different amounts, and end together."""
    if "_match" not in calls.columns:
        return time
    match, slowest = integers(calls["_match"], -1), np.full(match_count(calls) + 1, np.nan)
    np.fmax.at(slowest, match, time)
    return np.where(match < 0, time, slowest[match])


def _doubts(network: Network, placement: Placement, shapes: set[Shape], unknown: int) -> Iterator[str]:
    on_a_host = placement.ranks_per_host
    if placement.is_guessed:
        yield f"The run does not say how many ranks share a host, so {on_a_host:,} is a guess."
    if not network.within_hosts:
        if any(shape.hosts == 1 < shape.ranks for shape in shapes):
            yield f"{network.name} has no times within a host, so those groups count as crossing hosts."
    elif on_a_host > max(network.largest_host, 8):
        yield (
            f"The run has {on_a_host:,} ranks on a host, and {network.name} was measured with at most "
            f"{network.largest_host:,}. A fake world is one host unless it is run with --ranks-per-host."
        )
    if network.link is not None and any(shape.hosts > 1 for shape in shapes):
        yield f"Each rank is taken to have {describe_rate(network.link)} to other hosts; --link sets that."
    if unknown:
        yield f"{counted(unknown, 'call')} could not be predicted, for want of an operation, size or group."


def describe_rate(bytes_a_second: float) -> str:
    bits = bytes_a_second * 8
    return f"{bits / 1e9:g} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:g} Mbit/s"
