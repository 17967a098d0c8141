"""Makes some of a journal's records into contents that decode as they do in the whole."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import JournalFile, Records
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.history import COUNTED_STREAMS, History, read_history
from commtrace.tables.journal.index import ORDER, Journal
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.sets import distinct
from commtrace.tables.part import Ranges, meet, merged


def completed(
    journal: Journal, file: JournalFile, own: dict[Stream, Records], steps: Ranges = ()
) -> Contents:
    """Those records, with their attachments and what numbers them, and with the records of `steps`."""
    records = {stream: own.get(stream, Records.none(stream)) for stream in (*ORDER, Stream.SAMPLES)}
    attachments, shown = journal.attached_to(file, records), records[Stream.REPLAYS].ids

    # A record's id in the table depends on the replay before it. The last one tells how many calls there are.
    index = journal.streams[Stream.REPLAYS]
    chunks = np.arange(len(index.chunks)) == len(index.chunks) - 1
    for counter, ids in numbered_by_replays(records):
        before = index.marks[counter][:-1].searchsorted(ids, "right") - 1
        chunks[before[before >= 0]] = True
    records[Stream.REPLAYS] = records[Stream.REPLAYS].including(journal.records(file, Stream.REPLAYS, chunks))

    # A step's own record may correct the numbers of its calls. The last one tells where the journal ends.
    numbers = distinct(np.concatenate([records[stream].rows["step"] for stream in ORDER])).astype(np.int64)
    numbers = numbers[~meet(numbers, numbers, steps)]
    index = journal.streams[Stream.STEPS]
    ranges = merged((*steps, *((number - 1, number) for number in numbers.tolist())))
    chunks = index.meeting(ranges, 0, layout.MAX_MONOTONIC_NS)
    chunks[-1:] = True
    records[Stream.STEPS] = journal.records(file, Stream.STEPS, chunks)
    return replace(journal.contents(file, records, attachments), replays=shown)


def numbered_by_replays(records: dict[Stream, Records]) -> Iterator[tuple[str, np.ndarray]]:
    """Ids among the records, each sort with the field by which a replay counts those before it."""
    calls, waits = records[Stream.COLLECTIVES], records[Stream.STREAM_WAITS]
    yield "collective_records", np.append(calls.ids, waits.rows["collective_id"])
    yield (
        "redistribution_records",
        np.append(records[Stream.REDISTRIBUTIONS].ids, calls.rows["redistribution_id"]),
    )


def outline_of(journal: Journal) -> Contents:
    """What fills the tables that stay small."""
    by_time = journal.attachments.by_time
    events = (value for _, value in by_time.items(Attachment.EVENT) if len(value) >= layout.EVENT_HEAD.size)
    steps = merged(tuple((step - 1, step) for step, *_ in map(layout.EVENT_HEAD.unpack_from, events)))
    with journal.opened() as file:
        samples = {Stream.SAMPLES: journal.records(file, Stream.SAMPLES, slice(None))}
        contents = completed(journal, file, samples, steps)
    history = read_history(journal.header)
    return replace(contents, attachments=by_time, steps=(), history=history, oldest=_oldest(journal, history))


def _oldest(journal: Journal, history: History) -> Iterator[Contents]:
    """The records that the history counts or the tables leave out, and the calls that belong to those."""
    until_ns = 0
    with journal.opened() as file:
        for stream in (Stream.REDISTRIBUTIONS, Stream.REPLAYS):
            first = max(
                journal.header.dropped[stream], journal.first_kept[stream] * (stream == Stream.REPLAYS)
            )
            times = journal.with_ids(file, stream, np.array([first])).rows[ORDER[stream]]
            until_ns = int(times.max(initial=until_ns)) if first else until_ns
        for stream in COUNTED_STREAMS:
            index = journal.streams[stream]
            is_old = (index.first_ids < history.counted.get(stream, 0)) | (
                index.marks["time"][:-1] <= until_ns
            )
            size = journal.block_chunks(stream)
            for start in range(0, int(np.flatnonzero(is_old).max(initial=-1)) + 1, size):
                records = journal.records(file, stream, slice(start, start + size))
                yield completed(journal, file, {stream: records})
