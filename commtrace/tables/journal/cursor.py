"""Follows the latest run in a folder while it is written, and gives a moving window of it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.files import list_files
from commtrace.tables.journal import layout
from commtrace.tables.journal.attachments import NO_VALUES
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.decode import Clocks, Decoder, SmallTables
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.header import Header, NewerFormatError, read_header
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.pieces import outline_of
from commtrace.tables.journal.places import Channels
from commtrace.tables.journal.runs import is_idle, main_run, split_runs
from commtrace.tables.journal.summaries import step_summaries
from commtrace.tables.journal.table import RankJournal
from commtrace.tables.journal.tail import Tail, identity
from commtrace.tables.part import ALL_TIME, LAST_NUMBER, Part

# The oldest share of a window is its margin, since the peers of those calls may lie before it.
_MARGIN_SHARE = 0.1
_FEWEST_CALLS_A_RANK = 64


class Cursor:
    """The window is the last `seconds` of each rank's activity, or less if that is more than `calls` in all.

    The folder need not exist yet. A journal that is already long is passed over from its oldest call.
    """

    def __init__(self, path: str | os.PathLike[str], seconds: float = 30.0, calls: int = 400_000) -> None:
        self.path, self.seconds, self.calls = Path(path), seconds, calls
        self.run = 0  # how many it has followed
        self.replaced: schema.Tables | None = None  # the last window of a run that the last poll left
        self._listed: dict[Path, Header] = {}
        self._signature: object = None
        self._followed: _Run | None = None

    @property
    def headers(self) -> dict[int, Header]:
        """By rank, as of the last poll."""
        return {rank: tail.header for rank, tail in self._followed.tails.items()} if self._followed else {}

    @property
    def behind(self) -> bool:
        """Whether the last poll left records for the next, so that the window is not the present."""
        return self._followed is not None and any(tail.behind for tail in self._followed.tails.values())

    def poll(self) -> None:
        """Copies what is new, and decodes nothing. It raises only for a journal of a newer format."""
        self.replaced = None
        known = {identity(header) for header in self._listed.values()}
        self._list()
        listed = {
            identity(header): header for header in sorted(self._listed.values(), key=lambda h: h.end_ns)
        }
        if (headers := self._chosen_run()) is not None:
            self._turn_to(headers, listed, known)
        if self._followed:
            self._followed.poll(listed, self.calls, self.seconds)

    def window(self, calls: int | None = None) -> schema.Tables | None:
        """With each rank's last calls, its last in each group, its unfinished ones and its latest stacks.

        `calls` asks for a shorter one. Its `dropped_collectives` are only those that the cursor never saw.
        """
        most = self.calls if calls is None else min(calls, self.calls)
        return self._followed.window(most, self.seconds) if self._followed else None

    def news(self) -> schema.Tables | None:
        """The rows that the last poll found new or changed, and the `dropped_totals` of ranks that it met.

        Ranks without news may be left out of its `ranks` and notes.
        """
        return self._followed.news() if self._followed else None

    def summaries(self) -> pl.DataFrame:
        """Each rank's last few hundred rows of `step_summaries`, on its monotonic clock."""
        tails = self._followed.tails if self._followed else {}
        own = (step_summaries(rank, 0, tail.summaries()) for rank, tail in tails.items())
        return pl.concat([schema.STEP_SUMMARIES.to_frame(), *own])

    def _list(self) -> None:
        try:
            files = [
                file
                for file in list_files(self.path)
                if file == self.path or file.suffix.lower() == layout.SUFFIX
            ]
        except CommtraceError:
            files = []
        before, self._listed = self._listed, {}
        for file in files:
            try:
                is_final = file in before and before[file].state != "open"
                self._listed[file] = before[file] if is_final else read_header(file)
            except NewerFormatError:
                raise
            except CommtraceError:
                continue  # its header may not be written yet

    def _chosen_run(self) -> list[Header] | None:
        """None if nothing has happened that could change the choice."""
        signature = [
            (path, h.rank, h.world_size, h.state, is_idle(h), h.calls > 0) for path, h in self._listed.items()
        ]
        is_settled = self._followed and len(self._followed.tails) >= min(
            self._followed.world_size, len(signature)
        )
        if not signature or (signature == self._signature and is_settled):
            return None
        self._signature = signature
        runs = split_runs(self._listed.values())
        return runs[main_run(runs)] if runs else None

    def _turn_to(self, headers: list[Header], listed: dict[tuple, Header], known: set[tuple]) -> None:
        old, chosen = self._followed, {identity(header) for header in headers}
        if old is None or chosen.isdisjoint(old.identities()):
            if old and chosen <= known and listed.keys().isdisjoint(old.identities()):
                return  # its journals were removed, which makes no older run new
            # A process that only started the ranks was no run of its own.
            if old is None or not all(is_idle(tail.header) for tail in old.tails.values()):
                self.run += 1
                if old:
                    old.poll(listed, self.calls, self.seconds)
                    self.replaced = old.window(self.calls, self.seconds)
            old = self._followed = _Run()
        old.set_ranks(headers, listed)


