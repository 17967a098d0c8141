"""Ranks that give each job an NCCL world of its own, so that it meets the communicators' set-up too."""

import itertools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from tests.support import gpus
from tests.support.ranks import Pool


def _backends():
    """What "nccl" means on this torch, and its other NCCL backends by name."""
    built = vars(torch._C._distributed_c10d)
    older, newer = built.get("ProcessGroupNCCL"), built.get("ProcessGroupNCCL2")
    names = ["nccl"]
    if older and newer and older is not newer:
        names.append("nccl2" if torch.__version__ < "2.15" else "nccl-legacy")
    if "ProcessGroupNCCLLazy" in built:
        names.append("nccl-lazy")
    return names


BACKENDS = _backends()


class NcclRanks:
    def __init__(self, world_size, folder):
        self._stores = (folder / f"store{number}" for number in itertools.count())
        self._pool = Pool(
            world_size,
            backend=None,
            settings=lambda rank: {
                **gpus.settings(folder),
                "MOCK_GPU_TALLY": "1",
                "RANK": str(rank),
                "WORLD_SIZE": str(world_size),
            },
        )

    def run(self, function, *arguments, backend="nccl", with_device_id=False):
        """Call a module-level function on every rank, and return the results in rank order."""
        return self._pool.run(
            _in_a_new_world, backend, with_device_id, next(self._stores), function, arguments
        )

    def close(self):
        self._pool.close()


def _in_a_new_world(backend, with_device_id, store, function, arguments):
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus.take_a_gpu(rank, world_size)
    dist.init_process_group(
        backend,
        init_method=f"file://{store}",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=120),
        device_id=torch.device("cuda", torch.cuda.current_device()) if with_device_id else None,
    )
    result = function(*arguments)
    torch.cuda.synchronize()
    if dist.is_initialized():
        dist.destroy_process_group()
    # DTensor's caches take the next world's meshes for this one's, whose groups are gone.
    _clear_sharding_prop_cache()
    return result
