"""Decodes the journals of one run into its tables."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.asides import Spans, stall_samples
from commtrace.tables.journal.chunks import read_contents
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.device_records import Launches, StreamWaits
from commtrace.tables.journal.dropped import DroppedTotals
from commtrace.tables.journal.events import Events
from commtrace.tables.journal.graphs import read_graphs
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.history import read_history
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.notes import Losses, describe
from commtrace.tables.journal.records import Collectives, Redistributions
from commtrace.tables.journal.replays import Replays
from commtrace.tables.journal.steps import Steps
from commtrace.tables.journal.summaries import step_summaries
from commtrace.tables.journal.table import RankJournal
from commtrace.tables.text import clean

# Anchors of one monotonic clock differ a little, since the wall clock is adjusted between their readings.
_ANCHOR_TOLERANCE_NS = 50_000_000


def decode(
    headers: list[Header], columns: Collection[str], progress: Callable[[int, int], None]
) -> tuple[schema.Tables, list[CommtraceError]]:
    """The tables of a run, whose headers are in rank order, and the errors of any files skipped."""
    clocks = _clocks(headers)
    definitions = Definitions()
    collectives = Collectives(_capacity(headers, Stream.COLLECTIVES), columns)
    redistributions = Redistributions(_capacity(headers, Stream.REDISTRIBUTIONS))
    launches = Launches(_capacity(headers, Stream.REPLAYS))
    stream_waits = StreamWaits(_capacity(headers, Stream.STREAM_WAITS))
    spans, events, samples = Spans(), Events(), []
    dropped, summaries = DroppedTotals(), []
    ranks, steps, frames, losses, errors = [], [], list[tuple](), [], []
    for done, header in enumerate(headers):
        progress(done, len(headers))
        try:
            contents = read_contents(header)
            history = read_history(header)
        except CommtraceError as error:
            errors.append(error)
            continue
        rank, (clock, to_unix) = max(header.rank, 0), clocks[header]
        ids = definitions.add(rank, contents.definitions)
        replays = Replays.of(contents, read_graphs(contents.definitions, ids))
        own_steps = Steps(contents)
        source = RankJournal(rank, to_unix, contents, ids, replays, own_steps)
        kept = {
            Stream.COLLECTIVES: collectives.add(source).rows,
            Stream.REDISTRIBUTIONS: redistributions.add(source).rows,
            Stream.STEPS: own_steps.records,
            Stream.REPLAYS: launches.add(source).rows,
            Stream.STREAM_WAITS: stream_waits.add(source).rows,
        }
        loss = Losses.of(rank, contents, replays, {stream: len(rows) for stream, rows in kept.items()})
        losses.append(loss)
        ranks.append(_rank_row(source, clock, loss))
        steps.append(own_steps.matrix(rank, to_unix, kept, last_is_known=not loss.lost[Stream.STEPS]))
        frames.extend(_stall_frames(source))
        samples.extend(stall_samples(source))
        spans.add(source)
        events.add(source)
        summaries.append(step_summaries(rank, to_unix, history))
        dropped.add(source, history)
    if not ranks:
        raise errors[0]
    tables = schema.Tables(
        world_size=max(headers[0].world_size, 1),
        collectives=collectives.table(definitions),
        redistributions=redistributions.table(definitions),
        replays=launches.table(definitions),
        stream_waits=stream_waits.table(),
        groups=definitions.groups(),
        steps=pl.DataFrame(np.concatenate(steps), schema.STEPS.names(), orient="row").cast(schema.STEPS),
        ranks=schema.from_rows(schema.RANKS, ranks),
        group_starts=definitions.group_starts(),
        stall_frames=pl.DataFrame(frames, schema.STALL_FRAMES, orient="row"),
        stall_samples=pl.DataFrame(samples, schema.STALL_SAMPLES, orient="row"),
        spans=spans.table(),
        group_creations=events.group_creations(),
        missing_gradients=events.missing_gradients(),
        step_summaries=pl.concat(summaries),
        dropped_totals=dropped.table(definitions),
        notes=tuple(describe(losses)),
    )
    progress(len(headers), len(headers))
    return tables, errors


def _clocks(headers: list[Header]) -> dict[Header, tuple[int, int]]:
    """For each journal, the number of its clock and what turns that clock's times into Unix times."""
    known: dict[str, list[tuple[int, int]]] = defaultdict(list)
    clocks, count = {}, 0
    for header in headers:
        near = (c for c in known[header.clock] if abs(c[1] - header.to_unix_ns) <= _ANCHOR_TOLERANCE_NS)
        clock = next(near, None)
        if clock is None:
            clock, count = (count, header.to_unix_ns), count + 1
            known[header.clock].append(clock)
        clocks[header] = clock
    return clocks


def _capacity(headers: list[Header], stream: Stream) -> int:
    """About how many records there are. The files' sizes bound it, since a header can be damaged."""
    capacity = 0
    for header in headers:
        with suppress(OSError):
            room = header.path.stat().st_size // layout.RECORDS[stream].itemsize
            held = max(header.written[stream] - header.dropped[stream], 0)
            capacity += room if header.state == "open" else min(held, room)
    return capacity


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
        "torch_version": header.torch,
        "path": clean(str(header.path)),
    }


def _stall_frames(source: RankJournal) -> Iterator[tuple]:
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
            is_user = source.contents.header.is_users(file)
            yield source.rank, time + source.to_unix_ns, number, depth, f"{file}:{line}", function, is_user
