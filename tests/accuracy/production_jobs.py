"""Simulates a pipeline job, and writes it in the format of ByteDance's traces.

Each stage runs all forward passes and then all backward passes. It waits for receives, and not for sends.
"""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import polars as pl

_SECONDS = {"forward": 0.1, "backward": 0.2}
_MESSAGE, _COLLECTIVE, _OPTIMIZER = 0.002, 0.03, 0.02


@dataclass(frozen=True)
class Job:
    replicas: int = 2
    stages: int = 2
    chunks: int = 1  # virtual stages on each rank
    tp: int = 1
    microbatches: int = 4
    steps: int = 12
    slowness: dict = field(default_factory=dict)  # by rank
    unevenness: float = 0  # how far a microbatch's work is from the mean, at most

    def rank(self, replica, stage):
        return (stage * self.replicas + replica) * self.tp

    def write(self, path):
        """Returns the mean step in seconds."""
        rng = random.Random(0)
        steps = [_Step(self, 100 + 7 * number, rng) for number in range(self.steps)]
        table = pl.DataFrame([row for step in steps for row in step.rows])
        types = {"start_ts": pl.Float32, "duration": pl.Float32, "optype": pl.Categorical}
        table.cast(types).sort("step", "rank", "optype", "seq_id").write_parquet(path)
        return sum(max(step.free.values()) for step in steps) / self.steps


class _Step:
    def __init__(self, job, number, rng):
        self.rows, self.free = [], defaultdict(float)
        self._job, self._number, self._rng, self._counts = job, number, rng, Counter()
        replicas, stages = range(job.replicas), range(job.stages)
        by_stage = [[(replica, stage) for replica in replicas] for stage in stages]
        for places in by_stage:
            self._together("params-all-gather", places, _COLLECTIVE)
        for replica in replicas:
            sizes = [1 + job.unevenness * rng.uniform(-1, 1) for _ in range(job.microbatches)]
            self._pass(replica, "forward", range(job.stages * job.chunks), sizes)
            self._pass(replica, "backward", range(job.stages * job.chunks)[::-1], sizes)
            for stage in stages:
                self._together("gc", [(replica, stage)], 0)
                self._together("layernorm-grads-all-reduce", [(replica, stage)], _MESSAGE)
            self._together("embedding-grads-all-reduce", {(replica, 0), (replica, stages[-1])}, _COLLECTIVE)
        for places in by_stage:
            self._together("grads-reduce-scatter", places, _COLLECTIVE)
        self._together("optimizer-clip-main-grad", list(self.free), _MESSAGE)
        self._together("optimizer", list(self.free), _OPTIMIZER)

    def _pass(self, replica, phase, chunks, sizes):
        job, sent = self._job, {}
        for chunk, (microbatch, size) in itertools.product(chunks, enumerate(sizes)):
            place = (replica, chunk % job.stages)
            start = self.free[place]
            if chunk != chunks[0]:
                sender, ready = sent[microbatch]
                posted, start = start, max(start, ready) + _MESSAGE
                self._add(f"{phase}-send", sender, ready, start)
                self._add(f"{phase}-recv", place, posted, start)
            elif job.chunks > 1 and microbatch:
                # With virtual stages the profiler records calls that were never launched, but for the first.
                self._add(f"{phase}-recv", place, start, start)
            work = _SECONDS[phase] * size * job.slowness.get(job.rank(*place), 1)
            end = self.free[place] = start + work * self._rng.uniform(0.99, 1.01)
            self._add(f"{phase}-compute", place, start, end, chunk, microbatch)
            sent[microbatch] = place, end
            if chunk == chunks[-1] and job.chunks > 1:
                self._add(f"{phase}-send", place, end, end)

    def _together(self, optype, places, seconds):
        end = max(self.free[place] for place in places) + seconds
        for place in places:
            self._add(optype, place, self.free[place], end)
            self.free[place] = end

    def _add(self, optype, place, start, end, chunk=-1, microbatch=-1):
        row = {"dp_rank": place[0], "stage": place[1], "rank": self._job.rank(*place), "step": self._number}
        row |= {"optype": optype, "start_ts": start, "duration": end - start}
        row |= {"mc": chunk // self._job.stages, "gmc": chunk, "mb_id": microbatch}
        self.rows.append(row | {"seq_id": self._counts[optype, place]})
        self._counts[optype, place] += 1
