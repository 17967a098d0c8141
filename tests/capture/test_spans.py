"""Spans, against the job's own readings of the clock, its own gc.callbacks and planted sleeps."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import commtrace
from tests.capture.helpers import line_with, next_line

PAUSE = 0.02
# The journal's Unix times come from two readings of different clocks.
SLACK_NS = 2e6


def spans_of(tracer, *kinds):
    spans = tracer.run._tables.spans
    return spans.filter(spans["kind"].is_in(kinds or ("forward", "backward", "optimizer", "data")))


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(PAUSE)
        return x * 2


class Samples(Dataset):
    transform = Slow()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(torch.ones(4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.slow = nn.Linear(4, 4), Slow()

    def forward(self, x):
        return checkpoint(self.slow, self.linear(x), use_reentrant=True)


def train(times):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    for batch in DataLoader(Samples()):
        times.append(time.time_ns())
        loss = model(batch).sum()
        times.append(time.time_ns())
        loss.backward()
        times.append(time.time_ns())
        optimizer.step(lambda: time.sleep(PAUSE))
        times.append(time.time_ns())


def test_each_part_of_a_step_has_one_span_with_its_line(fake_world):
    times = []
    with commtrace.trace() as tracer:
        train(times)
    spans = spans_of(tracer)
    fetch, *others = (
        (kind, line_with(text, train))
        for kind, text in [
            ("data", "for batch"),
            ("forward", "model(batch)"),
            ("backward", ".backward()"),
            ("optimizer", ".step("),
        ]
    )
    # An iteration also begins, and finds that it is over.
    expected = [(0, *fetch), *((step, *part) for step in (0, 1) for part in (fetch, *others)), (2, *fetch)]
    assert spans.select("step", "kind", "source").rows() == expected
    assert set(spans.filter(kind="forward")["module"]) == {""}
    bounds = [tracer.run.steps["start_ns"][0], *times]
    for (start, end), earliest, latest in zip(
        spans[1:-1].select("start_ns", "end_ns").rows(), bounds, bounds[1:], strict=False
    ):
        assert earliest - SLACK_NS < start <= end - PAUSE * 1e9
        assert end < latest + SLACK_NS


def test_a_pass_that_raises_is_timed_and_the_next_is_too(fake_world):
    model = nn.Linear(2, 2)
    with commtrace.trace() as tracer:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3))
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.ones(1).backward()
        model(torch.ones(2)).sum().backward()
    assert spans_of(tracer)["kind"].to_list() == ["forward", "backward", "forward", "backward"]


def test_collections_match_the_jobs_own_callback_and_name_the_line(fake_world):
    marks, kept = [], []

    def mark(phase, info):
        marks.append(time.time_ns())

    before = list(gc.callbacks)
    with commtrace.trace() as tracer:
        gc.collect()
        gc.callbacks.append(mark)
        source = next_line()
        kept.extend([index] for index in range(400_000))
        gc.collect()
        gc.callbacks.remove(mark)
    assert gc.callbacks == before
    spans = spans_of(tracer, "gc")
    pauses = list(zip(marks[::2], marks[1::2], strict=True))
    assert spans.height < len(pauses) / 2
    long_pauses = [(start, end) for start, end in pauses if end - start > 10e6]
    for start, end in long_pauses:
        assert not spans.filter(
            spans["start_ns"] < start + SLACK_NS, spans["end_ns"] > (start + end) // 2
        ).is_empty()
    assert long_pauses
    assert source in spans["source"]


def trace_pipeline():
    rank = dist.get_rank()
    stage = PipelineStage(nn.Linear(4, 4), rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 3, loss_fn=lambda output, target: output.sum())

    def step():
        schedule.step(torch.ones(3, 4)) if rank == 0 else schedule.step(target=torch.ones(3))

    step()
    with commtrace.trace() as tracer:
        step()
    return spans_of(tracer).select("kind", "stage", "microbatch").rows()


def test_a_pipelines_passes_have_their_stage_and_microbatch(two_ranks):
    for rank, spans in enumerate(two_ranks.run(trace_pipeline)):
        assert spans == [(kind, rank, batch) for kind in ("forward", "backward") for batch in range(3)]


def test_a_loop_of_module_calls_neither_floods_the_journal_nor_hides_a_stall(fake_world):
    module, calls = nn.Identity(), 0
    with commtrace.trace(stall_after=0.1) as tracer:
        while calls < 50_000 or tracer.run._tables.stall_frames.is_empty():
            for _ in range(50_000):
                module(0)
            calls += 50_000
            assert calls < 20_000_000
        flooded = spans_of(tracer).height
        dist.barrier()
        module(0)
    assert 64 <= flooded < 1000
    assert spans_of(tracer).height == flooded + 1


@pytest.mark.parametrize(("limit", "has_spans"), [(32 << 10, False), (128 << 10, True)])
def test_spans_stay_within_the_size_limit(fake_world, tmp_path, limit, has_spans):
    module = nn.Identity()
    with commtrace.trace(tmp_path, max_size=limit) as tracer:
        for _ in range(5000):
            module(0)
            dist.barrier()
            commtrace.step()
    assert next(tmp_path.iterdir()).stat().st_size <= limit
    assert tracer.run.collectives["step"].max() == 4999
    assert spans_of(tracer)["step"].max() == (4999 if has_spans else None)


def test_dynamo_compiles_the_same_graphs_while_spans_are_taken(fake_world):
    def graphs_of_a_step():
        graphs, model = [], nn.Linear(4, 4)

        @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
        def step(batches):
            model(next(batches)).sum().backward()

        torch.compiler.reset()
        step(iter(DataLoader(torch.ones(1, 4))))
        return graphs

    plain = graphs_of_a_step()
    with commtrace.trace() as tracer:
        assert graphs_of_a_step() == plain
    assert {"data", "backward"} <= set(spans_of(tracer)["kind"])
