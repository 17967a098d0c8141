"""Describes what happens seldom, as JSON in the journal: a group is made, or a gradient goes missing."""

import inspect
import itertools
import json
import operator
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch.distributed as dist

from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import Fsdp2, GroupCreations, MissingGradients
from commtrace.capture.context.frames import Frame
from commtrace.capture.context.modules import ModulePaths, join_path
from commtrace.capture.context.stacks import relevant_frames
from commtrace.capture.native import extension
from commtrace.capture.weak import WeakIdMap

_MOST_FRAMES = 8
_LONGEST_ERROR = 500
# These first ones and the latest outlast the size limit. They stay in memory, so not all can.
_LASTING_CREATIONS = 256


def follow_events(features: Features) -> None:
    # Their decorators call what they wrap with *args, which a hook needs.
    patches = features.patches(GroupCreations)
    for piece in (GroupCreations.default, GroupCreations.new, GroupCreations.split):
        patches.when_found(
            piece,
            lambda function: patches.hook_function(inspect.unwrap(function), extension.Hook.GROUP_CREATION),
        )
    features.patches(MissingGradients).hook(MissingGradients.reduce, extension.Hook.REDUCTION)


class Events:
    def __init__(self, session: "extension.Session", modules: ModulePaths) -> None:
        self._session = session
        self._modules = modules
        self._creations = itertools.count()
        self._missing: WeakIdMap[Any, list[str]] = WeakIdMap()

    def group_creation_began(
        self, function: Callable[..., Any], values: list[Any], keywords: Sequence[str]
    ) -> int:
        """The last of the `values` are those of the `keywords`."""
        positional = list(inspect.signature(function).parameters)[: len(values) - len(keywords)]
        given = dict(zip([*positional, *keywords], values, strict=False))
        number = next(self._creations)
        fields: dict[str, Any] = {"id": number, "function": function.__name__, "stack": _user_lines()}
        if fields["function"] == GroupCreations.default.name:
            launched = os.environ.get("WORLD_SIZE", "")
            fields["launched_size"] = int(launched) if launched.isdecimal() else None
            told = given.get("world_size")
            fields["world_size"] = told if type(told) is int and told >= 0 else fields["launched_size"]
        else:
            fields["members_only"] = given.get("use_local_synchronization") is True
            fields["ranks"] = _asked_ranks(given)
        self._write("group_creation", min(number, _LASTING_CREATIONS), fields)
        return number

    def group_creation_ended(
        self, number: int, function: Callable[..., Any], group: Any, error: BaseException | None
    ) -> None:
        if error is None and function.__name__ == GroupCreations.default.name:
            group = dist.group.WORLD
        name = group.group_name if isinstance(group, dist.ProcessGroup) else None
        message = None if error is None else traceback.format_exception_only(error)[0].partition("\n")[0]
        self._write(
            "group_created",
            min(number, _LASTING_CREATIONS),
            {"id": number, "name": name, "error": message and message[:_LONGEST_ERROR]},
        )

    def reduced_parameters_changed(self, unit: Any, reduced: Sequence[Any]) -> None:
        with_gradient = set(map(id, reduced))
        missing = [
            join_path(getattr(parameter, MissingGradients.name.name))
            for parameter in getattr(unit, MissingGradients.parameters.name)
            if id(parameter) not in with_gradient
            and getattr(parameter, MissingGradients.sharded.name).requires_grad
        ]
        if missing != (self._missing.get(unit) or []):
            self._missing.set(unit, missing)
            module = self._path_of(unit)
            self._write("missing_gradients", module, {"module": module, "parameters": missing})

    def _path_of(self, unit: Any) -> str | None:
        """As the unit's own calls have it."""
        path = self._modules.path_of(next(iter(getattr(unit, Fsdp2.modules.name, ())), None))
        return join_path(getattr(unit, Fsdp2.path.name, None) or "") if path is None else path

    def _write(self, kind: str, subject: object, fields: dict[str, Any]) -> None:
        """The latest event of each kind on each `subject` outlasts the size limit."""
        self._session.event(
            f"{kind} {subject!a}", json.dumps({"kind": kind, **fields}, separators=(",", ":"))
        )


def _user_lines() -> list[str]:
    stack = enumerate(traceback.walk_stack(None))
    frames = relevant_frames([Frame(depth, frame.f_code, line) for depth, (frame, line) in stack])
    return [f"{frame.code.co_filename}:{frame.line}" for frame in frames if frame.is_user][:_MOST_FRAMES]


def _asked_ranks(given: dict[str, Any]) -> list[int] | None:
    """None for all of them, and nothing where they cannot be read."""
    try:
        if "split_ranks" in given:
            parent = dist.get_process_group_ranks(given.get("parent_pg") or dist.group.WORLD)
            parts = ([parent[rank] for rank in _numbers(part)] for part in _reusable(given["split_ranks"]))
            return next((part for part in parts if dist.get_rank() in part), [])
        if given.get("ranks") is None:
            return None
        ranks = _numbers(given["ranks"])
        return sorted(ranks) if given.get("sort_ranks", True) else ranks
    except (TypeError, ValueError, LookupError, RuntimeError):
        return []


def _numbers(values: Any) -> list[int]:
    return [operator.index(value) for value in _reusable(values)]


def _reusable(values: Any) -> Collection[Any]:
    """Reading a generator would leave torch an empty one."""
    return values if isinstance(values, Collection) else ()
