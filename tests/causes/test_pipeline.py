import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining

import commtrace
from tests.causes.support import MLP, WIDTH, rows_of, tally

MICROBATCHES = 4


def run_schedule(name, stages):
    rank, alone = dist.get_rank(), dist.new_subgroups(1)[0]

    def loss(output, target):
        dist.barrier(alone)
        return (output - target).square().sum()

    own = [
        pipelining.PipelineStage(MLP(), index, stages, torch.device("cpu"))
        for index in range(rank, stages, 2)
    ]
    own[0].submod.register_forward_hook(lambda *_: dist.barrier(alone))
    schedule = getattr(pipelining, name)(own if stages > 2 else own[0], MICROBATCHES, loss_fn=loss)
    batch = torch.ones(2 * MICROBATCHES, WIDTH)
    with commtrace.trace() as tracer:
        if rank == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch)
    return rows_of(tracer.run)


@pytest.mark.parametrize(
    ("schedule", "stages"), [("ScheduleGPipe", 2), ("Schedule1F1B", 2), ("ScheduleInterleaved1F1B", 4)]
)
def test_each_send_and_receive_has_its_stage_and_microbatch(two_ranks, schedule, stages):
    for rank, rows in enumerate(two_ranks.run(run_schedule, schedule, stages)):
        # How a schedule sets itself up depends on the release.
        rows = [row for row in rows if not (row["cause_detail"] or "").endswith("set-up")]
        assert set(tally(rows, "op", "cause")) == {
            ("send", "pipeline"),
            ("recv", "pipeline"),
            ("barrier", "user"),
        }
        expected = {}
        for stage in range(rank, stages, 2):
            to_next = [("send", "forward"), ("recv", "backward")] if stage < stages - 1 else []
            to_previous = [("recv", "forward"), ("send", "backward")] if stage > 0 else []
            for op, phase in to_next + to_previous:
                for microbatch in range(MICROBATCHES):
                    detail = f"stage {stage}, microbatch {microbatch}, {phase}"
                    expected[op, phase, detail, stage, microbatch] = 1
        moves = [row for row in rows if row["op"] != "barrier"]
        assert tally(moves, "op", "phase", "cause_detail", "stage", "microbatch") == expected
