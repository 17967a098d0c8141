"""Ties labels to the lines of Inductor's generated code, whether that is new or comes from a cache.

Neither cache's key covers source lines, so no line or module is stored in one. Each entry instead gains an
attribute of plain data, which points by position into the graph that its key does cover:

- Inductor's: for each line that issues a collective, which of the input graph's collectives that is.
- AOTAutograd's, which spares tracing that graph: each line's label, with a position in Dynamo's graph for its
  origin.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import fx

from commtrace.capture.causes.compiled.compilations import ORIGIN, Origin, nodes_of
from commtrace.capture.causes.compiled.labels import Label, is_collective, label_of

# The global of a generated module that holds its labels, by line.
LABELS = "__commtrace_labels__"
# The attribute of a cache entry. Change its name whenever what it holds changes.
_SAVED = "_commtrace_1"
# torch does not copy this key, so a node that replaces several has none.
_POSITION = "commtrace_position"


class _Compiling(threading.local):
    def __init__(self) -> None:
        # The text of each call that the wrapper has written, and the position of its node.
        self.calls: list[tuple[str, int | None]] = []
        # For the graph that AOTAutograd last looked up: its nodes' origins, and what the cache had.
        self.origins: list[Origin | None] = []
        self.cached: dict[str, dict[int, tuple[Any, ...]]] = {}


_compiling = _Compiling()
# Backward is compiled when it first runs, and only then is AOTAutograd's entry saved.
_unsaved: dict[str, list[list[Origin | None]]] = defaultdict(list)
# By compilation: each generated module's key and labels.
_generated: dict[str, list[tuple[str, dict[int, Label]]]] = defaultdict(list)


@contextlib.contextmanager
def lowering(graph: fx.GraphModule) -> Iterator[list[Label]]:
    """Around Inductor's work on a graph. Gives the labels of its collectives, by position."""
    nodes = [node for node in nodes_of(graph) if is_collective(node.target)]
    for position, node in enumerate(nodes):
        node.meta[_POSITION] = position
    outer, _compiling.calls = _compiling.calls, []
    try:
        yield [label_of(node) for node in nodes]
    finally:
        _compiling.calls = outer


def call_written(kernel: Any, arguments: list[str]) -> None:
    if is_collective(kernel.op_overload):
        position = getattr(kernel.fx_node, "meta", {}).get(_POSITION)
        _compiling.calls.append((f"{kernel.get_kernel_name()}({', '.join(arguments)})", position))


def code_generated(compiled: Any) -> None:
    """Before Inductor saves `compiled`, a CompiledFxGraph."""
    if not _compiling.calls:
        return
    written: dict[str, list[int | None]] = defaultdict(list)
    for call, position in _compiling.calls:
        written[call].append(position)
    found: dict[str, list[int]] = defaultdict(list)
    for number, line in enumerate(compiled.source_code.split("\n"), 1):
        found[line[line.find("torch.ops.") :].partition("  #")[0].strip()].append(number)
    positions: dict[int, int | None] = {}
    for call, in_order in written.items():
        if len(found[call]) == len(in_order):
            positions.update(zip(found[call], in_order, strict=True))
    setattr(compiled, _SAVED, positions)


def lowered(compiled: Any, labels: list[Label]) -> None:
    """`compiled` is new, or from Inductor's cache."""
    positions = getattr(compiled, _SAVED, None)
    if positions is None:
        return
    by_line = {line: labels[position] for line, position in positions.items() if position is not None}
    _attach(compiled, by_line)
    for name in {label.origin[0] for label in by_line.values() if label.origin}:
        _generated[name].append((compiled.cache_key, by_line))


def _attach(compiled: Any, by_line: dict[int, Label]) -> None:
    # Inductor loads the module anew for each graph, even where several share one file.
    namespace = getattr(compiled.current_callable, "__globals__", {})
    if compiled.cache_key in namespace.get("__file__", ""):
        namespace[LABELS] = by_line


def key_computed(graph: Any, key: str) -> None:
    _compiling.origins = [node.meta.get(ORIGIN) for node in nodes_of(getattr(graph, "gm", graph))]
    _unsaved[key].append(_compiling.origins)


def entry_found(entry: Any) -> None:
    _compiling.cached = getattr(entry, _SAVED, {})


def code_loaded(compiled: Any) -> None:
    saved = _compiling.cached.get(compiled.cache_key)
    if saved is not None:
        origins = _compiling.origins
        _attach(
            compiled,
            {line: Label(None if at is None else origins[at], *rest) for line, (at, *rest) in saved.items()},
        )


def saving_entry(key: str, entry: Any) -> None:
    saved = {}
    for origins in _unsaved.get(key, ()):
        positions = {origin: position for position, origin in enumerate(origins) if origin}
        for name in {name for name, _ in positions}:
            for code_key, by_line in _generated.get(name, ()):
                # DDP splits one compilation into several graphs, each with an entry of its own.
                if all(label.origin in positions for label in by_line.values() if label.origin):
                    saved[code_key] = {
                        line: (label.origin and positions[label.origin], *label[1:])
                        for line, label in by_line.items()
                    }
    if saved:
        setattr(entry, _SAVED, saved)
