"""Decodes what has been copied of one run's journals into its tables."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from commtrace._user_files import is_users
from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.asides import Spans, stall_samples
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.device_records import Launches, StreamWaits
from commtrace.tables.journal.dropped import DroppedTotals
from commtrace.tables.journal.events import Events
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.margins import MARKED_BY, with_margins
from commtrace.tables.journal.notes import Losses, describe
from commtrace.tables.journal.records import Collectives, Redistributions
from commtrace.tables.journal.summaries import merged_outside, step_summaries
from commtrace.tables.journal.table import RankJournal
from commtrace.tables.part import Part, Ranges, meet
from commtrace.tables.text import clean

# Anchors of one monotonic clock differ a little, since the wall clock is adjusted between their readings.
_ANCHOR_TOLERANCE_NS = 50_000_000


class Clocks:
    """By rank, the number of its clock and what turns that clock's times into Unix times."""

    def __init__(self) -> None:
        self._known: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self.numbers: dict[int, int] = {}
        self.to_unix_ns: dict[int, int] = {}

    def add(self, header: Header) -> None:
        known, rank = self._known[header.clock], max(header.rank, 0)
        clock = next((c for c in known if abs(c[1] - header.to_unix_ns) <= _ANCHOR_TOLERANCE_NS), None)
        if clock is None:
            clock = sum(map(len, self._known.values())), header.to_unix_ns
            known.append(clock)
        self.numbers[rank], self.to_unix_ns[rank] = clock


class Decoder:
    """Makes one `Tables` of the contents that are added to it, in rank order."""

    def __init__(
        self,
        definitions: Definitions,
        clocks: Clocks,
        capacity: Mapping[Stream, int],
        columns: Collection[str],
        part: Part | None = None,
        outline: schema.Tables | None = None,
        summarised: Ranges | None = None,
    ) -> None:
        """`capacity` is about how many records will come. An `outline` supplies the small tables.

        With `summarised`, the summaries of all other steps are merged.
        """
        self._definitions, self._clocks, self._part, self._outline = definitions, clocks, part, outline
        self._columns = list(columns) if part is None else [*columns, "_message"]
        needed = self._columns if part is None else list(dict.fromkeys([*self._columns, *MARKED_BY]))
        self._collectives = Collectives(capacity[Stream.COLLECTIVES], needed)
        self._redistributions = Redistributions(capacity[Stream.REDISTRIBUTIONS])
        self._launches = Launches(capacity[Stream.REPLAYS])
        self._stream_waits = StreamWaits(capacity[Stream.STREAM_WAITS])
        self._spans, self._small = Spans(), SmallTables(summarised)
        self._ranks: list[dict[str, Any]] = []
        self._steps: list[np.ndarray] = []
        self._losses: list[Losses] = []
        self._ends: list[int] = []  # the id after each journal's last call

    def add(self, contents: Contents) -> None:
        header, rank = contents.header, max(contents.header.rank, 0)
        source = RankJournal.of(contents, self._clocks.to_unix_ns[rank])
        replays, steps = source.replays, source.steps
        kept = {
            Stream.COLLECTIVES: self._collectives.add(source).rows,
            Stream.REDISTRIBUTIONS: self._redistributions.add(source).rows,
            Stream.STEPS: steps.records,
            Stream.REPLAYS: self._launches.add(source).rows,
            Stream.STREAM_WAITS: self._stream_waits.add(source).rows,
        }
        self._spans.add(source)
        loss = Losses.of(rank, contents, replays, {stream: len(rows) for stream, rows in kept.items()})
        self._losses.append(loss)
        self._ranks.append(_rank_row(source, self._clocks.numbers[rank], loss))
        self._ends.append(header.written[Stream.COLLECTIVES] + replays.numberings[Stream.COLLECTIVES].total)
        matrix = steps.matrix(rank, source.to_unix_ns, kept, last_is_known=not loss.lost[Stream.STEPS])
        if contents.steps is not None:
            matrix = matrix[meet(matrix[:, 1], matrix[:, 1], contents.steps)]
        self._steps.append(matrix)
        if self._outline is None:
            self._small.add(source)

    def tables(self, world_size: int) -> schema.Tables:
        definitions, steps = self._definitions, np.concatenate(self._steps)
        empty = self._outline or self._small.tables(definitions, max(world_size, 1))
        tables = replace(
            empty,
            collectives=self._collectives.table(definitions),
            redistributions=self._redistributions.table(definitions)
            if self._redistributions
            else empty.redistributions,
            replays=self._launches.table(definitions) if self._launches else empty.replays,
            stream_waits=self._stream_waits.table() if self._stream_waits else empty.stream_waits,
            spans=self._spans.table() if self._spans else empty.spans,
            steps=pl.DataFrame(steps, schema.STEPS.names(), orient="row").cast(schema.STEPS),
            ranks=schema.from_rows(schema.RANKS, self._ranks),
            notes=tuple(describe(self._losses)),
        )
        if self._part is None:
            return tables
        tables = with_margins(tables, self._part, self._ends)
        return replace(tables, collectives=tables.collectives.select(*self._columns, "_margin"))


