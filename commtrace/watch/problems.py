"""Runs `diagnose`'s analysis on the latest calls, and says where each rank stands."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.analysis.problems.problem import CallDescriber, Problem
from commtrace.analysis.problems.waits import RankStatus
from commtrace.report.terminal import short_source
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_absent_ranks
from commtrace.watch.events import Sighting
from commtrace.watch.snapshot import Category, RankSnapshot, Trouble

# When a rank dies, its peers fail before its heartbeat is missed, and for that long the verdict is wrong.
_PROOF_SECONDS = 3.8
# Once every live rank has stood still for this long, a second look is enough.
_PLAIN_IDLE_NS = 9 * 10**9
_SECOND_LOOK_SECONDS = 0.5
_NOTABLE_IDLE_NS = 2 * 10**9


@dataclass(frozen=True)
class Standing:
    sightings: tuple[Sighting, ...] = ()
    suspicions: tuple[Trouble, ...] = ()
    ranks: tuple[RankSnapshot, ...] = ()  # without their step times
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, tables: Tables, running: Collection[int], frozen: Collection[int]) -> "Standing":
        """From joined tables."""
        diagnosis = Diagnosis.of(tables, running, frozen)
        # Ranks that write to another host's folder may be hard at work there.
        elsewhere = [
            problem
            for problem in diagnosis.problems
            if problem.kind == "missing" and diagnosis.ranks.keys().isdisjoint(problem.ranks)
        ]
        idle = min((each.idle_ns for each in diagnosis.ranks.values() if each.state == "running"), default=0)
        proof = _SECOND_LOOK_SECONDS if idle >= _PLAIN_IDLE_NS else _PROOF_SECONDS
        sightings = (
            # Calls that disagree are a fact, and may have left the window by the next round.
            Sighting(_trouble("problem", problem), 0 if problem.calls else proof)
            for problem in diagnosis.problems
            if problem not in elsewhere
        )
        suspicions = (_trouble("suspicion", problem) for problem in (*elsewhere, *diagnosis.suspicions))
        absent = name_absent_ranks(diagnosis.ranks, tables.world_size or 0)
        notes = [f"This folder has no journal of {absent}."] if absent else []
        return cls(
            tuple(sightings), tuple(suspicions), _ranks(tables, diagnosis), (*diagnosis.working, *notes)
        )


def _trouble(category: Category, problem: Problem) -> Trouble:
    return Trouble(category, problem.kind, tuple(problem.ranks), problem.message)


def _ranks(tables: Tables, diagnosis: Diagnosis) -> tuple[RankSnapshot, ...]:
    has_begun = pl.col("device").ne_missing("cpu") & pl.col("start_ns").is_not_null()
    holds = pl.col("status").eq_missing("pending") & (pl.col("_waiting") | has_begun)
    held = set(tables.collectives.select(pl.col("rank").filter(holds).unique()).to_series())
    steps = dict(tables.steps.filter("complete").group_by("rank").agg(pl.max("step") + 1).iter_rows())
    describer = CallDescriber(tables)
    return tuple(
        RankSnapshot(
            rank,
            status.host,
            status.state,
            status.idle_ns,
            # DDP waits for its buckets in C++, which shows only once the wait is over.
            in_call=rank in held or bool(status.wait and status.wait.call["cause"] == "ddp"),
            allowance_ns=status.wait_limit_ns
            if status.wait
            else max(status.patience_ns, status.allowance_ns),
            step=steps.get(rank),
            doing=_doing(status, describer),
        )
        for rank, status in sorted(diagnosis.ranks.items())
    )


def _doing(status: RankStatus, describer: CallDescriber) -> str | None:
    if status.state != "running" or status.idle_ns < _NOTABLE_IDLE_NS:
        return None
    if status.wait:
        call = status.wait.call
        return f"in {describer.action(call)}" + (
            f" at {short_source(call['source'])}" if call["source"] else ""
        )
    place = describer.place(status.rank, status.active_ns)
    return f"at {short_source(place)}" if place else "in no call"
