"""Findings in runs that cannot be made here: on GPUs, from profilers, and with chosen times."""

from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.findings import find_findings
from commtrace.analysis.join.ranks import join_ranks
from commtrace.tables import schema
from commtrace.tables.reader import read
from tests.support.generated_runs import MS, US, Job
from tests.support.ranks import ROOT


def findings_of(tables):
    return [finding.as_row() for finding in find_findings(join_ranks(tables))]


def gathers_on_a_gpu(*phases):
    """One tensor is gathered in each phase. None stands for an in-place collective of the user's."""
    job, rows = Job(2, host_lead=MS), []
    for phase in phases:
        if phase is None:
            job.collective()
            continue
        job.collective("all_gather", phase=phase, cause="redistribution", redistribution_id=len(rows))
        layout = {"src": "[S(0)]", "dst": "[R]", "kind": "explicit", "input_id": 7, "input_version": 0}
        rows.append({"id": len(rows), "step": 0, "phase": phase, "cause": "redistribution", **layout})
    rows = [{"rank": rank, **row} for rank in job.world for row in rows]
    return findings_of(replace(job.tables(), redistributions=schema.from_rows(schema.REDISTRIBUTIONS, rows)))


def test_on_a_gpu_the_advice_says_what_could_not_be_seen():
    (finding,) = gathers_on_a_gpu("forward", "forward")
    assert finding["calls_saved"] == 1
    assert "not changed in between through `.data`, a foreach operator or an optimizer" in finding["fix"]


@pytest.mark.parametrize("between", ["optimizer", None])
def test_on_a_gpu_nothing_is_reused_across_what_may_change_it_unseen(between):
    assert gathers_on_a_gpu("forward", between, "forward") == []


def test_findings_are_ordered_by_time_and_a_late_rank_does_not_add_to_it():
    job = Job(2, jitter=0)
    for index in range(20):
        job.compute(900 * MS * (index == 5), [1])
        job.collective(source="many.py:1", transfer=10 * US)
    for _ in range(10):
        job.collective("broadcast", root=0, source="slow.py:1", transfer=100 * US)
    summary = [(row["source"], row["calls_saved"], row["time_saved_ns"]) for row in findings_of(job.tables())]
    assert summary == [("slow.py:1", 9, 900 * US), ("many.py:1", 19, 190 * US)]


def test_one_rank_stands_for_those_alike_and_another_for_those_that_differ():
    job = Job(64)
    pair = job.group([40, 41])
    for _ in range(10):
        job.collective(source="all.py:1")
    for _ in range(10):
        job.collective("broadcast", pair, root=40, source="two.py:1")
    found = {row["source"]: (row["rank"], row["calls"]) for row in findings_of(job.tables())}
    assert found == {"all.py:1": (0, 10), "two.py:1": (40, 10)}


@pytest.mark.parametrize("column", [name for name in schema.COLLECTIVES if name not in ("rank", "id")])
def test_any_column_may_be_unknown(column):
    job = Job(2)
    for op in ["all_reduce"] * 8 + ["all_to_all"]:
        job.collective(op)
    job.collective("all_gather", phase="recompute")
    job.overlapped(1, US, _code="dist.all_reduce(x, async_op=True).wait()")
    tables = join_ranks(job.tables())
    assert len(findings_of(tables)) == 3
    unknown = tables.collectives.with_columns(pl.lit(None, schema.COLLECTIVES[column]).alias(column))
    for finding in findings_of(replace(tables, collectives=unknown)):
        assert "None" not in finding["message"] + finding["fix"]


@pytest.mark.parametrize("name", ["hta_gloo", "hta_nccl", "param_dlrm"])
def test_nothing_is_made_up_about_public_profiler_traces(name):
    folder = ROOT.parent / "shared" / "traces" / name
    if not folder.exists():
        pytest.skip("the public traces are not beside the checkout")
    assert findings_of(read(folder)) == []
