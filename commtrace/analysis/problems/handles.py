"""Asynchronous calls that nothing waits on, and that therefore race with the code after them."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import batches, on_backend
from commtrace.analysis.problems.problem import CallDescriber, Problem
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted, name_ranks

_MOST_LINES = 16


def is_dropped(tables: Tables) -> pl.Expr:
    """Whether a call's handle was let go without a wait. It needs all of a rank's calls in its last step."""
    raised = tables.ranks.filter(pl.col("state") == "raised", pl.col("_calls_after").fill_null(0) == 0)
    is_last_step = pl.col("step") == pl.col("step").max().over("rank")
    return (
        pl.col("_abandoned")
        & pl.col("is_async")
        & pl.col("wait_ns").is_null()
        & pl.col("replay_id").is_null()
        & (pl.col("status") != "failed")
        & (pl.col("cause") == "user")
        & ~on_backend(tables.groups, "fake")
        # An exception drops whatever is in flight.
        & ~(pl.col("rank").is_in(raised["rank"].implode()) & is_last_step)
    )


def never_waited(tables: Tables, describer: CallDescriber) -> Iterator[Problem]:
    # In an excerpt, a line's first call carries the count of all.
    count = pl.sum("_handles").clip(pl.len()) if "_handles" in tables.collectives else pl.len()
    parts = [
        batch.lazy()
        .filter(is_dropped(tables))
        .group_by("source", "op", "rank")
        .agg(pl.min("id"), len=count)
        .collect()
        for batch in batches(tables.collectives)
        if batch["_abandoned"].any()
    ]
    if not parts:
        return
    lines = pl.concat(parts).sort("id", "rank").partition_by("source", "op")
    for line in lines[:_MOST_LINES]:
        first = tables.collectives.filter(rank=line["rank"][0], id=line["id"][0]).row(0, named=True)
        where = f" at {first['source']}" if first["source"] else ""
        summary = (
            f"the handle of an asynchronous {first['op'] or 'call'}{where} is never waited on, so its "
            "tensors may be read or changed while it runs, and its errors are lost."
        )
        details = [
            f"{name_ranks(line['rank'])} dropped {counted(int(line['len'].sum()), 'handle')} in all. "
            f"The first was of {describer.call(first)}.",
            "Keep the handle, and call wait() on it before the tensors are used.",
        ]
        yield Problem.of("never_waited", line["rank"], summary, details)
