"""The sends and receives of torch.distributed.pipelining.

A schedule batches those of several stages and microbatches, so each is labelled when its stage makes it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import Pipelines
from commtrace.capture.weak import WeakIdMap

# The methods of a stage that make a microbatch's operations, and the pass that those serve.
_STAGE_METHODS = {
    Pipelines.forward_sends: "forward",
    Pipelines.forward_receives: "forward",
    Pipelines.backward_sends: "backward",
    Pipelines.backward_receives: "backward",
}

_labels: WeakIdMap[Any, tuple[int, int, str]] = WeakIdMap()


def follow_pipelines(features: Features) -> None:
    for method, phase in _STAGE_METHODS.items():
        features.patches(Pipelines).wrap(method, functools.partial(_labelling, phase=phase))


def _labelling(method: Callable[..., Any], phase: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def make_and_label(stage: Any, *arguments: Any, **keywords: Any) -> Any:
        operations = method(stage, *arguments, **keywords)
        microbatch = next(iter((*arguments, *keywords.values())), -1)
        for operation in operations:
            _labels.set(operation, (stage.stage_index, microbatch, phase))
        return operations

    return make_and_label


def judge_pipeline(stack: Stack, refinements: Refinements) -> Verdict | None:
    frames = stack.in_library
    if frames.find(Pipelines.package) is None:
        return None
    if stage_frame := frames.find(Pipelines.stage):
        # By itself, a stage exchanges only the shapes of what it will send.
        def refine_set_up(stage: Any) -> Any:
            index = getattr(stage, Pipelines.index.name, None)
            return None if index is None else refinements.get(detail=f"stage {index}, set-up", stage=index)

        return Verdict("pipeline", "set-up", refine_set_up, [stage_frame.slot_of("self")])
    if frames.find(Pipelines.set_up_one, Pipelines.set_up_several):
        return Verdict("pipeline", "set-up")

    def refine(*candidates: Any) -> Any:
        for operation in candidates:
            if isinstance(operation, dist.P2POp) and (label := _labels.get(operation)):
                stage, microbatch, phase = label
                detail = f"stage {stage}, microbatch {microbatch}, {phase}"
                return refinements.get(detail=detail, stage=stage, microbatch=microbatch, phase=phase)
        return None

    slots = [frame.slot_of(name) for frame in frames for name in ("p2p_op", "p") if frame.has(name)]
    return Verdict("pipeline", None, refine, slots)
