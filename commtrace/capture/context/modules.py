"""Gives each module that the native tracer meets its path from the root."""

import inspect
import itertools
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from commtrace.capture.compat import torch_internals
from commtrace.capture.compat.manifest import CompiledCalls
from commtrace.capture.context.names import Names
from commtrace.capture.context.user_code import module_of
from commtrace.capture.weak import WeakIdMap

# Where torch.compile, checkpoint_wrapper, FSDP1 and Lightning Fabric keep the module that they wrap.
_WRAPPED = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
    "_original_module",
)


class _Place(NamedTuple):
    path: str
    root: int
    data_parallel: int  # the id() of the DistributedDataParallel around it, or 0


class ModulePaths:
    def __init__(self, session: Any, names: Names) -> None:
        self._session = session
        self._names = names
        self._roots = itertools.count(1)
        self._places: WeakIdMap[nn.Module, _Place] = WeakIdMap()

    def locate(self, module: nn.Module, caller: nn.Module | None, method_owners: Sequence[Any] = ()) -> None:
        """`module` is being called inside `caller`, and has no place under the same root yet.

        Without a caller, the root may be an object whose method is running, as in `model.generate()`.
        """
        around = self._place_of(caller)
        if _is_compiler_graph(module):
            self._session.name_module(module, 0, 0, 0, ())
        elif caller is None or around is None:
            owners = (owner for owner in method_owners if issubclass(type(owner), nn.Module))
            root = next(
                (owner for owner in owners if any(part is module for part in owner.modules())), module
            )
            self._name_tree(root, _Place("", next(self._roots), 0))
        elif (name := next((name for name, child in _callees(caller) if child is module), None)) is not None:
            self._name_tree(module, around._replace(path=join_path(around.path, name)))
        else:
            # named_modules() does not list it, so its work counts as its caller's.
            for part in module.modules():
                known = self._place_of(part)
                if known is None or known.root != around.root:
                    self._name(part, around, is_listed=False)

    def path_of(self, module: nn.Module | None) -> str | None:
        place = self._place_of(module)
        return None if place is None else place.path

    def _place_of(self, module: nn.Module | None) -> _Place | None:
        return None if module is None else self._places.get(module)

    def _name_tree(self, top: nn.Module, place: _Place) -> None:
        wrappers = {"": place.data_parallel}
        for name, module in top.named_modules():
            around = wrappers.get(name.rpartition(".")[0], 0)
            wrappers[name] = id(module) if isinstance(module, nn.parallel.DistributedDataParallel) else around
            self._name(module, _Place(join_path(place.path, name), place.root, wrappers[name]))

    def _name(self, module: nn.Module, place: _Place, is_listed: bool = True) -> None:
        self._places.set(module, place)
        parameters = torch_internals.own_parameters(module)
        path = self._names.text(place.path if is_listed else None)
        self._session.name_module(module, path, place.root, place.data_parallel, parameters)


def join_path(*parts: str) -> str:
    """Leaves out the levels that wrappers add, so that wrapping a module does not rename it."""
    return ".".join(name for part in parts for name in part.split(".") if name not in ("", *_WRAPPED))


def _is_compiler_graph(module: nn.Module) -> bool:
    """Whether torch.compile made this module, and is calling it in place of the user's code."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return isinstance(module, fx.GraphModule) and CompiledCalls.compiled_frame.module in map(module_of, files)


def _callees(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Its children, and those of children that are only containers, such as a ModuleList."""
    for name, child in module.named_children():
        yield name, child
        if inspect.getattr_static(child, "forward") is nn.Module.forward:
            yield from ((f"{name}.{inner}", callee) for inner, callee in _callees(child))
