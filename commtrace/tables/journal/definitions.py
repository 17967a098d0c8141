"""Merges the definitions of all journals, whose ids are their own, into one numbering for the run."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.group_labels import group_labels
from commtrace.tables.journal import layout
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.layout import Definition

_MAX_ELEMENT_SIZE = 1 << 16


def _columns(table: pl.Schema, names: str) -> dict[str, Any]:
    return {name: table[name] for name in names.split()}


_CONTEXT = _columns(
    schema.COLLECTIVES,
    "module phase autograd_node cause cause_detail bucket stage microbatch _function _code source stack",
)
# Format 1 has these three numbers only in the text of a cause's detail.
_NUMBERS_IN_FORMAT_1 = re.compile(r"bucket (\d{1,9})$|stage (\d{1,9}), (?:microbatch (\d{1,9}),)?")
_SITE = _columns(schema.COLLECTIVES, "operator op group mesh_dim dtype reduce_op is_async device")
_LAYOUT = _columns(schema.REDISTRIBUTIONS, "src dst kind aten_op arg_index dtype mesh mesh_shape")
_NO_STACK = (None, None, None, None)


class _GroupKey(NamedTuple):
    """Equal on all members of one group."""

    name: str
    members: bytes
    generation: int


class SiteKind(NamedTuple):
    """What it takes to find a call's peers."""

    op: str
    group: int  # as `Definitions.starts_of` numbers them
    has_tags: bool  # NCCL ignores them


class _Frames(NamedTuple):
    groups: pl.DataFrame
    group_starts: pl.DataFrame
    # In these three, a row's position is its number.
    sites: pl.DataFrame
    contexts: pl.DataFrame
    layouts: pl.DataFrame


class _Numbering(dict[tuple, int]):
    """Numbers values as they come. Number 0 stands for one that is missing."""

    def __missing__(self, value: tuple) -> int:
        number = self[value] = len(self) + 1
        return number


class IdMap:
    """From a journal's ids to the run's numbers."""

    def __init__(self, numbers: dict[int, int]) -> None:
        # Ids may have gaps of any size, so they cannot index a table.
        pairs = [(0, 0), *sorted(pair for pair in numbers.items() if 0 < pair[0] < 1 << 32)]
        self._ids, self._numbers = np.array(pairs, np.uint32).T.copy()

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        places = self._ids.searchsorted(ids, "right") - 1
        return np.where(self._ids[places] == ids, self._numbers[places], np.uint32(0))


@dataclass(frozen=True)
class Ids:
    """What one journal defines."""

    sites: IdMap
    contexts: IdMap
    layouts: IdMap
    strings: dict[int, str]
    # Of each site: the id of the string that names its operation, the size of its elements, and 1 or 0.
    ops: IdMap
    element_sizes: IdMap
    is_async: IdMap
    notes: list[str]  # on what it could not trace


