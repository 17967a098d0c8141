"""Seeded training jobs, simulated event by event. They share no code with the product's graph.

Noise is drawn apart from everything else, so the same job without its fault, or with another `bandwidth`,
shows what the change is really worth.
"""

import random
from dataclasses import dataclass, replace
from functools import cached_property

from commtrace.tables.schema import Tables
from tests.support.simulated_jobs_engine import Call, Machine

MS, SECOND = 10**6, 10**9
KINDS = (
    "slow_rank",
    "slow_link",
    "garbage_collection",
    "data_loading",
    "uneven_work",
    "pipeline_imbalance",
    "one_rank_work",
)
# The line of each kind of call.
TENSOR, BUCKET, GATHER, SCATTER = "model.py:10", "train.py:31", "model.py:20", "model.py:21"
MESSAGE, LOSS, BARRIER = "pipeline.py:5", "train.py:35", "train.py:40"
LOADER, ALLOCATION = "train.py:28", "train.py:29"


@dataclass(frozen=True)
class Fault:
    """In each of `cells`, a set of (rank, step), it adds `size` times the rank's work in a step.

    A slow link makes the transfers that leave those ranks' host 1 + `size` times as long instead.
    """

    kind: str
    size: float
    cells: frozenset[tuple[int, int]] = frozenset()
    at_once: bool = False  # a slow rank loses it all before one layer, and not in all that it computes
    barrier: bool = False  # the others wait for one rank's work in a barrier of its own

    @classmethod
    def on(cls, kind, size, ranks, steps, **options):
        return cls(kind, size, frozenset((rank, step) for rank in ranks for step in steps), **options)

    @property
    def ranks(self):
        return sorted({rank for rank, _ in self.cells})


@dataclass(frozen=True)
class Job:
    """Ranks are numbered by stage, then by replica, then within a tensor-parallel group."""

    replicas: int = 4
    tensor: int = 1
    stages: int = 1
    style: str = "ddp"  # how replicas share gradients: ddp, fsdp, or plain for blocking all-reduces
    layers: int = 3  # in a stage
    microbatches: int = 1
    steps: int = 12
    work_ns: int = 200 * MS  # a rank's, in a step
    transfer: float = 0.3  # the time of each dimension's transfers in a step, as a share of that
    noise: float = 0.01  # the standard deviation of a rank's work from step to step, as a share of it
    speeds: float = 0.0  # the same, from rank to rank and for the whole run
    ranks_per_host: int = 1
    seed: int = 0
    faults: tuple[Fault, ...] = ()
    bandwidth: float = 1.0
    without: str | None = None  # the calls of this line are not made
    detailed: bool = True  # False leaves out spans and DDP's waits, as format 1 does

    @property
    def size(self):
        return self.stages * self.replicas * self.tensor

    def rank(self, stage, replica, shard):
        return (stage * self.replicas + replica) * self.tensor + shard

    def stage_ranks(self, stage):
        return list(range(self.rank(stage, 0, 0), self.rank(stage + 1, 0, 0)))

    def host_ranks(self, rank):
        first = rank - rank % self.ranks_per_host
        return list(range(first, min(first + self.ranks_per_host, self.size)))

    def tables(self) -> Tables:
        """As a reader gives them, before the join."""
        return self._machine.tables(self.ranks_per_host, self.detailed)

    def step_ns(self) -> list[float]:
        """The length of each step, as a mean over ranks. Step 0 is warm-up."""
        return self._machine.step_lengths()

    def lost_ns(self) -> float:
        """What the faults cost after warm-up."""
        return sum(self.step_ns()[1:]) - self._healthy_ns

    @cached_property
    def _healthy_ns(self):
        return sum(replace(self, faults=()).step_ns()[1:])

    @cached_property
    def _machine(self):
        machine, calls = Machine(self.size), {}
        for rank in range(self.size):
            _Trainer(self, rank, machine.programs[rank], calls).train()
        machine.run()
        return machine


