"""Each rank's timeline as a row of points. Calls tie the ranks' points to each other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    ALWAYS,
    HAS_FIRST_CALL,
    NEVER,
    Ints,
    batches,
    by_rank,
    integers,
    match_count,
)
from commtrace.analysis.graph.holds import Holds, holds_by_rank
from commtrace.tables.schema import Tables

# A row each time that a rank issues a call, waits for one, or ends a step. Ordered by rank, then time.
POINTS = pl.Schema(
    {
        "rank": pl.Int32(),
        "step": pl.Int32(),
        "call": pl.Int32(),  # its row in `collectives`; null at the end of a step
        "issues": pl.Boolean(),
        "waits": pl.Boolean(),  # a blocking call does both
        "at_ns": pl.Int64(),
        "work_ns": pl.Int64(),  # the rank's own time since it left the point before
        "held_ns": pl.Int64(),
        "waiting_ns": pl.Int64(),  # the part of `held_ns` for which another rank had yet to arrive
        "observed": pl.Boolean(),  # False for an inferred wait, and the issue of a queued kernel
    }
)


@dataclass(frozen=True)
class Graph:
    tables: Tables
    points: pl.DataFrame
    issued_ns: Ints  # by call; ALWAYS for one that has no point

    @cached_property
    def steady_steps(self) -> list[int]:
        """The steps that every rank finished, without the first, or else whatever the run has."""
        ends = self.points.filter(pl.col("call").is_null()).group_by("step").len()
        # A rank that counts no steps, as one that only evaluates, does not veto the others'.
        finished = sorted(ends.filter(pl.col("len") == pl.max("len"))["step"])
        if not finished:
            return sorted(self.points["step"].unique())
        is_cut = not self.tables.ranks.select(HAS_FIRST_CALL.all()).item()
        steady = finished[1:] if len(finished) > 1 and (finished[0] == 0 or is_cut) else finished
        if "_margin" not in self.tables.collectives:
            return steady
        # A part may hold only some of the calls of a step in its margin.
        partial = set(self.tables.collectives.filter("_margin")["step"].unique())
        return [step for step in steady if step not in partial] or steady

    @cached_property
    def step_sizes(self) -> pl.DataFrame:
        """For each `step`: its `points`, and those of the `deepest` rank."""
        counts = pl.concat(batch.group_by("rank", "step").len() for batch in batches(self.points))
        return counts.group_by("step").agg(points=pl.sum("len"), deepest=pl.max("len"))

    @cached_property
    def _split(self) -> pl.DataFrame:
        work, held, waiting = pl.sum("work_ns"), pl.sum("held_ns"), pl.sum("waiting_ns")
        return pl.concat(
            batch.group_by("rank", "step", maintain_order=True).agg(
                start_ns=pl.first("at_ns") - pl.first("work_ns"),
                total_ns=work + held,
                compute_ns=work,
                exposed_transfer_ns=held - waiting,
                waiting_ns=waiting,
            )
            for batch in batches(self.points)
        )


def step_split(graph: Graph) -> pl.DataFrame:
    """A row for each rank and step: `total_ns`, and `compute_ns`, `exposed_transfer_ns` and `waiting_ns`."""
    return graph._split


def comparable_match(tables: Tables) -> pl.Expr:
    """A call's `_match`, unless its rank's times cannot be compared with the others'."""
    aligned = tables.ranks.filter(pl.col("clock_uncertainty_ns").is_not_null())["rank"]
    return pl.when(pl.col("rank").is_in(aligned.implode())).then("_match")


def build_graph(tables: Tables) -> Graph:
    """From joined tables."""
    issued = np.full(tables.collectives.height, ALWAYS)
    steps = by_rank(tables.steps.sort("rank", "step"))
    is_whole = dict(tables.ranks.select("rank", HAS_FIRST_CALL).iter_rows())
    parts = []
    for holds in holds_by_rank(tables):
        issued[holds.calls["row"].to_numpy()] = holds.issue
        own_steps = steps.get(holds.rank, tables.steps.clear())
        parts.append(_points(holds, own_steps, is_whole.get(holds.rank, True)))
    if not parts:
        return Graph(tables, POINTS.to_frame(), issued)
    points = pl.concat(parts, rechunk=False)
    waiting = pl.Series(np.concatenate(list(_waiting(tables, points, issued))))
    return Graph(tables, points.with_columns(waiting_ns=waiting).select(*POINTS), issued)


