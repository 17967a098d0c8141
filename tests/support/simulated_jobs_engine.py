"""Runs ranks' programs of work, calls and waits, and writes what a journal would hold.

A transfer begins once all its members have issued it and the one before it in its queue has ended. A group's
collectives share a queue, and so do the messages from one rank to another.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import polars as pl

from commtrace.tables import schema

EPOCH = 1_800_000_000 * 10**9
_ISSUE_NS = 1000  # no two events of a rank have the same time


@dataclass(eq=False)
class Call:
    op: str  # or "message", from the first member to the second
    source: str
    members: tuple[int, ...]
    group: tuple[int, ...]
    mesh_dim: str | None
    numel: int
    transfer_ns: int
    issued: dict[int, int] = field(default_factory=dict)
    done: int | None = None


class Program:
    """What one rank does, in order. A call of None is skipped."""

    def __init__(self):
        self.actions = []

    def work(self, duration):
        self.actions.append(("work", round(duration), None))

    def issue(self, call, **columns):
        if call:
            self.actions.append(("issue", call, columns))

    def wait(self, call, on_future=False):
        if call:
            self.actions.append(("wait", call, on_future))

    def end_step(self):
        self.actions.append(("end_step", None, None))

    @contextmanager
    def span(self, kind, **columns):
        self.actions.append(("open", kind, columns))
        yield
        self.actions.append(("close", None, None))


class Machine:
    def __init__(self, size):
        self.programs = [Program() for _ in range(size)]
        self._edges = [[0] for _ in range(size)]
        self._issues, self._waits, self._spans, self._queue_ends = [], {}, [], Counter()

    def run(self):
        running = [self._run_rank(rank) for rank in range(len(self.programs))]
        while running:
            issues = len(self._issues)
            held = [rank for rank in running if next(rank, None)]
            assert len(held) < len(running) or len(self._issues) > issues, "the programs deadlock"
            running = held

    def _run_rank(self, rank):
        """Yields while the rank is held."""
        now, edges = 0, self._edges[rank]
        for action, subject, detail in self.programs[rank].actions:
            step = len(edges) - 1
            if action == "work":
                now += subject
            elif action == "issue":
                now += _ISSUE_NS
                self._issues.append((rank, step, subject, detail))
                subject.issued[rank] = now
                if len(subject.issued) == len(subject.members):
                    queue = subject.op == "message", subject.members, subject.mesh_dim
                    begin = max(*subject.issued.values(), self._queue_ends[queue])
                    subject.done = self._queue_ends[queue] = begin + subject.transfer_ns
            elif action == "wait":
                while subject.done is None:
                    yield True
                self._waits[rank, subject] = now, detail
                now = max(now, subject.done) + _ISSUE_NS
            elif action == "open":
                span = {"rank": rank, "kind": subject, "step": step, "thread": 1, **detail}
                span["start_ns"] = EPOCH + now
            elif action == "close":
                self._spans.append({**span, "end_ns": EPOCH + now})
            else:
                edges.append(now)

    def step_lengths(self):
        ends = [sum(step) / len(step) for step in zip(*self._edges, strict=True)]
        return [end - start for start, end in pairwise(ends)]

    def tables(self, ranks_per_host, detailed):
        counts, rows = Counter(), []
        for rank, step, call, columns in sorted(self._issues, key=lambda issue: issue[0]):
            row = {**self._row(rank, call, detailed), "step": step, **columns}
            stream = rank, row["group"], row["peer"] is not None and (row["op"], row["peer"])
            rows.append({**row, "id": counts[rank], "seq": counts[stream]})
            counts.update([rank, stream])
        groups = [
            {"group": name, "name": name, "backend": "gloo", "size": len(members), "ranks": list(members)}
            for name, members in {_name(call): call.group for _, _, call, _ in self._issues}.items()
        ]
        ranks = [
            {"rank": rank, "host": f"host{rank // ranks_per_host}", "clock": 0, "state": "closed"}
            | {
                "start_ns": EPOCH,
                "end_ns": EPOCH + edges[-1],
                "dropped_collectives": 0,
                "lost_collectives": 0,
            }
            for rank, edges in enumerate(self._edges)
        ]
        steps = [
            {"rank": rank, "step": step, "start_ns": EPOCH + start, "end_ns": EPOCH + end}
            | {"complete": step < len(edges) - 1}
            for rank, edges in enumerate(self._edges)
            for step, (start, end) in enumerate(zip(edges, [*edges[1:], edges[-1]], strict=True))
        ]
        spans = sorted(self._spans, key=lambda span: (span["rank"], span["start_ns"])) if detailed else []
        return schema.Tables(
            world_size=len(ranks),
            collectives=_frame(schema.COLLECTIVES, rows),
            groups=schema.from_rows(schema.GROUPS, groups),
            steps=_frame(schema.STEPS, steps),
            ranks=schema.from_rows(schema.RANKS, ranks),
            spans=_frame(schema.SPANS, spans),
        )

    def _row(self, rank, call, detailed):
        op, peer, share = call.op, None, max(call.numel // len(call.members), 1)
        whole = share * len(call.members)
        if op == "message":
            op, peer = ("send", call.members[1]) if rank == call.members[0] else ("recv", call.members[0])
        sizes = {"all_gather": (share, whole), "reduce_scatter": (whole, share), "barrier": (0, 0)}
        supplied, got = {**sizes, "send": (whole, 0), "recv": (0, whole)}.get(op, (whole, whole))
        waited, on_future = self._waits[rank, call]
        is_seen = detailed or not on_future
        return {
            "rank": rank,
            "group": _name(call),
            "mesh_dim": call.mesh_dim,
            "op": op,
            "peer": peer,
            "tag": None if peer is None else 0,
            "dtype": "float32",
            "in_numel": supplied,
            "out_numel": got,
            "in_bytes": 4 * supplied,
            "out_bytes": 4 * got,
            "is_async": True,
            "device": "cpu",
            "issue_ns": EPOCH + call.issued[rank],
            "start_ns": EPOCH + call.issued[rank],
            "done_ns": EPOCH + call.done,
            "done_exact": True,
            "status": "done",
            "wait_ns": EPOCH + waited if is_seen else None,
            "blocked_ns": max(call.done - waited, 0) if is_seen else 0,
            "source": call.source,
            "stack": call.source,
            "cause": "user",
            "thread": 1,
            "_waiting": False,
            "_abandoned": False,
        }


def _name(call):
    return f"{call.mesh_dim}{call.group[0]}" if call.mesh_dim else "world"


def _frame(columns, rows):
    """Several times as fast as `schema.from_rows`."""
    present = set().union(*rows)
    return pl.DataFrame(
        pl.Series(name, [row.get(name) for row in rows], kind)
        if name in present
        else pl.Series(name, [], kind).clear(len(rows))
        for name, kind in columns.items()
    )
