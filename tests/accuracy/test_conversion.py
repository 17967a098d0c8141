"""ByteDance's format becomes tables in which every call finds its peers."""

import polars as pl
import pytest

from benchmarks import _bytedance
from commtrace.analysis.join.ranks import join_ranks
from commtrace.errors import CommtraceError
from tests.accuracy.production_jobs import Job

LAYOUTS = [
    Job(steps=3),
    Job(steps=3, stages=1, replicas=3),
    Job(steps=3, stages=3, replicas=1, tp=4),
    Job(steps=3, stages=2, chunks=2),
    Job(steps=3, stages=3, chunks=3, tp=2),
]


@pytest.mark.parametrize("job", LAYOUTS)
def test_each_call_is_matched_and_has_its_simulated_transfer(job, tmp_path):
    step_seconds = job.write(tmp_path / "trace.parquet")
    tables = join_ranks(_bytedance.read(tmp_path / "trace.parquet"))

    assert tables.notes == ()
    assert tables.steps["end_ns"].max() == pytest.approx(job.steps * step_seconds * 1e9, rel=1e-5)
    for source, transfer_ns in tables.collectives.select("source", "transfer_ns").iter_rows():
        is_small = source.endswith(("send", "recv", "clip-main-grad"))
        assert transfer_ns == pytest.approx(2e6 if is_small else 30e6, abs=5e3), source

    messages = tables.collectives.filter(pl.col("peer").is_not_null())
    hops = 2 * (job.stages * job.chunks - 1)
    assert messages.height == 2 * hops * job.microbatches * job.replicas * job.steps
    ends = messages.group_by("match_id").agg(pl.n_unique("microbatch"), pl.max("stage") - pl.min("stage"))
    assert set(ends.drop("match_id").rows()) <= {(1, 1)}


def test_a_bad_file_is_named(tmp_path):
    path = tmp_path / "trace.parquet"
    path.write_text("not Parquet")
    with pytest.raises(CommtraceError, match=r"trace\.parquet cannot be read"):
        _bytedance.read(path)
    pl.DataFrame({"rank": [0]}).write_parquet(path)
    with pytest.raises(CommtraceError, match="lacks the columns dp_rank, duration"):
        _bytedance.read(path)
