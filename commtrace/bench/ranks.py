"""The ranks of a benchmark: their device, and how they keep in step."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from commtrace.bench.cases import Shape
from commtrace.errors import CommtraceError

TORCH_VERSION = str(torch.__version__)
# How long a rank that has failed waits to hear that the others have too.
_PATIENCE = timedelta(seconds=30)


def choose(backend: str | None, device_type: str | None, local_ranks: int) -> tuple[str, str]:
    """The backend and the device type, with whichever was not given filled in."""
    if device_type is None:
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        device_type = "cuda" if backend == "nccl" or (backend is None and has_nccl) else "cpu"
    backend = backend or ("nccl" if device_type == "cuda" else "gloo")
    if backend == "nccl" and device_type != "cuda":
        raise CommtraceError("NCCL does not run on the CPU; use --backend gloo, or --device cuda")
    if device_type == "cuda" and not torch.cuda.is_available():
        raise CommtraceError(
            f"torch {torch.__version__} finds no CUDA device; use --backend gloo --device cpu"
        )
    if not dist.is_backend_available(backend):
        raise CommtraceError(f"torch {torch.__version__} was built without {backend}; try another --backend")
    if backend == "nccl" and local_ranks > torch.cuda.device_count():
        raise CommtraceError(
            f"NCCL needs a GPU for each of this host's {local_ranks} ranks, and there are "
            f"{torch.cuda.device_count()}; start fewer ranks, or use --device cpu"
        )
    return backend, device_type


def connect(backend: str, device_type: str) -> "Ranks":
    """Join the job that torchrun's variables describe."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    return Ranks(device)


class Ranks:
    """Every rank must call each method, in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A group of its own, so that its calls are never paired with those of a case that went wrong.
        self._group = dist.new_group()
        self._meshes: dict[Shape, DeviceMesh] = {}

    def mesh(self, shape: Shape) -> DeviceMesh:
        if shape not in self._meshes:
            self._meshes[shape] = init_device_mesh(self.device.type, shape)
        return self._meshes[shape]

    def synchronize(self) -> None:
        """Wait for what this rank's device has queued. On a GPU, a collective's wait() does not."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def barrier(self) -> None:
        dist.barrier(self._group)
        self.synchronize()

    def disconnect(self) -> None:
        self.barrier()
        dist.destroy_process_group()

    def largest(self, values: Sequence[int]) -> list[int]:
        """For each position, the largest value on any rank."""
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def first_failure(self, activity: str, failure: str | None) -> str | None:
        """The lowest rank's `failure`, or None if no rank had one.

        Peers may be stuck in a collective that a failed rank never entered. That rank then gives up,
        which ends the job, where waiting would hang it.
        """
        failed = torch.tensor([failure is not None], dtype=torch.int32, device=self.device)
        if failure is None:
            dist.all_reduce(failed, group=self._group)
        else:
            options = dist.AllreduceOptions()
            options.timeout = _PATIENCE
            try:
                self._group.allreduce([failed], options).wait(_PATIENCE)
            except RuntimeError as error:
                raise CommtraceError(
                    f"rank {dist.get_rank()} failed in {activity}, and lost its peers: {failure}"
                ) from error
        return next(filter(None, self.gather(failure))) if failed.item() else None
