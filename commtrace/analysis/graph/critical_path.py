"""The chain of work and transfers that sets a run's length: whatever is not on it could take longer."""

from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from commtrace.analysis.calls import Ints
from commtrace.analysis.graph.edges import Edges, edges_among
from commtrace.analysis.graph.model import Graph
from commtrace.analysis.graph.sample import MOST_POINTS, sample

PATH = pl.Schema(
    {
        "rank": pl.Int32(),
        "step": pl.Int32(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "call": pl.Int32(),  # its row in `collectives`; null for computation
    }
)


def critical_path(
    graph: Graph, steps: Collection[int] | None = None, points_at_once: int = MOST_POINTS
) -> pl.DataFrame:
    """The path through those steps, by default all, in order of time."""
    sizes = graph.step_sizes.sort("step")
    if steps is not None:
        sizes = sizes.filter(pl.col("step").is_in(list(steps)))
    parts = [PATH.to_frame()]
    for batch in sizes.with_columns(batch=pl.col("points").cum_sum() // points_at_once).partition_by("batch"):
        wanted = batch["step"].to_list()
        # The path into a step's first call can begin in the step before it, on a rank that lags.
        rows = graph.points["step"].is_in([*wanted, *(step - 1 for step in wanted)]).arg_true()
        parts.append(_path_through(graph, edges_among(graph, rows.to_numpy().astype(np.int64)), wanted))
    return pl.concat(parts)


def typical_path(graph: Graph, steps: Collection[int], ranks: Collection[int]) -> pl.DataFrame:
    """The `time_ns` that each `call` adds to one step's path, from a sample of `steps`.

    A transfer on a rank that is not among `ranks` is given to a member that is.
    """
    chosen = sample(graph, steps)
    if not chosen.steps:
        return pl.DataFrame(schema={"call": pl.Int32, "time_ns": pl.Float64})
    edges = edges_among(graph, chosen.points)
    path = _path_through(graph, edges, chosen.steps)
    members = edges.calls.select(
        "match", call=pl.col("row").cast(pl.Int32), is_chosen=pl.col("rank").is_in(list(ranks))
    )
    stand_in = pl.col("call").filter("is_chosen").first().over("match")
    others = members.with_columns(stand_in=stand_in).filter(~pl.col("is_chosen")).drop_nulls()
    path = path.with_columns(pl.col("call").replace(others["call"], others["stand_in"]))
    return path.group_by("call").agg(
        time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum() / len(chosen.steps)
    )


def _path_through(graph: Graph, edges: Edges, steps: Collection[int]) -> pl.DataFrame:
    """Walks back from the end of each run of consecutive `steps`, always along the edge that came last."""
    table, into = edges.table, _last_edges(edges)
    points = edges.points.with_row_index("node").with_columns(left=edges.recorded[: edges.points.height])
    last = points.sort("left").unique("step", keep="last").sort("step")
    finish = {step: (node, time) for step, node, time in last.select("step", "node", "left").iter_rows()}
    opening = points.unique(["rank", "step"], keep="first")
    begins = dict(opening.group_by("step").agg((pl.col("at_ns") - pl.col("work_ns")).max()).iter_rows())

    def walk(first: int, final: int) -> Iterator[tuple[int, float, float]]:
        node, time = finish[final]
        limit, seen = begins[first] - edges.origin, set()
        while time > limit and node not in seen and (edge := into.item(node)) >= 0:
            seen.add(node)
            node = table["source"].item(edge)
            start = max(min(edges.recorded.item(node), time), limit)
            yield edge, start, time
            time = start

    wanted = sorted(finish.keys() & set(steps))
    runs = np.split(np.array(wanted, int), np.flatnonzero(np.diff(wanted) > 1) + 1)
    walked = [each for run in runs if len(run) for each in walk(int(run[0]), int(run[-1]))]
    pieces = pl.DataFrame(walked, {"edge": pl.Int64, "start": pl.Float64, "end": pl.Float64}, orient="row")
    taken = {name: column[pieces["edge"].to_numpy()] for name, column in table.items()}
    return _stretches(graph, pieces.with_columns(**taken, left=edges.recorded[taken["source"]]), edges.origin)


def _last_edges(edges: Edges) -> Ints:
    """For each node, the edge into it that came last, or -1."""
    table, target = edges.table, edges.table["target"]
    came = (edges.recorded[table["source"]] + table["work"] + table["fixed"] + table["moving"]).round()
    # Of edges that came together, a rank's own work is the simplest explanation.
    came += 0.5 * (table["point"] >= 0)
    latest, into = np.full(len(edges.recorded), -np.inf), np.full(len(edges.recorded), -1)
    np.fmax.at(latest, target, came)
    last = np.flatnonzero(came == latest[target])
    np.maximum.at(into, target[last], last)
    return into


def _stretches(graph: Graph, pieces: pl.DataFrame, origin: int) -> pl.DataFrame:
    """An edge's work comes first, and then its call's time."""
    start, end = pl.col("start"), pl.col("end")
    border = (pl.col("left") + pl.col("work")).clip(start, end)
    work = pieces.filter(pl.col("point") >= 0).select("point", "start", end=border)
    calls = pieces.filter(pl.col("call") >= 0).select("call", start=border, end="end")
    work = work.hstack(graph.points.select("rank", "step")[work["point"]])
    calls = calls.hstack(graph.tables.collectives.select("rank", "step")[calls["call"]])
    return (
        pl.concat([work, calls], how="diagonal")
        .with_columns(
            start_ns=start.round().cast(pl.Int64) + origin, end_ns=end.round().cast(pl.Int64) + origin
        )
        .filter(pl.col("end_ns") > pl.col("start_ns"))
        .select(*PATH)
        .sort("start_ns")
    )
