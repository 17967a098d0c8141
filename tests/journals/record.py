"""Records a fixture for the current format version, with every kind of record in it.

    torchrun --nproc-per-node 2 --no-python sh -c 'python - tests/journals/vN < tests/journals/record.py'

Add a folder when the version changes. Never record an old one again: it stands for what users have on disk.
"""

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
with commtrace.trace(sys.argv[1], max_size="64KiB", stall_after=3):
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
dist.destroy_process_group()
"""

if __name__ == "__main__":
    # No name or path of this computer is to be recorded, which is why this script comes on stdin.
    mock.patch.multiple(journal_file, library_roots=lambda: ["/python/"], package_roots=list).start()
    mock.patch("socket.gethostname", lambda: "node0").start()
    linecache.cache["train.py"] = (len(JOB), None, JOB.splitlines(keepends=True), "train.py")
    assert sys._getframe().f_code.co_filename == "<stdin>", __doc__
    exec(compile(JOB, "train.py", "exec"), {})
