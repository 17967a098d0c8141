"""One dump, pickled or JSON, as checked values."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from commtrace.errors import CommtraceError
from commtrace.tables.flight_recorder import plain_pickle
from commtrace.tables.kineto.groups import MAX_RANKS

MAX_BYTES = 64 * 2**20
# Frames, dimensions and members, each counted as often as it is used: a pickle can refer to one many times.
MAX_VALUES = 4_000_000

_HEAD_BYTES = 4096
_KEYS = "comm_lib_version|nccl_version|nccl_comm_state|pg_config|pg_status|entries"
_PICKLE = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n[\w.]+\n|\(dp\d|\}q\0")
_PICKLED_DUMP = re.compile(f"{_KEYS}|record_id".encode())
_JSON_DUMP = re.compile(rf'\s*\{{\s*("version"\s*:\s*"[^"]*"\s*,\s*)?"({_KEYS})"')

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Text = Annotated[str, msgspec.Meta(max_length=4096)]
_Sizes = Annotated[list[Annotated[list[_Count], msgspec.Meta(max_length=64)]], msgspec.Meta(max_length=2**17)]


class Frame(msgspec.Struct, gc=False):
    name: _Text
    filename: _Text
    line: Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]


class Entry(msgspec.Struct, gc=False):
    record_id: _Count
    process_group: tuple[_Text, _Text]  # its name and description
    profiling_name: _Text
    collective_seq_id: _Count
    time_created_ns: _Count
    pg_id: _Count | None = None
    p2p_seq_id: _Count = 0
    op_id: _Count = 0
    is_p2p: bool = False
    input_sizes: _Sizes | None = None
    output_sizes: _Sizes | None = None
    input_dtypes: list[_Text] | None = None
    output_dtypes: list[_Text] | None = None
    state: Literal["scheduled", "started", "completed"] = "scheduled"
    retired: bool = False
    time_discovered_completed_ns: _Count | None = None
    duration_ms: Annotated[float, msgspec.Meta(ge=0, lt=1e12)] | None = None
    timeout_ms: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    frames: Any = ()  # a tuple of `Frame`, which entries with the same stack share

    @property
    def backend(self) -> str:
        return self.profiling_name.rpartition(":")[0]


class Counters(msgspec.Struct):
    last_enqueued_collective: Annotated[int, msgspec.Meta(ge=-1, lt=2**62)] = -1
    last_completed_collective: Annotated[int, msgspec.Meta(ge=-1, lt=2**62)] = -1


class _Config(msgspec.Struct):
    desc: _Text = ""
    ranks: Any = "[]"


class _Document(msgspec.Struct):
    pg_config: dict[_Text, _Config] = {}
    pg_status: dict[_Text, Counters] = {}
    entries: Any = msgspec.field(default_factory=list)


class Dump(msgspec.Struct):
    entries: list[Entry]
    members: dict[str, tuple[int, ...]]  # by the group's name; empty where the dump does not list them
    descriptions: dict[str, str]
    counters: dict[str, Counters]  # by `pg_id`, which each rank counts for itself


def kind_of(path: Path) -> Literal["dump", "pickle", "empty", "other"]:
    """What the start of the file looks like. A `pickle` is one that does not begin as a dump does."""
    head = _read(path, _HEAD_BYTES)
    if _PICKLE.match(head):
        return "dump" if _PICKLED_DUMP.search(head) else "pickle"
    return "dump" if _JSON_DUMP.match(_as_text(head)) else "other" if head else "empty"


def read_dump(path: Path) -> Dump:
    data = _read(path, MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"is too large: the limit is {MAX_BYTES >> 20} MiB")
        return _checked(plain_pickle.loads(data) if _PICKLE.match(data) else _from_json(_as_text(data)))
    except msgspec.ValidationError as error:
        fault = f"is malformed: {str(error)[:200]}"
    except ValueError as error:
        fault = str(error)
    raise CommtraceError(f"cannot read {path} as a Flight Recorder dump: it {' '.join(fault.split())}")


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None


def _as_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="backslashreplace")


def _from_json(text: str) -> Any:
    if sum(map(text.count, "[{,")) > plain_pickle.MAX_OPCODES:
        raise ValueError(f"is too large: it has more than {plain_pickle.MAX_OPCODES:,} values")
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"is neither a pickle nor whole JSON ({error})") from None


def _checked(value: Any) -> Dump:
    document = msgspec.convert(value, _Document, strict=False)
    if not {"entries", "pg_config", "pg_status"} & value.keys() or not isinstance(document.entries, list):
        raise ValueError("has no list of entries")
    budget = MAX_VALUES

    def spend(values: int) -> None:
        nonlocal budget
        if (budget := budget - values) < 0:
            raise ValueError(f"is too large: it has more than {MAX_VALUES:,} frames, dimensions and members")

    members = {}
    for name, config in document.pg_config.items():
        listed = _members(config.ranks) if isinstance(config.ranks, str) else _ranks(config.ranks)
        spend(len(config.ranks))
        members[name] = listed
    entries: list[Entry] = []
    stacks: dict[tuple[int, ...], tuple[Frame, ...]] = {}
    for item in document.entries:
        entry = msgspec.convert(item, Entry, strict=False)
        # A pickle holds each frame once, so their identities tell which stacks have been checked.
        identity = tuple(map(id, msgspec.convert(entry.frames, list)))
        if identity not in stacks:
            stacks[identity] = msgspec.convert(entry.frames, tuple[Frame, ...], strict=False)
        entry.frames = stacks[identity]
        sizes = (entry.input_sizes or []) + (entry.output_sizes or [])
        dtypes = len(entry.input_dtypes or ()) + len(entry.output_dtypes or ())
        spend(len(entry.frames) + dtypes + len(sizes) + sum(map(len, sizes)))
        if entries and entry.record_id <= entries[-1].record_id:
            raise ValueError(f"is malformed: record {entry.record_id} is repeated or out of order")
        entries.append(entry)
    descriptions = dict(entry.process_group for entry in entries)
    descriptions |= {name: config.desc for name, config in document.pg_config.items()}
    return Dump(entries, members, descriptions, document.pg_status)


@lru_cache(maxsize=64)
def _members(text: str) -> tuple[int, ...]:
    """The ranks of a large job all list the same large groups, and then share one tuple."""
    try:
        return _ranks(msgspec.json.decode(text[: 8 * MAX_RANKS] or "[]", type=list[int]))
    except msgspec.DecodeError:
        raise ValueError("is malformed: a group's ranks are not a list of numbers") from None


def _ranks(value: Any) -> tuple[int, ...]:
    ranks = msgspec.convert(value, tuple[Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)], ...])
    if len(set(ranks)) < len(ranks):
        raise ValueError("is malformed: a group lists a rank twice")
    return tuple(ranks)
