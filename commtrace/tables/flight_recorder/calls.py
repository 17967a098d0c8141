"""Turns one dump's entries into calls."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any

import polars as pl

from commtrace.tables import schema
from commtrace.tables.flight_recorder.dump import Counters, Dump, Entry, Frame
from commtrace.tables.kineto.names import dtype_of, op_of

_FILLED = "id", "op", "operator", "seq", "peer", "dtype", "in_numel", "out_numel", "in_bytes", "out_bytes"
_FILLED_TOO = "device", "issue_ns", "done_ns", "device_ns", "status", "source", "stack", "_function"
COLUMNS = pl.Schema(
    {name: schema.COLLECTIVES[name] for name in (*_FILLED, *_FILLED_TOO)}
    | {"group_name": pl.String(), "timeout_ms": pl.Int64()}
)

_Place = tuple[str | None, str | None, str | None]  # the source, the stack and the function

_MOST_FRAMES = 8
_OTHER_END = re.compile(r" \d+(?:->|<-)(\d{1,7})$")
# torch, commtrace, the standard library, generated code, and the frames of C++ that a dump can include.
_NOT_THE_USERS = re.compile(
    r"-packages/(torch/|commtrace/|typing_extensions\.py)|/torch/(distributed|nn|autograd|optim|utils|_\w+)[/.]"
    r"|/lib(64)?/python3[.\dt]*/(?!(site|dist)-packages/)|^<(frozen|eval_with_key)"
    r"|^\?*$|\.(c|cc|cpp|h|hpp|S|so[.\d]*)$"
)


def calls_of(dump: Dump) -> pl.DataFrame:
    """A row for each call. A message's `seq` is left for later, since that takes both of its ends."""
    rows = []
    stacks = {id(entry.frames): entry.frames for entry in dump.entries}
    places = {identity: _place(frames) for identity, frames in stacks.items()}
    for parts, closing, status in _launches(dump):
        messages = [part for part in parts if _op(part.profiling_name) in ("send", "recv")]
        for message in messages:
            rows.append(_row([message], closing or message, status, dump, places))
        if len(messages) < len(parts):
            collectives = [part for part in parts if _op(part.profiling_name) not in ("send", "recv")]
            rows.append(_row(collectives, closing or parts[-1], status, dump, places))
    rows.sort(key=itemgetter(0))
    columns = zip(*rows, strict=True) if rows else [()] * len(COLUMNS)
    return pl.DataFrame(
        [pl.Series(name, values, COLUMNS[name]) for name, values in zip(COLUMNS, columns, strict=True)]
    )


def has_finished_calls(dump: Dump) -> bool:
    """If not, it may have been written with the unfinished ones only."""
    return any(entry.state == "completed" or entry.retired for entry in dump.entries)


def _launches(dump: Dump) -> Iterator[tuple[list[Entry], Entry | None, str | None]]:
    """The entries that ran as one, the entry that closed them if any did, and their status.

    The parts of a batch share their numbers, and stay `scheduled` for good. Only the closing entry moves on.
    """
    batches, recorded, operations = defaultdict(list), set(), defaultdict(list)
    for entry in dump.entries:
        batches[entry.process_group[0], entry.collective_seq_id, entry.p2p_seq_id].append(entry)
        recorded.add(entry.record_id)
        operations[entry.process_group[0]].append(entry.op_id)
    unbroken_from = {name: _start_of_last_run(numbers) for name, numbers in operations.items()}
    filtered = not has_finished_calls(dump)
    for *parts, last in batches.values():
        if last.profiling_name.endswith("coalesced") and not (last.input_sizes or last.output_sizes):
            yield parts, last, _status(last)
            continue
        status: str | None = _status(last)
        # A dump of the unfinished calls keeps the parts of a finished batch, and omits what closed it.
        if filtered and last.backend == "nccl" and last.record_id + 1 not in recorded:
            overtaken = last.op_id < unbroken_from[last.process_group[0]]
            counters = dump.counters.get(str(last.pg_id), Counters())
            if parts:
                status = "done"
            elif _op(last.profiling_name) in ("send", "recv") and (overtaken or _is_past(counters, last)):
                status = None  # a finished batch of one looks the same as a lone message that hangs
        yield [*parts, last], None, status


