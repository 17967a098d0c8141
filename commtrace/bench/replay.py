"""Issues traced collectives again, straight on their process groups, with buffers made beforehand."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from commtrace.bench.trial import Call
from commtrace.capture.compat.pieces import Attribute

# For each c10d operator: the ProcessGroup method that calls it, and the class of its options.
_METHODS = {
    "c10d::allreduce_": ("allreduce", "AllreduceOptions"),
    "c10d::allreduce_coalesced_": ("allreduce_coalesced", "AllreduceCoalescedOptions"),
    "c10d::_allgather_base_": ("_allgather_base", "AllgatherOptions"),
    "c10d::allgather_into_tensor_coalesced_": ("allgather_into_tensor_coalesced", "AllgatherOptions"),
    "c10d::_reduce_scatter_base_": ("_reduce_scatter_base", "ReduceScatterOptions"),
    "c10d::reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "ReduceScatterOptions"),
    "c10d::alltoall_": ("alltoall", "AllToAllOptions"),
    "c10d::alltoall_base_": ("alltoall_base", "AllToAllOptions"),
}


def make_replay(
    calls: Sequence[Call], groups: Iterable[dist.ProcessGroup], device: torch.device
) -> Callable[[], None] | None:
    """None if a call is of a kind, or on a group, that cannot be issued again."""
    by_name: dict[str, dist.ProcessGroup] = {group.group_name: group for group in groups}
    if not all(call["operator"] in _METHODS and call["name"] in by_name for call in calls):
        return None
    prepared = [_prepare(call, by_name[call["name"]], device) for call in calls]

    def replay() -> None:
        for issue in prepared:
            # A synchronous call on NCCL returns no Work.
            if (work := issue()) is not None:
                work.wait()

    return replay


def _prepare(call: Call, group: dist.ProcessGroup, device: torch.device) -> Callable[[], Any]:
    method, options_class = _METHODS[call["operator"]]
    options = Attribute("torch._C", f"_distributed_c10d.{options_class}").get()()
    options.asyncOp = call["is_async"]
    if call["reduce_op"] is not None:
        options.reduceOp = getattr(dist.ReduceOp, call["reduce_op"].upper())
    issue = Attribute("torch.distributed", f"ProcessGroup.{method}").get()
    return partial(issue, group, *_buffers(call, device), options)


def _buffers(call: Call, device: torch.device) -> tuple[Any, ...]:
    """The arguments that come before the options."""
    # Zeros, which stay finite however often they are summed in place.
    zeros = partial(torch.zeros, dtype=getattr(torch, call["dtype"]), device=device)
    if call["op"] == "all_reduce":
        return ([zeros(call["in_numel"])],)
    splits = call["out_splits"], call["in_splits"]
    if call["operator"] == "c10d::alltoall_":
        return tuple([zeros(length) for length in lengths] for lengths in splits)
    buffers = zeros(call["out_numel"]), zeros(call["in_numel"])
    if call["operator"] == "c10d::alltoall_base_":
        # The trace spells out equal splits, but torch passes none, and backends have a path for that.
        return *buffers, *(splits if len({*splits[0], *splits[1]}) > 1 else ([], []))
    return tuple([buffer] for buffer in buffers) if "coalesced" in call["operator"] else buffers
