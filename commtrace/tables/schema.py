"""The columns of every table.

Between the layers, text is categorical, which keeps ten million rows in memory, and columns that begin
with an underscore are private. `public` turns such a table into the one that users see.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from commtrace.tables.part import Part

_TEXT: Any = pl.Categorical()

# Joins the frames of a stack into one category. No path can hold it.
FRAME_SEPARATOR = "\0"

_CAUSE: dict[str, Any] = {
    "step": pl.Int32,
    "phase": _TEXT,
    "module": _TEXT,
    "source": _TEXT,
    "stack": _TEXT,  # innermost frame first; a list in public
    "autograd_node": _TEXT,
    "cause": _TEXT,
    "cause_detail": _TEXT,
    "thread": pl.UInt32,
    "_function": _TEXT,  # the function that holds `source`
    "_code": _TEXT,  # the text of that line
}

# Ordered by rank, then id.
COLLECTIVES = pl.Schema(
    {
        "rank": pl.Int32,
        "id": pl.Int64,
        "group": _TEXT,
        "mesh_dim": _TEXT,
        "op": _TEXT,
        "operator": _TEXT,
        "seq": pl.Int64,
        "dtype": _TEXT,
        "in_numel": pl.Int64,
        "out_numel": pl.Int64,
        "in_bytes": pl.Int64,
        "out_bytes": pl.Int64,
        "in_splits": pl.List(pl.Int64),
        "out_splits": pl.List(pl.Int64),
        "peer": pl.Int32,
        "tag": pl.Int32,
        "reduce_op": _TEXT,
        "is_async": pl.Boolean,
        "device": _TEXT,
        "issue_ns": pl.Int64,
        "start_ns": pl.Int64,
        "done_ns": pl.Int64,
        "done_exact": pl.Boolean,
        "device_ns": pl.Int64,
        "status": _TEXT,
        "error": _TEXT,
        "wait_ns": pl.Int64,
        "blocked_ns": pl.Int64,
        **_CAUSE,
        "redistribution_id": pl.Int64,
        "replay_id": pl.Int64,
        "bucket": pl.Int32,
        "stage": pl.Int32,
        "microbatch": pl.Int32,
        "_stream": pl.UInt16,  # the device stream that it ran on, as its rank numbers them; null in a replay
        "_bounded": pl.Boolean,  # replayed, and not timed: it ran somewhere between `start_ns` and `done_ns`
        "_waiting": pl.Boolean,  # a thread is inside the call, or inside its wait(), right now
        "_abandoned": pl.Boolean,  # its Work, or the trace, ended with no wait, poll or use of its future
    }
)

# Ordered by rank, then id.
REDISTRIBUTIONS = pl.Schema(
    {
        "rank": pl.Int32,
        "id": pl.Int64,
        "src": _TEXT,
        "dst": _TEXT,
        "kind": _TEXT,
        "aten_op": _TEXT,
        "arg_index": pl.Int32,
        "shape": pl.List(pl.Int64),
        "dtype": _TEXT,
        "mesh": _TEXT,
        "mesh_shape": pl.List(pl.Int64),
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,
        "status": _TEXT,
        **_CAUSE,
        "input_id": pl.Int64,
        "output_id": pl.Int64,
        "input_version": pl.Int64,
        "replay_id": pl.Int64,
        "_input_digest": pl.UInt32,  # of the input's bytes, or of a sample of them; null off the CPU
    }
)

# Launches of CUDA graphs that hold collectives. Ordered by rank, then id.
REPLAYS = pl.Schema(
    {
        "rank": pl.Int32,
        "id": pl.Int64,
        "graph": pl.Int64,
        "calls": pl.Int64,
        "issue_ns": pl.Int64,
        "start_ns": pl.Int64,
        "done_ns": pl.Int64,
        "done_exact": pl.Boolean,
        "device_ns": pl.Int64,
        "status": _TEXT,
        "error": _TEXT,
        **{name: _CAUSE[name] for name in ("step", "phase", "module", "source", "stack", "thread")},
        "_stream": pl.UInt16,  # the one that it was launched in
    }
)

# A device stream was told to wait for a call on another. Calls launched together share the last one's row.
STREAM_WAITS = pl.Schema(
    {
        "rank": pl.Int32(),
        "collective_id": pl.Int64(),
        "stream": pl.UInt16(),  # the one that waits
        "issue_ns": pl.Int64(),  # when the host asked for it
        "reached_ns": pl.Int64(),  # when the stream came to it
        "step": pl.Int32(),
        "thread": pl.UInt32(),
    }
)

GROUPS = pl.Schema(
    {
        "group": _TEXT,
        "name": _TEXT,
        "description": _TEXT,
        "backend": _TEXT,
        "size": pl.Int32,
        "ranks": pl.List(pl.Int32),
    }
)

# A rank's last step ends with its journal, and is `complete` only if a step was counted there.
STEPS = pl.Schema(
    {"rank": pl.Int32, "step": pl.Int32, "start_ns": pl.Int64, "end_ns": pl.Int64, "complete": pl.Boolean}
)

# One row for each rank that left a journal.
RANKS = pl.Schema(
    {
        "rank": pl.Int32,
        "host": _TEXT,
        "pid": pl.Int64,
        "ranks_per_host": pl.Int32,  # LOCAL_WORLD_SIZE, as the launcher set it
        "clock": pl.Int32,  # ranks with the same number read the same clock
        "state": _TEXT,  # open, closed, raised or stopped; dumped for a Flight Recorder dump
        "message": _TEXT,  # what the job raised, or why tracing stopped
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,  # the last heartbeat
        "heartbeat_period_ns": pl.Int64,
        "stall_after_ns": pl.Int64,
        "dropped_collectives": pl.Int64,  # the oldest, given up to stay within the size limit
        "dropped_redistributions": pl.Int64,
        "lost_collectives": pl.Int64,  # to a truncated or damaged file
        "lost_redistributions": pl.Int64,
        # Calls that a journal holds before, and after, those that a part asked for, and that were not read.
        "_calls_before": pl.Int64,
        "_calls_after": pl.Int64,
        "_last_step": pl.Int32,  # the last complete one in the whole journal
        "_set_up_end_ns": pl.Int64,  # this and the next are filled in by the join
        "_closing_step": pl.Int32,  # the `step` of calls that follow the last one, in a job that ended well
        "torch_version": _TEXT,
        "path": _TEXT,
    }
)

# The backend's own count of a group's calls just before a rank's first traced one. Gloo's includes sends
# and receives, so it is a hint for aligning ranks that began at different calls, not a proof.
GROUP_STARTS = pl.Schema({"rank": pl.Int32, "group": _TEXT, "backend_seq": pl.Int64})

# How many collectives a rank had issued in a group at the end, where it has no rows for the last of them.
# Those had ended. Only Flight Recorder's dumps, which may leave out finished calls, have such counts.
GROUP_ENDS = pl.Schema({"rank": pl.Int32, "group": _TEXT, "calls": pl.Int64})

# Every thread's Python stack, saved when a rank made no progress. Depth 0 is the innermost frame.
STALL_FRAMES = pl.Schema(
    {
        "rank": pl.Int32,
        "time_ns": pl.Int64,
        "thread": pl.UInt32,
        "depth": pl.Int32,
        "source": _TEXT,
        "function": _TEXT,
        "is_user": pl.Boolean,
    }
)

# What a rank that made no progress had used so far, read again and again until it went on.
# Ordered by rank, then time.
STALL_SAMPLES = pl.Schema(
    {
        "rank": pl.Int32(),
        "time_ns": pl.Int64(),
        "thread": pl.UInt32(),  # the main thread, or null for the whole process
        "cpu_ns": pl.Int64(),
        "read_bytes": pl.Int64(),  # through read() and its kin, which leaves out recv() and mapped files
        "written_bytes": pl.Int64(),
    }
)

# What the host was doing, whether or not it communicated. Ordered by rank, then start.
SPANS = pl.Schema(
    {
        "rank": pl.Int32,
        "kind": _TEXT,  # forward, backward, optimizer, gc or data
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,
        **{name: _CAUSE[name] for name in ("step", "thread", "source", "module")},
        "stage": pl.Int32,
        "microbatch": pl.Int32,
    }
)

# Calls that make a process group, by members and by others. Ordered by rank, then start.
GROUP_CREATIONS = pl.Schema(
    {
        "rank": pl.Int32,
        "id": pl.Int64,  # counts from 0, so a gap shows that earlier ones were dropped or not traced
        "function": _TEXT,  # init_process_group, new_group or split_group
        "start_ns": pl.Int64,
        "end_ns": pl.Int64,
        "status": _TEXT,
        "error": _TEXT,
        "world_size": pl.Int32,  # that init_process_group was told of
        "launched_size": pl.Int32,  # WORLD_SIZE, as the launcher had set it then
        "ranks": pl.List(pl.Int32),  # the global ranks asked for, in order; null for all, empty if unknown
        "members_only": pl.Boolean,  # use_local_synchronization: other ranks need not make the call
        "name": _TEXT,  # of the group that it returned, as in `groups`; null for a rank that is no member
        **{name: _CAUSE[name] for name in ("step", "thread", "source", "stack")},
    }
)

# The parameters that had no gradient when a module's gradients were reduced. There is a row only when the
# set changes, and it holds until that module's next. Ordered by rank, then time.
MISSING_GRADIENTS = pl.Schema(
    {
        "rank": pl.Int32,
        "time_ns": pl.Int64,  # just before the reduction's issue
        "step": pl.Int32,
        "module": _TEXT,  # as in the reduction's own row
        "parameters": pl.List(pl.String),  # empty once all have one again
    }
)

# What outlives a rank's calls. Its rows follow each other without a gap from the start of the trace, and are
# ordered by rank, then time. A row holds one finished step or, once thinned, a block of 2**n that begins at a
# multiple of 2**n, so two ranks' rows always nest. Step 0 holds the set-up, and stays out of its block. The
# last, unfinished step, which is all of a job that counts none, is cut by time into rows whose `steps` is 0.
# A call counts wholly in the row that issued it, and a span in the row in which it ended.
STEP_SUMMARIES = pl.Schema(
    {
        "rank": pl.Int32(),
        "first_step": pl.Int32(),
        "steps": pl.Int32(),  # how many finished ones it holds
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "complete": pl.Boolean(),  # false at the end of a live or killed rank, where sums still lack calls
        "longest_step": pl.Int32(),  # this and the next three are null if `steps` is 0
        "longest_step_ns": pl.Int64(),
        "least_work_ns": pl.Int64(),  # of any one step: its length less its `held_ns`
        "most_work_ns": pl.Int64(),
        "calls": pl.Int64(),
        "bytes": pl.Int64(),  # of each call, the larger of in and out
        "redistributions": pl.Int64(),
        "time_ns": pl.Int64(),  # from each call's start to its end
        "untimed_calls": pl.Int64(),  # add nothing to that or to `held_ns`: unfinished, or replayed unseen
        "blocked_ns": pl.Int64(),  # the host, inside calls and their waits
        "held_ns": pl.Int64(),  # the same on a CPU; on a GPU, the compute stream, inside calls or behind them
        "replay_ns": pl.Int64(),  # the device, inside CUDA graphs that hold calls
        "forward_ns": pl.Int64(),  # these five add up the spans of each kind
        "backward_ns": pl.Int64(),
        "optimizer_ns": pl.Int64(),
        "gc_ns": pl.Int64(),
        "data_ns": pl.Int64(),
    }
)

SITE_COLUMNS = ("operator", "op", "group", "mesh_dim", "dtype", "reduce_op", "is_async", "device")
CONTEXT_COLUMNS = (
    *("module", "phase", "autograd_node", "cause", "cause_detail", "bucket", "stage", "microbatch"),
    *("_function", "_code", "source", "stack"),
)
LAYOUT_COLUMNS = ("src", "dst", "kind", "aten_op", "arg_index", "dtype", "mesh", "mesh_shape")

# What the size limit dropped: added to the rows that a rank still has, these give its true totals. Ordered by
# rank. Keys can repeat. Where a job has more call sites than its journal can tell apart, the later ones have
# no context, and then nothing but their `op`.
DROPPED_TOTALS = pl.Schema(
    {
        "rank": pl.Int32(),
        # False for what `collectives` lacks, with a site, a peer and a context. True for what
        # `redistributions` lacks, with a layout and a context. The calls of such a row are those that the two
        # tables can no longer join to their redistribution, so never add up the two sorts of row.
        "is_redistribution": pl.Boolean(),
        **{name: COLLECTIVES[name] for name in (*SITE_COLUMNS, "peer", *CONTEXT_COLUMNS)},
        **{name: REDISTRIBUTIONS[name] for name in LAYOUT_COLUMNS},
        "redistributions": pl.Int64(),
        "span_ns": pl.Int64(),  # from each redistribution's start to its end
        "calls": pl.Int64(),
        "bytes": pl.Int64(),  # of each call, the larger of in and out
        "in_bytes": pl.Int64(),
        # Null if no call has one. A replayed call with no times of its own has an equal share of its replay.
        "time_ns": pl.Int64(),
        "time_exact": pl.Boolean(),
        "blocked_ns": pl.Int64(),
    }
)

# The device's communication and computation kernels. Only a profiler's trace has them. They are
# compared only within a rank, so they stay on its own clock.
KERNELS = pl.Schema(
    {
        "rank": pl.Int32(),
        "is_communication": pl.Boolean(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "step": pl.Int32(),  # of the launch
        "before_last_step": pl.Boolean(),  # launched before it; true for all unless there are several
    }
)


# The tables that grow with a run, each with the time by which its rows belong to a part.
LONG = {
    "collectives": "issue_ns",
    "redistributions": "start_ns",
    "replays": "issue_ns",
    "stream_waits": "issue_ns",
    "spans": "start_ns",
    "steps": "start_ns",
}


@dataclass(frozen=True)
class Tables:
    """One run, or a part of one. Times are Unix nanoseconds; readers leave each on its own rank's `clock`.

    In a part, the `LONG` tables also have `_margin`, which is true for a row that is there only to explain
    the others and may itself lack its peers. `collectives` has `_message` too: for a send or a receive that
    is matched by its tag, how many with the same group, peer and tag the journal holds before it.
    """

    world_size: int | None
    collectives: pl.DataFrame
    redistributions: pl.DataFrame = field(default_factory=REDISTRIBUTIONS.to_frame)
    groups: pl.DataFrame = field(default_factory=GROUPS.to_frame)
    steps: pl.DataFrame = field(default_factory=STEPS.to_frame)
    ranks: pl.DataFrame = field(default_factory=RANKS.to_frame)
    group_starts: pl.DataFrame = field(default_factory=GROUP_STARTS.to_frame)
    group_ends: pl.DataFrame = field(default_factory=GROUP_ENDS.to_frame)
    stall_frames: pl.DataFrame = field(default_factory=STALL_FRAMES.to_frame)
    kernels: pl.DataFrame = field(default_factory=KERNELS.to_frame)
    replays: pl.DataFrame = field(default_factory=REPLAYS.to_frame)
    stream_waits: pl.DataFrame = field(default_factory=STREAM_WAITS.to_frame)
    spans: pl.DataFrame = field(default_factory=SPANS.to_frame)
    stall_samples: pl.DataFrame = field(default_factory=STALL_SAMPLES.to_frame)
    group_creations: pl.DataFrame = field(default_factory=GROUP_CREATIONS.to_frame)
    missing_gradients: pl.DataFrame = field(default_factory=MISSING_GRADIENTS.to_frame)
    step_summaries: pl.DataFrame = field(default_factory=STEP_SUMMARIES.to_frame)
    dropped_totals: pl.DataFrame = field(default_factory=DROPPED_TOTALS.to_frame)
    notes: tuple[str, ...] = ()  # what is missing or was left out, a sentence each; every report shows them
    skipped_journals: int = 0  # files that could not be read; the notes name them
    part: Part | None = None  # None for the whole run


def from_rows(schema: pl.Schema, rows: Iterable[Mapping[str, Any]]) -> pl.DataFrame:
    """A table of `rows`, with null wherever one leaves a column out."""
    return pl.DataFrame([[row.get(name) for name in schema] for row in rows], schema=schema, orient="row")


def public(table: pl.DataFrame) -> pl.DataFrame:
    """The table as users see it: plain strings, the stack as a list, and no private columns."""
    table = table.select(name for name in table.columns if not name.startswith("_"))
    table = table.with_columns(pl.col(pl.Categorical).cast(pl.String))
    if "stack" in table.columns:
        table = table.with_columns(pl.col("stack").str.split(FRAME_SEPARATOR))
    return table
