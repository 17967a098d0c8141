"""Tags a custom collective from Python, as the macros of param_comms.h do from C++."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from commtrace.capture.compat import torch_internals
from commtrace.capture.native import extension
from commtrace.errors import CommtraceError

Tensors = torch.Tensor | Sequence[torch.Tensor] | None


class ParamCommsDebugInfo(extension.ParamCommsDebugInfo):
    """One collective's tag. Each argument reads back as an attribute, and through the C++ class's getters.

    `group` is a process group, a name, a pair of name and description, or None for the default group.
    """

    def __init__(
        self,
        seq: int = 0,
        group: "dist.ProcessGroup | str | tuple[str, str] | None" = None,
        rank: int | None = None,
        name: str = "custom",
        in_numel: int = 0,
        out_numel: int = 0,
        dtype: torch.dtype = torch.uint8,
        in_splits: Sequence[int] | None = None,
        out_splits: Sequence[int] | None = None,
    ) -> None:
        in_splits, out_splits = ([] if splits is None else list(splits) for splits in (in_splits, out_splits))
        if not isinstance(dtype, torch.dtype):
            raise CommtraceError(f"dtype must be a torch.dtype, not {dtype!r}")
        for label, counts in (("in", [in_numel, *in_splits]), ("out", [out_numel, *out_splits])):
            if not all(0 <= count < (1 << 63) // dtype.itemsize for count in counts):
                raise CommtraceError(
                    f"{label}_numel and {label}_splits must be counts of elements, not {counts}"
                )
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if isinstance(group, dist.ProcessGroup):
            members = torch_internals.members_of(group)
            labels = (str(group.group_name), group.group_desc, group.size(), members)
            rank = group.rank() if rank is None else rank
        else:
            group_name, description = group if isinstance(group, tuple) else (group, "")
            labels = ("" if group_name is None else str(group_name), description, -1, [])
        rank = -1 if rank is None else rank
        super().__init__(seq, *labels, rank, name, in_numel, out_numel, dtype, in_splits, out_splits)


@contextlib.contextmanager
def record_param_comms(
    seq: int = 0,
    group: "dist.ProcessGroup | str | tuple[str, str] | None" = None,
    rank: int | None = None,
    name: str = "custom",
    in_numel: int = 0,
    out_numel: int = 0,
    dtype: torch.dtype = torch.uint8,
    in_splits: Sequence[int] | None = None,
    out_splits: Sequence[int] | None = None,
    *,
    inputs: Tensors = None,
    outputs: Tensors = None,
) -> Iterator[ParamCommsDebugInfo | None]:
    """Record the block as one `custom` collective, in the journal and in torch.profiler.

    `inputs` and `outputs` only give the profiler its shapes. Where torch.compile traces it, it does nothing.
    """
    if torch.compiler.is_dynamo_compiling():
        yield None
        return
    info = ParamCommsDebugInfo(seq, group, rank, name, in_numel, out_numel, dtype, in_splits, out_splits)
    scope = extension.TagScope(info, _as_list(inputs), _as_list(outputs))
    del inputs, outputs
    failed = True
    try:
        yield info
        failed = False
    finally:
        scope.close(failed)


def _as_list(tensors: Tensors) -> Sequence[torch.Tensor] | None:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors
