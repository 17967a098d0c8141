"""Cut a run into the windows in which ranks are compared: its steady steps, or else the turns of its loop."""

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, Ints, by_rank, integers
from commtrace.analysis.graph.model import Graph

_MOST_TURNS = 256
_FEWEST_TURNS = 8


def window_edges(
    graph: Graph, points: dict[int, pl.DataFrame], steps: list[int]
) -> tuple[Ints | None, Ints, Ints]:
    """The windows' steps, and by rank and window, where each begins and ends among that rank's `points`."""
    if not graph.tables.steps["complete"].any():
        edges = _turns(graph, points)
        return None, edges[:, :-1], edges[:, 1:]
    first, end = np.zeros((2, len(points), len(steps)), np.int64)
    for row, own in enumerate(points.values()):
        so_far = np.maximum.accumulate(own["step"].to_numpy())
        first[row], end[row] = np.searchsorted(so_far, steps), np.searchsorted(so_far, steps, "right")
    return np.array(steps, np.int64), first, end


def _turns(graph: Graph, points: dict[int, pl.DataFrame]) -> Ints:
    calls = graph.tables.collectives
    borders = _borders(calls, len(points))
    counts = np.array([own.height for own in points.values()])[:, None]
    if len(borders) < min(_FEWEST_TURNS, counts.min() / _FEWEST_TURNS):
        # Too few calls join all ranks. Each one's points are cut into as many equal parts.
        turns = min(counts.min(), _MOST_TURNS)
        return counts * np.arange(turns + 1) // turns
    edges = np.zeros((len(points), len(borders) + 1), np.int64)
    for row, own in enumerate(points.values()):
        ids = integers(calls["_match"].gather(own["call"]), -1)
        ids = np.where(np.isin(ids, borders) & own["issues"].to_numpy(), ids, -1)
        edges[row, 1:] = np.searchsorted(np.maximum.accumulate(ids), borders) + 1
    edges = np.minimum(edges, counts)
    return np.hstack([edges, counts]) if (edges[:, -1:] < counts).any() else edges


def _borders(calls: pl.DataFrame, ranks: int) -> Ints:
    """The matches of one line that all ranks call: the rarest that recurs enough, so that turns are alike."""
    members = np.bincount(integers(calls["_match"], -1) + 1)[1:]
    own = max(by_rank(calls).values(), key=len).filter(~IS_POINT_TO_POINT).drop_nulls("_match")
    own = own.filter(members[own["_match"].to_numpy()] == ranks)
    if own.is_empty():
        return np.zeros(0, np.int64)
    own = own.filter(pl.col("group").eq_missing(pl.col("group").mode().sort().first()))
    sites = own.group_by("op", "source", "module", maintain_order=True).agg("_match", count=pl.len())
    recurring = sites.filter(pl.col("count") >= _FEWEST_TURNS).sort("count", maintain_order=True)
    ids = np.sort((recurring["_match"][0] if recurring.height else own["_match"]).to_numpy())
    return ids[:: -(len(ids) // _MOST_TURNS + 1)][::-1]
