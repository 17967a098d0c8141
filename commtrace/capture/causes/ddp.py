"""DistributedDataParallel's calls from Python. The native tracer knows those of its C++ reducer."""

from types import CodeType
from typing import Any

import torch.distributed as dist

from commtrace.capture.causes.verdict import Frames, Refinements, Stack, Verdict
from commtrace.capture.weak import WeakIdMap

_DDP = "nn/parallel/distributed.py"
_HOOKS = "distributed/algorithms/ddp_comm_hooks/"

# The first that matches wins.
_WORK = (
    ("distributed/algorithms/join.py", (), "join"),
    (_DDP, ("_check_global_requires_backward_grad_sync", "_find_common_rank"), "join"),
    (_DDP, ("__init__", "__setstate__"), "start-up"),
    (_DDP, ("_sync_buffers", "_sync_module_buffers"), "buffers"),
    (_DDP, ("_delayed_all_reduce_hook",), "delayed all-reduce"),
    (_DDP, ("compiled_accum_grad_hook",), "gradient reduction"),
    ("distributed/algorithms/model_averaging/", (), "model averaging"),
)

# The functions defined inside communication hooks, which futures call back on the backend's threads.
_callbacks: WeakIdMap[CodeType, bool] = WeakIdMap()


def judge_ddp(stack: Stack, refinements: Refinements) -> Verdict | None:
    # These two call the user's hooks, for buffers and for a rank that has joined.
    calls_hook = stack.in_module.find(_DDP, "_sync_module_buffers", "_match_all_reduce_for_bwd_pass")
    frames = stack.in_module if calls_hook else stack.in_library
    detail = next((detail for path, names, detail in _WORK if frames.find(path, *names)), None)
    frame = frames.find(_DDP)
    if frame is None:
        return Verdict("ddp", detail) if detail else _judge_hook(stack, refinements)
    if detail is None and frame.code.co_name == "_pre_forward":
        detail = "rebuild buckets"
    return Verdict(
        "ddp",
        detail,
        lambda wrapper: refinements.get(mesh=getattr(wrapper, "device_mesh", None)),
        [frame.probe("self")],
    )


def _judge_hook(stack: Stack, refinements: Refinements) -> Verdict | None:
    """DDP insists that a communication hook has a parameter named `bucket`."""
    frames = stack.in_module
    is_hook = stack.in_library.find(_HOOKS) is not None or any(_callbacks.get(frame.code) for frame in frames)
    holders = [frame for frame in frames if frame.has("bucket")] if _called_by_engine(stack.all) else []
    if not holders and not is_hook:
        return None
    codes = [frame.code for frame in holders]
    # The backend's threads know nothing of the backward pass that waits for them.
    unnumbered = refinements.get(phase="backward") if is_hook else None

    def refine(*buckets: Any) -> Any:
        for bucket in buckets:
            if isinstance(bucket, dist.GradBucket):
                while codes:
                    _note_callbacks(codes.pop())
                index = bucket.index()
                return refinements.get(cause="ddp", detail=f"bucket {index}", bucket=index, phase="backward")
        return unnumbered

    probes = [frame.probe("bucket") for frame in holders]
    return (
        Verdict("ddp", "communication hook", refine, probes)
        if is_hook
        else Verdict("user", None, refine, probes)
    )


def _called_by_engine(frames: Frames) -> bool:
    """Whether C++ began this stack. Any other reaches down to a script or to a thread's start."""
    return not any(frame.code.co_name in ("<module>", "_bootstrap") for frame in frames)


def _note_callbacks(code: CodeType) -> None:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _callbacks.set(constant, True)
            _note_callbacks(constant)
