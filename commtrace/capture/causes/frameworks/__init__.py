"""The calls that training frameworks make. Each framework has a module here, and an entry in the manifest."""

from commtrace.capture.causes.frameworks import (
    accelerate,
    deepspeed,
    lightning,
    megatron,
    torchmetrics,
    transformers,
)
from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.pieces import is_within
from commtrace.capture.context.frames import Frame, Frames
from commtrace.capture.native import extension

# The first with a detail gives it. Those that know why they communicate come before those that they call.
_FRAMEWORKS = [
    part.FRAMEWORK for part in (deepspeed, megatron, torchmetrics, transformers, lightning, accelerate)
]

DIMENSIONS_BY_DESCRIPTION = {
    description: name
    for known in _FRAMEWORKS
    for description, name in known.dimensions_by_description.items()
}


def follow_frameworks(features: Features) -> None:
    for known in _FRAMEWORKS:
        patches = features.patches(known.feature)
        for step in known.steps:
            patches.hook_plain_calls(step, extension.Hook.OPTIMIZER_STEP)
        for priming in known.primings:
            patches.hook_plain_calls(priming, extension.Hook.PRIMING)


def framework_of(frame: Frame) -> Framework | None:
    return next((known for known in _FRAMEWORKS if is_within(frame.module, *known.feature.plumbing)), None)


def explain(frames: Frames) -> tuple[str | None, str | None, str | None]:
    """A cause, a detail and a mesh dimension. The nearest framework is the cause."""
    nearest = next(filter(None, map(framework_of, frames)), None)
    if nearest is None:
        return None, None, None
    detail = next(filter(None, (frames.look_up(known.details) for known in _FRAMEWORKS)), None)
    return nearest.cause, detail, frames.look_up(nearest.dimensions_by_caller)
