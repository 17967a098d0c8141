"""What to change in a job. A rule is a module whose `find(trace)` yields its findings on one rank."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import polars as pl

from commtrace.analysis.findings import (
    ddp_options,
    hot_loop,
    imbalance,
    implicit,
    metrics,
    microbatches,
    never_waited,
    recomputed,
    repeated,
    round_trip,
    siblings,
    small_calls,
    waited_at_once,
)
from commtrace.analysis.findings.gains import with_gains
from commtrace.analysis.findings.rank_trace import Finding, RankTrace, in_order, representatives
from commtrace.analysis.graph.model import Graph, build_graph
from commtrace.analysis.totals.sums import rows_of_rank
from commtrace.tables.schema import Tables

# A call goes to the first rule that wants it: removing it comes before batching it, or hiding it.
_RULES = (
    round_trip,
    repeated,
    recomputed,
    microbatches,
    ddp_options,
    siblings,
    implicit,
    never_waited,
    imbalance,
    metrics,
    hot_loop,
    small_calls,
    waited_at_once,
)


def find_findings(tables: Tables, graph: Graph | None = None) -> list[Finding]:
    """The findings in joined `tables`, the graph's or a part of them: certain ones first, then by time."""
    graph = graph or build_graph(tables)
    whole = graph.tables
    if tables.collectives.is_empty():
        return []
    # These two need every rank. The rest is read from a few that stand for the others.
    marks = repeated.survey(whole), imbalance.survey(whole)
    marked = replace(whole, collectives=whole.collectives.with_columns(*marks))
    ranks = tables.collectives["rank"].unique()
    signs = [*(pl.col(mark.name).cast(pl.Boolean) for mark in marks), waited_at_once.IS_QUICK]
    largest: dict[Hashable, Finding] = {}
    for rank in representatives(marked.collectives, whole.redistributions, ranks, signs):
        chosen = rows_of_rank(tables.collectives, rank)["id"]
        for finding in _apply_rules(RankTrace.of(marked, rank, chosen)):
            key = finding.key
            # One rank's doubt holds for all, since they share the fix.
            largest[key] = max(largest.get(key, finding), finding, key=lambda f: (not f.certain, *f.size))
    return in_order(with_gains(list(largest.values()), graph))


def _apply_rules(trace: RankTrace) -> Iterator[Finding]:
    for rule in _RULES:
        findings = list(rule.find(trace))
        yield from findings
        if findings:
            trace = trace.without(pl.concat(finding.ids for finding in findings))
