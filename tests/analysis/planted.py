"""Jobs with planted faults, on real Gloo ranks. A comment marks each line that an answer must name.

    python -m tests.analysis.planted FOLDER (together | in_turn) JOB ...

Every rank is forked from this process, so torch is imported once. Each job's journals go to FOLDER/JOB.
"""

import ctypes
import importlib
import os
import runpy
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from commtrace.capture.native.loader import load_native
from tests.support.ranks import free_port

JOBS = {}
WORKLOADS = Path(__file__).resolve().parents[2] / "examples" / "workloads"
FOREVER = 600


def job(world_size, before=None, **options):
    """`before` runs untraced, and its result is passed on. `options` go to `commtrace.trace`."""

    def register(function):
        JOBS[function.__name__] = function, world_size, before, {"stall_after": 1, **options}
        return function

    return register


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


@job(3)
def absent(rank):
    if rank == 1:
        time.sleep(FOREVER)  # absent: stuck
    dist.all_reduce(ones())  # absent: waiting


@job(2)
def holds_the_gil(rank):
    if rank == 1:
        ctypes.PyDLL(None).sleep(FOREVER)  # holds_the_gil: stuck
    dist.barrier()  # holds_the_gil: waiting


@job(2, stall_after=60)
def briefly_hung(rank):
    if rank == 0:
        time.sleep(FOREVER)
    dist.all_reduce(ones(), async_op=True).get_future().wait()  # briefly_hung: waiting


@job(2, max_size="64kB")
def long_then_absent(rank):
    for _ in range(500):
        for work in [dist.all_reduce(ones(), async_op=True) for _ in range(2)]:
            work.wait()
    if rank == 1:
        time.sleep(FOREVER)  # long_then_absent: stuck
    dist.all_reduce(ones())  # long_then_absent: waiting


@job(3)
def killed(rank):
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(ones())  # killed: waiting


