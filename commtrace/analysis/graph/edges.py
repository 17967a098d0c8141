"""The dependencies among some of a graph's points. A node happens once all the edges into it have passed.

    point ──work──> point                  a rank's own timeline
    point ──work──> gate                   it issues a call; the gate opens when all members have
    gate ──transfer──> end ──> point       the call ends on a member, which lets a wait for it go
    end ──> gate                           on a GPU, a kernel is queued behind another
    gate ──service──> turn ──> end         on a host, a group's calls share its links,
    turn ──service──> turn                 which together is as if they took turns

With nothing changed, every node happens at its recorded time.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import Floats, Ints, by_rank, integers
from commtrace.analysis.graph import streams
from commtrace.analysis.graph.model import Graph
from commtrace.analysis.graph.transfers import transfers

_COLUMNS = {
    "source": np.int32,
    "target": np.int32,
    "point": np.int32,  # the row of the point whose work it holds, or -1
    "work": np.float64,
    "call": np.int32,  # the row of the call that the rest of its time belongs to, or -1
    "fixed": np.float64,
    "moving": np.float64,  # the time that falls as bandwidth rises
    "service": np.float64,  # what grows if the call's transfer is made longer
    "needs_call": np.bool_,  # without the call, it would not be there at all
}
_NOTHING = {
    "point": -1,
    "work": 0.0,
    "call": -1,
    "fixed": 0.0,
    "moving": 0.0,
    "service": 0.0,
    "needs_call": False,
}


@dataclass(frozen=True)
class Edges:
    """The first nodes are the chosen points, as the rank leaves them. Times count from `origin`."""

    table: dict[str, np.ndarray]  # by column
    recorded: Floats  # by node
    origin: int
    points: pl.DataFrame  # with the node `before` each on its rank, which is a start where there is none
    calls: pl.DataFrame  # as `transfers` gives them, with their `row`


class _Builder:
    def __init__(self) -> None:
        self.times: list[Floats] = []
        self._pieces: dict[str, list[np.ndarray]] = {name: [] for name in _COLUMNS}

    def nodes(self, times: Floats) -> Ints:
        first = sum(map(len, self.times))
        self.times.append(times)
        return first + np.arange(len(times))

    def edges(self, source: Ints, target: Ints, where: np.ndarray | None = None, **values: object) -> None:
        given = _NOTHING | values | {"source": source, "target": target}
        kept, count = (slice(None), len(source)) if where is None else (where, int(where.sum()))
        for name, kind in _COLUMNS.items():
            value: np.ndarray = np.asarray(given[name], kind)
            self._pieces[name].append(value[kept] if value.ndim else np.broadcast_to(value, count))

    def table(self) -> dict[str, np.ndarray]:
        """Hands the edges over a column at a time, so that they are never in memory twice."""
        return {name: np.concatenate(self._pieces.pop(name)) for name in _COLUMNS}


def edges_among(graph: Graph, rows: Ints) -> Edges:
    """`rows` are of `graph.points`, in order. A wait for an earlier call keeps its length."""
    points = graph.points[rows]
    origin = int(points["at_ns"].to_numpy().min())
    at, work, held = (points[name].to_numpy() for name in ("at_ns", "work_ns", "held_ns"))
    at = (at - origin).astype(float)
    build = _Builder()
    own = build.nodes(at + held)
    is_first = np.append(True, (np.diff(rows) > 1) | (np.diff(points["rank"].to_numpy()) != 0))
    before = own - 1
    before[is_first] = build.nodes((at - work)[is_first])

    row, issues = integers(points["call"], -1), points["issues"].to_numpy()
    by_row = np.argsort(row[issues])
    issuers, call_rows = np.flatnonzero(issues)[by_row], row[issues][by_row]
    # No edge joins two windows of consecutive steps, so that they can be replayed side by side.
    steps, of_point = np.unique(points["step"].to_numpy(), return_inverse=True)
    window = np.cumsum(np.diff(steps, prepend=0) > 1)[of_point]
    calls = transfers(graph, call_rows, origin).with_columns(row=call_rows, window=window[issuers])
    lag = calls["issue"].to_numpy() - at[issuers]
    issue = {"point": rows[issuers], "work": work[issuers], "call": call_rows, "needs_call": True}
    ends = _add_calls(build, graph, calls, before[issuers], issue, lag)

    position = np.searchsorted(call_rows, row)
    linked = points["waits"].to_numpy() & (np.append(call_rows, -2)[position] == row)
    end = np.append(calls["end"].to_numpy(), 0)[position]
    # What the call's end does not explain: the time to wake, or to issue an asynchronous call.
    rest = np.where(linked, np.minimum(at + held - end, held).clip(0), held)
    build.edges(before, own, point=rows, work=work, call=row, fixed=rest)
    build.edges(np.append(ends, 0)[position], own, linked, call=row, fixed=rest, needs_call=True)
    return Edges(
        build.table(), np.concatenate(build.times), origin, points.with_columns(before=before), calls
    )


def _add_calls(
    build: _Builder, graph: Graph, calls: pl.DataFrame, issuer: Ints, issue: dict[str, object], lag: Floats
) -> Ints:
    """Returns the node at which each call ends. It is issued `lag` after the work that follows `issuer`."""
    match, row, end, issued, scalable, joins = (
        calls[name].to_numpy() for name in ("match", "row", "end", "issue", "scalable", "joins")
    )
    ends = build.nodes(end)
    later, earlier = _queues(graph, calls)
    opened = np.full(match.max(initial=-1) + 1, -np.inf)
    np.maximum.at(opened, match, issued)
    np.maximum.at(opened, match[later], end[earlier])
    gates = build.nodes(opened)
    build.edges(issuer, gates[match], None, fixed=lag, **issue)
    build.edges(ends[earlier], gates[match[later]])

    def transfer(source: Ints, where: np.ndarray, time: Floats, service: Floats | float) -> None:
        moving = time * scalable
        build.edges(source, ends, where, call=row, fixed=time - moving, moving=moving, service=service)

    gate, gate_time = _batch_gates(build, calls, gates[match], opened[match])
    turn, turn_time, takes_turn = _turns(build, calls, gates, opened)
    takes_turn &= joins
    taken = end - gate_time
    service = calls["service"].to_numpy().clip(1)
    transfer(gate, joins, np.where(takes_turn, np.minimum(service, taken), taken), service)
    transfer(turn, takes_turn, end - turn_time, 0)

    # A member that left before the last one came depends only on itself, and on a broadcast's root.
    positions = calls.with_row_index().select(pl.col("index").filter("is_source").first().over("match"))
    root = np.where(positions["index"].is_null(), np.arange(len(row)), integers(positions["index"], 0))
    root = np.where(issued[root] <= end, root, np.arange(len(row)))
    taken = end - np.maximum(issued, issued[root])
    for member in (np.arange(len(row)), root):
        theirs = {name: np.asarray(issue[name])[member] for name in ("point", "work")}
        fixed = lag[member] + taken * (1 - scalable)
        build.edges(
            issuer[member],
            ends,
            ~joins,
            fixed=fixed,
            moving=taken * scalable,
            service=service,
            **issue | theirs,
        )
    return ends


def _queues(graph: Graph, calls: pl.DataFrame) -> tuple[Ints, Ints]:
    """Positions in `calls`: each kernel that could be queued, and the one before it."""
    on_device = calls.with_row_index("position").filter("on_device")
    details = graph.tables.collectives[on_device["row"]].select(
        **streams.COLUMNS, asked=pl.coalesce("issue_ns", "start_ns")
    )
    stream_waits = by_rank(graph.tables.stream_waits.sort("rank", maintain_order=True))
    later, earlier = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for rank, own in by_rank(on_device.hstack(details)).items():
        own = own.sort("start", maintain_order=True)
        pairs, position = streams.queue(own, stream_waits.get(rank)), own["position"].to_numpy()
        later.append(position[pairs["later"].to_numpy()])
        earlier.append(position[pairs["earlier"].to_numpy()])
    pair, window = np.array([np.concatenate(later), np.concatenate(earlier)]), calls["window"].to_numpy()
    pair = pair[:, window[pair[0]] == window[pair[1]]]
    return pair[0], pair[1]


def _batch_gates(build: _Builder, calls: pl.DataFrame, gate: Ints, opened: Floats) -> tuple[Ints, Floats]:
    """Messages that one kernel moves end together, so each needs the gates of all."""
    is_batched = pl.col("on_device") & pl.col("is_message") & (pl.len().over("rank", "start", "done") > 1)
    batched = calls.with_row_index().filter(is_batched)
    rows = batched["index"].to_numpy()
    batch = integers(batched.select(pl.struct("rank", "start", "done").rank("dense")).to_series(), 0) - 1
    times = np.full(batch.max(initial=-1) + 1, -np.inf)
    np.maximum.at(times, batch, opened[rows])
    nodes = build.nodes(times)
    build.edges(gate[rows], nodes[batch])
    gate[rows], opened[rows] = nodes[batch], times[batch]
    return gate, opened


def _turns(
    build: _Builder, calls: pl.DataFrame, gates: Ints, opened: Floats
) -> tuple[Ints, Floats, np.ndarray]:
    """By call: the node and time at which its turn on its group's links ends, and whether it takes one."""
    service, gate = pl.col("service"), pl.col("opened")
    on_host = calls.filter(~pl.col("on_device"), ~pl.col("is_message"), pl.col("group").is_not_null())
    last = on_host.sort("issue").unique("match", keep="last")
    served = service.cum_sum()
    turns = (
        last.with_columns(opened=opened[last["match"].to_numpy()])
        .sort("window", pl.col("group").to_physical(), "opened", "row")
        .with_columns(time=(served + (gate - served + service).cum_max()).over("window", "group"))
        .with_columns(free=pl.col("time").shift().over("window", "group"))
    )
    match, time = turns["match"].to_numpy(), turns["time"].to_numpy()
    nodes = build.nodes(time)
    moving = (turns["service"] * turns["scalable"]).to_numpy()
    own = {"call": turns["row"].to_numpy(), "fixed": turns["service"].to_numpy() - moving, "moving": moving}
    own["service"] = turns["service"].to_numpy().clip(1)
    build.edges(gates[match], nodes, **own)
    build.edges(nodes - 1, nodes, turns["free"].is_not_null().to_numpy(), **own)
    node, ended, free = np.zeros(len(gates), np.int64), np.zeros(len(gates)), np.full(len(gates), np.inf)
    node[match], ended[match], free[match] = nodes, time, turns["free"].fill_null(-np.inf).to_numpy()
    of_call = calls["match"].to_numpy()
    # A small call can pass a large one.
    return node[of_call], ended[of_call], calls["end"].to_numpy() > free[of_call]
