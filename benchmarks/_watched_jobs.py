"""A training job on Gloo that mostly sleeps, with planted faults or with a healthy job's pauses."""

import os
import random
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, which every forked rank would do again
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset

import commtrace
from benchmarks._watch_plans import Plan
from commtrace.capture.native.loader import load_native

load_native()

_WIDTH = 12
_FOREVER = 3600
_JITTER = 0.03
_SECONDS_BETWEEN_PAUSES = 25


class Model(nn.Module):
    def __init__(self, work) -> None:
        super().__init__()
        self.first, self.last, self.work = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH), work

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.work()
        return self.last(self.first(x))


class Samples(IterableDataset):
    def __init__(self, rank: "Rank") -> None:
        self.rank = rank

    def __iter__(self):
        while True:
            time.sleep(self.rank.delay("slow_loader"))
            yield torch.ones(_WIDTH)


class Rank:
    def __init__(self, plan: Plan, rank: int, folder: Path) -> None:
        self.plan, self.rank, self.folder = plan, rank, folder
        self.step, self.random = 0, random.Random(f"{plan.seed} {rank}")
        self.stages = {"pipeline": plan.world_size, "pipeline_data": 2}.get(plan.layout, 1)
        self.replicas = None  # the group that averages gradients by hand, if one does
        self.model = self.module = Model(self.work)
        self.batches = iter(DataLoader(Samples(self), batch_size=1))

    def delay(self, kind: str) -> float:
        """The seconds that this fault adds here and now. It notes when the fault first strikes."""
        for number, fault in enumerate(self.plan.faults):
            if (fault.kind, fault.rank) == (kind, self.rank) and self.step in fault.steps:
                if self.step == fault.steps[0]:
                    self.folder.with_suffix(f".fault{number}").write_text(str(time.monotonic()))
                return fault.seconds
        return 0

    def work(self) -> None:
        usual = self.plan.step_seconds / self.stages * self.random.gauss(1, _JITTER)
        time.sleep(usual + self.delay("slow_forward"))
        if self.delay("stuck_in_forward"):
            time.sleep(_FOREVER)

    def run(self) -> None:
        self.set_up()
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        for self.step in range(self.plan.steps):  # noqa: B020
            self.compute(self.next_batch())
            time.sleep(self.delay("slow_update"))
            optimizer.step()
            optimizer.zero_grad()
            if not self.plan.faults:
                self.pause_now_and_then()
        dist.destroy_process_group()

    def set_up(self) -> None:
        layout, size = self.plan.layout, self.plan.world_size
        store = f"file://{self.folder}.store"
        dist.init_process_group("gloo", store, timedelta(seconds=_FOREVER), size, self.rank)
        if layout == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model, bucket_cap_mb=0.0005)
        elif layout == "fsdp":
            mesh = init_device_mesh("cpu", (size,))
            fully_shard(self.model.first, mesh=mesh)
            fully_shard(self.model, mesh=mesh)
        elif layout != "pipeline":
            mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "inner"))
            self.replicas = mesh.get_group("dp")
            if layout == "tensor_data":
                styles = {"first": ColwiseParallel(), "last": RowwiseParallel()}
                parallelize_module(self.model, mesh["inner"], styles)

    def next_batch(self) -> torch.Tensor:
        time.sleep(self.delay("slow_batch"))
        if self.delay("stuck"):
            time.sleep(_FOREVER)
        if self.delay("spinning"):
            sum(range(10**13))  # holds the GIL too
        if self.delay("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.delay("frozen"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.delay("raises"):
            raise ValueError("a corrupt sample")
        return next(self.batches)

    def compute(self, batch: torch.Tensor) -> None:
        stage, gradient = self.rank % self.stages, torch.ones_like(batch)
        if stage:
            dist.recv(batch, self.rank - 1)
        output = self.model(batch.requires_grad_(stage > 0))
        if stage < self.stages - 1:
            dist.send(output.detach(), self.rank + 1)
            dist.recv(gradient, self.rank + 1)
        (output * gradient).mean().backward()
        if stage:
            dist.send(batch.grad, self.rank - 1)
        if self.replicas is not None:
            dist.all_reduce(torch.ones(_WIDTH, _WIDTH), group=self.replicas)

    def pause_now_and_then(self) -> None:
        turn, rest = divmod(self.step + 1, round(_SECONDS_BETWEEN_PAUSES / self.plan.step_seconds))
        if rest:
            return
        shared = random.Random(f"{self.plan.seed} turn {turn}")
        pauses = (self.save_shards, self.save_alone, self.upload_alone, self.evaluate, self.evaluate_alone)
        for pause in shared.sample(pauses, shared.choice([1, 1, 2])):
            pause(shared.uniform(0.2, 1))
        if shared.random() < 0.5:
            dist.barrier()

    def save_shards(self, size: float) -> None:
        end = time.monotonic() + 15 * size * self.random.uniform(0.5, 1)
        while time.monotonic() < end:
            torch.save(torch.ones(50_000), self.folder.with_suffix(f".weights{self.rank}"))
            time.sleep(0.2)

    def save_alone(self, size: float) -> None:
        if self.rank == 0:
            self.save_shards(1.5 * size)

    def upload_alone(self, size: float) -> None:
        """Nothing shows that it is at work."""
        time.sleep(5 * size * (self.rank == 0))

    def evaluate(self, size: float) -> None:
        with torch.no_grad():
            for _ in range(round(10 * size / self.plan.step_seconds)):
                self.model(next(self.batches))
        dist.all_reduce(torch.ones(3))

    def evaluate_alone(self, size: float) -> None:
        end, model = time.monotonic() + 15 * size, nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
        while self.rank == 0 and time.monotonic() < end:
            with torch.no_grad():
                model(torch.ones(256, 256))
            time.sleep(0.03)


def run_rank(plan: Plan, rank: int, folder: Path) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(plan.world_size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with open(folder.with_suffix(".log"), "a") as log:
        os.dup2(log.fileno(), 2)
    with commtrace.trace(folder, stall_after=plan.stall_after):
        Rank(plan, rank, folder).run()
