"""The critical path, as a track on each rank that it passes through."""

import polars as pl

from commtrace.analysis.calls import ALWAYS, CALL_START, NEVER
from commtrace.analysis.graph.critical_path import critical_path
from commtrace.analysis.graph.model import build_graph
from commtrace.export.timeline.model import Track
from commtrace.tables.schema import Tables

_ABOUT_A_CALL = ("op", "group", "mesh_dim", "phase", "module", "source", "cause")
# The path needs the run's graph in memory, and has about two slices for each call of one rank.
_MOST_CALLS, _MOST_CALLS_A_RANK = 750_000, 50_000
# It is found for this many of the graph's points at a time, each of which takes about a kilobyte.
_POINTS_AT_ONCE = 30_000


def is_too_long_for_path(tables: Tables) -> bool:
    return tables.collectives.height > min(_MOST_CALLS, _MOST_CALLS_A_RANK * max(tables.ranks.height, 1))


def path_tracks(tables: Tables, whole: Tables) -> list[Track]:
    """The part of the path through `whole` that lies in `tables`."""
    is_joined = "wait_for_peers_ns" in whole.collectives.columns
    if not is_joined or tables.collectives.is_empty() or set(whole.groups["backend"]) == {"fake"}:
        return []
    if is_too_long_for_path(tables):
        return []
    steps = {*tables.steps["step"], *tables.collectives["step"].fill_null(0).unique()}
    first_ns, last_ns = _extent(tables)
    start, end, call = pl.col("start_ns"), pl.col("end_ns"), pl.col("call")
    follows_a_gap = start.ne_missing(end.shift())
    path = (
        critical_path(build_graph(whole), steps, _POINTS_AT_ONCE)
        # Each call that a rank issues cuts its computation in two, whether or not it is on the path.
        .group_by(
            "rank",
            "step",
            "call",
            pl.struct("rank", "step", "call").rle_id().alias("stretch"),
            follows_a_gap.cum_sum().alias("gaps"),
            maintain_order=True,
        )
        .agg(start.first().clip(lower_bound=first_ns), end.last().clip(upper_bound=last_ns))
        .filter(end > start, pl.col("rank").is_in(tables.ranks["rank"].implode()))
    )
    op = pl.col("op").cast(pl.String).fill_null("collective")
    where = pl.coalesce(pl.col("mesh_dim").cast(pl.String), pl.format("group {}", "group"), pl.lit("a group"))
    path = path.hstack(whole.collectives.select(pl.col(_ABOUT_A_CALL).gather(path["call"]))).with_columns(
        name=pl.when(call.is_null()).then(pl.lit("computation")).otherwise(pl.format("{} on {}", op, where))
    )
    return [
        Track(rank, "critical path", own, own.select("step", *_ABOUT_A_CALL), leads=True)
        for (rank,), own in path.partition_by("rank", as_dict=True).items()
    ]


def _extent(tables: Tables) -> tuple[int, int]:
    last = pl.max_horizontal(CALL_START, "done_ns").max()
    calls = tables.collectives.lazy().select(start_ns=CALL_START.min(), end_ns=last)
    spans = pl.concat([calls, tables.steps.lazy().select("start_ns", "end_ns")])
    return (
        spans.select(pl.min("start_ns").fill_null(ALWAYS), pl.max("end_ns").fill_null(NEVER)).collect().row(0)
    )
