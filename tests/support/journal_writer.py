"""Writes journals without torch, for tests and benchmarks that need runs with a known truth.

It follows docs/journal-format.md and shares no code with the reader, so each checks the other.

    with JournalWriter(folder, rank=0, world_size=2) as journal:
        site = journal.site("all_reduce", group=journal.group("0", [0, 1]))
        context = journal.context(module="mlp", stack=["train.py:7"])
        journal.collective(site=site, context=context, issue_ns=T0 + 5, done_ns=T0 + 9, in_numel=4)
        journal.collectives(site=site, issue_ns=array, done_ns=array + 3, seq=numbers)  # many at once

Times are on the monotonic clock, which by default is `T0` when the journal begins and `UNIX_T0` in Unix time.
"""

import json
import math
import struct
from collections import Counter
from pathlib import Path

import numpy as np

T0 = 1_000 * 10**9
UNIX_T0 = 1_750_000_000 * 10**9

_STATES = {"open": 0, "closed": 1, "raised": 2, "stopped": 3}
_STATUSES = {"pending": 0, "done": 1, "failed": 2}
_FLAGS = ("explicit_step", "done_exact", "on_device", "waiting", "abandoned")
_COLLECTIVE = np.dtype(
    [(name, "<i8") for name in ("issue_ns", "start_ns", "done_ns", "wait_ns", "blocked_ns")]
    + [(name, "<i8") for name in ("in_numel", "out_numel", "seq", "redistribution_id")]
    + [("site", "<u4"), ("context", "<u4"), ("peer", "<i4"), ("tag", "<i4")]
    + [("step", "<u4"), ("thread", "<u4"), ("status", "<u2"), ("stream", "<u2"), ("flags", "<u4")]
)
_REDISTRIBUTION = np.dtype(
    [(name, "<i8") for name in ("start_ns", "end_ns", "input_id", "output_id", "input_version")]
    + [(name, "<u4") for name in ("layout", "context", "step", "thread", "digest")]
    + [("status", "u1"), ("flags", "u1"), ("dimensions", "<i2"), ("shape", "<u4", (6,))]
)
_COLLECTIVES, _REDISTRIBUTIONS, _STEPS, _ATTACHMENTS, _DEFINITIONS, _REPLAYS, _STREAM_WAITS = range(1, 8)
_SPANS, _SAMPLES, _HISTORY = 8, 9, 10
_RECORD_SIZES = {_COLLECTIVES: 104, _REDISTRIBUTIONS: 88, _STEPS: 24, _REPLAYS: 88}
_RECORD_SIZES |= dict.fromkeys((_STREAM_WAITS, _SPANS, _SAMPLES), 40)
_SPAN_KINDS = {"forward": 0, "backward": 1, "optimizer": 2, "gc": 3, "data": 4}
_SUMMARY = (
    *(
        "steps",
        "length_ns",
        "longest_step",
        "longest_step_ns",
        "least_work_ns",
        "most_work_ns",
        "calls",
        "bytes",
    ),
    *("redistributions", "time_ns", "untimed_calls", "blocked_ns", "held_ns", "replay_ns"),
    *(f"{kind}_ns" for kind in _SPAN_KINDS),
)


def _encode(text):
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def _numbers(values):
    return np.asarray(values, "<i8").tobytes()


def _varints(numbers):
    data = bytearray()
    for number in numbers:
        rest = int(number) % 2**64
        while rest >= 128:
            data.append(rest & 127 | 128)
            rest >>= 7
        data.append(rest)
    return bytes(data)


