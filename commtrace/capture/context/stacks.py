"""Reads a stack that the native tracer has met for the first time."""

from collections.abc import Sequence
from types import CodeType
from typing import Any

from commtrace.capture.context.frames import Frame
from commtrace.capture.context.user_code import COMMTRACE_ROOT, is_standard_file
from commtrace.capture.native import extension

_CHECKPOINT = "utils/checkpoint.py"
_DISPATCH = "distributed/tensor/_dispatch.py"
_FUNCTIONAL = "distributed/_functional_collectives.py"
_OPTIMIZER = "optim/optimizer.py"


def relevant_frames(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Those inside the running backward pass, if any: its caller did not cause what its nodes do."""
    for frame in frames:
        is_launcher = frame.code.co_filename.startswith(COMMTRACE_ROOT + "cli/run")
        if is_launcher or frame.runs("autograd/graph.py", "_engine_run_backward"):
            return frames[: frame.depth]
    return frames


def owner_of(code: CodeType) -> Any:
    frame, owner = Frame(0, code, 0), extension.CodeOwner
    if not relevant_frames([frame]):
        return owner.BOUNDARY
    if frame.is_user:
        return owner.USER
    return owner.STANDARD if is_standard_file(code.co_filename) else owner.TORCH


def read_stack(frames: Sequence[Frame]) -> Any:
    """A native StackInfo, without its cause. `frames` are the relevant ones, innermost first."""
    info = extension.StackInfo()
    # Inside the forward of a checkpointed function, and inside its second run.
    info.in_checkpoint = any(frame.runs(_CHECKPOINT, "checkpoint", "_checkpoint_impl") for frame in frames)
    info.recomputing = any(frame.runs(_CHECKPOINT, "recompute_fn") for frame in frames)
    # The operators behind send() and isend() are the same.
    info.blocking_p2p = any(frame.runs("distributed/distributed_c10d.py", "send", "recv") for frame in frames)
    # Inside the forward of a differentiable functional collective, whose node is the last one made.
    info.made_node = any(
        frame.runs("_library/autograd.py", "forward")
        or (frame.torch_file == _FUNCTIONAL and frame.code.co_name.endswith("_autograd"))
        for frame in frames
    )
    _read_optimizer(frames, info)
    _read_redistribution(frames, info)
    return info


def _read_optimizer(frames: Sequence[Frame], info: Any) -> None:
    wrappers = [
        frame
        for frame in frames
        if frame.runs(_OPTIMIZER, "wrapper") and "post_hook" in frame.code.co_varnames
    ]
    if wrappers:
        info.in_optimizer = True
        # Bound once step() has returned, which is when the post-hooks run.
        info.optimizer_result = wrappers[-1].probe("out")


def _read_redistribution(frames: Sequence[Frame], info: Any) -> None:
    """Where the caller of a redistribution keeps its DTensor, and for an implicit one the operator."""
    if not frames:
        return
    caller = frames[0]
    if caller.runs(_DISPATCH, "redistribute_local_args"):
        info.operator_schema = caller.probe("suggested_input_schema")
        info.argument_index = caller.probe("i")
        if len(frames) > 1:
            info.arguments = frames[1].probe("args")
    elif caller.torch_file.startswith("distributed/tensor/"):
        info.tensor = caller.probe("input" if "input" in caller.code.co_varnames else "grad_output")
