"""Parts against one piece, on real Gloo jobs that have outgrown their journals."""

import pytest

from tests.long_runs.support import both
from tests.long_runs.test_report import totals
from tests.support.ranks import launch

JOB = """
import sys, torch, torch.distributed as dist, commtrace
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

dist.init_process_group("gloo")
rank, mesh, x = dist.get_rank(), init_device_mesh("cpu", (2,)), torch.ones(4)
with commtrace.trace(sys.argv[1], max_size="200KB"):
    for step in range(300):
        for tag in range(3):
            if rank == tag % 2:
                dist.send(x, 1 - rank, tag=tag)
            else:
                dist.recv(x, 1 - rank, tag=tag)
        DTensor.from_local(x, mesh, [Shard(0)], run_check=False).full_tensor()
        dist.all_reduce(x, async_op=True).wait()
        dist.all_reduce(x, dist.ReduceOp.MAX if (rank, step) == (1, 220) else dist.ReduceOp.MIN)
        if sys.argv[2] == "steps":
            commtrace.step()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("counting", ["steps", "none"])
def test_totals_and_a_silent_mismatch_are_the_same(counting, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    launch(2, tmp_path / "job.py", tmp_path / "run", counting)
    whole, folded = both(600, "report", tmp_path / "run")
    assert any(" parts. " in note for note in folded["notes"])
    assert any("dropped the oldest" in note for note in folded["notes"])
    assert folded["all_ranks"]["calls"] == 2 * 300 * 6
    # Where a step is cut into parts, calls that are in flight across a cut may count twice.
    ignored = {"by_step": None, "after_last_step": None} if counting == "none" else {}
    assert totals(folded) | ignored == totals(whole) | ignored
    assert folded["history"] == whole["history"]
    assert [problem["kind"] for problem in folded["problems"]] == ["reduce_op_mismatch"]
    assert (folded["problems"], folded["suspicions"]) == (whole["problems"], whole["suspicions"])
