"""Reads a stack that the native tracer has met for the first time."""

from collections.abc import Sequence
from types import CodeType
from typing import Any

from commtrace.capture.compat.manifest import (
    BackwardLines,
    BlockingSends,
    ImplicitRedistributions,
    Recomputation,
    Redistributions,
    Stacks,
    Steps,
)
from commtrace.capture.context.frames import Frame, Frames
from commtrace.capture.context.user_code import COMMTRACE_ROOT, is_standard_file
from commtrace.capture.native import extension


def relevant_frames(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Those inside the running backward pass, if any: its caller did not cause what its nodes do."""
    for frame in frames:
        is_launcher = frame.code.co_filename.startswith(COMMTRACE_ROOT + "cli/run")
        if is_launcher or frame.runs(Stacks.backward_pass):
            return frames[: frame.depth]
    return frames


def owner_of(code: CodeType) -> Any:
    frame, owner = Frame(0, code, 0), extension.CodeOwner
    if not relevant_frames([frame]):
        return owner.BOUNDARY
    if frame.is_user and Stacks.is_on:
        return owner.USER
    return owner.STANDARD if is_standard_file(code.co_filename) else owner.TORCH


def read_stack(frames: Frames) -> "extension.StackInfo":
    """Without its cause. `frames` are the relevant ones."""
    info = extension.StackInfo()
    info.in_checkpoint = bool(frames.find(Recomputation.first_run, Recomputation.deferred_first_run))
    info.recomputing = bool(frames.find(Recomputation.second_run))
    # The operators behind send() and isend() are the same.
    info.blocking_p2p = bool(frames.find(BlockingSends.send, BlockingSends.recv))
    # Inside the forward of a differentiable functional collective, whose node is the last one made.
    info.made_node = bool(frames.find(BackwardLines.custom_operator)) or any(
        frame.code.co_name.endswith("_autograd") for frame in frames.running(BackwardLines.functional)
    )
    if steps := [frame for frame in frames.running(Steps.stepping) if frame.has("post_hook")]:
        info.in_optimizer = True
        # Bound once step() has returned, which is when the post-hooks run.
        info.optimizer_result = steps[-1].slot_of("out")
    _read_redistribution(frames, info)
    return info


def _read_redistribution(frames: Frames, info: "extension.StackInfo") -> None:
    """Where the caller of a redistribution keeps its DTensor, and for an implicit one the operator."""
    innermost = Frames(frames[:1])
    if caller := innermost.find(ImplicitRedistributions.argument):
        info.operator_schema = caller.slot_of("suggested_input_schema")
        info.argument_index = caller.slot_of("i")
        if len(frames) > 1:
            info.arguments = frames[1].slot_of("args")
    elif caller := innermost.find(Redistributions.package):
        info.tensor = caller.slot_of("input" if caller.has("input") else "grad_output")
