"""What to change in a job. A rule is a module whose `find(trace)` yields its findings on one rank."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import polars as pl

from commtrace.analysis.findings import (
    imbalance,
    implicit,
    never_waited,
    recomputed,
    repeated,
    round_trip,
    small_calls,
    waited_at_once,
)
from commtrace.analysis.findings.rank_trace import Finding, RankTrace, representatives
from commtrace.tables.schema import Tables

# A call goes to the first rule that wants it: removing it comes before batching it, or hiding it.
_RULES = (round_trip, repeated, recomputed, implicit, never_waited, imbalance, small_calls, waited_at_once)


def find_findings(tables: Tables, whole: Tables | None = None) -> list[Finding]:
    """The findings in joined `tables`, the most time first. They may be some ranks and steps of `whole`."""
    whole = whole or tables
    if tables.collectives.is_empty():
        return []
    # These two need every rank. The rest is read from a few that stand for the others.
    marks = repeated.survey(whole), imbalance.survey(whole)
    calls = whole.collectives.with_columns(*marks)
    ranks, steps = (tables.collectives[name].unique() for name in ("rank", "step"))
    signs = [*(pl.col(mark.name).cast(pl.Boolean) for mark in marks), waited_at_once.IS_QUICK]
    largest: dict[Hashable, Finding] = {}
    for rank in representatives(calls, whole.redistributions, ranks, signs):
        for finding in _apply_rules(RankTrace.of(replace(whole, collectives=calls), rank, steps)):
            key = finding.kind, finding.source, finding.variant
            largest[key] = max(largest.get(key, finding), finding, key=_size)
    return sorted(largest.values(), key=lambda found: (found.time_saved_ns or 0, *_size(found)), reverse=True)


def _apply_rules(trace: RankTrace) -> Iterator[Finding]:
    for rule in _RULES:
        findings = list(rule.find(trace))
        yield from findings
        if findings:
            trace = trace.without(pl.concat(finding.ids for finding in findings))


def _size(finding: Finding) -> tuple[int, ...]:
    return finding.bytes_saved or 0, finding.calls_saved, len(finding.ids)
