"""Writes a timeline as Chrome's trace event JSON. A rank is a process, and each lane a thread of it."""

import gzip
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import polars as pl

from commtrace.export.timeline.model import Batch, Rank, Timeline


def write_chrome(timeline: Timeline, file: BinaryIO | gzip.GzipFile) -> None:
    # Times are microseconds in doubles, which cannot hold an epoch's nanoseconds.
    head = f'{{"displayTimeUnit": "ns", "baseTimeNanoseconds": {timeline.start_ns}, "traceEvents": [\n'
    file.write(head.encode())
    tids = itertools.count(timeline.last_rank + 1)
    separator = b""
    for rank in timeline.ranks:
        for events in _rank_events(timeline, rank, tids):
            file.write(separator)
            file.write(events)
            separator = b",\n"
    file.write(b"\n]}\n")


def write_chrome_gzip(timeline: Timeline, file: BinaryIO) -> None:
    with gzip.GzipFile(filename="", mode="wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
        write_chrome(timeline, compressed)


def _rank_events(timeline: Timeline, rank: Rank, tids: Iterator[int]) -> Iterator[bytes]:
    def metadata(kind: str, tid: int, **arguments: Any) -> bytes:
        event = {"ph": "M", "name": kind, "pid": rank.number, "tid": tid, "args": arguments}
        return json.dumps(event).encode()

    # Chrome follows the sort index. Perfetto ignores it and compares names, so the number is padded.
    yield metadata("process_name", 0, name=f"rank {rank.number:0{len(str(timeline.last_rank))}}")
    yield metadata("process_sort_index", 0, sort_index=rank.number)
    for track in rank.tracks:
        lane_tids: list[int] = []
        for batch in track.batches:
            for tid in itertools.islice(tids, batch.lanes - len(lane_tids)):
                lane_tids.append(tid)
                yield metadata("thread_name", tid, name=track.name)
                yield metadata("thread_sort_index", tid, sort_index=tid)
            yield _events(batch, timeline.start_ns, rank.number, lane_tids[0])
    for counter in rank.counters:
        event = pl.struct(
            ph=pl.lit("C"),
            name=pl.lit(counter.name),
            pid=rank.number,
            ts=(pl.col("time_ns") - timeline.start_ns) / 1000,
            args=pl.struct(bytes="value"),
        )
        for samples in counter.batches:
            yield _joined(samples.select(event.struct.json_encode()).to_series())


def _events(batch: Batch, base_ns: int, pid: int, first_tid: int) -> bytes:
    slices = batch.slices.with_row_index("slice").with_columns(
        ts=(pl.col("start_ns") - base_ns) / 1000,
        dur=(pl.col("end_ns") - pl.col("start_ns")) / 1000,
        pid=pid,
        tid=pl.col("lane") + first_tid,
    )
    # Apart, so that a slice does not carry a null for each argument of the other categories.
    events = [_slice_events(alike, batch.arguments) for alike in slices.partition_by("category")]
    arrow = pl.struct(
        "id",
        "pid",
        "tid",
        "ts",
        ph=pl.when(pl.col("role") == "leaves").then(pl.lit("s")).otherwise(pl.lit("f")),
        bp=pl.lit("e"),
        name=pl.lit("arrow"),
        cat=pl.lit("arrow"),
    )
    events.append(batch.arrows.join(slices, on="slice").select("slice", text=arrow.struct.json_encode()))
    # An arrow's end binds to the innermost open slice, so it comes right after its own.
    return _joined(pl.concat(events).sort("slice", maintain_order=True)["text"])


def _slice_events(slices: pl.DataFrame, arguments: pl.DataFrame) -> pl.DataFrame:
    events = slices.select("name", "pid", "tid", "ts", "dur", ph=pl.lit("X"), cat="category")
    columns = arguments[slices["slice"]] if arguments.width else ()
    if known := [column for column in columns if column.null_count() < len(column)]:
        events = events.with_columns(args=pl.DataFrame(known).to_struct())
    return slices.select("slice", text=events.to_struct().struct.json_encode())


def _joined(events: pl.Series) -> bytes:
    return events.str.join(",\n").cast(pl.Binary).item()
