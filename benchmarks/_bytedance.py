"""Reads a trace in the format of ByteDance-Seed/StragglerAnalysis into Tables.

A row is one operation of one rank, timed from the start of its step. The traces hold a sample of the steps,
which are laid end to end here, and one rank of each tensor-parallel group. They hold no sizes.
"""

import itertools
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables import schema

_COLUMNS = {"dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration", "seq_id", "mb_id", "gmc"}
_SPAN_KINDS = {
    "forward-compute": "forward",
    "backward-compute": "backward",
    "optimizer": "optimizer",
    "gc": "gc",
}
_COLLECTIVES = {"all-reduce": "all_reduce", "all-gather": "all_gather", "reduce-scatter": "reduce_scatter"}
_PASSES = {"forward": 1, "backward": -1}  # and the way in which each moves through the stages
# Times are 32-bit floats from several streams, so an operation can seem to start before its input ends.
_TOLERANCE_NS = 500_000
_LEAST_UNTRACED_SHARE = 0.01  # of a step
_MOST_PASSED_SENDS = 0.05  # if ranks compute during a larger share of their sends, sends do not block


@dataclass(frozen=True)
class _Place:
    """Where a rank is. `lane` tells apart the ranks of one stage and replica, if several were traced."""

    stage: int
    replica: int
    lane: int


class _Layout:
    def __init__(self, operations):
        ranks = operations.select("rank", "stage", "dp_rank").unique().sort("rank")
        ranks = ranks.with_columns(lane=pl.int_range(pl.len()).over("stage", "dp_rank"))
        self.places = {rank: _Place(*place) for rank, *place in ranks.iter_rows()}
        self.stages = ranks["stage"].max() + 1
        self.chunks = operations["gmc"].max() + 1  # virtual stages in the whole model
        self.groups = {}
        self._ranks = {place: rank for rank, place in self.places.items()}

    def neighbour(self, rank, offset):
        own = self.places[rank]
        return self._ranks.get(_Place((own.stage + offset) % self.stages, own.replica, own.lane))

    def group(self, kind, rank):
        """The name of the rank's group, or None if it holds no other traced rank."""
        shared = self._shared(kind, self.places[rank])
        name = f"{kind} {shared}"
        if name not in self.groups:
            self.groups[name] = [r for r, place in self.places.items() if self._shared(kind, place) == shared]
        return name if len(self.groups[name]) > 1 else None

    def _shared(self, kind, place):
        """What the members of such a group have in common. Each pass's messages have a group of their own."""
        return {
            "world": (),
            "tp": (place.stage, place.replica),
            "dp": (place.stage, place.lane),
            "forward": (place.replica, place.lane),
            "backward": (place.replica, place.lane),
            "embedding": (place.replica, place.lane, place.stage in (0, self.stages - 1)),
        }[kind]


def read(path):
    operations = _operations(path)
    layout = _Layout(operations)
    untraced = _untraced_waits(operations, layout)
    calls, spans = [], []
    for key, part in operations.group_by("rank", "step", maintain_order=True):
        rows = part.to_dicts()
        own_spans = [_span(row) for row in rows if row["optype"] in _SPAN_KINDS]
        own_calls = [*_collectives(rows, layout), *_messages(rows, layout), *untraced[key]]
        calls += _with_computation_ends(own_calls, own_spans)
        spans += own_spans
    _add_waits(calls)
    _number(calls)
    steps = operations.group_by("step").agg(pl.col("start_ns").min(), pl.col("end_ns").max())
    steps = pl.DataFrame({"rank": list(layout.places)}).join(steps, how="cross").sort("rank", "step")
    whole = {"clock": 0, "state": "closed", "start_ns": 0, "end_ns": steps["end_ns"].max()}
    groups = [
        {"group": name, "name": name, "backend": "nccl", "size": len(ranks), "ranks": ranks}
        for name, ranks in layout.groups.items()
        if len(ranks) > 1
    ]
    return schema.Tables(
        world_size=None,
        collectives=schema.from_rows(schema.COLLECTIVES, calls),
        spans=schema.from_rows(schema.SPANS, spans),
        groups=schema.from_rows(schema.GROUPS, groups),
        steps=schema.from_rows(schema.STEPS, steps.with_columns(complete=True).to_dicts()),
        ranks=schema.from_rows(schema.RANKS, [{"rank": rank, **whole} for rank in layout.places]),
    )