def _start_of_last_run(numbers: list[int]) -> int:
    present, start = set(numbers), max(numbers)
    while start - 1 in present:
        start -= 1
    return start


def _is_past(counters: Counters, message: Entry) -> bool:
    """The counters hold a collective's number or a message's, whichever came last."""
    completed = counters.last_completed_collective
    past = completed in (message.p2p_seq_id, counters.last_enqueued_collective)
    return past and completed not in (-1, message.collective_seq_id)


def _status(entry: Entry) -> str:
    """NCCL's watchdog retires a call unfinished when it gives up. Other backends only ever retire theirs."""
    if entry.state == "completed":
        return "done"
    return "pending" if not entry.retired else "failed" if entry.backend == "nccl" else "done"


@lru_cache(maxsize=4096)
def _op(name: str) -> str:
    return "barrier" if name.endswith("barrier") else op_of(name)


def _row(
    parts: list[Entry], closing: Entry, status: str | None, dump: Dump, places: dict[int, _Place]
) -> tuple[Any, ...]:
    first, peer = parts[0], None
    name, backend = first.profiling_name, first.backend
    op = _op(name)
    supplied, received = _amount(parts, "input"), _amount(parts, "output")
    if op in ("send", "recv"):
        members = dump.members.get(first.process_group[0], ())
        if found := _OTHER_END.search(name):
            name, place = name[: found.start()], int(found[1])
            peer = members[place] if place < len(members) else None
        supplied, received = (supplied, (0, 0)) if op == "send" else ((0, 0), received)
    elif (whole := _op(closing.profiling_name)) not in (op, "custom"):
        # An uneven all-gather runs as broadcasts, and an uneven reduce-scatter as reduces.
        op, name, unknown = whole, closing.profiling_name, (None, None)
        supplied, received = (unknown, received) if op == "all_gather" else (supplied, unknown)
    elif op == "barrier":
        supplied = received = 0, 0
    elif op == "scatter" and backend == "nccl":
        supplied, received = received, supplied  # it records them the wrong way round
    dtype = dtype_of(next(iter(first.input_dtypes or first.output_dtypes or ()), None))
    return (
        first.record_id,
        op,
        name,
        None if op in ("send", "recv") or not first.collective_seq_id else first.collective_seq_id - 1,
        peer,
        dtype[0] if dtype and op != "barrier" else None,
        *(amount[unit] for unit in (0, 1) for amount in (supplied, received)),
        "cpu" if backend == "gloo" else "cuda" if backend.startswith("nccl") else None,
        first.time_created_ns,
        closing.time_discovered_completed_ns or None,
        None if closing.duration_ms is None else round(closing.duration_ms * 1e6),
        status,
        *places[id(first.frames)],
        first.process_group[0],
        first.timeout_ms,
    )


def _amount(parts: list[Entry], side: str) -> tuple[int | None, int | None]:
    """The elements and the bytes."""
    counts: list[int] = []
    spellings: list[str] = []
    for part in parts:
        if (sizes := getattr(part, f"{side}_sizes")) is None:
            return None, None
        counts += map(math.prod, sizes)
        spellings += getattr(part, f"{side}_dtypes") or ()
    if sum(counts) >= 2**56:
        return None, None
    widths = [dtype[1] for dtype in map(dtype_of, spellings) if dtype]
    return sum(counts), sum(map(int.__mul__, counts, widths)) if len(widths) == len(counts) else None


def _place(stack: tuple[Frame, ...]) -> _Place:
    frames = [frame for frame in stack if _is_users(frame.filename)][:_MOST_FRAMES]
    if not frames:
        return None, None, None
    lines = [f"{frame.filename}:{frame.line}".replace(schema.FRAME_SEPARATOR, "") for frame in frames]
    return lines[0], schema.FRAME_SEPARATOR.join(lines), frames[0].name


@lru_cache(maxsize=4096)
def _is_users(filename: str) -> bool:
    return not _NOT_THE_USERS.search(filename)