def _points(holds: Holds, steps: pl.DataFrame, is_whole: bool) -> pl.DataFrame:
    call_steps = integers(holds.calls["step"], 0)
    if not is_whole:
        steps = steps.filter(pl.col("step") >= call_steps.min())
    ended = steps.filter("complete")
    numbers = integers(ended["step"], 0)
    ends = _step_ends(holds, numbers, integers(ended["end_ns"], 0))
    later = np.flatnonzero((holds.wait < NEVER) & ~holds.blocking)
    count = len(holds.issue)
    call = np.concatenate([np.arange(count), later, np.full(len(ends), -1)])
    at = np.concatenate([holds.issue, holds.wait[later], ends])
    until = np.concatenate(
        [np.where(holds.blocking, holds.done, holds.issue + holds.launch), holds.done[later], ends]
    )
    # At one instant: waits that are over, then new calls, then waits in the order in which they will end.
    to_wait = (np.maximum(holds.done, holds.issue + 1) - holds.wait)[later]
    turn = np.concatenate([np.full(count, 0.5), to_wait, np.full(len(ends), np.inf)])
    order = np.lexsort((turn, np.concatenate([call_steps, call_steps[later], numbers]), at))
    issues, call, at, until = order < count, call[order], at[order], until[order]
    left = np.maximum.accumulate(np.maximum(at, until))
    began = steps["start_ns"][0] if is_whole and ended.height else None
    left_before = np.append(at[0] if began is None else min(began, at[0]), left[:-1])
    at = np.maximum(at, left_before)
    is_end = call < 0
    beyond = numbers[-1] + 1 if len(numbers) else call_steps[0]
    columns = {
        "rank": np.full(len(at), holds.rank, np.int32),
        "step": np.append(numbers, beyond).astype(np.int32)[np.cumsum(is_end) - is_end],
        "call": pl.Series(holds.calls["row"].to_numpy()[call], dtype=pl.Int32).scatter(
            np.flatnonzero(is_end), None
        ),
        "issues": issues,
        "waits": ~is_end & (~issues | holds.blocking[call]),
        "at_ns": at,
        "work_ns": at - left_before,
        "held_ns": left - at,
        "observed": is_end | np.where(issues, (holds.issue == holds.start)[call], holds.observed[call]),
    }
    return pl.DataFrame(columns)


def _step_ends(holds: Holds, numbers: Ints, on_host: Ints) -> Ints:
    """A host can end a step long before its device does. The step lasts until the calls in it let go."""
    on_device = holds.calls["on_device"].to_numpy()
    if not on_device.any():
        return on_host
    step = integers(holds.calls["step"], 0)[on_device]
    issue, wait, done = (each[on_device] for each in (holds.issue, holds.wait, holds.done))
    order = np.argsort(step, kind="stable")
    position = np.searchsorted(step[order], numbers, "right")
    reached = np.maximum.accumulate(np.where(wait < NEVER, np.maximum(wait, done), issue)[order])
    following = np.minimum.accumulate(issue[order][::-1])[::-1]
    ends = np.maximum(on_host, np.append(ALWAYS, reached)[position])
    # A call that is waited for only in the next step does not prolong this one.
    return np.maximum.accumulate(np.minimum(ends, np.append(following - 1, NEVER)[position]))


def _waiting(tables: Tables, points: pl.DataFrame, issued: Ints) -> Iterator[Ints]:
    """How much of each hold would remain if transfers took no time."""
    calls = tables.collectives
    match = integers(calls.select(comparable_match(tables)).to_series(), -1)
    arrivals = np.full(match_count(calls) + 1, ALWAYS)
    np.maximum.at(arrivals, match, issued)
    arrivals[-1] = ALWAYS
    for batch in batches(points):
        waits, row = batch["waits"].to_numpy(), integers(batch["call"], 0)
        own = calls.select("start_ns", "done_ns", "wait_for_peers_ns")[row]
        arrival = arrivals[match[row]]
        # A member can leave a broadcast before the last one enters.
        last_seen = integers(own["start_ns"] + own["wait_for_peers_ns"], ALWAYS)
        arrival = np.where(arrival <= integers(own["done_ns"], ALWAYS), arrival, last_seen)
        # Nothing that the rank does between two waits in a row can make a peer arrive sooner.
        worked = np.cumsum(batch["work_ns"].to_numpy())
        goes_on = (
            waits & ~batch["issues"].to_numpy() & (batch["rank"].diff() == 0).fill_null(False).to_numpy()
        )[1:]
        latest = _latest_in_run(np.where(waits, arrival - worked, ALWAYS), goes_on & waits[:-1]) + worked
        yield (latest - batch["at_ns"].to_numpy()).clip(0, batch["held_ns"].to_numpy()) * waits


def _latest_in_run(times: Ints, goes_on: np.ndarray) -> Ints:
    """The latest of each time and those after it in its run. `goes_on[i]` joins entries i and i + 1."""
    run, reach = np.append(0, np.cumsum(~goes_on)), 1
    while (rows := np.flatnonzero(run[reach:] == run[:-reach])).size:
        times[rows] = np.maximum(times[rows], times[rows + reach])
        reach *= 2
    return times
