"""Simulated jobs whose truth is known: which rows belong together, when they ran, and who was slow."""

import random
from collections import Counter
from dataclasses import dataclass

import polars as pl

from commtrace.tables import schema

US, MS, SECOND = 10**3, 10**6, 10**9
EPOCH = 1_800_000_000 * SECOND


@dataclass(frozen=True)
class Clock:
    offset: int = 0
    drift: float = 0.0

    def read(self, time):
        return EPOCH + time + self.offset + round(self.drift * time)


class Job:
    """Runs calls one after another on simulated ranks.

    A row keeps its truth in `_true_match` and `_true_start_ns`. `host_lead` is how far the host runs ahead
    of the device; with one, the calls are NCCL's.
    """

    def __init__(self, world_size, seed=0, clocks=None, host_lead=0, jitter=20 * US):
        self.world = list(range(world_size))
        self.clocks = clocks or [Clock()] * world_size
        self.now = [0] * world_size
        self.rows = [[] for _ in self.world]
        self.groups = {"world": self.world}
        self.states = ["closed"] * world_size
        self._random = random.Random(seed)
        self._host_lead, self._jitter = host_lead, jitter
        self._began = [(0, 0)] * world_size
        self._steps = []
        self._matches = 0

    def group(self, ranks):
        name = "g" + "_".join(map(str, ranks))
        self.groups[name] = list(ranks)
        return name

    def compute(self, duration, ranks=None):
        for rank in self.world if ranks is None else ranks:
            self.now[rank] += duration + self._noise()

    def collective(self, op="all_reduce", group="world", numel=256, transfer=200 * US, root=None, **columns):
        """A blocking call by every member. In a rooted one, only those who need data wait for it."""
        members = self.groups[group]
        starts = {rank: self.now[rank] for rank in members}
        self._matches += 1
        for rank in members:
            needed = members
            if op in ("broadcast", "scatter"):
                needed = [rank, root]
            elif op in ("reduce", "gather") and rank != root:
                needed = [rank]
            done = max(starts[other] for other in needed) + transfer + self._noise()
            sizes = _sizes(op, numel, len(members), rank == root)
            self._record(rank, op, group, done, **{"peer": root, **sizes, **columns})

    def overlapped(self, count, spacing, transfer=200 * US, waits=True, **columns):
        """Asynchronous all-reduces with work between them, awaited together, by wait() or by futures."""
        issued = []
        for _ in range(count):
            self._matches += 1
            last = max(self.now)
            for rank in self.world:
                start = self.now[rank]
                done = last + transfer + self._noise()
                sizes = _sizes("all_reduce", 256, len(self.world), False)
                issued.append(self._record(rank, "all_reduce", "world", done, **sizes, **columns))
                self.now[rank] = start + spacing
        for row in issued:
            rank = row["rank"]
            blocked = max(0, row["done_ns"] - self.now[rank]) if waits else 0
            row.update(is_async=True, wait_ns=self.now[rank] if waits else None, blocked_ns=blocked)
            self.now[rank] = max(self.now[rank], row["done_ns"])

    def message(self, sender, receiver, numel=256, transfer=100 * US, buffered=False, **columns):
        """A send and its receive. A buffered send does not hold its rank."""
        self._matches += 1
        start, met = self.now[sender], max(self.now[sender], self.now[receiver]) + transfer
        columns = {"tag": 0, **columns}
        sent = self._record(sender, "send", "world", met, peer=receiver, in_numel=numel, **columns)
        if buffered:
            sent.update(is_async=True, wait_ns=None, blocked_ns=0, done_exact=False)
            self.now[sender] = start + US
        self._record(receiver, "recv", "world", met + self._noise(), peer=sender, out_numel=numel, **columns)

    def enter(self, rank, op="all_reduce", group="world", numel=256, **columns):
        """A call that this rank is still in."""
        self._matches += 1
        sizes = _sizes(op, numel, len(self.groups[group]), columns.get("peer") == rank)
        unfinished = {"status": "pending", "done_ns": None, "blocked_ns": None, "_waiting": True}
        tag = {"tag": 0} if op in ("send", "recv") else {}
        self.states[rank] = "open"
        self._record(rank, op, group, self.now[rank] + US, **{**sizes, **unfinished, **tag, **columns})

    def step(self):
        self._steps.append(list(self.now))

    def begin_tracing(self, rank):
        """Leave what this rank has done so far out of its journal."""
        self._began[rank] = (len(self.rows[rank]), self.now[rank])

    def tables(self, dropped=None, missing=(), ends=None, counts_known=True):
        """As a reader gives them. `dropped` and `ends` map a rank to its lost records and last heartbeat."""
        dropped, ends = dropped or {}, ends or {}
        rows, starts, ranks, steps = [], [], [], []
        for rank in (rank for rank in self.world if rank not in missing):
            clock, (untraced, began) = self.clocks[rank], self._began[rank]
            rows += self._journal(rank, untraced)[dropped.get(rank, 0) :]
            before = Counter(
                row["group"]
                for row in self.rows[rank][:untraced]
                if not (self._host_lead and row["op"] in ("send", "recv"))
            )
            starts += [
                {"rank": rank, "group": group, "backend_seq": before[group] if counts_known else None}
                for group in dict.fromkeys(row["group"] for row in self.rows[rank][untraced:])
            ]
            ranks.append(
                {
                    "rank": rank,
                    "host": f"host{self.clocks.index(clock)}",
                    "clock": self.clocks.index(clock),
                    "state": self.states[rank],
                    "start_ns": clock.read(began - self._host_lead),
                    "end_ns": clock.read(ends.get(rank, self.now[rank])),
                    "heartbeat_period_ns": SECOND // 2,
                    "stall_after_ns": 60 * SECOND,
                    "dropped_collectives": dropped.get(rank, 0),
                    "lost_collectives": 0,
                }
            )
            edges = [
                clock.read(time) for time in (began, *(now[rank] for now in self._steps), self.now[rank])
            ]
            steps += [
                {"rank": rank, "step": step, "start_ns": edges[step], "end_ns": edges[step + 1]}
                | {"complete": step < len(self._steps)}
                for step in range(len(edges) - 1)
            ]
        backend = "nccl" if self._host_lead else "gloo"
        groups = [
            {"group": name, "name": name, "backend": backend, "size": len(members), "ranks": members}
            for name, members in self.groups.items()
        ]
        truth = {"_true_match": pl.Int64, "_true_start_ns": pl.Int64}
        return schema.Tables(
            world_size=len(self.world),
            collectives=schema.from_rows(pl.Schema({**schema.COLLECTIVES, **truth}), rows),
            groups=schema.from_rows(schema.GROUPS, groups),
            steps=schema.from_rows(schema.STEPS, steps),
            ranks=schema.from_rows(schema.RANKS, ranks),
            group_starts=schema.from_rows(schema.GROUP_STARTS, starts),
        )

    def _journal(self, rank, untraced):
        counts, rows = Counter(), []
        for number, row in enumerate(self.rows[rank][untraced:]):
            stream = (row["group"], row["op"], row["peer"]) if row["op"] in ("send", "recv") else row["group"]
            times = {
                name: self.clocks[rank].read(row[name])
                for name in ("issue_ns", "start_ns", "done_ns", "wait_ns")
                if row[name] is not None
            }
            rows.append({"seq": counts[stream], **row, **times, "id": number})
            counts[stream] += 1
        return rows

    def _noise(self):
        return self._random.randrange(self._jitter + 1)

    def _record(self, rank, op, group, done, **columns):
        start, on_device = self.now[rank], bool(self._host_lead)
        row = {
            "rank": rank,
            "group": group,
            "op": op,
            "dtype": "float32",
            "in_numel": 0,
            "out_numel": 0,
            "is_async": False,
            "device": "cuda:0" if on_device else "cpu",
            # A host that runs ahead issues its calls on time, however late its device is.
            "issue_ns": min(self.now) - self._host_lead if on_device else start,
            "start_ns": start,
            "done_ns": done,
            "done_exact": True,
            "device_ns": done - start if on_device else None,
            "status": "done",
            "wait_ns": None if on_device else start,
            "blocked_ns": 0 if on_device else done - start,
            "step": len(self._steps),
            "phase": "forward",
            "source": "train.py:1",
            "cause": "user",
            "thread": 1,
            "_waiting": False,
            "_abandoned": False,
            "_true_match": self._matches,
            "_true_start_ns": self.clocks[0].read(start),
            **columns,
        }
        width = {"float16": 2, "float64": 8}.get(row["dtype"], 4)
        row = {"in_bytes": width * row["in_numel"], "out_bytes": width * row["out_numel"], **row}
        self.rows[rank].append(row)
        self.now[rank] = done
        return row


def _sizes(op, numel, size, is_root):
    whole = numel * size
    supplied, got = {
        "all_gather": (numel, whole),
        "reduce_scatter": (whole, numel),
        "all_to_all": (whole, whole),
        "gather": (numel, whole * is_root),
        "scatter": (whole * is_root, numel),
        "barrier": (0, 0),
        "send": (numel, 0),
        "recv": (0, numel),
    }.get(op, (numel, numel))
    return {"in_numel": supplied, "out_numel": got}
