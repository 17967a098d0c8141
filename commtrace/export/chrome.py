"""Writes a timeline as Chrome's trace event JSON. A rank is a process, and each lane a thread of it."""

import gzip
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import polars as pl

from commtrace.export.timeline import Batch, Rank, Timeline

_COUNTER_BATCH = 65_536


def write_chrome(timeline: Timeline, file: BinaryIO | gzip.GzipFile) -> None:
    # Times are microseconds in doubles, which cannot hold an epoch's nanoseconds.
    head = f'{{"displayTimeUnit": "ns", "baseTimeNanoseconds": {timeline.start_ns}, "traceEvents": [\n'
    file.write(head.encode())
    tids = itertools.count(timeline.last_rank + 1)
    separator = b""
    for rank in timeline.ranks:
        for events in _rank_events(timeline, rank, tids):
            file.write(separator)
            file.write(events.encode())
            separator = b",\n"
    file.write(b"\n]}\n")


def write_chrome_gzip(timeline: Timeline, file: BinaryIO) -> None:
    with gzip.GzipFile(filename="", mode="wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
        write_chrome(timeline, compressed)


def _rank_events(timeline: Timeline, rank: Rank, tids: Iterator[int]) -> Iterator[str]:
    def metadata(kind: str, tid: int, **arguments: Any) -> str:
        return json.dumps({"ph": "M", "name": kind, "pid": rank.number, "tid": tid, "args": arguments})

    # Chrome follows the sort index. Perfetto ignores it and compares names, so the number is padded.
    yield metadata("process_name", 0, name=f"rank {rank.number:0{len(str(timeline.last_rank))}}")
    yield metadata("process_sort_index", 0, sort_index=rank.number)
    for track in rank.tracks:
        for lane in track.lanes():
            tid = next(tids)
            yield metadata("thread_name", tid, name=track.name)
            yield metadata("thread_sort_index", tid, sort_index=tid)
            for batch in lane:
                yield _slice_events(batch, timeline.start_ns, rank.number, tid)
    for counter in rank.counters:
        event = pl.struct(
            ph=pl.lit("C"),
            name=pl.lit(counter.name),
            pid=rank.number,
            ts=(pl.col("time_ns") - timeline.start_ns) / 1000,
            args=pl.struct(bytes="value"),
        )
        for samples in counter.samples.iter_slices(_COUNTER_BATCH):
            yield samples.select(event.struct.json_encode().str.join(",\n")).item()


def _slice_events(batch: Batch, base_ns: int, pid: int, tid: int) -> str:
    start, end = pl.col("start_ns") - base_ns, pl.col("end_ns") - base_ns
    slices = batch.slices.with_row_index("slice")
    fields = [pl.col("name"), pl.col("category").alias("cat")]
    used = [column for column in batch.arguments if column.null_count() < len(column)]
    if used:
        slices = slices.with_columns(args=pl.DataFrame(used).to_struct())
        fields.append(pl.col("args"))
    event = pl.struct(
        pl.lit("X").alias("ph"), *fields, pid=pid, tid=tid, ts=start / 1000, dur=(end - start) / 1000
    )
    arrow = pl.struct(
        ph=pl.when(pl.col("role") == "leaves").then(pl.lit("s")).otherwise(pl.lit("f")),
        bp=pl.lit("e"),
        name=pl.lit("arrow"),
        cat=pl.lit("arrow"),
        id="id",
        pid=pid,
        tid=tid,
        ts=start / 1000,
    )
    arrows = batch.arrows.join(slices.select("slice", "start_ns"), on="slice")
    # An arrow's end binds to the innermost open slice, so it comes right after its own.
    events = pl.concat(
        frame.select("slice", text=fields.struct.json_encode())
        for frame, fields in ((slices, event), (arrows, arrow))
    )
    return events.sort("slice", maintain_order=True).select(pl.col("text").str.join(",\n")).item()
