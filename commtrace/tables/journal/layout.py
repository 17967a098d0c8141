"""The constants and record layouts of docs/journal-format.md."""

import struct
from enum import IntEnum

import numpy as np

SUFFIX = ".ctj"
MAGIC = b"COMMTRC\n"
OLDEST_VERSION = 1
VERSION = 2

HEADER_SIZE = 4096
HEADER = struct.Struct("<8sIIiiIIqqqqqQ")
# What follows it, by version: the size limit, the streams' written and dropped records, and the message.
HEADER_TAILS = {1: struct.Struct("<3Q3Q896s"), 2: struct.Struct("<Q16Q16Q680s")}
PROCESS = slice(1024, HEADER_SIZE)
CHUNK_HEADER = struct.Struct("<IIQQQ")
FRAGMENT_HEADER = struct.Struct("<IHHq")
EVENT_HEAD = struct.Struct("<III")

STATES = ("open", "closed", "raised", "stopped")
STATUSES = ("pending", "done", "failed")
PENDING, DONE, FAILED = range(3)
SPAN_KINDS = ("forward", "backward", "optimizer", "gc", "data")

EXPLICIT_STEP, EXACT_END, DEVICE_TIMES, WAITING, ABANDONED, UNTIMED = (1 << bit for bit in range(6))
BOUNDED = 1 << 7  # the reader's own: a replayed call that has only its replay's times
LAYOUT_SHIFT = 8  # above its flags, a collective has the layout of its redistribution
FIRST_FRAGMENT, LAST_FRAGMENT = 1, 2
UNKNOWN_SHAPE, ATTACHED_SHAPE = -1, -2
INLINE_DIMENSIONS = 6

# Larger values can only come from damage, and would overflow or size an allocation further on.
MAX_RANKS = 1 << 24
MAX_CHUNK_SIZE = 1 << 24
MAX_VALUE_SIZE = 1 << 26  # of one attachment or definition
MAX_EVEN_SPLITS = 1 << 20
MAX_ROWS = 1 << 39
MAX_COUNT = 1 << 62
MAX_MONOTONIC_NS = 1 << 61


class Stream(IntEnum):
    COLLECTIVES = 1
    REDISTRIBUTIONS = 2
    STEPS = 3
    ATTACHMENTS = 4
    DEFINITIONS = 5
    REPLAYS = 6
    STREAM_WAITS = 7
    SPANS = 8
    SAMPLES = 9
    HISTORY = 10


class Attachment(IntEnum):
    IN_SPLITS = 1  # this and the next are version 1's
    OUT_SPLITS = 2
    BYTES = 3
    ERROR = 4
    SHAPE = 5
    STACKS = 6
    REPLAY_SEQS = 7
    REPLAY_TIMES = 8
    REPLAY_ERROR = 9
    EVENT = 10
    SPLITS = 11


class Definition(IntEnum):
    STRING = 1
    GROUP = 2
    STACK = 3
    CONTEXT = 4
    SITE = 5
    LAYOUT = 6
    GROUP_START = 7
    GRAPH = 8
    NOTE = 9


class Kept(IntEnum):
    """The kinds of value in the history."""

    SUMMARIES = 1
    TOTALS = 2


SUMMARY = (
    *("steps", "length_ns", "longest_step", "longest_step_ns", "least_work_ns", "most_work_ns"),
    *("calls", "bytes", "redistributions", "time_ns", "untimed_calls", "blocked_ns", "held_ns", "replay_ns"),
    *(f"{kind}_ns" for kind in SPAN_KINDS),
)
TOTAL = (
    *("op", "site", "peer", "context", "layout"),
    *("count", "bytes", "in_bytes", "time_ns", "blocked_ns", "inexact"),
)
ANY_LAYOUT = (1 << 24) - 1

COLLECTIVE = np.dtype(
    [
        ("issue_ns", "<i8"),
        ("start_ns", "<i8"),
        ("done_ns", "<i8"),
        ("wait_ns", "<i8"),
        ("blocked_ns", "<i8"),
        ("in_numel", "<i8"),
        ("out_numel", "<i8"),
        ("seq", "<i8"),
        ("redistribution_id", "<i8"),
        ("site", "<u4"),
        ("context", "<u4"),
        ("peer", "<i4"),
        ("tag", "<i4"),
        ("step", "<u4"),
        ("thread", "<u4"),
        ("status", "u1"),
        ("unused", "u1"),
        ("stream", "<u2"),  # always 0 in version 1, whose status took all four bytes
        ("flags", "<u4"),
    ]
)

REDISTRIBUTION = np.dtype(
    [
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("input_id", "<i8"),
        ("output_id", "<i8"),
        ("input_version", "<i8"),
        ("layout", "<u4"),
        ("context", "<u4"),
        ("step", "<u4"),
        ("thread", "<u4"),
        ("digest", "<u4"),
        ("status", "u1"),
        ("flags", "u1"),
        ("dimensions", "<i2"),
        ("shape", "<u4", (INLINE_DIMENSIONS,)),
    ]
)

STEP = np.dtype([("start_ns", "<i8"), ("end_ns", "<i8"), ("step", "<u4"), ("flags", "<u4")])

REPLAY = np.dtype(
    [
        ("issue_ns", "<i8"),
        ("start_ns", "<i8"),
        ("done_ns", "<i8"),
        ("collective_records", "<i8"),
        ("redistribution_records", "<i8"),
        ("replayed_collectives", "<i8"),
        ("replayed_redistributions", "<i8"),
        ("first_tensor", "<i8"),
        ("graph", "<u4"),
        ("context", "<u4"),
        ("step", "<u4"),
        ("thread", "<u4"),
        ("status", "u1"),
        ("unused", "u1"),
        ("stream", "<u2"),
        ("flags", "<u4"),
    ]
)

STREAM_WAIT = np.dtype(
    [
        ("issue_ns", "<i8"),
        ("reached_ns", "<i8"),
        ("collective_id", "<i8"),
        ("step", "<u4"),
        ("thread", "<u4"),
        ("stream", "<u4"),
        ("flags", "<u4"),
    ]
)

SPAN = np.dtype(
    [
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("source", "<u4"),
        ("module", "<u4"),
        ("step", "<u4"),
        ("thread", "<u4"),
        ("microbatch", "<i4"),
        ("stage", "<i2"),
        ("kind", "u1"),
        ("flags", "u1"),
    ]
)

SAMPLE = np.dtype(
    [
        ("time_ns", "<i8"),
        ("cpu_ns", "<i8"),
        ("read_bytes", "<i8"),
        ("written_bytes", "<i8"),
        ("thread", "<u4"),
        ("unused", "<u4"),
    ]
)

# Writing these is no sign of progress, and the writer keeps only some, so a reader counts no losses.
ASIDES = {Stream.SPANS: SPAN, Stream.SAMPLES: SAMPLE}
RECORDS = {
    Stream.COLLECTIVES: COLLECTIVE,
    Stream.REDISTRIBUTIONS: REDISTRIBUTION,
    Stream.STEPS: STEP,
    Stream.REPLAYS: REPLAY,
    Stream.STREAM_WAITS: STREAM_WAIT,
}
