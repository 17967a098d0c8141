"""One journal's steps."""

import numpy as np

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Records
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.layout import Stream


class Steps:
    def __init__(self, header: Header, records: Records) -> None:
        self._header, rows = header, records.rows
        start, end = rows["start_ns"], rows["end_ns"]
        is_timed = (start > 0) & (start <= end) & (end < layout.MAX_MONOTONIC_NS)
        self.records = rows = rows[is_timed & (rows["step"] < (1 << 31) - 1)]
        if self._header.explicit_steps:
            rows = rows[rows["flags"] & layout.EXPLICIT_STEP != 0]
        # Each part of an optimizer's step writes the step again.
        is_repeat = np.diff(rows["step"].astype(np.int64), prepend=-1) == 0
        is_last = np.append(~is_repeat[1:], True)[: len(rows)]
        self._counted, self._extended = rows[is_last], rows[is_last & is_repeat]

    @property
    def last(self) -> int | None:
        return int(self._counted["step"][-1]) if len(self._counted) else None

    def during(self, start_ns: int, end_ns: int) -> np.ndarray:
        """The numbers of those that overlap that time, with the one that has not ended."""
        rows, last = self._counted, self.last
        numbers = rows["step"][(rows["start_ns"] < end_ns) & (rows["end_ns"] >= start_ns)].astype(np.int64)
        if last is None or rows["end_ns"][-1] < end_ns:
            return np.append(numbers, 0 if last is None else last + 1)
        return numbers

    def correct(self, steps: np.ndarray, times: np.ndarray, flags: np.ndarray) -> None:
        """Changes the numbers that records were given before it was known where their steps end."""
        if self._header.explicit_steps:
            steps[flags & layout.EXPLICIT_STEP == 0] = 0
        elif len(self._extended):
            ended = self._extended[
                self._extended["end_ns"].searchsorted(times).clip(max=len(self._extended) - 1)
            ]
            steps -= (times <= ended["end_ns"]) & (steps == ended["step"] + 1)

    def matrix(
        self, rank: int, to_unix_ns: int, kept: dict[Stream, np.ndarray], *, last_is_known: bool
    ) -> np.ndarray:
        """With the columns of the steps table. `kept` are the journal's records."""
        header, rows = self._header, self._counted
        steps = np.ones((len(rows) + 1, len(schema.STEPS)), np.int64)
        steps[:-1, 1:4] = np.column_stack([rows["step"].astype(np.int64), rows["start_ns"], rows["end_ns"]])
        number, start = (steps[-2, 1] + 1, steps[-2, 3]) if len(rows) else (0, header.start_ns)
        end = max(start, header.end_ns)
        if header.state == "open":  # its last records can be later than its last heartbeat
            times = [
                kept[s][name]
                for s in (Stream.COLLECTIVES, Stream.REPLAYS)
                for name in ("issue_ns", "done_ns")
            ]
            times += [kept[Stream.REDISTRIBUTIONS][name] for name in ("start_ns", "end_ns")]
            end = max(column.max(initial=end) for column in times)
        steps[-1, 1:] = number, start, end, False
        steps[:, 0] = rank
        steps[:, 2:4] += to_unix_ns
        return steps if last_is_known else steps[:-1]