def _packed(splits):
    if splits is None:
        return [0, 0, 0]
    splits = list(map(int, splits))
    least = min(splits, default=0)
    unit = math.gcd(*(split - least for split in splits))
    return [len(splits) + 1, least, unit, *((split - least) // unit for split in splits if unit)]


def _list(items):
    return [-1] if items is None else [len(items), *items]


def _status(status):
    return _STATUSES[status] if isinstance(status, str) else status


class JournalWriter:
    """One process's journal. Its attributes may be changed until `close` writes the file.

    `process` overrides keys of the header's process object, such as `clock`, `host`, `job` or `attempt`.
    `unix_start_ns` is what the wall clock read at `start_ns`. `end_ns` defaults to the last record's time.
    """

    def __init__(
        self,
        folder,
        rank,
        world_size,
        *,
        start_ns=T0,
        unix_start_ns=None,
        end_ns=None,
        state="closed",
        message="",
        heartbeat_period_ns=10**9,
        stall_after_ns=60 * 10**9,
        explicit_steps=False,
        chunk_size=65536,
        size_limit=1 << 30,
        version=2,
        **process,
    ):
        self.rank, self.world_size = rank, world_size
        self.start_ns, self.end_ns = start_ns, end_ns
        self.unix_start_ns = UNIX_T0 + start_ns - T0 if unix_start_ns is None else unix_start_ns
        self.state, self.message = state, message
        self.heartbeat_period_ns, self.stall_after_ns = heartbeat_period_ns, stall_after_ns
        self.explicit_steps, self.chunk_size, self.version = explicit_steps, chunk_size, version
        self.size_limit = size_limit
        self.process = {
            "host": "host",
            "pid": 1000 + rank,
            "torch": "2.13.0",
            "commtrace": "0",
            "clock": "boot",
            "job": "",
            "launcher": None,
            "attempt": 0,
            "ordinal": 0,
            "process_start_ns": self.unix_start_ns,
            "library_roots": ["/lib/python/", "/lib/python/site-packages/torch/"],
            "package_roots": ["/lib/python/site-packages/"],
            **process,
        }
        name = f"rank{rank}-{self.unix_start_ns}-{self.process['pid']}-{self.process['ordinal']}.ctj"
        self.path = Path(folder) / name
        self._chunks = []  # each is [stream, id of its first record, body], in the order begun
        self._current, self._finished = {}, []
        self._written, self._dropped, self._defined = Counter(), Counter(), Counter()
        self._ids = {}
        self._graphs = {}  # the number of calls and of redistributions in each
        self._replayed = np.zeros(2, np.int64)
        self._last_ns = start_ns
        self._sites = {}  # the op and the element size of each
        self._summaries, self._totals, self._generation = [], {}, 0
        self._complete_until_ns = 2**62

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    # Definitions. Each returns its id.

    def group(self, name, ranks, *, description="", backend="gloo", size=None, backend_seq=-1, started=True):
        """Every call makes a new group, as if an earlier one of that name had been destroyed."""
        size = size or (len(ranks) if ranks is not None else -1)
        head = _numbers([*map(self._string, (name, description, backend)), size])
        group = self._define(2, head + _numbers(ranks if ranks is not None else []), intern=False)
        if started:
            self._fragments(_DEFINITIONS, 7, group, _numbers([backend_seq]))
        return group

    def site(
        self,
        op,
        *,
        group,
        operator=None,
        mesh_dim=None,
        dtype="float32",
        element_size=4,
        reduce_op=None,
        is_async=False,
        device="cpu",
    ):
        text = self._string
        row = [text(operator or f"c10d::{op}_"), text(op), group, text(mesh_dim), text(dtype), element_size]
        site = self._define(5, _numbers([*row, text(reduce_op), is_async, text(device)]))
        self._sites[site] = text(op), element_size
        return site

    def context(
        self,
        *,
        module=None,
        stack=(),
        function=None,
        code=None,
        phase="forward",
        autograd_node=None,
        cause="user",
        cause_detail=None,
        numbers=(-1, -1, -1),
    ):
        text = self._string
        frames = self._define(3, _numbers([*map(text, (function, code, *stack))])) if stack else 0
        rest = map(text, (phase, autograd_node, cause, cause_detail))
        return self._define(4, _numbers([text(module), frames, *rest, *numbers]))

    def layout(
        self,
        src,
        dst,
        *,
        kind="explicit",
        aten_op=None,
        arg_index=-1,
        dtype="float32",
        mesh=None,
        mesh_shape=(),
    ):
        text = self._string
        row = [*map(text, (src, dst, kind, aten_op)), arg_index, text(dtype), text(mesh), *mesh_shape]
        return self._define(6, _numbers(row))

    def graph(self, calls, redistributions=()):
        """Both are lists of dicts, with the keywords of `_graph_call` and of `_graph_redistribution`."""
        row, positions = [len(calls), len(redistributions)], Counter()
        for call in calls:
            channel = call.get("channel", 0)
            row += self._graph_call(**{"position": positions[channel], **call})
            positions[channel] += 1
        for redistribution in redistributions:
            row += self._graph_redistribution(**redistribution)
        graph = self._define(8, _numbers(row), intern=False)
        self._graphs[graph] = row[:2]
        return graph

    @staticmethod
    def _graph_call(
        site,
        position,
        context=0,
        in_numel=0,
        out_numel=None,
        in_out_bytes=None,
        peer=-1,
        tag=0,
        channel=0,
        redistribution=-1,
        in_splits=None,
        out_splits=None,
    ):
        elements = [in_numel, in_numel if out_numel is None else out_numel]
        sizes = in_out_bytes or [4 * count for count in elements]
        place = [peer, tag, channel, position, redistribution]
        return [site, context, *elements, *sizes, *place, *_list(in_splits), *_list(out_splits)]

    @staticmethod
    def _graph_redistribution(layout, context=0, input=-1, output=-1, input_version=-1, shape=None):
        return [layout, context, input, output, input_version, *_list(shape)]

    def note(self, text):
        self._fragments(_DEFINITIONS, 9, 0, _encode(text))

    # Records

    def collectives(self, *, issue_ns, site, status="done", layout=0, **fields):
        """Adds a record for each issue time, and returns their ids. `layout` is a redistribution's.

        Every other field is one value or an array: those of the record, under their column names, and the
        flags `explicit_step`, `done_exact`, `on_device`, `waiting` and `abandoned`. `status` is a name or an
        array of numbers. By default a call starts when it is issued, has an exact end and gets as many
        elements as it supplies, and `seq` is its id.
        """
        rows = np.zeros(len(issue_ns), _COLLECTIVE)
        ids = self._written[_COLLECTIVES] + np.arange(len(rows))
        rows["issue_ns"], rows["site"], rows["status"] = issue_ns, site, _status(status)
        finished = rows["status"] != 0
        fields = {
            "start_ns": issue_ns,
            "done_ns": rows["issue_ns"] * finished,
            "out_numel": fields.get("in_numel", 0),
            "seq": ids,
            "redistribution_id": -1,
            "peer": -1,
            "thread": self.process["pid"],
            "done_exact": finished,
            "explicit_step": self.explicit_steps,
            **fields,
        }
        rows["flags"] = np.asarray(layout) << 8
        for bit, flag in enumerate(_FLAGS):
            rows["flags"] |= np.asarray(fields.pop(flag, 0), "<u4") << np.uint32(bit)
        for name, values in fields.items():
            rows[name] = values
        self._records(_COLLECTIVES, rows.tobytes(), rows["issue_ns"], rows["done_ns"])
        return ids

    def collective(
        self, *, issue_ns, in_splits=None, out_splits=None, in_out_bytes=None, error=None, **fields
    ):
        """Adds one record, with its attachments, and returns its id."""
        key = int(self.collectives(issue_ns=[issue_ns], **fields)[0])
        self.attach(key, in_splits=in_splits, out_splits=out_splits, in_out_bytes=in_out_bytes, error=error)
        return key

    def attach(self, collective, *, in_splits=None, out_splits=None, in_out_bytes=None, error=None):
        if in_splits is not None or out_splits is not None:
            self._fragments(_ATTACHMENTS, 11, collective, _varints(_packed(in_splits) + _packed(out_splits)))
        if in_out_bytes is not None:
            self._fragments(_ATTACHMENTS, 3, collective, _numbers(in_out_bytes))
        if error is not None:
            self._fragments(_ATTACHMENTS, 4, collective, _encode(error))

    def redistributions(self, *, start_ns, layout, shape=None, status="done", explicit_step=None, **fields):
        """Like `collectives`. All get the same `shape`."""
        rows = np.zeros(len(start_ns), _REDISTRIBUTION)
        ids = self._written[_REDISTRIBUTIONS] + np.arange(len(rows))
        rows["start_ns"], rows["layout"], rows["status"] = start_ns, layout, _status(status)
        rows["flags"] = self.explicit_steps if explicit_step is None else explicit_step
        unknown = dict.fromkeys(("input_id", "output_id", "input_version"), -1)
        defaults = {
            "end_ns": rows["start_ns"] * (rows["status"] != 0),
            "thread": self.process["pid"],
            **unknown,
        }
        for name, values in (defaults | fields).items():
            rows[name] = values
        if shape is None:
            rows["dimensions"] = -1
        elif len(shape) <= 6 and max(shape, default=0) < 2**32:
            rows["dimensions"], rows["shape"][:, : len(shape)] = len(shape), shape
        else:
            rows["dimensions"] = -2
            for key in ids:
                self._fragments(_ATTACHMENTS, 5, key, _numbers(shape))
        self._records(_REDISTRIBUTIONS, rows.tobytes(), rows["start_ns"], rows["end_ns"])
        return ids

    def redistribution(self, *, start_ns, **fields):
        return int(self.redistributions(start_ns=[start_ns], **fields)[0])

    def replay(
        self,
        graph,
        *,
        issue_ns,
        start_ns=0,
        done_ns=0,
        seqs=None,
        times=None,
        status="done",
        error=None,
        context=0,
        step=0,
        first_tensor=0,
        stream=1,
    ):
        """Adds one, and returns its id. `seqs` has one for each channel, and `times` two for each call."""
        key = self._written[_REPLAYS]
        self.attach_to_replay(key, seqs=seqs, times=times, error=error)
        flags = self.explicit_steps | (0b110 if start_ns and done_ns else 0)
        counts = [self._written[_COLLECTIVES], self._written[_REDISTRIBUTIONS], *self._replayed]
        record = _numbers([issue_ns, start_ns, done_ns, *counts, first_tensor])
        record += struct.pack(
            "<4IBxHI", graph, context, step, self.process["pid"], _status(status), stream, flags
        )
        self._records(_REPLAYS, record, [issue_ns, done_ns])
        self._replayed += self._graphs[graph]
        return key

    def attach_to_replay(self, replay, *, seqs=None, times=None, error=None):
        for kind, numbers in enumerate((seqs, times), 7):
            if numbers is not None:
                self._fragments(_ATTACHMENTS, kind, replay, _numbers(numbers))
        if error is not None:
            self._fragments(_ATTACHMENTS, 9, replay, _encode(error))

    def stream_wait(self, collective, *, issue_ns, reached_ns=0, stream=1, step=0):
        fields = issue_ns, reached_ns, collective, step, self.process["pid"], stream, self.explicit_steps
        self._records(_STREAM_WAITS, struct.pack("<3q4I", *fields), [issue_ns])

    def step(self, number, start_ns, end_ns, *, explicit=None):
        explicit = self.explicit_steps if explicit is None else explicit
        self._records(_STEPS, struct.pack("<qqII", start_ns, end_ns, number, explicit), [end_ns])

    def stacks(self, time_ns, frames):
        """`frames` are (thread, file, line, function), innermost first."""
        value = b"".join(_encode(str(field)) + b"\0" for frame in frames for field in frame)
        self._fragments(_ATTACHMENTS, 6, time_ns, value)

    def span(self, kind, start_ns, end_ns, *, step=0, source=None, module=None, stage=-1, microbatch=-1):
        where = self._string(source), self._string(module), step, self.process["pid"], microbatch, stage
        record = struct.pack(
            "<2q4IihBB", start_ns, end_ns, *where, _SPAN_KINDS.get(kind, kind), self.explicit_steps
        )
        self._records(_SPANS, record, [end_ns])

    def sample(self, time_ns, *, cpu_ns=0, read_bytes=0, written_bytes=0, thread=0):
        record = struct.pack("<4qI4x", time_ns, cpu_ns, read_bytes, written_bytes, thread)
        self._records(_SAMPLES, record, [time_ns])

    def event(self, time_ns, fields, *, step=0):
        """`fields` are a dict, or the bytes that stand in place of its JSON."""
        text = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
        head = struct.pack("<3I", step, self.process["pid"], self.explicit_steps)
        self._fragments(_ATTACHMENTS, 10, time_ns, head + text)

    # History

    def summaries(self, *, length_ns, steps=1, complete_until_ns=None, **sums):
        """Adds a row of `step_summaries` for each length, one after another from `start_ns` and step 0.

        Every other field is one value or an array, under its column's name, but `longest_step` counts
        from the row's first. By default a row's steps are all alike.
        """
        length_ns, each = np.asarray(length_ns), np.maximum(steps, 1)
        work = (length_ns - sums.get("held_ns", 0)) // each
        usual = {"longest_step_ns": length_ns // each, "least_work_ns": work, "most_work_ns": work}
        fields = {**usual, **sums, "steps": steps, "length_ns": length_ns}
        columns = [np.broadcast_to(fields.pop(name, 0), len(length_ns)) for name in _SUMMARY]
        assert not fields, fields
        self._summaries += np.column_stack(columns).astype(np.int64).ravel().tolist()
        self._complete_until_ns = complete_until_ns or self._complete_until_ns

    def dropped_calls(
        self, calls, *, site, context=0, layout=0, peer=-1, bytes=0, time_ns=0, blocked_ns=0, inexact=0
    ):
        """Calls that the size limit has dropped, and their sums. They must come before the first record."""
        key = self._sites[site][0], site, peer + 1, context, layout
        self._drop(_COLLECTIVES, key, [calls, bytes, bytes, time_ns, blocked_ns, inexact])

    def dropped_redistributions(self, count, *, layout, context=0, span_ns=0):
        self._drop(_REDISTRIBUTIONS, (0, 0, 0, context, layout), [count, 0, 0, span_ns, 0, 0])

    def _drop(self, stream, key, sums):
        assert stream not in self._current
        self._written[stream] += sums[0]
        self._dropped[stream] += sums[0]
        self._totals[key] = self._totals.get(key, 0) + np.array(sums, np.int64)

    def _history_chunks(self):
        """Each one's body."""
        if not self._summaries and not self._totals:
            return []
        own = JournalWriter("", 0, 1, chunk_size=self.chunk_size)
        if self._totals:
            counted = [self._dropped[stream] for stream in (_COLLECTIVES, _REDISTRIBUTIONS, _REPLAYS)]
            rows = (number for key, sums in self._totals.items() for number in (*key, *sums))
            own._fragments(_HISTORY, 2, 0, _varints([*counted, *rows]))
        own._fragments(_HISTORY, 1, 0, _varints([self.start_ns, self._complete_until_ns, *self._summaries]))
        return [body for _, _, body in own._chunks]

    def drop_oldest(self, chunks):
        """Gives up the chunks that were finished first, as a journal with no history does."""
        full = [chunk for chunk in self._finished if chunk[0] not in (0, _DEFINITIONS)]
        for chunk in full[:chunks]:
            if chunk[0] in _RECORD_SIZES:
                self._dropped[chunk[0]] += len(chunk[2]) // _RECORD_SIZES[chunk[0]]
            chunk[0] = 0

    def close(self):
        """Writes the file, and returns its path. It can be called again after more records."""
        chunks = [
            (stream, serial, first, body) for serial, (stream, first, body) in enumerate(self._chunks, 1)
        ]
        self._generation += bool(history := self._history_chunks())
        chunks += [(_HISTORY, self._generation, position, body) for position, body in enumerate(history)]
        header = struct.pack(
            "<8sIIiiIIqqqqqQQ16Q16Q",
            b"COMMTRC\n",
            self.version,
            self.chunk_size,
            self.rank,
            self.world_size,
            _STATES[self.state],
            self.explicit_steps,
            self.start_ns,
            self.unix_start_ns,
            self._last_ns if self.end_ns is None else self.end_ns,
            self.heartbeat_period_ns,
            self.stall_after_ns,
            len(chunks),
            self.size_limit,
            *(self._written[stream] for stream in range(1, 17)),
            *(self._dropped[stream] for stream in range(1, 17)),
        )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("wb") as file:
            file.write(header + _encode(self.message)[:679].ljust(680, b"\0"))
            file.write(json.dumps(self.process).encode().ljust(3072, b"\0"))
            for stream, serial, first, body in chunks:
                head = struct.pack("<IIQQQ", stream, len(body), serial, first, 0)
                file.write((head + body).ljust(self.chunk_size, b"\0"))
        return self.path

    def _string(self, text):
        return 0 if text is None else self._define(1, _encode(text))

    def _define(self, kind, value, intern=True):
        if not intern or (kind, value) not in self._ids:
            self._defined[kind] += 1
            self._ids[kind, value] = self._defined[kind]
            self._fragments(_DEFINITIONS, kind, self._defined[kind], value)
        return self._ids[kind, value]

    def _room(self, stream, least):
        """The stream's current body, begun afresh unless it has room for `least` bytes, and its room."""
        if stream not in self._current or len(self._current[stream][2]) + least > self.chunk_size - 32:
            self._finished += [self._current[stream]] if stream in self._current else []
            self._current[stream] = [stream, self._written[stream], bytearray()]
            self._chunks.append(self._current[stream])
        body = self._current[stream][2]
        return body, self.chunk_size - 32 - len(body)

    def _records(self, stream, data, *times):
        size, data = _RECORD_SIZES[stream], memoryview(data)
        while data:
            body, room = self._room(stream, size)
            part, data = data[: room // size * size], data[room // size * size :]
            body += part
            self._written[stream] += len(part) // size
        self._last_ns = max(int(np.max(column, initial=self._last_ns)) for column in times)

    def _fragments(self, stream, kind, key, value):
        first = True
        while first or value:
            body, room = self._room(stream, 24)
            part, value = value[: room - 16], value[room - 16 :]
            body += struct.pack("<IHHq", len(part), kind, first | (not value) << 1, key)
            body += part + bytes(-len(part) % 8)
            first = False