def _operations(path):
    """In order of rank and time, with steps numbered from 0 and times on one line."""
    try:
        table = pl.read_parquet(path)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise CommtraceError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error
    if missing := _COLUMNS - set(table.columns):
        raise CommtraceError(f"{path} lacks the columns {', '.join(sorted(missing))}")
    if table.is_empty():
        raise CommtraceError(f"{path} holds no operations")
    start, duration = (pl.col(name).cast(pl.Float64) * 1e9 for name in ("start_ts", "duration"))
    start -= start.min().over("step")
    table = table.with_columns(
        pl.col("optype").cast(pl.String),
        step=pl.col("step").rank("dense").cast(pl.Int32) - 1,
        start_ns=start.cast(pl.Int64),
        end_ns=(start + duration).cast(pl.Int64),
    )
    lengths = table.group_by("step").agg(pl.col("end_ns").max()).sort("step")["end_ns"]
    offset = (lengths.cum_sum() - lengths).gather(table["step"])
    table = table.with_columns(pl.col("start_ns") + offset, pl.col("end_ns") + offset)
    return table.sort("rank", "step", "start_ns", "seq_id")


def _untraced_waits(operations, layout):
    """Ranks can stand idle before an operation, in a call that was not traced, such as the sum of the loss.

    Where some pause much longer than others, each gets a message from the last to come that far meanwhile.
    """
    step_ns = operations["end_ns"].max() / operations["step"].n_unique()
    operations = operations.with_columns(came_ns=pl.col("end_ns").cum_max().shift().over("rank", "step"))
    pause, place = (pl.col("start_ns") - pl.col("came_ns")).clip(lower_bound=0), ("optype", "seq_id")
    is_uneven = (pause.mean() - pause.quantile(0.25)).over(place) >= _LEAST_UNTRACED_SHARE * step_ns
    pauses = operations.filter(is_uneven).drop_nulls("came_ns").sort("start_ns")
    arrivals = pauses.select("step", *place, sender="rank", sent_ns="came_ns").sort("sent_ns")
    pairs = pauses.with_columns(until_ns=pl.col("start_ns") + _TOLERANCE_NS).join_asof(
        arrivals, left_on="until_ns", right_on="sent_ns", by=["step", *place], check_sortedness=False
    )
    calls = defaultdict(list)
    for row in pairs.filter(pl.col("sent_ns") > pl.col("came_ns") + _TOLERANCE_NS).to_dicts():
        receiver, sender, step = row["rank"], row["sender"], row["step"]
        wait = {"optype": "untraced wait", "step": step, "end_ns": max(row["start_ns"], row["sent_ns"])}
        ends = [("recv", receiver, sender, row["came_ns"]), ("send", sender, receiver, row["sent_ns"])]
        for op, rank, peer, start_ns in ends:
            call = _call(wait | {"rank": rank, "start_ns": start_ns}, op, None, layout.group("world", rank))
            calls[rank, step].append(call | {"peer": peer, "_abandoned": op == "send"})
    return calls


def _span(row):
    span = {name: row[name] for name in ("rank", "step", "start_ns", "end_ns")}
    span |= {"kind": _SPAN_KINDS[row["optype"]], "thread": 1, "source": row["optype"]}
    return span | ({"stage": row["gmc"], "microbatch": row["mb_id"]} if span["kind"] in _PASSES else {})


