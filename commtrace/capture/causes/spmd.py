"""The transitions of the spmd_types package, which are redistributions of plain tensors."""

from types import CodeType
from typing import Any

import torch

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import SpmdTypes
from commtrace.capture.context.frames import Frames
from commtrace.capture.context.user_code import module_of
from commtrace.capture.native import extension

# The package's other functions, and every backward, call one of these.
_COMMUNICATING = (
    SpmdTypes.redistribute,
    SpmdTypes.all_reduce,
    SpmdTypes.all_gather,
    SpmdTypes.reduce_scatter,
    SpmdTypes.all_to_all,
)
_LOCAL = (SpmdTypes.convert, SpmdTypes.reinterpret)


def follow_spmd_types(features: Features) -> None:
    patches = features.patches(SpmdTypes)

    def follow_nodes(module: Any) -> None:
        for node in torch.autograd.Function.__subclasses__():
            if node.__module__ == module.__name__:
                patches.hook_function(node.forward, extension.Hook.NODE_FORWARD)

    for transition in (*_COMMUNICATING, *_LOCAL):
        patches.hook(transition, extension.Hook.SPMD_TRANSITION)
    for piece in (SpmdTypes.collectives, SpmdTypes.convert, SpmdTypes.dtensor):
        patches.when_imported(piece.module, follow_nodes)


def is_transition(code: CodeType) -> bool:
    """Whether it is that of a transition which can communicate."""
    name = f"{module_of(code.co_filename)}.{code.co_name}.__wrapped__"
    return SpmdTypes.is_on and name in map(str, _COMMUNICATING)


def judge_spmd_transition(stack: Stack, refinements: Refinements) -> Verdict | None:
    """The stack is either that of a transition's own row, or that of a collective inside one."""
    frames = stack.in_module
    if Frames(frames[:1]).find(SpmdTypes.decorator) or frames.find(SpmdTypes.collectives):
        return Verdict("redistribution")
    return None
