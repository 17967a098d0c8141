"""What the tables that are made of records share: ids, times, steps, statuses and causes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Records
from commtrace.tables.journal.columns import Buffers, Column, looked_up, nullable
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.definitions import Definitions, Ids
from commtrace.tables.journal.expansion import Block
from commtrace.tables.journal.replays import Replays
from commtrace.tables.journal.sets import are_among
from commtrace.tables.journal.steps import Steps

NO_TIME = np.iinfo(np.int64).min
_STATUSES = pl.DataFrame({"status": layout.STATUSES}, {"status": schema.COLLECTIVES["status"]})
_SHARED_FIELDS = {"rank": np.int32, "id": np.int64, "step": np.int32, "thread": np.uint32, "flags": np.uint8}
CAUSE_FIELDS = {"context": np.uint32, "status": np.uint8}


@dataclass(frozen=True)
class RankJournal:
    """One journal, and its place in the run."""

    rank: int
    to_unix_ns: int
    contents: Contents
    ids: Ids
    replays: Replays
    steps: Steps

    @classmethod
    def of(cls, contents: Contents, to_unix_ns: int) -> "RankJournal":
        steps = Steps(contents.header, contents.records[layout.Stream.STEPS])
        rank = max(contents.header.rank, 0)
        return cls(rank, to_unix_ns, contents, contents.ids, Replays.of(contents), steps)


class Appended(NamedTuple):
    """One journal's rows of a table. The views last until the next journal's are appended."""

    first: int
    fields: dict[str, np.ndarray]

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return self.first + np.searchsorted(self.fields["id"], ids)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table's rows for the `keys` that are among the ids, and which keys those are."""
        found = are_among(keys, self.fields["id"])
        return self.rows(keys[found]), found


class Table:
    times: tuple[str, ...]  # the first is never unknown

    def __init__(self, fields: dict[str, type], capacity: int) -> None:
        self._buffers = Buffers({**_SHARED_FIELDS, **dict.fromkeys(self.times, np.int64), **fields}, capacity)

    def __len__(self) -> int:
        return self._buffers.length

    def _append(self, source: RankJournal, records: Records, blocks: Sequence[Block] = ()) -> Appended:
        """Adds the records and the replayed rows, in order of their ids."""
        first, ids = self._buffers.length, records.ids
        if blocks:
            ids = np.sort(np.concatenate([ids, *(block.ids.ravel() for block in blocks)]), kind="stable")
        new = self._buffers.extend(len(ids))
        own = np.searchsorted(ids, records.ids) if blocks else slice(None)
        for name in new.keys() & set(records.rows.dtype.names or ()):
            new[name][own] = records.rows[name]
        new["flags"][own] &= ~np.uint8(layout.BOUNDED)
        for block in blocks:
            rows = np.searchsorted(ids, block.ids)
            for name, values in block.fields.items():
                new[name][rows] = values
        source.steps.correct(new["step"], new[self.times[0]], new["flags"])
        for name in self.times:
            unknown = new[name] == 0
            new[name] += source.to_unix_ns
            new[name][unknown] = NO_TIME
        new["rank"][:] = source.rank
        new["id"][:] = ids
        if "context" in new:
            new["context"][:] = source.ids.contexts(new["context"])
        return Appended(first, new)

    def _plain_columns(self, *names: str) -> dict[str, Column]:
        return {
            name: pl.Series(self._buffers.take(name)) for name in ("rank", "id", "step", "thread", *names)
        }

    def _cause_columns(
        self, definitions: Definitions, status: np.ndarray, names: Collection[str]
    ) -> dict[str, Column]:
        contexts = self._buffers.take("context")
        return looked_up(_STATUSES, status, names) | looked_up(definitions.contexts(), contexts, names)

    def _device_columns(self, status: np.ndarray, flags: np.ndarray) -> dict[str, Column]:
        """For a call or a replay: when it ran, and on which stream."""
        start, done, stream = map(self._buffers.take, ("start_ns", "done_ns", "stream"))
        started, ended = start != NO_TIME, (done != NO_TIME) & (status != layout.PENDING)
        on_device = started & ended & (flags & layout.DEVICE_TIMES != 0)
        device = np.subtract(done, start, out=np.zeros(len(done), np.int64), where=on_device)
        return {
            "start_ns": nullable(start, started),
            "done_ns": nullable(done, ended),
            "done_exact": pl.Series(ended & (flags & layout.EXACT_END != 0)),
            "device_ns": nullable(device, on_device),
            "_stream": nullable(stream, stream != 0),
        }


class Errors:
    """A column of error messages, null wherever none was added."""

    def __init__(self) -> None:
        self._errors: list[tuple[np.ndarray, str]] = []

    def add(self, rows: np.ndarray, message: bytes) -> None:
        self._errors.append((rows, message.decode(errors="backslashreplace")))

    def attach(self, new: Appended, messages: dict[int, bytes]) -> None:
        """Adds those of `messages`, by id, that have a row."""
        if messages:
            keys = np.array(list(messages), np.int64)
            rows, found = new.find(keys)
            for row, key in zip(rows, keys[found].tolist(), strict=True):
                self.add(row, messages[key])

    def column(self, status: np.ndarray) -> Column:
        dtype = schema.COLLECTIVES["error"]
        if not self._errors:
            return pl.lit(None, dtype)
        numbers = np.zeros(len(status), np.uint32)
        for number, (rows, _) in enumerate(self._errors, 1):
            numbers[rows] = number
        # A wait that timed out can succeed later, and its message then no longer applies.
        numbers[status == layout.DONE] = 0
        return pl.Series([None, *(message for _, message in self._errors)], dtype=dtype).gather(numbers)