@job(2)
def suspended(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(ones())  # suspended: waiting


@job(3)
def raises(rank):
    if rank == 1:
        raise ValueError("bad batch")
    dist.all_reduce(ones())  # raises: waiting


@job(2, before=lambda rank: dist.new_group(timeout=timedelta(seconds=3)))
def timed_out(rank, group):
    if rank == 1:
        time.sleep(FOREVER)  # timed_out: stuck
    dist.all_reduce(ones(), group=group)  # timed_out: waiting


@job(3)
def operation(rank):
    if rank == 1:
        dist.broadcast(ones(), 0)  # operation: odd
    else:
        dist.all_reduce(ones())  # operation: usual


@job(3)
def order(rank):
    calls = [
        lambda: dist.all_reduce(ones(), async_op=True),  # order: usual
        lambda: dist.broadcast(ones(), 0, async_op=True),  # order: odd
    ]
    for work in [call() for call in calls[:: -1 if rank == 2 else 1]]:
        work.wait()


@job(3)
def dtype(rank):
    dist.all_reduce(ones(dtype=torch.int32 if rank == 0 else torch.float32))  # dtype: both


@job(3)
def size(rank):
    dist.all_reduce(ones(4000 if rank == 2 else 4))  # size: both


@job(3)
def root(rank):
    dist.broadcast(ones(), 1 if rank == 1 else 0)  # root: both


@job(3)
def splits(rank):
    expected = [2, 2, 5 if rank == 0 else 2]
    dist.all_to_all_single(ones(sum(expected)), ones(6), expected, [2, 2, 2])  # splits: both


@job(2)
def no_recv(rank):
    if rank == 0:
        dist.send(ones(), 1)  # no_recv: send
    dist.barrier()  # no_recv: barrier


@job(2)
def forgotten_send(rank):
    if rank == 0:
        dist.isend(ones(), 1)  # forgotten_send: send
    dist.barrier()


@job(3, before=lambda rank: [dist.new_group([first, (first + 1) % 3]) for first in range(3)])
def cycle(rank, groups):
    dist.all_reduce(ones(), group=groups[rank])  # cycle: waiting


@job(3, stall_after=60)
def running(rank):
    for step in range(FOREVER * 5):
        time.sleep(0.2 * (step % 3 == rank))
        dist.all_reduce(ones())


def _uneven_start(rank):
    """Leaves Gloo's counts unequal, and rank 2 a call ahead of where the others begin."""
    pair = dist.new_group([0, 1])
    if rank < 2:
        (dist.send if rank == 0 else dist.recv)(ones(), 1 - rank)
    if rank == 2:
        dist.barrier()
        dist.all_reduce(ones(1))
    return pair


@job(3, before=_uneven_start)
def varied(rank, pair):
    """Healthy. No two logical calls have the same size, which gives the test its truth."""
    if rank < 2:
        dist.all_reduce(ones(1))
        dist.all_reduce(ones(2), group=pair)
    for count in (3, 5):
        again = dist.new_group([0, 1, 2])
        dist.all_reduce(ones(count), group=again)
        dist.barrier(again)
        dist.destroy_process_group(again)
    after, before = (rank + 1) % 3, (rank - 1) % 3
    ring = [dist.P2POp(dist.isend, ones(10 + rank), after), dist.P2POp(dist.irecv, ones(10 + before), before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    if rank < 2:
        tags = (20, 21) if rank == 0 else (21, 20)
        for work in [(dist.irecv if rank else dist.isend)(ones(tag), 1 - rank, tag=tag) for tag in tags]:
            work.wait()
    if rank > 0:
        dist.send(ones(30), 2, tag=9) if rank == 1 else dist.recv(ones(30), src=None, tag=9)
    dist.all_reduce((torch.arange(9) < 6 + rank).float().to_sparse())
    dist.all_reduce(ones(40))


@job(3, before=lambda rank: [dist.new_group([0, 1]), dist.new_group([1, 2])])
def chain(rank, groups):
    for step in range(4):
        if rank == 0 and step == 2:
            time.sleep(0.5)
        if rank < 2:
            dist.all_reduce(ones(), group=groups[0])  # chain: late
        if rank > 0:
            dist.all_reduce(ones(), group=groups[1])
        commtrace.step()


def _traced(name, rank, folder):
    function, world_size, before, options = JOBS[name]
    store, timeout = f"file://{folder}.store", timedelta(seconds=FOREVER)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size, timeout=timeout)
    arguments = [before(rank)] if before else []
    with commtrace.trace(folder, **options):
        if not (name == "varied" and rank == 2):
            dist.barrier()
        Path(f"{folder}.began{rank}").touch()
        function(rank, *arguments)


def _workload(name, rank, folder):
    """`name` is a file in the examples, its world size and perhaps a late rank, as in `ddp-2-1`."""
    script, world_size, *late = name.split("-")
    os.environ.update(RANK=str(rank), WORLD_SIZE=world_size, LATE_RANK="".join(late), BACKEND="aot_eager")
    sys.path.insert(0, str(WORKLOADS))
    with commtrace.trace(folder):
        runpy.run_path(str(WORKLOADS / f"{script}.py"), run_name="__main__")


def _fork(name, folder):
    run, world_size = (_traced, JOBS[name][1]) if name in JOBS else (_workload, int(name.split("-")[1]))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    for rank in range(world_size):
        if (pid := os.fork()) == 0:
            try:
                run(name, rank, folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        yield pid


def main(folder, mode, *names):
    # What the ranks would each import or build later.
    load_native()
    if not JOBS.keys() >= set(names):
        importlib.import_module("torch._dynamo")
    children = []
    for name in names:
        children += _fork(name, Path(folder) / name)
        while mode == "in_turn" and children:
            assert os.waitpid(children.pop(), 0)[1] == 0, f"{name} failed"
    if children:
        time.sleep(FOREVER)


if __name__ == "__main__":
    main(*sys.argv[1:])
