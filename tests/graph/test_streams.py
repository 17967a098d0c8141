"""A GPU's streams, from a small model of them in which the host runs a second ahead of the device."""

from dataclasses import replace

import pytest

from commtrace.analysis.graph.model import build_graph, step_split
from commtrace.analysis.graph.prediction import predict
from commtrace.analysis.graph.replay import Change
from commtrace.analysis.join.ranks import join_ranks
from commtrace.tables import schema
from tests.support.generated_runs import EPOCH, MS, US, Job

COMPUTE, GATHER, REDUCE = 1, 2, 3
STEPS = 4


class Device:
    """Two ranks that do the same. The host takes a hundredth of a kernel's time to queue it."""

    def __init__(self, program, bandwidth=1):
        self.host, self.bandwidth, self.step = EPOCH, bandwidth, 0
        self.streams = dict.fromkeys((COMPUTE, GATHER, REDUCE), EPOCH + 1000 * MS)
        self.calls, self.waits, self.steps, self.ends = [], [], [], []
        for self.step in range(STEPS):
            began = self.host
            program(self)
            self.compute(5 * MS)
            self.steps.append({"step": self.step, "start_ns": began, "end_ns": self.host, "complete": True})
            self.ends.append(self.streams[COMPUTE])

    def compute(self, time):
        self.host += time // 100
        self.streams[COMPUTE] += time

    def call(self, stream, time, group="world", **columns):
        self.host += US
        earlier = [call["done_ns"] for call in self.calls if call["group"] == group]
        start = max(self.streams[COMPUTE], self.streams[stream], *earlier)
        self.streams[stream] = done = start + round(time / self.bandwidth)
        times = {"issue_ns": self.host, "start_ns": start, "done_ns": done, "device_ns": done - start}
        names = {
            "id": len(self.calls),
            "seq": len(earlier),
            "group": group,
            "step": self.step,
            "_stream": stream,
        }
        self.calls.append(
            {"op": "all_reduce", "in_numel": 10**6, "in_bytes": 4 * 10**6, **names, **times, **columns}
        )
        return self.calls[-1]

    def wait(self, call):
        self.host += US
        reached = self.streams[COMPUTE]
        self.waits.append(
            {"collective_id": call["id"], "stream": COMPUTE, "issue_ns": self.host, "reached_ns": reached}
        )
        self.streams[COMPUTE] = max(reached, call["done_ns"])

    def graph(self):
        def table(columns, rows, **shared):
            return schema.from_rows(
                columns, [row | shared | {"rank": rank} for rank in (0, 1) for row in rows]
            )

        job = Job(2)
        job.group([0, 1])
        job.collective()
        calls = table(schema.COLLECTIVES, self.calls, status="done", done_exact=True, device="cuda")
        waits, steps = table(schema.STREAM_WAITS, self.waits), table(schema.STEPS, self.steps)
        return build_graph(
            join_ranks(replace(job.tables(), collectives=calls, stream_waits=waits, steps=steps))
        )


def ddp(device):
    buckets = []
    device.compute(30 * MS)
    for _ in range(6):
        device.compute(10 * MS)
        buckets.append(device.call(REDUCE, 18 * MS, is_async=True, cause="ddp"))
    for bucket in buckets:
        device.wait(bucket)


def fsdp_and_tensor_parallel(device):
    gather = device.call(GATHER, 14 * MS, is_async=False, cause="fsdp")
    for layer in range(4):
        device.wait(gather)
        if layer < 3:
            gather = device.call(GATHER, 14 * MS, is_async=False, cause="fsdp")
        device.compute(8 * MS)
        device.call(COMPUTE, 2 * MS, "g0_1", is_async=False)
    for _ in range(4):
        device.compute(16 * MS)
        scatter = device.call(REDUCE, 20 * MS, is_async=False, cause="fsdp")
    device.wait(scatter)


@pytest.mark.parametrize(("program", "work"), [(ddp, 95 * MS), (fsdp_and_tensor_parallel, 101 * MS)])
def test_a_step_is_the_compute_streams_and_so_is_its_prediction(program, work):
    device = Device(program)
    graph = device.graph()
    split = step_split(graph).filter(rank=0, step=2).row(0, named=True)
    assert (split["total_ns"], split["compute_ns"]) == (device.ends[2] - device.ends[1], work)
    assert graph.points.filter("waits")["observed"].all()
    for factor in (0.5, 2, 4):
        ends = Device(program, factor).ends
        predicted = predict(graph, Change(bandwidth=factor), graph.steady_steps)["predicted_step_ns"]
        assert predicted == pytest.approx(ends[2] - ends[1], rel=0.01)


def test_a_wait_survives_the_error_in_placing_a_devices_clock():
    job = Job(2, host_lead=MS, jitter=0)
    for _ in range(3):
        job.compute(50 * MS, [1])
        job.collective(transfer=100 * US)
        job.step()
    for row in job.rows[1]:
        row.update(start_ns=row["start_ns"] + 500 * US, done_ns=row["done_ns"] + 500 * US)
    graph = build_graph(join_ranks(job.tables()))
    assert graph.tables.collectives.filter(rank=0)["wait_for_peers_ns"].min() >= 50 * MS
    assert step_split(graph).filter(rank=0, step=1)["waiting_ns"].item() >= 50 * MS


def test_messages_in_one_kernel_wait_for_the_later_peer_and_that_is_no_transfer():
    job = Job(3, host_lead=US, jitter=0)
    for _ in range(3):
        job.compute(10 * MS, [0])
        job.compute(40 * MS, [2])
        began = job.now[1]
        job.message(0, 1, numel=10**6, transfer=2 * MS)
        job.now[1] = began
        job.message(2, 1, numel=10**6, transfer=2 * MS)
        first, second = job.rows[1][-2:]
        first.update(done_ns=second["done_ns"], device_ns=second["device_ns"])
        job.compute(20 * MS, [1])
        job.collective(numel=10**6, transfer=2 * MS)
        job.step()
    graph = build_graph(join_ranks(job.tables()))
    less = (graph.points["rank"] == 2).to_numpy() * graph.points["work_ns"].to_numpy()
    assert predict(graph, Change(less_work=less), graph.steady_steps)["predicted_step_ns"] == 34 * MS
