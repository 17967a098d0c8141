"""Which pipeline stage each rank runs. Only the ranks of one stage can be expected to work alike."""

import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, batches, is_op
from commtrace.analysis.graph.model import Graph


def stages_of_ranks(graph: Graph) -> dict[int, int]:
    """A rank's first stage. Without labels, it is one after that of the rank that it first receives from."""
    begins = graph.steady_steps[0] if graph.steady_steps else 0
    firsts = pl.concat(
        batch.lazy()
        .filter(IS_POINT_TO_POINT, pl.col("step").fill_null(0) >= begins)
        .group_by("rank")
        .agg(pl.min("stage"), feeder=pl.when(is_op("recv")).then("peer").first())
        .collect()
        for batch in batches(graph.tables.collectives)
    )
    if not firsts["stage"].has_nulls():
        return dict(firsts.select("rank", "stage").iter_rows())
    feeders = dict(firsts.select("rank", "feeder").drop_nulls().iter_rows())
    stages = {}
    for rank in firsts["rank"]:
        upstream, current = set(), rank
        while current in feeders and current not in upstream:
            upstream.add(current)
            current = feeders[current]
        # Ranks that pass data round a ring are peers.
        stages[rank] = 0 if current in upstream else len(upstream)
    return stages
