"""Parses the definitions of CUDA graphs: what each replay of one calls and redistributes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.definitions import Ids
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.layout import Attachment, Definition, Stream

_CALL_FIELDS = (
    *("site", "context", "in_numel", "out_numel", "in_bytes", "out_bytes", "peer", "tag"),
    *("channel", "position", "redistribution"),
)
_REDISTRIBUTION_FIELDS = ("layout", "context", "input", "output", "input_version")


@dataclass(frozen=True)
class Template:
    """A graph's rows of one kind."""

    count: int
    fields: dict[str, np.ndarray]
    # The positions of the rows whose lists of that kind have one length, and a matrix of those lists.
    lists: list[tuple[Attachment, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Graph:
    templates: dict[Stream, Template]

    @property
    def calls(self) -> int:
        return self.templates[Stream.COLLECTIVES].count

    @property
    def channels(self) -> int:
        return int(self.templates[Stream.COLLECTIVES].fields["channel"].max(initial=-1)) + 1

    @property
    def size(self) -> int:
        """About the bytes that one replay's rows would have taken as records and attachments."""
        size = 0
        for stream, template in self.templates.items():
            size += template.count * layout.RECORDS[stream].itemsize
            size += sum(
                matrix.nbytes
                for kind, _, matrix in template.lists
                if kind != Attachment.SHAPE or matrix.shape[1] > layout.INLINE_DIMENSIONS
            )
        return size


def read_graphs(definitions: Values, ids: Ids) -> dict[int, Graph]:
    """A damaged one is left out, so its replays count as lost."""
    graphs = {}
    for key, value in definitions.items(Definition.GRAPH):
        with suppress(ValueError):
            graphs[key] = _graph(np.frombuffer(value, "<i8").tolist(), ids)
    return graphs


def _graph(row: list[int], ids: Ids) -> Graph:
    numbers = iter(row)
    call_count, redistribution_count = _take(numbers, 2)
    calls = _template(numbers, call_count, _CALL_FIELDS, (Attachment.IN_SPLITS, Attachment.OUT_SPLITS))
    redistributions = _template(numbers, redistribution_count, _REDISTRIBUTION_FIELDS, (Attachment.SHAPE,))
    if not (
        next(numbers, None) is None
        and ids.sites(calls.fields["site"]).all()
        and ids.layouts(redistributions.fields["layout"]).all()
        and (calls.fields["peer"] < layout.MAX_RANKS).all()
        and (calls.fields["channel"] < len(row)).all()
        and (calls.fields["position"] < call_count).all()
        and (calls.fields["redistribution"] < redistribution_count).all()
    ):
        raise ValueError("the graph contradicts itself")
    return Graph({Stream.COLLECTIVES: calls, Stream.REDISTRIBUTIONS: redistributions})


def _template(
    numbers: Iterator[int], count: int, names: tuple[str, ...], kinds: tuple[Attachment, ...]
) -> Template:
    rows = []
    lists: dict[tuple[Attachment, int], dict[int, list[int]]] = defaultdict(dict)
    for position in range(count):
        rows.append(_take(numbers, len(names)))
        for kind in kinds:
            (length,) = _take(numbers, 1)
            if length >= 0:
                lists[kind, length][position] = _take(numbers, length)
    columns = np.array(rows, np.int64).reshape(len(rows), len(names)).T
    return Template(
        len(rows),
        dict(zip(names, columns, strict=True)),
        [
            (kind, np.array(list(alike)), np.array(list(alike.values()), np.int64))
            for (kind, _), alike in lists.items()
        ],
    )


def _take(numbers: Iterator[int], count: int) -> list[int]:
    taken = list(islice(numbers, count))
    if len(taken) < count:
        raise ValueError("the graph ends early")
    return taken
