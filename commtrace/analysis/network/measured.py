"""What a run's own calls took, once the waits for late ranks and for earlier calls are taken off."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.graph.model import Graph
from commtrace.analysis.graph.replay import Replayer
from commtrace.analysis.network.curves import OPS, Measurement
from commtrace.analysis.network.placement import Placement

# For a run that does not say.
_USUAL_RANKS_PER_HOST = 8


def timed_calls(graph: Graph, replayer: Replayer, placement: Placement) -> pl.DataFrame | None:
    """A row for each sampled logical call whose end and members' starts are known, with its `service`."""
    if replayer.edges is None:
        return None
    calls = replayer.edges.calls
    whole = graph.tables.collectives[calls["row"]]
    calls = placement.describe(whole).hstack(
        [
            *calls["row", "match", "service", "done_exact", "rank"],
            *whole["step", "group", "mesh_dim", "source"],
        ]
    )
    # With a member unseen, a wait for it would pass for transfer.
    is_whole = pl.len().over("match") == pl.col("ranks")
    return (
        calls.drop_nulls(["op", "bytes", "ranks", "hosts"])
        .filter(is_whole, pl.col("done_exact").any().over("match"), pl.col("step").is_in(replayer.steps))
        .group_by("match", maintain_order=True)
        .agg(
            pl.col("op").first().replace("recv", "send"),
            pl.first("row", "ranks", "hosts", "service", "step", "group", "mesh_dim", "source"),
            pl.max("bytes"),
            members=pl.col("rank").sort(),
        )
    )


def measurements_of(graph: Graph) -> Iterator[Measurement]:
    calls = timed_calls(graph, Replayer(graph), Placement(graph.tables, _USUAL_RANKS_PER_HOST))
    if calls is not None:
        rows = calls.filter(pl.col("op").is_in(OPS)).select("op", "ranks", "hosts", "bytes", "service")
        yield from map(Measurement._make, rows.iter_rows())
