"""Where each node of a graph that Dynamo captured came from: the user's lines, and the module.

Dynamo runs in every process, whatever the caches hold, so these are never stale.
"""

import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx, nn

from commtrace.capture.causes.compiled.transitions import TRANSITION, Transition
from commtrace.capture.context.modules import join_path
from commtrace.capture.context.names import SourceLine
from commtrace.capture.context.user_code import is_user_file

# The key in a node's `meta`. Its value is plain data, because torch may pickle it.
ORIGIN = "commtrace_origin"
Origin = tuple[str, int]  # the compilation's name, and an index into its places

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
# Dynamo writes the way to a module as, for example, L['args'][0].layers.1
_VARIABLE = re.compile(r"([LG])\['(\w+)'\]")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\['([^']*)'\]")


class Anchor(NamedTuple):
    """The way to a module from a variable of the compiled function.

    Repeated layers share one graph, so which module that is can be known only when the graph runs.
    """

    variable: str | None
    steps: tuple[tuple[bool, str | int], ...]  # attributes (True) and items
    fixed: weakref.ref[nn.Module] | None = None  # for a global, in place of the two above

    def find(self, value: Any) -> nn.Module | None:
        if self.fixed is not None:
            return self.fixed()
        try:
            for step in self.steps:
                value = _follow(value, *step)
        except Exception:
            return None
        return value if isinstance(value, nn.Module) else None


class Place(NamedTuple):
    lines: tuple[SourceLine, ...]  # innermost first
    anchor: int | None  # an index into the compilation's anchors; None outside any inlined module
    path: str  # from the anchor
    transition: Transition | None = None


class Compilation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.places: list[Place] = []
        self.anchors: list[Anchor] = []


# By the name of the global that the compiled frame calls. They outlive a trace, as compiled code does.
compilations: dict[str, Compilation] = {}


def nodes_of(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of its subgraphs too, in an order that equal graphs share."""
    for part in graph.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def note_origins(
    graph: fx.GraphModule, local_scope: Mapping[str, Any], global_scope: Mapping[str, Any]
) -> None:
    compilation = Compilation(graph.meta["backend_id"])
    finder = _ModuleFinder(compilation.anchors, {"L": local_scope, "G": global_scope})
    places: dict[Place, Place] = {}
    lines: dict[str, tuple[SourceLine, ...]] = {}
    for node in nodes_of(graph):
        text = node.meta.get("stack_trace") or ""
        if text not in lines:
            lines[text] = _users_lines(text)
        module = finder.innermost(node.meta.get("nn_module_stack") or {})
        place = Place(lines[text], *module, node.meta.pop(TRANSITION, None))
        # One for each node: those on one line here may be on two in a job that shares the cache.
        node.meta[ORIGIN] = (compilation.name, len(compilation.places))
        compilation.places.append(places.setdefault(place, place))
    compilations[compilation.name] = compilation


def _users_lines(stack_trace: str) -> tuple[SourceLine, ...]:
    frames = reversed(_FRAME.findall(stack_trace))
    return tuple(
        SourceLine(file, int(line), function) for file, line, function in frames if is_user_file(file)
    )


def _follow(value: Any, is_attribute: bool, key: Any) -> Any:
    return getattr(value, key) if is_attribute else value[key]


class _ModuleFinder:
    def __init__(self, anchors: list[Anchor], scopes: dict[str, Mapping[str, Any]]) -> None:
        self._anchors = anchors
        self._scopes = scopes
        self._anchored: set[int] = set()
        self._found: dict[str, tuple[int, str]] = {}

    def innermost(self, module_stack: Mapping[str, tuple[str, Any]]) -> tuple[int | None, str]:
        """Dynamo keys the stack by id(), with a suffix from a module's second call on."""
        found: tuple[int | None, str] = (None, "")
        for key, (way, _) in module_stack.items():
            address = key.partition("@")[0]
            if address not in self._found:
                self._anchor(way)
            found = self._found.get(address, found)
        return found

    def _anchor(self, way: str) -> None:
        """Makes an anchor of the first module on the way."""
        variable = _VARIABLE.search(way)
        if variable is None:
            return
        scope, name = variable.groups()
        value = self._scopes[scope].get(name)
        steps = []
        for step in _STEP.finditer(way, variable.end()):
            if isinstance(value, nn.Module):
                break
            attribute, index, key = step.groups()
            steps.append((attribute is not None, attribute or key or int(index)))
            try:
                value = _follow(value, *steps[-1])
            except Exception:
                return
        if not isinstance(value, nn.Module) or id(value) in self._anchored:
            return
        self._anchored.add(id(value))
        for path, module in value.named_modules():
            self._found.setdefault(str(id(module)), (len(self._anchors), join_path(path)))
        self._anchors.append(
            Anchor(name, tuple(steps)) if scope == "L" else Anchor(None, (), weakref.ref(value))
        )
