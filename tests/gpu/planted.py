"""Two NCCL ranks with a planted fault. A comment marks each line that an answer must name.

python -m tests.gpu.planted FOLDER JOB
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

import commtrace
from tests.support.gpus import take_a_gpu

FOREVER = 600
DELAY = 0.5


def absent(rank, tensor):
    if rank == 1:
        time.sleep(FOREVER)  # absent: stuck
    dist.all_reduce(tensor)  # absent: waiting


def absent_and_asynchronous(rank, tensor):
    if rank == 1:
        time.sleep(FOREVER)  # absent_and_asynchronous: stuck
    dist.all_reduce(tensor, async_op=True).wait()  # absent_and_asynchronous: waiting


def host_runs_ahead(rank, tensor):
    if rank == 1:
        time.sleep(FOREVER)  # host_runs_ahead: stuck
    dist.all_reduce(tensor)  # host_runs_ahead: waiting
    for _ in range(5):
        dist.broadcast(tensor, 1)


def absent_from_a_replay(rank, tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.broadcast(tensor, 1)  # absent_from_a_replay: waiting
        dist.all_reduce(tensor)
    for step in range(4):
        if (rank, step) == (1, 2):
            time.sleep(FOREVER)  # absent_from_a_replay: stuck
        graph.replay()
    torch.cuda.synchronize()


def operation(rank, tensor):
    if rank == 0:
        dist.all_reduce(tensor)  # operation: one
    else:
        dist.reduce(tensor, 1)  # operation: the other


def timed_out(rank, tensor):
    if rank == 1:
        time.sleep(FOREVER)  # timed_out: stuck
    dist.all_reduce(tensor)  # timed_out: waiting
    torch.cuda.synchronize()
    # The kernel has been aborted, and the watchdog is about to end the process.
    time.sleep(FOREVER)


def late_host(rank, tensor):
    for step in range(10):
        if (rank, step) == (1, 4):
            time.sleep(DELAY)
        dist.all_reduce(tensor)  # late_host: late
        commtrace.step()


def late_device(rank, tensor):
    for step in range(10):
        if (rank, step) == (1, 4):
            torch.cuda._sleep(int(DELAY * 2e9))
        dist.all_reduce(tensor, async_op=True).wait()  # late_device: late
        commtrace.step()


def main(folder, job):
    rank = int(os.environ["RANK"])
    take_a_gpu(rank, 2)
    dist.init_process_group("nccl", timeout=timedelta(seconds=FOREVER))
    tensor = torch.ones(1024, device="cuda")
    # NCCL connects, and CUDA loads a kernel, at its first use. Both hold the host.
    torch.cuda._sleep(1)
    dist.broadcast(tensor, 1)
    dist.reduce(tensor, 1)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    if job == "timed_out":
        _set_pg_timeout(timedelta(seconds=5))
    with commtrace.trace(folder, stall_after=1):
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        globals()[job](rank, tensor)
        torch.cuda.synchronize()
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