def _call(row, op, dimension, group):
    return {
        "rank": row["rank"],
        "step": row["step"],
        "group": group,
        "mesh_dim": dimension,
        "op": op,
        "source": row["optype"],
        "stack": row["optype"],
        "issue_ns": row["start_ns"],
        "start_ns": row["start_ns"],
        "done_ns": row["end_ns"],
        "done_exact": True,
        "status": "done",
        "is_async": True,
        "device": "cpu",  # the one timeline of a rank stands for its host thread
        "thread": 1,
    }


def _collectives(rows, layout):
    """Any other operation, and a call among ranks that were not traced, counts as the rank's own work."""
    for row in rows:
        name = row["optype"]
        op = next((op for ending, op in _COLLECTIVES.items() if name.endswith(ending)), None)
        dimension = {"layernorm": "tp", "embedding": "embedding"}.get(name.partition("-")[0], "dp")
        if name == "optimizer-clip-main-grad":
            op, dimension = "all_reduce", "world"
        if op and (group := layout.group(dimension, row["rank"])):
            yield _call(row, op, dimension, group)


def _messages(rows, layout):
    for phase, op in itertools.product(_PASSES, ("send", "recv")):
        offset = _PASSES[phase] * (1 if op == "send" else -1)
        for row, computation in _with_computations(rows, phase, op):
            peer = layout.neighbour(row["rank"], offset)
            # The profiler also records the calls that the model's first and last chunks leave out.
            if peer not in (None, row["rank"]) and 0 <= computation["gmc"] + offset < layout.chunks:
                yield _call(row, op, "pp", layout.group(phase, row["rank"])) | {
                    "peer": peer,
                    "phase": phase,
                    "cause": "pipeline",
                    "stage": computation["gmc"],
                    "microbatch": computation["mb_id"],
                }


def _with_computations(rows, phase, op):
    """Pairs each send with the computation before it, or each receive with the one that needs it."""
    computations = [row for row in rows if row["optype"] == f"{phase}-compute"]
    messages = [row for row in rows if f"{phase}-{op}" in row["optype"]]
    if not computations:
        return []
    if op == "send":
        sends = [row for row in messages if row["end_ns"] >= computations[0]["end_ns"] - _TOLERANCE_NS]
        return zip(sends, computations, strict=False)
    receives = [row for row in messages if row["start_ns"] <= computations[-1]["start_ns"] + _TOLERANCE_NS]
    # From the end, because the first stage may lack its first receive.
    return zip(reversed(receives), reversed(computations), strict=False)


def _with_computation_ends(calls, spans):
    """Adds `busy_ns`, the end of the last computation that began before the call ended."""
    spans = [span for span in spans if span["kind"] != "gc"]
    starts = [span["start_ns"] for span in spans]
    for call in sorted(calls, key=lambda call: call["issue_ns"]):
        following = bisect_left(starts, max(call["done_ns"] - _TOLERANCE_NS, call["issue_ns"]))
        yield call | {"busy_ns": spans[following - 1]["end_ns"] if following else 0}


def _add_waits(calls):
    """The trace has none. A call holds its rank from `busy_ns`, except where sends do not block."""
    sends = [call for call in calls if call["op"] == "send" and not call.get("_abandoned")]
    passed = sum(call["busy_ns"] > call["issue_ns"] + _TOLERANCE_NS for call in sends)
    sends_block = passed <= _MOST_PASSED_SENDS * len(sends)
    free_ns = defaultdict(int)
    for call in sorted(calls, key=lambda call: call["done_ns"]):
        if call["op"] != "send" or (sends_block and not call.get("_abandoned")):
            call["wait_ns"] = max(call["issue_ns"], call["busy_ns"], free_ns[call["rank"]])
            call["blocked_ns"] = max(call["done_ns"] - call["wait_ns"], 0)
            free_ns[call["rank"]] = call["wait_ns"] + call["blocked_ns"]


def _number(calls):
    ids, positions = defaultdict(itertools.count), defaultdict(itertools.count)
    for call in calls:
        call["id"] = next(ids[call["rank"]])
        channel = (call["op"], call["peer"]) if "peer" in call else None
        call["seq"] = next(positions[call["rank"], call["group"], channel])
