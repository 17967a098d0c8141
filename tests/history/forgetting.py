"""Turn a simulated job's tables into those that a size limit would leave."""

from dataclasses import replace

import polars as pl

from commtrace.analysis.graph.model import build_graph, step_split
from commtrace.analysis.join.ranks import join_ranks
from commtrace.tables import schema
from tests.history.long_jobs import LongJob


def forget(tables, kept_steps, rows_per_width):
    steps = tables.steps.filter("complete")["step"].max() + 1
    is_kept = pl.col("step") >= steps - kept_steps - 1
    size = pl.max_horizontal("in_bytes", "out_bytes")
    calls = tables.collectives.group_by("rank", "step").agg(calls=pl.len(), bytes=size.sum())
    time = pl.col("end_ns") - pl.col("start_ns")
    kinds = ("data", "gc", "backward")
    spans = tables.spans.group_by("rank", "step").agg(
        time.filter(pl.col("kind") == kind).sum().alias(f"{kind}_ns") for kind in kinds
    )
    work = step_split(build_graph(join_ranks(tables))).select("rank", "step", "compute_ns")
    rows = tables.steps.filter("complete")
    for figures in (calls, spans, work):
        rows = rows.join(figures, ["rank", "step"], "left", maintain_order="left").fill_null(0)
    firsts = pl.Series(LongJob(steps=steps, rows_per_width=rows_per_width).blocks())
    summaries = rows.group_by(
        "rank", block=firsts.search_sorted(rows["step"], "right"), maintain_order=True
    ).agg(
        pl.sum("calls", "bytes", *(f"{kind}_ns" for kind in kinds)),
        pl.min("start_ns"),
        pl.max("end_ns"),
        pl.all("complete"),
        first_step=pl.min("step"),
        steps=pl.len(),
        redistributions=0,
        longest_step=pl.col("step").get(time.arg_max()),
        longest_step_ns=time.max(),
        least_work_ns=pl.min("compute_ns"),
        most_work_ns=pl.max("compute_ns"),
        held_ns=(time - pl.col("compute_ns")).sum(),
    )
    gone = tables.collectives.filter(~is_kept)
    keys = *schema.SITE_COLUMNS, "peer", *schema.CONTEXT_COLUMNS
    totals = gone.group_by("rank", *keys, maintain_order=True).agg(
        pl.sum("in_bytes", "blocked_ns"),
        calls=pl.len(),
        bytes=size.sum(),
        time_ns=(pl.col("done_ns") - pl.col("start_ns")).sum(),
        time_exact=True,
        is_redistribution=False,
    )
    return replace(
        tables,
        collectives=tables.collectives.filter(is_kept),
        steps=tables.steps.filter(is_kept),
        spans=tables.spans.filter(is_kept),
        ranks=tables.ranks.with_columns(
            dropped_collectives=gone["rank"].rle().struct.field("len").cast(pl.Int64)
        ),
        step_summaries=schema.from_rows(schema.STEP_SUMMARIES, summaries.to_dicts()),
        dropped_totals=schema.from_rows(schema.DROPPED_TOTALS, totals.to_dicts()),
    )
