"""Records the fixtures for the current format version, which between them have every kind of record.

    torchrun --nproc-per-node 2 --no-python sh -c 'python - tests/journals/vN < tests/journals/record.py'

Then do the same for the folder `full-vN`, and for `cuda-vN` with `python -m tests.mock_gpu mock` in front.

Add folders when the version changes. Never record an old one again: it stands for what users have on disk.
"""

import gc
import linecache
import sys
from unittest import mock

from commtrace.capture import journal_file

JOB = """\
import contextlib, sys, time, torch._dynamo, commtrace
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

class Gather(torch.nn.Module):
    def forward(self, x):
        return x.full_tensor()

dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
with commtrace.trace(sys.argv[1], max_size="128KiB", stall_after=3):
    x = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])
    torch.nn.Sequential(Gather())(x)
    DTensor.from_local(torch.ones([1] * 7), mesh, [Partial()]).exp()
    commtrace.step()
    dist.all_to_all_single(torch.ones(2 * rank + 2, 2), torch.ones(3, 2), [rank + 1] * 2, [1, 2])
    dist.all_reduce(torch.ones(3).to_sparse())
    dist.send(torch.ones(5), 1, tag=9) if rank == 0 else dist.recv(torch.ones(5), tag=9)
    with contextlib.suppress(KeyError), commtrace.record_param_comms(name="swäp"):
        raise KeyError
    time.sleep(5)
    dist.new_group([1])
dist.destroy_process_group()
"""

CUDA_JOB = """\
import sys, torch, commtrace
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
x, early, graph = torch.ones(2, 3, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
with torch.cuda.graph(early):
    torch.cuda._sleep(1)
with commtrace.trace(sys.argv[1], max_size="64KiB", stall_after=0):
    early.replay()
    dist.all_reduce(x, async_op=True).wait()
    with torch.cuda.graph(graph):
        DTensor.from_local(x, mesh, [Shard(0)]).full_tensor()
        dist.all_to_all_single(torch.empty_like(x), x, [1, 1], [1, 1])
    for _ in range(2):
        commtrace.step()
        graph.replay()
dist.destroy_process_group()
"""

FULL_JOB = """\
import sys, torch, commtrace
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

dist.init_process_group("gloo")
x = DTensor.from_local(torch.ones(2, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
with commtrace.trace(sys.argv[1], max_size="64KiB", stall_after=0):
    for _ in range(500):
        x.full_tensor()
        dist.all_reduce(torch.ones(5))
        commtrace.step()
dist.destroy_process_group()
"""

if __name__ == "__main__":
    # No name or path of this computer is to be recorded, which is why this script comes on stdin.
    mock.patch.multiple(
        journal_file, library_roots=lambda: ["/python/"], package_roots=list, plumbing_roots=list
    ).start()
    mock.patch("socket.gethostname", lambda: "node0").start()
    gc.disable()  # a long collection would record the line that it interrupted
    job = CUDA_JOB if "cuda" in sys.argv[1] else FULL_JOB if "full" in sys.argv[1] else JOB
    linecache.cache["train.py"] = (len(job), None, job.splitlines(keepends=True), "train.py")
    assert sys._getframe().f_code.co_filename == "<stdin>", __doc__
    exec(compile(job, "train.py", "exec"), {})
