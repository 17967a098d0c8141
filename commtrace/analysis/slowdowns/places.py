"""Between which two calls a rank lost the most."""

from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Ints
from commtrace.analysis.slowdowns.own_work import OwnWork, PointTimes

_PLACE = ("op", "group", "module", "phase", "source")
_MOST_POINTS = 200  # of each rank, the longest


def costliest_places(own: OwnWork, rows: Ints, lost: PointTimes, windows: Flags) -> list[dict[str, Any]]:
    """For each row, the call to which it was latest, summed over `windows`, and the previous line."""
    if not len(rows):
        return []
    points = pl.concat(_longest(own, row, lost, windows) for row in rows)
    calls = own.graph.tables.collectives
    places = points.select("row", "lost").with_columns(
        *(calls[name].gather(points["call"]) for name in _PLACE),
        previous_source=calls["source"].gather(points["previous"]),
    )
    totals = places.group_by(pl.exclude("lost"), maintain_order=True).sum()
    worst = totals.sort("lost", maintain_order=True).unique("row", keep="last").sort("row")
    return worst.drop("row", "lost").to_dicts()


def _longest(own: OwnWork, row: int, lost: PointTimes, windows: Flags) -> pl.DataFrame:
    begin, end = own.offsets[row : row + 2]
    first, last = own.first[row, windows].min(), (own.first + own.counts)[row, windows].max()
    chosen = np.argsort(-lost[first:last], kind="stable")[:_MOST_POINTS] + first
    # The end of a step is no call, so what was lost before it made the next call late.
    calls = own.graph.points["call"].slice(begin, end - begin)
    following, previous = calls.backward_fill().forward_fill(), calls.shift().forward_fill()
    return pl.DataFrame(
        {"lost": lost[chosen], "call": following[chosen - begin], "previous": previous[chosen - begin]}
    ).with_columns(row=row)