class Definitions:
    def __init__(self) -> None:
        self._sites, self._contexts, self._layouts = _Numbering(), _Numbering(), _Numbering()
        self._groups: dict[_GroupKey, dict[str, Any]] = {}
        self._group_numbers: dict[_GroupKey, int] = {}
        self._starts: dict[int, dict[int, int | None]] = defaultdict(dict)
        self.site_kinds: dict[int, SiteKind] = {}

    def starts_of(self, rank: int) -> dict[int, int | None]:
        """The numbers of a rank's groups, each with the backend's count before the first traced call."""
        return self._starts[rank]

    def add(self, rank: int, values: Values) -> Ids:
        """All that a journal defines. A journal that has grown may be added again."""
        vars(self).pop("_frames", None)
        strings = {
            key: value.decode(errors="backslashreplace") for key, value in values.items(Definition.STRING)
        }
        text = strings.get
        groups = self._add_groups(rank, values, strings)

        stacks = {}
        for key, (function, code, *ids) in _rows(values, Definition.STACK, 2):
            frames = [strings[frame] for frame in ids if frame in strings]
            where = (frames[0], schema.FRAME_SEPARATOR.join(frames)) if frames else (None, None)
            stacks[key] = (text(function), text(code), *where)

        contexts = {}
        for key, (module, stack, phase, node, cause, detail, *rest) in _rows(values, Definition.CONTEXT, 6):
            context = (text(module), text(phase), text(node), text(cause) or "unknown", text(detail))
            contexts[key] = self._contexts[
                context + _numbers(rest, text(detail)) + stacks.get(stack, _NO_STACK)
            ]

        sites, ops, sizes, asynchronous = {}, {}, {}, {}
        for key, row in _rows(values, Definition.SITE, 9):
            operator, op, group, mesh_dim, dtype, size, reduce_op, is_async, device = row[:9]
            if op in strings and size < _MAX_ELEMENT_SIZE:
                what = (text(dtype), text(reduce_op), bool(is_async), text(device), max(size, 0))
                sites[key] = self._sites[(text(operator), text(op), groups.get(group), text(mesh_dim), *what)]
                ops[key], sizes[key] = op & 0xFFFFFFFF, max(size, 0)
                asynchronous[key] = int(is_async != 0)
                if group in groups:
                    self.site_kinds[sites[key]] = self._site_kind(strings[op], groups[group], text(device))

        layouts = {}
        for key, (src, dst, kind, op, index, dtype, mesh, *shape) in _rows(values, Definition.LAYOUT, 7):
            how = (text(src), text(dst), text(kind), text(op), index if 0 <= index < 1 << 31 else None)
            layouts[key] = self._layouts[(*how, text(dtype), text(mesh), tuple(shape) or None)]
        notes = [note.decode(errors="backslashreplace") for _, note in values.items(Definition.NOTE)]
        of_sites = IdMap(ops), IdMap(sizes), IdMap(asynchronous)
        return Ids(IdMap(sites), IdMap(contexts), IdMap(layouts), strings, *of_sites, notes)

    def _site_kind(self, op: str, group: _GroupKey, device: str | None) -> SiteKind:
        backend = (self._groups[group]["backend"] or "").lower()
        is_nccl = backend == "nccl" or (device != "cpu" and ":nccl" in backend)
        return SiteKind(op, self._group_numbers[group], not is_nccl)

    def _add_groups(self, rank: int, values: Values, strings: dict[int, str]) -> dict[int, _GroupKey]:
        defined = dict(values.items(Definition.GROUP))
        generations: Counter[tuple[str, bytes]] = Counter()
        keys: dict[int, _GroupKey] = {}
        for group, (backend_seq, *_) in _rows(values, Definition.GROUP_START, 1):
            value = defined.get(group, b"")
            if group in keys or len(value) < 32 or len(value) % 8:
                continue
            row = np.frombuffer(value, "<i8")
            name, description, backend, size = row[:4].tolist()
            identity = (strings.get(name, ""), value[32:])
            key = keys[group] = _GroupKey(*identity, generations[identity])
            generations[identity] += 1
            if key not in self._groups:
                members = row[4:]
                known = len(members) > 0 and members.min() >= 0 and members.max() < layout.MAX_RANKS
                self._groups[key] = {
                    "name": strings.get(name),
                    "description": strings.get(description),
                    "backend": strings.get(backend),
                    "size": size if 0 <= size <= layout.MAX_RANKS else None,
                    "ranks": members.tolist() if known else None,
                }
            number = self._group_numbers.setdefault(key, len(self._group_numbers))
            self._starts[rank][number] = backend_seq if backend_seq >= 0 else None
        return keys

    @cached_property
    def _frames(self) -> _Frames:
        order = {key: (row["ranks"] or [], key.generation) for key, row in self._groups.items()}
        labels = group_labels({key: (key.name, position) for key, position in order.items()})
        groups = ({"group": label, **self._groups[key]} for key, label in labels.items())
        numbered = [labels[key] for key in self._group_numbers]
        starts = [
            (rank, numbered[group], seq)
            for rank in sorted(self._starts)
            for group, seq in self._starts[rank].items()
        ]
        sites = [(*site[:2], labels.get(site[2]), *site[3:]) for site in self._sites]
        return _Frames(
            schema.from_rows(schema.GROUPS, groups),
            pl.DataFrame(starts, schema.GROUP_STARTS, orient="row"),
            _table(sites, {**_SITE, "element_size": pl.Int64}),
            _table(list(self._contexts), _CONTEXT, cause="unknown"),
            _table([(*row[:-1], row[-1] and list(row[-1])) for row in self._layouts], _LAYOUT),
        )

    def groups(self) -> pl.DataFrame:
        return self._frames.groups

    def group_starts(self) -> pl.DataFrame:
        return self._frames.group_starts

    def sites(self) -> pl.DataFrame:
        return self._frames.sites

    def contexts(self) -> pl.DataFrame:
        return self._frames.contexts

    def layouts(self) -> pl.DataFrame:
        return self._frames.layouts


def _numbers(stored: list[int], detail: str | None) -> tuple[int | None, ...]:
    """A context's bucket, stage and microbatch."""
    if len(stored) >= 3:
        return tuple(number if 0 <= number < 1 << 31 else None for number in stored[:3])
    found = _NUMBERS_IN_FORMAT_1.match(detail or "")
    return tuple(int(digits) if digits else None for digits in (found.groups() if found else ("",) * 3))


def _rows(values: Values, kind: Definition, least: int) -> Iterator[tuple[int, list[int]]]:
    for key, value in values.items(kind):
        if len(value) >= 8 * least and len(value) % 8 == 0:
            yield key, memoryview(value).cast("q").tolist()


def _table(rows: list[Any], columns: dict[str, Any], **missing: Any) -> pl.DataFrame:
    return pl.DataFrame([tuple(map(missing.get, columns)), *rows], columns, orient="row")
