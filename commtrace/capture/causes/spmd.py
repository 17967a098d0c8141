"""The transitions of the spmd_types package, which are redistributions of plain tensors."""

import functools
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict
from commtrace.capture.compat.patches import Patches
from commtrace.capture.context.user_code import folder_of
from commtrace.capture.native import extension
from commtrace.errors import CommtraceError

_PACKAGE = "spmd_types"
# By module, since tracing may begin halfway through the package's import, when that first imports torch.
# Its other functions, and every backward, call one of these.
_TRANSITIONS = {
    "_collectives": ("redistribute", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    "_local": ("convert", "reinterpret"),
    "_dtensor": (),
}
# A transition's own row is made below the first file's decorator, and its collectives in the second.
_DECORATOR, _COLLECTIVES = "_traceback.py", "_collectives.py"


def follow_spmd_types(patches: Patches) -> None:
    def follow(module: Any, names: Sequence[str]) -> None:
        for name in names:
            # The decorator calls it with *args, which a hook needs.
            function = getattr(getattr(module, name, None), "__wrapped__", None)
            if function is None:
                raise CommtraceError(f"cannot follow {name}() in this release of {_PACKAGE}; use 0.3")
            patches.hook(function, extension.Hook.SPMD_TRANSITION)
        for node in torch.autograd.Function.__subclasses__():
            if node.__module__ == module.__name__:
                patches.follow_node(node.forward)

    for module, names in _TRANSITIONS.items():
        patches.when_imported(f"{_PACKAGE}.{module}", functools.partial(follow, names=names))


def is_transition(code: CodeType) -> bool:
    """Whether it is that of a transition which can communicate."""
    names = _TRANSITIONS["_collectives"]
    return code.co_name in names and code.co_filename == f"{folder_of(_PACKAGE)}{_COLLECTIVES}"


def judge_spmd_transition(stack: Stack, refinements: Refinements) -> Verdict | None:
    """The stack is either that of a transition's own row, or that of a collective inside one."""
    folder = folder_of(_PACKAGE)
    files = [frame.code.co_filename for frame in stack.in_module]
    if folder and (folder + _DECORATOR in files[:1] or folder + _COLLECTIVES in files):
        return Verdict("redistribution")
    return None
