"""DistributedDataParallel's calls from Python. The native tracer knows those of its C++ reducer."""

from types import CodeType
from typing import Any

import torch.distributed as dist

from commtrace.capture.causes.frameworks import framework_of
from commtrace.capture.causes.verdict import Refinements, Stack, Verdict
from commtrace.capture.compat.manifest import Ddp
from commtrace.capture.context.frames import Frames
from commtrace.capture.weak import WeakIdMap

# The first that matches wins.
_DETAILS = {
    Ddp.join: "join",
    Ddp.join_vote: "join",
    Ddp.join_leader: "join",
    Ddp.start_up: "start-up",
    Ddp.unpickling: "start-up",
    Ddp.buffers: "buffers",
    Ddp.buffers_or_hook: "buffers",
    Ddp.delayed: "delayed all-reduce",
    Ddp.python_reducer: "gradient reduction",
    Ddp.averaging: "model averaging",
}

# The functions defined inside communication hooks, which futures call back on the backend's threads.
_callbacks: WeakIdMap[CodeType, bool] = WeakIdMap()


def judge_ddp(stack: Stack, refinements: Refinements) -> Verdict | None:
    # These two call the user's hooks, for buffers and for a rank that has joined.
    calls_hook = stack.in_module.find(Ddp.buffers_or_hook, Ddp.joined_reduction)
    frames = stack.in_module if calls_hook else stack.in_library
    detail = frames.look_up(_DETAILS)
    frame = frames.find(Ddp.module)
    if frame is None:
        return Verdict("ddp", detail) if detail else _judge_hook(stack, refinements)
    if detail is None and frame.runs(Ddp.before_forward):
        detail = "rebuild buckets"
    return Verdict(
        "ddp",
        detail,
        lambda wrapper: refinements.get(mesh=getattr(wrapper, Ddp.mesh.name, None)),
        [frame.slot_of("self")],
        is_constant=True,
    )


def _judge_hook(stack: Stack, refinements: Refinements) -> Verdict | None:
    """DDP insists that a communication hook has a parameter named `bucket`."""
    frames = stack.in_module
    is_hook = stack.in_library.find(Ddp.hooks) is not None or any(
        _callbacks.get(frame.code) for frame in frames
    )
    holders = (
        [frame for frame in frames if frame.has("bucket") and not framework_of(frame)]
        if _called_by_engine(stack.all)
        else []
    )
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

    slots = [frame.slot_of("bucket") for frame in holders]
    return (
        Verdict("ddp", "communication hook", refine, slots)
        if is_hook
        else Verdict("user", None, refine, slots)
    )


def _called_by_engine(frames: Frames) -> bool:
    """Whether C++ began this stack. Any other reaches down to a script or to a thread's start."""
    return not any(frame.code.co_name in ("<module>", "_bootstrap") for frame in frames)


def _note_callbacks(code: CodeType) -> None:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _callbacks.set(constant, True)
            _note_callbacks(constant)
