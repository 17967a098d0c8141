"""A job of three ranks that makes every kind of call, hangs, and writes dumps along the way.

python -m tests.flight_recorder.job BACKEND FOLDER
"""

import functools
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import gpus

RING = 48
ROUNDS = 30


def dump(moment):
    """Writes each form, and waits until all ranks have, by a way that the recorder does not see."""
    c10d = torch._C._distributed_c10d
    pickled, as_json = c10d._dump_fr_trace, c10d._dump_fr_trace_json
    if BACKEND != "gloo" and torch.__version__ < "2.15":
        pickled, as_json = c10d._dump_nccl_trace, c10d._dump_nccl_trace_json
    elif BACKEND != "gloo":
        pickled, as_json = (functools.partial(write, backend="nccl2") for write in (pickled, as_json))
    forms = {"pickle": pickled(), "json": as_json(), "unfinished": pickled(onlyActive=True)}
    for form, data in forms.items():
        (FOLDER / moment / form).mkdir(parents=True, exist_ok=True)
        (FOLDER / moment / form / f"trace_{RANK}").write_bytes(data)
    meet(moment)


def meet(name):
    STORE.set(f"{name}{RANK}", "")
    STORE.wait([f"{name}{rank}" for rank in range(3)])


def settle():
    """Lets the backend's own threads note what has ended."""
    if BACKEND != "gloo":
        torch.cuda.synchronize()
    time.sleep(1)


def tensor(size=4):
    return torch.zeros(size, device="cpu" if BACKEND == "gloo" else "cuda")


def pass_round(size):
    messages = (dist.isend, (RANK + 1) % 3), (dist.irecv, (RANK - 1) % 3)
    for work in dist.batch_isend_irecv([dist.P2POp(op, tensor(size), peer) for op, peer in messages]):
        work.wait()


def every_call(pair):
    dist.all_reduce(tensor())
    dist.broadcast(tensor(5), 1)
    dist.reduce(tensor(6), 2)
    dist.all_gather([tensor() for _ in range(3)], tensor())
    dist.all_to_all_single(tensor(3 * (RANK + 1)), tensor(6), [RANK + 1] * 3, [1, 2, 3])
    dist.gather(tensor(), [tensor() for _ in range(3)] if RANK == 1 else None, 1)
    dist.scatter(tensor(), [tensor() for _ in range(3)] if RANK == 1 else None, 1)
    dist.barrier()
    pass_round(8)
    if RANK:
        dist.send(tensor(7), 2, pair) if RANK == 1 else dist.recv(tensor(7), 1, pair)
        dist.all_reduce(tensor(9), group=pair)


def main():
    if BACKEND != "gloo":
        gpus.take_a_gpu(RANK, 3)
    dist.init_process_group(BACKEND, store=STORE, rank=RANK, world_size=3, timeout=timedelta(seconds=200))
    pair = dist.new_group([1, 2], group_desc="pair")
    every_call(pair)
    settle()
    dump("healthy")
    for size in range(1, ROUNDS):
        dist.all_reduce(tensor(size))
        pass_round(size)
        if RANK:
            dist.all_reduce(tensor(), group=pair)
    settle()
    dump("wrapped")
    if BACKEND == "gloo":
        if RANK == 1:
            pair.set_timeout(timedelta(seconds=1))
            with suppress(RuntimeError):
                dist.all_reduce(tensor(), group=pair)
        settle()
        dump("timed_out")
        held = dist.all_reduce(tensor(11), async_op=True) if RANK != 2 else None  # hangs
    elif RANK != 2:
        # Rank 0 waits for rank 1 alone, whose send is queued behind a call that rank 2 never makes.
        if RANK == 1:
            dist.all_reduce(tensor(11), group=pair)  # hangs
        held = dist.batch_isend_irecv([dist.P2POp(dist.isend if RANK else dist.irecv, tensor(), 1 - RANK)])  # noqa: F841
    dump("hung")
    meet("end")
    os._exit(0)


if __name__ == "__main__":
    BACKEND, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
    STORE = dist.FileStore(str(FOLDER / "store"), 3)
    STORE.set_timeout(timedelta(seconds=200))
    main()
