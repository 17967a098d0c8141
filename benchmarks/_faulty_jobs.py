"""A training job on Gloo, in one of several layouts, with one planted fault or one harmless habit.

A comment `# fault: ...` marks each line that the diagnosis of that fault must name.
"""

import os
import signal
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, which every forked rank would do again
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import commtrace
from benchmarks._fault_plans import BATCHES, Plan
from commtrace.capture.native.loader import load_native

load_native()

_WIDTH = 12
_FOREVER = 600
_BUSY_SECONDS = 7


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.extra, self.last = (nn.Linear(_WIDTH, _WIDTH) for _ in range(3))

    def forward(self, x: torch.Tensor, is_routed: bool) -> torch.Tensor:
        x = self.last(self.first(x))
        return self.extra(x) if is_routed else x


class Rank:
    def __init__(self, plan: Plan, rank: int, folder: Path) -> None:
        self.plan, self.rank, self.folder = plan, rank, folder
        self.step = -1
        self.replicas = None  # the group that averages gradients by hand, if one does
        self.model = Model()

    def has(self, name: str, *, everywhere: bool = False, always: bool = False) -> bool:
        """Whether this is the time and the place for that fault or habit."""
        plan = self.plan
        is_due = plan.fault == name and (everywhere or self.rank == plan.rank)
        is_due = is_due and (always or self.step == plan.step)
        if is_due:
            self.folder.with_suffix(".planted").touch()
        return is_due

    def run(self) -> None:
        self.set_up()
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.step = 0
        for epoch in range(2):
            is_its_epoch = epoch == self.plan.step // BATCHES
            is_longer = self.has("extra_batch", always=is_its_epoch) or self.has("join", always=True)
            with Join([self.model]) if self.plan.fault == "join" else nullcontext():
                for _ in range(BATCHES + is_longer):
                    if self.has("early_break"):
                        self.step += 1
                        break
                    self.compute(self.next_batch())
                    if self.plan.fault != "join":
                        self.log_metrics()
                    optimizer.step()
                    optimizer.zero_grad()
                    self.habits()
                    self.step += 1
            dist.all_reduce(torch.ones(self.plan.validation_size))  # extra_batch: early_break: validation
        dist.destroy_process_group()

    def set_up(self) -> None:
        plan, size = self.plan, self.plan.world_size
        size += self.has("world_size", everywhere=True, always=True)
        store, wait = f"file://{self.folder}.store", timedelta(seconds=_FOREVER)
        dist.init_process_group("gloo", store, wait, size, self.rank)  # world_size: the call
        pairs = [[rank, rank + 1] for rank in range(0, size - 1, 2)]
        for pair in pairs[:: -1 if self.has("group_order", always=True) else 1]:
            dist.new_group(pair)  # group_order: the call
        if plan.layout == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model, bucket_cap_mb=0.0005)
        elif plan.layout == "fsdp":
            fully_shard(self.model.first, mesh=init_device_mesh("cpu", (size,)))
            fully_shard(self.model, mesh=init_device_mesh("cpu", (size,)))
        elif plan.layout == "by_hand":
            self.replicas = dist.group.WORLD
        else:
            mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "inner"))
            self.replicas = mesh.get_group("dp")
            if plan.layout == "tensor_data":
                styles = {"first": ColwiseParallel(), "last": RowwiseParallel()}
                parallelize_module(self.model, mesh["inner"], styles)

    def next_batch(self) -> torch.Tensor:
        if self.has("stuck") or self.has("all_stall", everywhere=True):
            time.sleep(_FOREVER)  # stuck: all_stall: a dead file server
        if self.has("spinning"):
            sum(range(10**12))  # spinning: holds the GIL too
        if self.has("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.has("raises"):
            raise ValueError("a corrupt sample")
        return torch.ones(2, _WIDTH)

    def compute(self, batch: torch.Tensor) -> None:
        is_routed = not self.has("unused_parameters")
        if self.plan.layout != "pipeline_data":
            self.model(batch, is_routed).sum().backward()
        elif self.rank % 2 == 0:
            output = self.model(batch, is_routed)
            dist.send(output.detach(), self.rank + 1)
            dist.recv(batch, self.rank + 1)
            output.backward(batch)
        else:
            dist.recv(batch, self.rank - 1)
            self.model(batch.requires_grad_(), is_routed).sum().backward()
            dist.send(batch.grad, self.rank - 1)
        if self.replicas is not None:
            for parameter in self.model.extra.parameters():
                dist.all_reduce(parameter.grad, group=self.replicas)

    def log_metrics(self) -> None:
        group = self.replicas if self.plan.logs_among_replicas else None

        def log(size: int = 1) -> None:
            dist.all_reduce(torch.ones(size), group=group)  # wrong_size: the call

        def loss() -> None:
            log(1 + self.has("wrong_size"))  # swapped_calls: skipped_call: other_line: the loss

        def accuracy() -> None:
            log()  # swapped_calls: the accuracy

        if self.has("extra_call"):
            log()  # extra_call: on one rank
        if self.has("dropped_handle", everywhere=True):
            dist.all_reduce(torch.ones(1), async_op=True)  # dropped_handle: the call
        metrics = [loss, accuracy]
        if self.has("other_line"):
            metrics[0] = lambda: log()  # other_line: another metric
        for metric in metrics[self.has("skipped_call") :][:: -1 if self.has("swapped_calls") else 1]:
            metric()

    def habits(self) -> None:
        """What healthy jobs do differently on different ranks."""
        value, root = torch.ones(1), self.step % self.plan.world_size
        if self.has("root_branch", everywhere=True, always=True):
            if self.rank == root:
                dist.broadcast(value, root)
            else:
                dist.broadcast(torch.empty(1), root)
        if self.has("one_rank_first", everywhere=True):
            if self.rank != self.plan.rank:
                dist.barrier()
            if self.rank == self.plan.rank:
                dist.barrier()
        if self.has("stage_branch", everywhere=True, always=True):
            if self.rank % 2:
                dist.all_reduce(value)
            else:
                dist.all_reduce(torch.zeros(1))
        end = time.monotonic() + _BUSY_SECONDS
        while self.has("writes_files") and time.monotonic() < end:
            self.folder.with_suffix(".weights").write_bytes(bytes(100_000))
            time.sleep(0.1)
        while self.has("evaluates") and time.monotonic() < end:
            torch.ones(200, 200) @ torch.ones(200, 200)


def run_rank(plan: Plan, rank: int, folder: Path) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(plan.world_size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with open(folder.with_suffix(".log"), "a") as log:
        os.dup2(log.fileno(), 2)
    with commtrace.trace(folder, stall_after=plan.stall_after):
        Rank(plan, rank, folder).run()
