"""What each finding's fix would gain, by replaying the run without the time that it saves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from commtrace.analysis.findings.rank_trace import Finding, combined
from commtrace.analysis.graph.model import Graph
from commtrace.analysis.graph.replay import Change, Replayer

_SITE = ("op", "stack", "source", "phase", "module", "cause_detail")


def with_gains(findings: Sequence[Finding], graph: Graph) -> Iterator[Finding]:
    """Fills in `step_share`, and corrects `time_saved_ns` for what the steps hide."""
    replayer = Replayer(graph) if findings else None
    if replayer is None or replayer.edges is None:
        yield from findings
        return
    rows = replayer.edges.calls["row"]
    site = combined(*_SITE)
    calls = graph.tables.collectives[rows].select("rank", "id", "step", "_match", site=site)
    # The same call on a rank of another group has the same place in the same step.
    calls = calls.with_columns(row=rows, nth=pl.int_range(pl.len()).over("rank", "step", "site"))
    for finding in findings:
        shares = pl.DataFrame({"id": finding.ids, "share": finding.time_shares})
        own = calls.filter(rank=finding.rank).join(shares, "id")
        sampled = own.filter(pl.col("step").is_in(replayer.steps))["share"].sum()
        if not sampled:
            # It is in no steady step, as the set-up is not, or else it saves no time.
            yield replace(finding, step_share=None if finding.time_saved_ns is None else 0.0)
            continue
        steps = replayer.run(_change(graph, calls, own))
        recorded, predicted = steps.select(pl.sum("recorded_ns", "predicted_ns")).row(0)
        gain = max(recorded - predicted, 0)
        saved = round(gain * float(finding.time_shares.sum()) / float(sampled))
        yield replace(finding, step_share=round(gain / max(recorded, 1), 4), time_saved_ns=saved)


def _change(graph: Graph, calls: pl.DataFrame, own: pl.DataFrame) -> Change:
    place = ["step", "site", "nth"]
    alike = calls.join(own.select(*place, "share"), place, "left", nulls_equal=True)
    in_match = pl.when(pl.col("_match").is_not_null()).then(pl.max("share").over("_match"))
    alike = alike.select("row", share=pl.coalesce(in_match, "share")).drop_nulls()
    left = np.ones(graph.tables.collectives.height, np.float32)
    left[alike["row"].to_numpy()] = 1 - alike["share"].to_numpy()
    return Change(transfer_factor=left, removed=left <= 0)
