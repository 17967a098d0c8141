"""Binds a call's arguments to a graph's placeholders."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from commtrace.debug import internals
from commtrace.errors import CommtraceError


class ArgumentError(CommtraceError, TypeError):
    """The arguments do not fit the graph."""


class _Parameter(NamedTuple):
    name: str  # with its stars, if it has any
    aliases: tuple[str, ...] = ()
    default: tuple[Any, ...] = ()  # empty, or the one value


def _parameter(placeholder: Node) -> _Parameter:
    # Tracers add `_1`: make_fx to every parameter, and symbolic_trace to a node named like a builtin.
    name = str(placeholder.target)
    return _Parameter(name, (placeholder.name, name.removesuffix("_1")), placeholder.args)


def _bind(parameters: Sequence[_Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    positional, keywords = list(args), dict(kwargs)
    values: list[Any] = []
    missing, problems = [], []
    taken = {parameter.name for parameter in parameters}
    for name, aliases, default in parameters:
        spellings = [name, *(alias for alias in aliases if alias not in taken)]
        keyword = next((spelling for spelling in spellings if spelling in keywords), name)
        if name.startswith("**"):
            values.append(keywords)
            keywords = {}
        elif name.startswith("*"):
            values.append(tuple(positional))
            positional = []
        elif positional:
            values.append(positional.pop(0))
            if keyword in keywords:
                del keywords[keyword]
                problems.append(f"got two values for {name!r}")
        elif keyword in keywords:
            values.append(keywords.pop(keyword))
        elif default:
            values.append(default[0])
        else:
            missing.append(name)
    if missing:
        problems.append(f"is missing {', '.join(map(repr, missing))}")
    if keywords:
        problems.append(f"got unexpected {', '.join(map(repr, keywords))}")
    if positional:
        problems.append(f"got {len(args)} positional arguments")
    if problems:
        signature = ", ".join(parameter.name for parameter in parameters)
        raise ArgumentError(f"the graph takes ({signature}), but {' and '.join(problems)}")
    return values


def bind(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Node, Any]:
    """The value of each placeholder, in a call with the arguments that the graph's module takes."""
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    names = internals.structured_parameters(graph)
    if names is None:
        values = _bind([*map(_parameter, placeholders)], args, kwargs)
        return dict(zip(placeholders, values, strict=True))
    values = _bind([*map(_Parameter, names)], args, kwargs)
    try:
        return dict(zip(placeholders, internals.flatten_arguments(graph, values), strict=True))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"the graph takes ({', '.join(names)}), but they are not nested as when it was traced: {error!r}"
        ) from error
