"""Makes a process one rank of a job of any size, on torch's fake backend, whichever the job asks for."""

import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.compat.manifest import Required
from commtrace.capture.fake_pipelines import serve_pipelines
from commtrace.capture.fake_tensors import is_compiling as is_compiling
from commtrace.capture.fake_tensors import send_collectives_to_backend
from commtrace.errors import CommtraceError

# torch keeps a dictionary entry for every rank of every group.
_LARGEST_WORLD = 1 << 20
_RUN_ID = "fake-world"  # the journals' reader knows it by this name


def is_entered() -> bool:
    return os.environ.get("TORCHELASTIC_RUN_ID") == _RUN_ID


@dataclass(frozen=True)
class FakeWorld:
    size: int
    rank: int
    ranks_per_host: int

    @classmethod
    def of(
        cls, size: int, rank: int | None, ranks_per_host: int | None, processes: str | None
    ) -> "FakeWorld":
        """From the options of `run`."""
        if not 1 <= size <= _LARGEST_WORLD:
            raise CommtraceError(f"--fake-world-size must be from 1 to {_LARGEST_WORLD:,}, not {size}")
        if rank is not None and not 0 <= rank < size:
            raise CommtraceError(f"--fake-rank must be from 0 to {size - 1:,}, not {rank}")
        if ranks_per_host is not None and ranks_per_host < 1:
            raise CommtraceError(f"--ranks-per-host must be at least 1, not {ranks_per_host}")
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        if processes is not None or under_torchrun:
            raise CommtraceError(
                "--fake-world-size runs one process; leave out torchrun and --nproc-per-node"
            )
        inherited = os.environ.get("LOCAL_WORLD_SIZE", "")
        on_a_host = ranks_per_host or (int(inherited) if inherited.isdecimal() else 0) or size
        return cls(size, rank or 0, min(on_a_host, size))

    def enter(self, program: list[str]) -> None:
        """Call this before the job imports torch, whose modules take functions from each other by name."""

        def command_of(rank: int, folder: str) -> list[str]:
            options = [f"--fake-world-size={self.size}", f"--ranks-per-host={self.ranks_per_host}"]
            return ["-m", "commtrace", "run", *options, f"--fake-rank={rank}", f"--output={folder}", *program]

        serve_pipelines(command_of)
        host, local_rank = divmod(self.rank, self.ranks_per_host)
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), self.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size),
            **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.ranks_per_host,
            "GROUP_RANK": host,
            "GROUP_WORLD_SIZE": -(-self.size // self.ranks_per_host),
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": _RUN_ID,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        ImportWatcher(Required.new_group.module, functools.partial(_patch, self))


def _patch(world: FakeWorld, c10d: Any) -> None:
    def default_group() -> dict[str, Any]:
        _prepare_backend()
        store = importlib.import_module("torch.distributed").HashStore()
        meeting = {"init_method": None, "store": store, "rank": world.rank, "world_size": world.size}
        return {"backend": "fake", "pg_options": None, "device_id": None, **meeting}

    def subgroup() -> dict[str, Any]:
        return {"backend": "fake", "backend_options": None, "device_id": None}

    # torch allows it only on Gloo.
    @functools.wraps(c10d.monitored_barrier)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        c10d.barrier(group)

    # It would read the objects' sizes from memory that nobody has written.
    @functools.wraps(c10d.recv_object_list)
    def recv_object_list(*args: Any, **kwargs: Any) -> None:
        raise CommtraceError("a fake world has no other rank to receive objects from; use --nproc-per-node")

    c10d.init_process_group = _overriding(c10d.init_process_group, default_group)
    c10d._new_group_with_tag = _overriding(Required.new_group.get(), subgroup)
    c10d.monitored_barrier = monitored_barrier
    c10d.recv_object_list = recv_object_list


@functools.cache
def _prepare_backend() -> Any:
    """Registers the fake backend, and mends its all-reduce for as long as the result lives.

    DDP and its hooks take their buckets from the all-reduce's future, which the fake backend leaves empty.
    """
    import torch
    import torch.testing._internal.distributed.fake_pg

    work_of = Required.work_of_future.get()

    def all_reduce(tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(tensors)
        return tensors, work_of(future).boxed()

    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CPU", "CUDA"):
            library.impl("allreduce_", all_reduce, device)
    return library, send_collectives_to_backend()


def _overriding(function: Callable[..., Any], overrides: Callable[[], dict[str, Any]]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def overridden(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        return function(**{**given, **overrides()})

    return overridden
