"""Makes one process rank 0 of a job of any size, on torch's fake backend, whichever the job asks for."""

import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.compat.manifest import Required
from commtrace.errors import CommtraceError

# torch keeps a dictionary entry for every rank of every group.
_LARGEST_WORLD = 1 << 20
_RUN_ID = "fake-world"  # the journals' reader knows it by this name


def is_entered() -> bool:
    return os.environ.get("TORCHELASTIC_RUN_ID") == _RUN_ID


def is_compiling() -> bool:
    """Whether meta and fake tensors stand for a graph that is being built, and not for the job's own."""
    import torch

    return torch.compiler.is_compiling()


def check_fake_world(size: int, processes: str | None) -> None:
    if not 1 <= size <= _LARGEST_WORLD:
        raise CommtraceError(f"--fake-world-size must be from 1 to {_LARGEST_WORLD:,}, not {size}")
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if processes is not None or under_torchrun:
        raise CommtraceError("--fake-world-size runs one process; leave out torchrun and --nproc-per-node")


def enter_fake_world(size: int) -> None:
    """Call this before the job imports torch, whose modules take these functions from each other by name."""
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), "0"),
        WORLD_SIZE=str(size),
        ROLE_WORLD_SIZE=str(size),
        ROLE_NAME="default",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        TORCHELASTIC_MAX_RESTARTS="0",
        TORCHELASTIC_RUN_ID=_RUN_ID,
    )
    # A job that shapes its mesh by the hosts can be told how many ranks each has.
    on_a_host = os.environ.get("LOCAL_WORLD_SIZE", "")
    local_size = min(int(on_a_host), size) if on_a_host.isdecimal() and int(on_a_host) else size
    os.environ.update(LOCAL_WORLD_SIZE=str(local_size), GROUP_WORLD_SIZE=str(-(-size // local_size)))
    ImportWatcher(Required.new_group.module, functools.partial(_patch, size))


def _patch(size: int, c10d: Any) -> None:
    def default_group() -> dict[str, Any]:
        _prepare_backend()
        store = importlib.import_module("torch.distributed").HashStore()
        meeting = {"init_method": None, "store": store, "rank": 0, "world_size": size}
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
    return library


def _overriding(function: Callable[..., Any], overrides: Callable[[], dict[str, Any]]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def overridden(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        return function(**{**given, **overrides()})

    return overridden