class SmallTables:
    """Those that do not grow with the run."""

    def __init__(self, summarised: Ranges | None = None) -> None:
        self._summarised = summarised
        self._events, self._dropped = Events(), DroppedTotals()
        self._summaries = [schema.STEP_SUMMARIES.to_frame()]
        self._frames: list[tuple] = []
        self._samples: list[tuple] = []

    def add(self, source: RankJournal) -> None:
        self._frames += _stall_frames(source)
        self._samples += stall_samples(source)
        self._events.add(source)
        history, oldest = source.contents.history, source.contents.oldest
        if history is not None:
            rows, steps = step_summaries(source.rank, source.to_unix_ns, history), self._summarised
            self._summaries.append(rows if steps is None or rows.is_empty() else merged_outside(rows, steps))
            pieces = (RankJournal.of(piece, source.to_unix_ns) for piece in oldest or ())
            self._dropped.add(source, history, [source] if oldest is None else pieces)

    def tables(self, definitions: Definitions, world_size: int) -> schema.Tables:
        return schema.Tables(
            world_size=world_size,
            collectives=schema.COLLECTIVES.to_frame(),
            groups=definitions.groups(),
            group_starts=definitions.group_starts(),
            stall_frames=pl.DataFrame(self._frames, schema.STALL_FRAMES, orient="row"),
            stall_samples=pl.DataFrame(self._samples, schema.STALL_SAMPLES, orient="row"),
            group_creations=self._events.group_creations(),
            missing_gradients=self._events.missing_gradients(),
            step_summaries=pl.concat(self._summaries),
            dropped_totals=self._dropped.table(definitions),
        )


def _rank_row(source: RankJournal, clock: int, losses: Losses) -> dict[str, Any]:
    header = source.contents.header
    return {
        "rank": source.rank,
        "host": header.host,
        "pid": header.pid,
        "ranks_per_host": header.ranks_per_host,
        "clock": clock,
        "state": header.state,
        "message": header.message,
        "start_ns": header.start_ns + source.to_unix_ns,
        "end_ns": header.end_ns + source.to_unix_ns,
        "heartbeat_period_ns": header.heartbeat_period_ns,
        "stall_after_ns": header.stall_after_ns,
        "dropped_collectives": losses.dropped[Stream.COLLECTIVES],
        "dropped_redistributions": losses.dropped[Stream.REDISTRIBUTIONS],
        "lost_collectives": losses.lost[Stream.COLLECTIVES],
        "lost_redistributions": losses.lost[Stream.REDISTRIBUTIONS],
        "_calls_before": 0,
        "_calls_after": 0,
        "_last_step": source.steps.last,
        "torch_version": header.torch,
        "path": clean(str(header.path)),
    }


def _stall_frames(source: RankJournal) -> Iterator[tuple]:
    header = source.contents.header
    for time, value in source.contents.attachments.items(Attachment.STACKS):
        if not 0 < time < layout.MAX_MONOTONIC_NS:
            continue
        fields = iter(value.decode(errors="backslashreplace").split("\0")[:-1])
        depths: dict[str, int] = {}
        for thread, file, line, function in zip(fields, fields, fields, fields, strict=False):
            depth = depths[thread] = depths.get(thread, -1) + 1
            number = (
                int(thread) if thread.isdecimal() and len(thread) <= 10 and int(thread) < 1 << 32 else None
            )
            is_user = is_users(file, header.library_roots, header.package_roots)
            yield source.rank, time + source.to_unix_ns, number, depth, f"{file}:{line}", function, is_user
