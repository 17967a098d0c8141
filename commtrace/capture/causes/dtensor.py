"""Redistributions, and what DTensor communicates outside them."""

from typing import Any

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict, on_own_mesh
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import (
    BackwardLines,
    Checkpoints,
    ContextParallel,
    Distribution,
    DTensorOperators,
    Fsdp1,
    Fsdp2,
    GradientTools,
    LossParallel,
    Redistributions,
)
from commtrace.capture.native import extension

# Who wanted a redistribution. The first that matches wins.
_REQUESTERS = {
    GradientTools.clipping: "gradient clipping",
    Fsdp1.state_dict: "fsdp state dict",
    Fsdp1.optimizer_state: "fsdp state dict",
    Checkpoints.package: "checkpoint",
    Checkpoints.gathering: "checkpoint",
    ContextParallel.package: "context parallel",
    LossParallel.module: "loss_parallel",
    GradientTools.scaler: "gradient scaler",
}

# Causes and details. The first that matches wins.
_CAUSES = {
    LossParallel.log_softmax: ("loss_parallel", "log_softmax"),
    LossParallel.nll_loss: ("loss_parallel", "nll_loss"),
    LossParallel.module: ("loss_parallel", None),
    ContextParallel.ring: ("context_parallel", "ring attention"),
    ContextParallel.ring_backward: ("context_parallel", "ring attention"),
    ContextParallel.unshard: ("context_parallel", "unshard"),
    ContextParallel.flex: ("context_parallel", "flex attention"),
    ContextParallel.package: ("context_parallel", None),
    DTensorOperators.random_state: ("dtensor", "random state"),
    Distribution.parallelize_module: ("distribute", "parallelize_module"),
    Distribution.distribute_module: ("distribute", "distribute_module"),
    Distribution.distribute_tensor: ("distribute", "distribute_tensor"),
    Distribution.from_local: ("distribute", "from_local"),
    DTensorOperators.global_shape: ("dtensor", "global shape"),
}


def follow_dtensor(features: Features) -> None:
    features.patches(Redistributions).wrap_everywhere(Redistributions.function, extension.wrap_redistribute)
    for forward in (BackwardLines.redistribute, BackwardLines.nested, BackwardLines.from_local):
        features.patches(BackwardLines).hook(forward, extension.Hook.NODE_FORWARD)


def judge_redistribution(stack: Stack, refinements: Refinements) -> Verdict | None:
    """The stack is either that of a redistribution's own row, or that of a collective inside one."""
    frames = stack.in_module
    begins_one = bool(frames) and Redistributions.function.name in frames[0].code.co_names
    if not begins_one and frames.find(Redistributions.running) is None:
        return None
    if frame := frames.find(Fsdp2.local_gradient):

        def refine(parameter: Any) -> Any:
            return refinements.get(module=getattr(getattr(parameter, Fsdp2.owner.name, None), "module", None))

        return Verdict("redistribution", "fsdp gradient reduction", refine, [frame.slot_of("self")])
    return Verdict("redistribution", frames.look_up(_REQUESTERS))


def judge_dtensor(stack: Stack, refinements: Refinements) -> Verdict | None:
    frames = stack.in_library
    # Only the origin of from_local's node is wanted here, at every call, so it must not cost a refiner.
    if frames and frames[0].runs(Distribution.function_call, Distribution.from_local):
        return None
    if found := frames.look_up(_CAUSES):
        return on_own_mesh(*found, frames, refinements)
    # Operators such as argmax, equal and convolution, whose handlers communicate by themselves.
    handlers = frames.running(
        DTensorOperators.reductions, DTensorOperators.convolutions, DTensorOperators.dispatch
    )
    frame = next((frame for frame in handlers if frame.has("op_call") and frame.has("args")), None)
    if frame is None or frame.runs(DTensorOperators.redistributing):
        return None

    def refine(operator: Any, arguments: Any) -> Any:
        mesh = getattr(arguments[0], "device_mesh", None) if arguments else None
        return refinements.get(detail=None if operator is None else str(operator), mesh=mesh)

    return Verdict("dtensor", None, refine, [frame.slot_of("op_call"), frame.slot_of("args")])