class _Trainer:
    """Writes one rank's program."""

    def __init__(self, job, rank, program, calls):
        self.job, self.rank, self.program, self.calls = job, rank, program, calls
        self.stage, within = divmod(rank, job.replicas * job.tensor)
        self.replica, self.shard = divmod(within, job.tensor)
        self.tensor_group = tuple(job.rank(self.stage, self.replica, n) for n in range(job.tensor))
        self.data_group = tuple(job.rank(self.stage, n, self.shard) for n in range(job.replicas))
        self.pipeline = tuple(job.rank(n, self.replica, self.shard) for n in range(job.stages))
        self.chance = random.Random(f"{job.seed} rank {rank}")
        self.speed = 1 + self.chance.gauss(0, job.speeds)

    def train(self):
        job, program = self.job, self.program
        for self.step in range(job.steps):
            self.pace = self.speed * (1 + self.chance.gauss(0, 0.8 * job.noise)) * self._slowness()
            self.in_flight = []
            program.work(job.work_ns * self.chance.uniform(2, 4) * (self.step == 0))
            self._between_steps()
            if self.stage == 0:
                loading = 0.01 * self.chance.uniform(0.5, 1.5) + self._added("data_loading")
                with program.span("data", source=LOADER):
                    program.work(job.work_ns * loading)
            with program.span("gc", source=ALLOCATION):
                young = 0.001 * self.chance.random()
                program.work(job.work_ns * (young + self._added("garbage_collection")))
            self._one_forward_one_backward()
            for call in self.in_flight:
                program.wait(call, on_future=call.source == BUCKET)
            for layer in range(job.layers * (job.style == "plain")):
                self._blocking(self._gradients("all_reduce", BUCKET, layer), phase="other")
            self._blocking(self._call("all_reduce", LOSS, tuple(range(job.size)), None, 0), phase="other")
            with program.span("optimizer"):
                self._compute(0.04)
            program.end_step()

    def _between_steps(self):
        self.program.work(self.job.work_ns * self._added("one_rank_work"))
        if any(step == self.step for fault in self.job.faults if fault.barrier for _, step in fault.cells):
            self._blocking(
                self._call("barrier", BARRIER, tuple(range(self.job.size)), None, 0), phase="other"
            )

    def _one_forward_one_backward(self):
        count = self.job.microbatches
        ahead = min(self.job.stages - self.stage - 1, count)
        for turn in range(count + ahead):
            if turn < count:
                self._pass("forward", turn)
            if turn >= ahead:
                self._pass("backward", turn - ahead)

    def _pass(self, phase, microbatch):
        job, direction = self.job, 1 if phase == "forward" else -1
        layers = list(range(job.layers))[::direction]
        self._message(self.stage - direction, self.stage, phase, microbatch)
        with self.program.span(phase, microbatch=microbatch, stage=self.stage if job.stages > 1 else None):
            gathers = [
                self._gradients("all_gather", GATHER, layer, phase, microbatch)
                if job.style == "fsdp"
                else None
                for layer in layers
            ]
            self.program.issue(gathers[0], phase=phase, module=f"layers.{layers[0]}")
            for layer, gather, following in zip(layers, gathers, [*gathers[1:], None], strict=True):
                self.program.wait(gather)
                self.program.issue(following, phase=phase, module=f"layers.{layer + direction}")
                self._layer(phase, microbatch, layer)
        self._message(self.stage, self.stage + direction, phase, microbatch)

    def _layer(self, phase, microbatch, layer):
        job, columns = self.job, {"phase": phase, "module": f"layers.{layer}"}
        if (phase, microbatch, layer) == ("forward", 0, job.layers - 1):
            self.program.work(job.work_ns * self._added("slow_rank", at_once=True))
        pieces = job.layers * job.microbatches
        self._compute(0.95 * (1 if phase == "forward" else 2) / 3 / pieces)
        key = phase, microbatch, layer
        self._blocking(
            self._call("all_reduce", TENSOR, self.tensor_group, "tp", 0.5 / pieces, key), **columns
        )
        if phase == "backward" and microbatch == job.microbatches - 1 and job.style != "plain":
            op, source = ("all_reduce", BUCKET) if job.style == "ddp" else ("reduce_scatter", SCATTER)
            if call := self._gradients(op, source, layer):
                self.program.issue(call, cause=job.style, **columns)
                self.in_flight.append(call)

    def _message(self, sender, receiver, phase, microbatch):
        if not (0 <= sender < self.job.stages and 0 <= receiver < self.job.stages):
            return
        pair, share = (self.pipeline[sender], self.pipeline[receiver]), 0.1 / self.job.microbatches
        call = self._call("message", MESSAGE, pair, "pp", share, microbatch, group=self.pipeline)
        labels = {"cause": "pipeline", "stage": self.stage, "microbatch": microbatch, "phase": phase}
        self.program.issue(call, **labels)
        if self.stage == receiver:
            self.program.wait(call)
        elif call:
            self.in_flight.append(call)

    def _gradients(self, op, source, *key):
        parts = 1 + 2 * self.job.microbatches if self.job.style == "fsdp" else 1
        return self._call(op, source, self.data_group, "dp", 1 / self.job.layers / parts, key)

    def _call(self, op, source, members, mesh_dim, share, key=None, group=None):
        """The call that all of `members` share, or None if it is not made."""
        job, name = self.job, (op, source, members, self.step, key)
        if len(members) < 2 or source == job.without:
            return None
        if name not in self.calls:
            usual = job.work_ns * (job.transfer * share + 0.0005)
            between_hosts = len({member // job.ranks_per_host for member in members}) > 1
            link = max(self._added("slow_link", member) for member in members) * between_hosts
            jitter = random.Random(f"{job.seed} {name}").lognormvariate(0, 2 * job.noise)
            length = usual * jitter * (1 + link) * (1 if between_hosts else 0.5) / job.bandwidth
            numel = round(job.work_ns * job.transfer * share / 4) + 1
            self.calls[name] = Call(op, source, members, group or members, mesh_dim, numel, round(length))
        return self.calls[name]

    def _blocking(self, call, **columns):
        self.program.issue(call, is_async=False, **columns)
        self.program.wait(call)

    def _compute(self, share):
        # Each piece has a long tail, as under a scheduler.
        jitter = 0.6 * self.job.noise * (self.chance.expovariate(1) - 1) * share**0.5
        self.program.work(self.job.work_ns * max(share * self.pace + jitter, 0))

    def _slowness(self):
        pace = 1 + self._added("slow_rank")
        for fault in self.job.faults:
            if fault.kind == "uneven_work":
                batch = random.Random(f"{self.job.seed} batch {self.replica} {self.step}")
                pace *= 1 + batch.uniform(-fault.size, fault.size)
            elif fault.kind == "pipeline_imbalance":
                # Layers move between stages, and the total stays.
                is_heavy = (self.rank, self.step) in fault.cells
                pace *= 1 + (fault.size if is_heavy else -fault.size / (self.job.stages - 1))
        return pace

    def _added(self, kind, rank=None, at_once=False):
        cell = self.rank if rank is None else rank, self.step
        faults = (fault for fault in self.job.faults if (fault.kind, fault.at_once) == (kind, at_once))
        return sum(fault.size for fault in faults if cell in fault.cells)
