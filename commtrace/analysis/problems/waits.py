"""Where each rank stands at the end of its journal, and whom it is waiting for."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import polars as pl

from commtrace.analysis.calls import (
    IS_DONE,
    IS_POINT_TO_POINT,
    batches,
    by_rank,
    is_op,
)
from commtrace.analysis.problems.activity import SECOND, Activity
from commtrace.analysis.problems.failures import is_broken, is_refused
from commtrace.analysis.problems.problem import Call, CallDescriber
from commtrace.analysis.problems.unfinished import unfinished_calls
from commtrace.tables.schema import Tables

_PATIENCE_NS = 5 * SECOND
_DEFAULT_STALL_NS = 60 * SECOND


@dataclass
class Wait:
    call: Call
    absent: list[int]  # have not entered it. For a receive from any source, one of them would do
    unseen: list[int] = field(default_factory=list)  # members whose journals cannot say
    present: list[Call] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)  # members that have long since finished it

    @property
    def failed(self) -> bool:
        return bool(self.call["status"] == "failed")

    @property
    def left_behind(self) -> bool:
        """Peers cannot finish this call without its kernel, so the rank waits only for its own device."""
        is_mutual = self.call["op"] in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
        on_device = self.call["device"] != "cpu" and self.call["replay_id"] is None
        return bool(self.finished) and is_mutual and on_device and not (self.absent or self.failed)

    @property
    def broken(self) -> bool:
        return is_broken(self.call)


@dataclass
class RankStatus:
    """What a rank was doing at the end of its journal."""

    rank: int
    # running, dead, frozen, closed or raised; stopped if its tracing ended before it did; dumped if all that
    # is known is that it lived to write a Flight Recorder dump, at a time that the dump does not give
    state: str
    host: str | None
    message: str | None
    start_ns: int
    active_ns: int  # when it last began or ended a call, a redistribution or a step
    end_ns: int  # its last sign of life
    period_ns: int
    stall_after_ns: int
    aligned: bool
    complete: bool  # no record is dropped, lost or left unread
    last_call: Call | None
    wait: Wait | None = None
    usual_wait_ns: int = 0  # the longest that calls from the line of `wait` have taken before
    activity: Activity = field(default_factory=Activity)

    @property
    def idle_ns(self) -> int:
        return self.end_ns - self.active_ns

    @property
    def patience_ns(self) -> int:
        return patience_ns(self.stall_after_ns)

    @property
    def wait_limit_ns(self) -> int:
        """The patience, or more where the job has been through long waits at this call before."""
        return max(self.patience_ns, 2 * self.usual_wait_ns)

    @property
    def allowance_ns(self) -> int:
        """How long it may go without a call, given what it is doing instead."""
        return self.activity.allowance_ns(self.stall_limit_ns)

    @property
    def is_working(self) -> bool:
        """It still makes calls, or is within its allowance outside one."""
        limit = max(self.patience_ns, 0 if self.wait else self.allowance_ns)
        return self.state == "running" and self.idle_ns < limit

    @property
    def stall_limit_ns(self) -> int:
        """The longer limit, for waits that a healthy job has too."""
        return self.stall_after_ns or _DEFAULT_STALL_NS


def patience_ns(stall_after_ns: int | None) -> int:
    """How long ranks that are alive must have stood still to count as hung."""
    return min(stall_after_ns or _PATIENCE_NS, _PATIENCE_NS)


def last_activity(tables: Tables) -> dict[int, int]:
    """When each rank last began or ended a call, a redistribution or a step."""
    times = [
        (tables.ranks, ["start_ns"]),
        (tables.steps, ["start_ns"]),
        (tables.redistributions, ["start_ns", "end_ns"]),
        (tables.group_creations, ["start_ns", "end_ns"]),
        *((batch, ["issue_ns", "done_ns"]) for batch in batches(tables.collectives)),
    ]
    latest = (
        table.lazy().group_by("rank").agg(time=pl.max_horizontal(names).max()).collect()
        for table, names in times
    )
    return dict(pl.concat(latest).group_by("rank").max().drop_nulls().iter_rows())


def rank_statuses(
    tables: Tables, describer: CallDescriber, running: Collection[int], frozen: Collection[int]
) -> dict[int, RankStatus]:
    """Of the ranks whose journals are open, those neither `running` nor `frozen` are dead."""
    calls, active = by_rank(tables.collectives), last_activity(tables)
    found = {}
    samples, frames = (
        table.partition_by("rank", as_dict=True) for table in (tables.stall_samples, tables.stall_frames)
    )
    for row in tables.ranks.iter_rows(named=True):
        rank, state = row["rank"], row["state"] or "closed"
        if state == "open":
            state = "running" if rank in running else "frozen" if rank in frozen else "dead"
        found[rank] = RankStatus(
            rank,
            state,
            row["host"],
            row["message"],
            start_ns=row["start_ns"] or 0,
            active_ns=active.get(rank, 0),
            end_ns=max(row["end_ns"] or 0, active.get(rank, 0)),
            period_ns=row["heartbeat_period_ns"] or SECOND,
            stall_after_ns=row["stall_after_ns"] or 0,
            # Dumps are compared only across a timeout, for which wall clocks will do.
            aligned=row["clock_uncertainty_ns"] is not None or state == "dumped",
            complete=not (row["dropped_collectives"] or row["lost_collectives"] or row["_calls_before"]),
            last_call=calls[rank].row(-1, named=True) if rank in calls else None,
        )
        if state != "closed" and ((rank,) in samples or (rank,) in frames):
            found[rank].activity = Activity.of(samples.get((rank,)), frames.get((rank,)), active.get(rank, 0))
    unfinished = unfinished_calls(tables)
    arrivals = _Arrivals(tables, describer, found, unfinished)
    for rank, own in by_rank(unfinished).items():
        if (status := found.get(rank)) is None or status.state == "stopped":
            continue
        waits = [arrivals.wait_in(call) for call in own.iter_rows(named=True)]
        if status.state == "raised" and status.idle_ns < status.patience_ns:
            # Calls that were merely in flight, as DDP's buckets are, did not cause the exception.
            waits = [w for w in waits if w.failed or w.call["_waiting"] or w.call["wait_ns"] is not None]
        # A call that all have entered may only be queued behind one that some have not.
        status.wait = min(
            waits, key=lambda w: (not w.left_behind, not w.absent, not w.call["_waiting"]), default=None
        )
        if status.wait and status.state == "running":
            status.usual_wait_ns = _usual_duration(calls[rank], status.wait.call)
    return found


def _usual_duration(calls: pl.DataFrame, call: Call) -> int:
    """The longest of the calls like this one, but for those that may have waited for start-up."""
    alike = IS_DONE & pl.col("source").eq_missing(call["source"]) & pl.col("op").eq_missing(call["op"])
    is_start_up = (pl.col("seq") == 0) | ((pl.col("step") == 0) & (pl.col("step").max() > 0)).fill_null(False)
    durations = (pl.col("done_ns") - pl.col("start_ns")).filter(alike & ~is_start_up)
    return calls.select(durations.max()).item() or 0


class _Arrivals:
    """Who has entered each of the unfinished calls."""

    def __init__(
        self, tables: Tables, describer: CallDescriber, ranks: dict[int, RankStatus], unfinished: pl.DataFrame
    ) -> None:
        self._describer, self._ranks = describer, ranks
        self._present: dict[int, list[Call]] = defaultdict(list)
        self._reached: dict[tuple[int, str], int | None] = {}
        self._known: dict[int, tuple[list[int], list[int]]] = {}
        self._cut_short = set(tables.ranks.filter(pl.col("lost_collectives") > 0)["rank"])
        self._issued = {(rank, group): calls for rank, group, calls in tables.group_ends.iter_rows()}
        self._ends: dict[int, dict[int, int]] = {}
        if unfinished.is_empty():
            return
        ids = unfinished["_match"].drop_nulls().unique().implode()
        for batch in batches(tables.collectives):
            for call in batch.filter(pl.col("_match").is_in(ids)).iter_rows(named=True):
                self._present[call["_match"]].append(call)
            counted = batch.lazy().filter(~IS_POINT_TO_POINT, ~is_op("custom"), pl.col("seq").is_not_null())
            reached = counted.group_by("rank", "group").agg(pl.col("_match").max()).collect()
            self._reached |= {(rank, group): last for rank, group, last in reached.iter_rows()}

    def wait_in(self, call: Call) -> Wait:
        match_id, peer = call["_match"], call["peer"]
        present = self._present.get(match_id, [call])
        if is_refused(call):
            return Wait(call, [], [], present)
        others = [rank for rank in self._describer.members(call) if rank != call["rank"]]
        if call["op"] == "recv" and peer is None:
            return Wait(call, *self._absent(call, others, present), present)
        if match_id is None and call["seq"] is not None:
            return Wait(call, [], others if peer is None else [peer], present)
        if call["op"] in ("send", "recv"):
            return Wait(call, *self._absent(call, [peer], present), present)
        if match_id not in self._known:
            self._known[match_id] = self._absent(call, self._describer.members(call), present)
        absent, unseen = self._known[match_id]
        absent = [rank for rank in absent if rank != call["rank"]]
        return Wait(call, absent, unseen, present, self._finished(call, present))

    def _finished(self, call: Call, present: list[Call]) -> list[int]:
        if (ends := self._ends.get(call["_match"])) is None:
            members = self._describer.members(call)
            ends = {rank: 0 for rank in members if self._has_issued(rank, call)}
            for other in present:
                ends.pop(other["rank"], None)
                if other["status"] == "done":
                    ends[other["rank"]] = other["done_ns"] or 0
            self._ends[call["_match"]] = ends
        own = self._ranks[call["rank"]]
        if own.state == "dumped":
            return list(ends)
        return [rank for rank, end in ends.items() if own.aligned and 0 < end < own.end_ns - own.patience_ns]

    def _has_issued(self, rank: int, call: Call) -> bool:
        """By its own count, which holds where it has no row for the call."""
        return bool(self._issued.get((rank, call["group"]), 0) > call["seq"])

    def _absent(self, call: Call, members: list[int], present: list[Call]) -> tuple[list[int], list[int]]:
        failures = [other["done_ns"] for other in present if other["status"] == "failed" and other["done_ns"]]
        aligned = all(self._ranks[other["rank"]].aligned for other in present if other["rank"] in self._ranks)
        # Whoever came only after the call had failed was not there for it.
        deadline = min(failures) if failures and aligned else float("inf")
        entered = {other["rank"]: other["issue_ns"] or 0 for other in present}
        absent, unseen = [], []
        for rank in members:
            if rank in entered:
                absent += [rank] * (entered[rank] > deadline)
            elif rank not in self._ranks or self._ranks[rank].state == "stopped" or rank in self._cut_short:
                unseen.append(rank)
            elif call["op"] in ("send", "recv", "custom"):
                absent.append(rank)
            elif self._has_issued(rank, call):
                continue
            elif (reached := self._reached.get((rank, call["group"]), -1)) is None:
                unseen.append(rank)
            elif reached < call["_match"]:
                absent.append(rank)
        return absent, unseen