class _Run:
    def __init__(self) -> None:
        self.tails: dict[int, Tail] = {}  # in rank order
        self.world_size = 1
        self._definitions, self._clocks = Definitions(), Clocks()
        self._channels = Channels(self._definitions)
        self._polled: set[Tail] = set()
        self._met: list[Tail] = []  # by the last poll
        self._cache: dict[str, tuple[list[object], schema.Tables]] = {}

    def identities(self) -> set[tuple]:
        return {identity(tail.header) for tail in self.tails.values()}

    def set_ranks(self, headers: list[Header], listed: dict[tuple, Header]) -> None:
        """A rank whose journal has become unreadable keeps what it has."""
        known = {identity(tail.header): tail for tail in self.tails.values()}
        tails = {rank: tail for rank, tail in self.tails.items() if identity(tail.header) not in listed}
        for header in headers:
            tail = known.get(identity(header)) or Tail(header, self._definitions, self._channels)
            tails[max(header.rank, 0)] = tail
            self._clocks.add(header)
        self.tails, self.world_size = dict(sorted(tails.items())), headers[0].world_size

    def poll(self, listed: dict[tuple, Header], calls: int, seconds: float) -> None:
        self._met = [tail for tail in self.tails.values() if tail not in self._polled]
        self._polled = set(self.tails.values())
        for tail in self.tails.values():
            tail.poll(listed.get(identity(tail.header)), self._share(calls), round(seconds * 1e9))
        # A process may have joined its group since the folder was listed.
        for tail in self.tails.values():
            if max(tail.header.rank, 0) not in self._clocks.numbers:
                self._clocks.add(tail.header)

    def _share(self, calls: int) -> int:
        return max(calls // len(self.tails), _FEWEST_CALLS_A_RANK)

    def window(self, calls: int, seconds: float) -> schema.Tables:
        tails = list(self.tails.values())
        ends = [tail.held.last_activity_ns for tail in tails]
        # All get the length of the busiest, or the others' calls would lack its rows.
        cuts = [tail.held.start_of_last(self._share(calls)) for tail in tails]
        lengths = (
            end - cut
            for tail, end, cut in zip(tails, ends, cuts, strict=True)
            if cut > tail.held.complete_from_ns
        )
        length = min([round(seconds * 1e9), *lengths])
        contents, times = [], {}
        for tail, end, cut in zip(tails, ends, cuts, strict=True):
            start, rank = max(end - length, cut), max(tail.header.rank, 0)
            contents.append(tail.window(start))
            first = _after_margin(contents[-1], start, end) + self._clocks.to_unix_ns[rank]
            times[rank] = first if start > tail.header.start_ns else ALL_TIME[0], ALL_TIME[1]
        return self._decoded(contents, Part(times=times, unfinished=True, continues=True), self._outline())

    def news(self) -> schema.Tables:
        def oldest() -> Iterable[Contents]:
            for journal in filter(None, (tail.began_with for tail in self._met)):
                with suppress(CommtraceError):
                    yield outline_of(journal)

        outline = self._with_groups(schema.Tables(self.world_size, schema.COLLECTIVES.to_frame()))
        if any(tail.began_with for tail in self._met):
            with suppress(CommtraceError):
                outline = replace(outline, dropped_totals=self._small_tables(oldest()).dropped_totals)
        tails = [tail for tail in self.tails.values() if tail.has_news or tail in self._met]
        contents = [tail.news() for tail in tails or list(self.tails.values())[:1]]
        return self._decoded(contents, Part(steps=((0, LAST_NUMBER),)), outline)

    def _decoded(self, contents: list[Contents], part: Part, outline: schema.Tables) -> schema.Tables:
        capacity = {
            stream: sum(len(own.records[stream].ids) for own in contents) for stream in layout.RECORDS
        }
        names = schema.COLLECTIVES.names()
        decoder = Decoder(self._definitions, self._clocks, capacity, names, part, outline)
        for own in contents:
            decoder.add(own)
        return decoder.tables(self.world_size)

    def _outline(self) -> schema.Tables:
        """Stacks are slow to decode and seldom change, and samples change only in a stall."""
        tails = self.tails.values()
        rest = self._cached(
            "by time", [t.by_time for t in tails], lambda tail: tail.small(tail.by_time, Stream.STEPS)
        )
        records: list[object] = [tail.held.records[Stream.SAMPLES] for tail in tails]
        samples = self._cached("samples", records, lambda tail: tail.small(NO_VALUES, Stream.SAMPLES))
        return self._with_groups(replace(rest, stall_samples=samples.stall_samples))

    def _with_groups(self, tables: schema.Tables) -> schema.Tables:
        groups, starts = self._definitions.groups(), self._definitions.group_starts()
        return replace(tables, world_size=max(self.world_size, 1), groups=groups, group_starts=starts)

    def _cached(self, name: str, sources: list[object], copy: Callable[[Tail], Contents]) -> schema.Tables:
        """Decoded again only when one of the `sources` is another object."""
        if name not in self._cache or list(map(id, self._cache[name][0])) != list(map(id, sources)):
            self._cache[name] = sources, self._small_tables(map(copy, self.tails.values()))
        return self._cache[name][1]

    def _small_tables(self, contents: Iterable[Contents]) -> schema.Tables:
        small = SmallTables()
        for own in contents:
            small.add(RankJournal.of(own, self._clocks.to_unix_ns[max(own.header.rank, 0)]))
        return small.tables(self._definitions, max(self.world_size, 1))


def _after_margin(window: Contents, start_ns: int, end_ns: int) -> int:
    """The margin goes on to the next step, unless that would leave less than half."""
    least = start_ns + round(_MARGIN_SHARE * (end_ns - start_ns))
    steps: np.ndarray = window.records[Stream.STEPS].rows["start_ns"]
    early = steps[(steps >= least) & (steps <= (start_ns + end_ns) // 2)]
    return int(early[0]) if len(early) else least
