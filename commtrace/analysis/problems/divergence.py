"""Trace a hang or a mismatch back to where the ranks first made different calls."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from commtrace.analysis.calls import ALWAYS, NEVER, batches, is_op, match_count
from commtrace.analysis.problems.likely_causes import why_they_part
from commtrace.analysis.problems.partings import (
    Parting,
    Position,
    first_difference,
    first_lone_call,
    first_slip,
    is_branch,
    take_sides,
)
from commtrace.analysis.problems.problem import Call, CallDescriber, Problem, abridged
from commtrace.analysis.problems.sites import IS_COLLECTIVE, CallSites, own_frames
from commtrace.analysis.problems.waits import RankStatus
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_HANGS = ("never_arrived", "wait_cycle", "unmatched_send", "unmatched_recv")
_MOST_PAIRS = 16
_MOST_PATTERNS = 256
_MOST_SUSPICIONS = 8


class Divergence:
    """`mismatched` are the matches whose members differ in their arguments."""

    def __init__(
        self,
        tables: Tables,
        ranks: dict[int, RankStatus],
        describer: CallDescriber,
        mismatched: Collection[int],
    ) -> None:
        self._tables, self._ranks, self._describer, self._mismatched = tables, ranks, describer, mismatched
        self._sites = CallSites(tables)
        self._finished = {r for r, s in ranks.items() if s.state == "closed" or s.activity.is_leaving}
        self._out_of_step: set[str] = set()  # groups in which one slip explains all later differences

    def trace_back(self, symptoms: list[Problem], awaited: dict[int, list[int]]) -> list[Problem]:
        """Each symptom with its origin, if that can be found. Those of one origin become one problem."""
        traced, others = [], []
        for symptom in symptoms:
            pairs = self._pairs(symptom, awaited)
            partings = [self._parting(*pair, symptom) for pair in pairs]
            if any(partings) or symptom.kind == "wait_cycle" or self._is_between_stages(symptom, awaited):
                partings += map(self._from_twin, dict.fromkeys(rank for pair in pairs for rank in pair))
            if parting := min(filter(None, partings), key=_time, default=None):
                traced.append((parting, symptom))
            else:
                others.append(symptom)
        problems: list[Problem] = []
        involved: set[int] = set()
        for parting, symptom in sorted(traced, key=lambda pair: _time(pair[0])):
            sides = take_sides(parting, self._sites, self._ranks, self._finished)
            if involved.isdisjoint(side.rank for side in parting):
                problems.append(self._explained(symptom, parting, sides))
                involved.update(*sides)
            self._out_of_step |= self._shared_groups(parting[0].rank, parting[1].rank)
        # A rank that is stuck or gone is a fault of its own.
        return problems + [p for p in others if not involved.issuperset(p.ranks) or self._is_own_fault(p)]

    def suspicions(self) -> Iterator[Problem]:
        """Calls that went through although their members came from different places."""
        seen = set()
        for members in self._mixed_matches():
            members = self._within_a_stage(members)
            if not members:
                continue
            usual, *odd = _by_purpose(members)
            parting = self._position(odd[0][0]), self._position(usual[0])
            sides = [[call["rank"] for call in side] for side in (odd[0], usual)]
            ranks = [call["rank"] for side in odd for call in side]
            # After one slip, many kinds of call are mixed up among the same ranks.
            split = frozenset(map(tuple, sides))
            key = split, is_branch(*parting) and frozenset(side.site for side in parting)
            if key in seen:
                continue
            seen.add(key)
            if len(sides[0]) == len(sides[1]):
                sides = list(take_sides(parting, self._sites, self._ranks, self._finished))
                is_tie = len(sides[0]) == len(sides[1]) or len(odd) > 1
                ranks = [call["rank"] for call in members] if is_tie else min(sides, key=len)
            yield self._suspicion(ranks, [*odd, usual], why_they_part(parting, sides))
            if len(seen) == _MOST_SUSPICIONS:
                return

    def _suspicion(self, ranks: list[int], sides: list[list[Call]], cause: str) -> Problem:
        first = sides[0][0]
        summary = (
            f"calls from different places were paired as one {first['op']} in {self._describer.group(first)}"
            f", first {_when(first)}. Unless that is intended, its result is wrong."
        )
        details = [*self._about(sides), f"Likely cause: {cause}"]
        return Problem.of("call_site_mismatch", ranks, summary, details)

    def _pairs(self, symptom: Problem, awaited: dict[int, list[int]]) -> list[tuple[int, int]]:
        """Pairs of ranks that the symptom shows to be at odds."""
        if symptom.calls:
            return [(symptom.calls[0]["rank"], symptom.calls[1]["rank"])]
        if symptom.kind not in _HANGS:
            return []
        by_call: dict[int | None, tuple[int, int]] = {}
        at_fault = set(symptom.ranks)
        is_cycle = not at_fault.isdisjoint(awaited)
        # The rank that strayed is awaited alone, while its peers are missed by many.
        for waiter, others in sorted(awaited.items(), key=lambda item: len(item[1])):
            suspects = [rank for rank in others if rank in at_fault or (is_cycle and rank in awaited)]
            if suspects and (wait := self._ranks[waiter].wait):
                by_call.setdefault(wait.call["_match"], (waiter, suspects[0]))
        return list(by_call.values())[:_MOST_PAIRS]

    def _parting(self, rank: int, peer: int, symptom: Problem) -> Parting | None:
        one, other = self._sites.program(rank), self._sites.program(peer)
        if symptom.calls:
            differ = len({self._position(call).site for call in symptom.calls}) > 1
            return first_slip(one, other, self._mismatched, miscounted=differ)
        groups = self._shared_groups(rank, peer)
        ours, theirs = first_lone_call(one, other, groups), first_lone_call(other, one, groups)
        if theirs is None and peer in self._finished and (self._ranks[peer].complete or len(other.site)):
            theirs = Position(other, len(other.site))
        if ours is None or theirs is None or ours.site == theirs.site:
            return None
        return first_slip(one, other, self._mismatched, miscounted=True) or (ours, theirs)

    def _is_between_stages(self, symptom: Problem, awaited: dict[int, list[int]]) -> bool:
        """A message is lacking, and not because a rank is stuck."""
        has_moved_on = all(rank in awaited or rank in self._finished for rank in symptom.ranks)
        return symptom.kind in ("unmatched_send", "unmatched_recv") and has_moved_on

    def _from_twin(self, rank: int) -> Parting | None:
        """Where the rank parts from another of its pipeline stage."""
        if (twin := self._sites.twin(rank)) is None:
            return None
        one, other = self._sites.program(rank), self._sites.program(twin)
        slip = first_slip(one, other, self._mismatched, miscounted=True)
        return slip or first_difference(one, other, twin in self._finished)

    def _explained(self, symptom: Problem, parting: Parting, sides: tuple[list[int], list[int]]) -> Problem:
        calls = [side.call for side in parting]
        first = min(filter(None, calls), key=lambda call: call["op"] in ("send", "recv"))
        odd = min(sides, key=len) if len(sides[0]) != len(sides[1]) else None
        cause = f"Likely cause: {why_they_part(parting, sides)}"
        is_paired = all(calls) and len({call["_match"] for call in calls if call}) == 1
        is_earlier = is_paired and first["_match"] not in {call["_match"] for call in symptom.calls}
        # `never_arrived` blames the absent ranks, and would be wrong about those that are the odd ones.
        blames_others = symptom.kind == "never_arrived" and odd is not None and odd != symptom.ranks
        routes = _routes([(call, ranks) for call, ranks in zip(calls, sides, strict=True) if call])
        if not (is_earlier or blames_others):
            lines = [
                f"This is where they first part, {_when(first)}.",
                *routes,
                cause,
            ]
            # Without a majority, only those that the symptom blames too.
            ranks = odd or sorted({*sides[0], *sides[1]}.intersection(symptom.ranks))
            ranks = ranks if 0 < len(ranks) < len(symptom.ranks) else symptom.ranks
            return replace(symptom, ranks=ranks, message="\n".join([symptom.message, *lines]))
        order = sorted((0, 1), key=lambda side: len(sides[side]))
        who = " parted from ".join(name_ranks(sides[side]) for side in order)
        summary = f"{who} in {self._describer.group(first)}, {_when(first)}."
        details = []
        for side in order:
            what = f"called {self._describer.call(call)}" if (call := calls[side]) else "had finished"
            details.append(f"{name_ranks(sides[side])} {what}.")
        details += routes
        details += ["From there on, calls that do not belong together were paired."] * is_paired
        ranks = odd or [*sides[0], *sides[1]]
        if parting[0].site == parting[1].site and not blames_others:
            return Problem.of(symptom.kind, odd or symptom.ranks, summary, [*details, cause]).leading_to(
                symptom
            )
        return Problem.of("call_site_mismatch", ranks, summary, [*details, cause]).leading_to(symptom)

    def _about(self, sides: list[list[Call]]) -> list[str]:
        routes = _routes([(side[0], [call["rank"] for call in side]) for side in sides])
        return [*self._describer.sides((call for side in sides for call in side), "called"), *routes]

    def _is_own_fault(self, problem: Problem) -> bool:
        return problem.kind in ("raised", "never_arrived") and self._finished.isdisjoint(problem.ranks)

    def _position(self, call: Call) -> Position:
        program = self._sites.program(call["rank"])
        return Position(program, program.index_of(call))

    def _shared_groups(self, *ranks: int) -> set[str]:
        groups = self._tables.groups.filter(*(pl.col("ranks").list.contains(rank) for rank in ranks))
        return set(groups["group"])

    def _within_a_stage(self, members: list[Call]) -> list[Call]:
        """The stages of a pipeline run different code, so a branch counts only between ranks of one."""
        usual, *odd = (self._position(side[0]) for side in _by_purpose(members))
        if not all(is_branch(usual, other) for other in odd):
            return members
        stages = defaultdict(list)
        for call in members:
            stages[self._sites.roles.get(call["rank"])].append(call)
        return next((calls for calls in stages.values() if len(_by_purpose(calls)) > 1), [])

    def _mixed_matches(self) -> Iterator[list[Call]]:
        """The members of the first call of each mixture of purposes."""
        calls = self._tables.collectives
        patterns = mixtures(calls, self._sites)
        if patterns.is_empty():
            return
        firsts = patterns.unique(["low", "high"], keep="first")["_match"].sort().head(_MOST_PATTERNS)
        rows = calls.lazy().filter(pl.col("_match").is_in(firsts.implode()))
        rows = rows.with_columns(purpose=self._sites.purpose).drop_nulls("purpose")
        for members in rows.sort("issue_ns").collect().partition_by("_match"):
            group = members["group"][0]
            if members["_match"][0] in self._mismatched:
                self._out_of_step.add(group)
            elif group not in self._out_of_step:
                yield members.sort("rank").to_dicts()


def mixtures(calls: pl.DataFrame, sites: CallSites) -> pl.DataFrame:
    """Each `_match` whose members differ in purpose, from `low` to `high`. A barrier mixes no data."""
    count = match_count(calls)
    lowest, highest = np.full(count, NEVER), np.full(count, ALWAYS)
    for batch in batches(calls):
        rows = batch.lazy().filter(IS_COLLECTIVE, ~is_op("barrier"))
        known = rows.select("_match", purpose=sites.purpose).drop_nulls().collect()
        ids, purposes = (column.to_numpy() for column in known)
        np.minimum.at(lowest, ids, purposes)
        np.maximum.at(highest, ids, purposes)
    mixed = np.flatnonzero(lowest < highest)
    return pl.DataFrame({"_match": mixed, "low": lowest[mixed], "high": highest[mixed]})


def _by_purpose(calls: list[Call]) -> list[list[Call]]:
    """The largest side first."""
    sides = defaultdict(list)
    for call in calls:
        sides[call["purpose"]].append(call)
    return sorted(sides.values(), key=len, reverse=True)


def _time(parting: Parting) -> tuple[int, int]:
    """Of a rank's partings from several others at one call, the first is with the one that got least far."""
    calls = [call for side in parting if (call := side.call)]
    return min(call["issue_ns"] or 0 for call in calls), max(call["id"] for call in calls)


def _when(call: Call) -> str:
    step = "" if call["step"] is None else f"in step {call['step']}, "
    return f"{step}at call {call['seq']:,} of the group"


def _routes(sides: list[tuple[Call, list[int]]]) -> list[str]:
    """Each side's stack, from the frame at which they part, unless the calls' own lines say it all."""
    stacks = own_frames([call for call, _ in sides])
    if all(len(stack) <= 1 for stack in stacks):
        return []
    lines = [
        f"The stack of {name_ranks(ranks)} from where they part: {' > '.join(stack)}."
        for (_, ranks), stack in zip(sides, stacks, strict=True)
    ]
    return abridged(lines)
