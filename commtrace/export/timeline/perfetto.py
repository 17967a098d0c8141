"""Writes a timeline as Perfetto's protobuf."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

import polars as pl
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    CounterDescriptor,
    InternedData,
    Trace,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)

from commtrace.export.timeline.model import Batch, Counter, Lanes, Timeline

_SEQUENCE = 1
_MOST_INTERNED = 100_000


def write_perfetto(timeline: Timeline, file: BinaryIO) -> None:
    # Timestamps are unsigned.
    writer = _Writer(file, origin_ns=min(timeline.start_ns, 0))
    # Perfetto orders processes by their number of slices. It keeps a given order only under a plain track.
    root = writer.add_track("ranks", None)
    for rank in timeline.ranks:
        parent = writer.add_track(f"rank {rank.number}", root)
        for track in rank.tracks:
            writer.write_lanes(track, parent)
        for counter in rank.counters:
            writer.write_counter(counter, parent)


class _Writer:
    """Appends `Trace` messages to a file. Laid end to end, they are one trace."""

    def __init__(self, file: BinaryIO, origin_ns: int) -> None:
        self._file = file
        self._origin_ns = origin_ns
        self._uuids = itertools.count(1)
        self._iids: dict[tuple[str, str], int] = {}
        self._new_strings = InternedData()
        self._forget_strings()

    def add_track(self, name: str, parent: int | None, **fields: Any) -> int:
        uuid = next(self._uuids)
        descriptor = TrackDescriptor(
            uuid=uuid, name=name, parent_uuid=parent, sibling_order_rank=uuid, **fields
        )
        descriptor.child_ordering = TrackDescriptor.EXPLICIT
        self._write_packet(track_descriptor=descriptor)
        return uuid

    def write_counter(self, counter: Counter, parent: int) -> None:
        unit = CounterDescriptor(unit=CounterDescriptor.UNIT_SIZE_BYTES)
        uuid = None
        for samples in counter.batches:
            uuid = uuid or self.add_track(counter.name, parent, counter=unit)
            trace = Trace()
            for time_ns, value in zip(samples["time_ns"], samples["value"], strict=True):
                self._add_event(trace, time_ns, uuid, TrackEvent.TYPE_COUNTER).counter_value = value
            self._file.write(trace.SerializeToString())

    def write_lanes(self, track: Lanes, parent: int) -> None:
        lanes: list[tuple[int, list[int]]] = []  # each one's uuid, and the ends of its open slices

        def close_until(trace: Trace, time_ns: float, uuid: int, open_ends: list[int]) -> None:
            # At equal times Perfetto keeps the file's order, so an end must precede the next begin.
            while open_ends and open_ends[-1] <= time_ns:
                self._add_event(trace, open_ends.pop(), uuid, TrackEvent.TYPE_SLICE_END)

        for batch in track.batches:
            while len(lanes) < batch.lanes:
                # Lanes share their track's name, by which the UI merges them.
                lanes.append((self.add_track(track.name, parent), []))
            arrows = defaultdict(list)
            for position, arrow, role in batch.arrows.iter_rows():
                arrows[position].append((arrow, role))
            trace = Trace()
            rows = zip(*batch.slices.select("lane", "start_ns", "end_ns"), self._describe(batch), strict=True)
            for position, (lane, start_ns, end_ns, description) in enumerate(rows):
                uuid, open_ends = lanes[lane]
                close_until(trace, start_ns, uuid, open_ends)
                kind = TrackEvent.TYPE_SLICE_BEGIN if end_ns > start_ns else TrackEvent.TYPE_INSTANT
                event = self._add_event(trace, start_ns, uuid, kind)
                event.MergeFromString(description)
                for arrow, role in arrows.get(position, ()):
                    (event.flow_ids if role == "leaves" else event.terminating_flow_ids).append(arrow)
                if end_ns > start_ns:
                    open_ends.append(end_ns)
            self._file.write(trace.SerializeToString())
        trace = Trace()
        for uuid, open_ends in lanes:
            close_until(trace, float("inf"), uuid, open_ends)
        self._file.write(trace.SerializeToString())

    def _add_event(self, trace: Trace, time_ns: int, uuid: int, kind: Any) -> TrackEvent:
        packet = trace.packet.add()
        packet.timestamp = time_ns - self._origin_ns
        packet.trusted_packet_sequence_id = _SEQUENCE
        packet.sequence_flags = TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
        event = packet.track_event
        event.type = kind
        event.track_uuid = uuid
        return event

    def _describe(self, batch: Batch) -> Iterator[bytes]:
        """Each slice's name, category and arguments, as a serialised `TrackEvent`.

        Serialised messages merge when they are joined, so each distinct value of a column is encoded once.
        """
        if len(self._iids) > _MOST_INTERNED:
            self._forget_strings()
        labels = list(zip(batch.slices["name"], batch.slices["category"], strict=True))
        encoded = {
            (name, category): TrackEvent(
                name_iid=self._intern("event_names", name),
                category_iids=[self._intern("event_categories", category)],
            ).SerializeToString()
            for name, category in dict.fromkeys(labels)
        }
        columns = [map(encoded.__getitem__, labels)]
        columns += [self._encode(column) for column in batch.arguments if column.null_count() < len(column)]
        self._write_packet(interned_data=self._new_strings)
        self._new_strings = InternedData()
        return map(b"".join, zip(*columns, strict=True))

    def _encode(self, column: pl.Series) -> "map[bytes]":
        event = TrackEvent()
        annotation = event.debug_annotations.add(name_iid=self._intern("debug_annotation_names", column.name))
        values = column.to_list()
        encoded: dict[Any, bytes] = {None: b"", (): b""}
        if column.dtype.is_nested():
            values = [tuple(value) if isinstance(value, list) else value for value in values]
        for value in dict.fromkeys(values):
            if value not in encoded:
                self._assign(annotation, value)
                encoded[value] = event.SerializeToString()
        return map(encoded.__getitem__, values)

    def _assign(self, annotation: Any, value: Any) -> None:
        kind = type(value)
        if kind is int and value < 1 << 63:
            annotation.int_value = value
        elif kind is bool:
            annotation.bool_value = value
        elif kind is float:
            annotation.double_value = value
        elif kind is tuple:
            annotation.ClearField("array_values")
            for item in value:
                self._assign(annotation.array_values.add(), item)
        else:
            annotation.string_value_iid = self._intern("debug_annotation_string_values", str(value))

    def _intern(self, table: str, text: str) -> int:
        if (table, text) not in self._iids:
            iid = self._iids[table, text] = len(self._iids) + 1
            if table == "debug_annotation_string_values":
                self._new_strings.debug_annotation_string_values.add(iid=iid, str=text.encode())
            else:
                getattr(self._new_strings, table).add(iid=iid, name=text)
        return self._iids[table, text]

    def _forget_strings(self) -> None:
        self._iids.clear()
        flags = TracePacket.SEQ_INCREMENTAL_STATE_CLEARED | TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
        self._write_packet(sequence_flags=flags)

    def _write_packet(self, **fields: Any) -> None:
        packet = TracePacket(trusted_packet_sequence_id=_SEQUENCE, **fields)
        self._file.write(Trace(packet=[packet]).SerializeToString())
