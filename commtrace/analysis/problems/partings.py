"""Align two ranks' calls to find where they first part, and ask the other ranks which of the two is odd."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_DONE, Ints
from commtrace.analysis.problems.problem import Call
from commtrace.analysis.problems.sites import CallSites, Program

END = 0  # the site at which a rank that has finished stands


@dataclass(frozen=True)
class Position:
    program: Program
    index: int  # one past the last call for a rank that has finished

    @property
    def rank(self) -> int:
        return self.program.rank

    @property
    def call(self) -> Call | None:
        return None if self.site == END else self.program.call(self.index)

    @property
    def site(self) -> int:
        return int(self.program.site[self.index]) if self.index < len(self.program.site) else END


Parting = tuple[Position, Position]


def is_branch(one: Position, other: Position) -> bool:
    """Whether neither rank ever makes the other's call, as after `if rank == 0: ... else: ...`."""
    return one.site not in other.program.sites and other.site not in one.program.sites


def first_slip(one: Program, other: Program, mismatched: Collection[int], miscounted: bool) -> Parting | None:
    """The first call that the two made together from which they were out of step.

    Calls from different lines are no slip if the ranks go on together, as they do after a branch.
    `mismatched` are the matches whose arguments differ. `miscounted` says that the two are known to have
    ended out of step, so that weaker signs will do.
    """
    ours, theirs = _shared(one, other)
    sites, steps = (one.site[ours], other.site[theirs]), (one.step[ours], other.step[theirs])
    purposes = one.purpose[ours], other.purpose[theirs]
    is_known = (purposes[0] > 0) & (purposes[1] > 0)
    is_common = np.isin(sites[0], other.site) | np.isin(sites[1], one.site)
    is_mismatched = np.isin(one.match[ours], np.fromiter(mismatched, np.int64))
    differs = (sites[0] != sites[1]) & is_known & (is_common | is_mismatched)
    # Where the same number of calls make a step on both, a change in the steps' offset is a slip too.
    has_steps = _calls_a_step(steps[0]) == _calls_a_step(steps[1]) != 0 and not _joins(one)
    offset = steps[0] - steps[1]
    shifts = np.flatnonzero(np.diff(offset)) + 1 if has_steps else np.zeros(0, np.int64)
    found = [int(shifts[0])] if len(shifts) and miscounted else []
    branches = []
    for start, end in np.flatnonzero(np.diff(differs, prepend=False, append=False)).reshape(-1, 2).tolist():
        block = slice(start, end)
        if np.array_equal(purposes[0][block], purposes[1][block]):
            continue
        made = [set(zip(sites[side][block], steps[side][block], strict=True)) for side in (0, 1)]
        is_shifted = np.searchsorted(shifts, start) < np.searchsorted(shifts, end, "right")
        if made[0] & made[1] or is_shifted or is_mismatched[block].any() or (miscounted and end == len(ours)):
            found.append(start)
            break
        branches.append(start)
    if miscounted and not has_steps and not found:
        found = branches[:1]
    if not found:
        return None
    return Position(one, int(ours[min(found)])), Position(other, int(theirs[min(found)]))


def first_lone_call(program: Program, other: Program, groups: Iterable[str]) -> Position | None:
    """Its first unfinished collective in `groups` that the other rank has not made."""
    is_open = program.calls.select(~IS_DONE & pl.col("group").cast(pl.String).is_in(list(groups))).to_series()
    is_lone = (
        is_open.fill_null(False).to_numpy() & (program.match >= 0) & ~np.isin(program.match, other.match)
    )
    return Position(program, int(is_lone.argmax())) if is_lone.any() else None


def first_difference(one: Program, twin: Program, twin_has_finished: bool) -> Parting | None:
    """For ranks of one pipeline stage, whose sends and receives are alike too."""
    ours, theirs = _shared(one, twin)
    ended = np.flatnonzero(one.calls.select(IS_DONE).to_series().to_numpy()[ours])
    if not len(ended) and (one.calls["id"].min() or twin.calls["id"].min()):
        return None
    first, second = (int(indices[ended[-1]]) + 1 if len(ended) else 0 for indices in (ours, theirs))
    routes = one.site[first:], _ended(twin.site[second:], twin_has_finished)
    length = _common_length(*routes)
    if length == min(map(len, routes)):
        return None
    return Position(one, first + length), Position(twin, second + length)


def take_sides(
    parting: Parting, sites: CallSites, ranks: Iterable[int], finished: Collection[int]
) -> tuple[list[int], list[int]]:
    """The ranks that did as each of the two did. They may be in other groups, running the same code."""
    one, other = parting
    before = np.intersect1d(one.program.match[: one.index], other.program.match[: other.index])
    before = before[before >= 0]
    common = one.program.sites & other.program.sites
    disputed = {one.site, other.site} - {END}
    sides = [one.rank], [other.rank]
    routes: dict[tuple[int, int, frozenset[int]], Ints] = {}

    def route(program: Program, anchor: int, wanted: frozenset[int]) -> Ints:
        key = program.rank, anchor, wanted
        if key not in routes:
            routes[key] = _route(program, anchor, wanted, program.rank in finished)
        return routes[key]

    for rank in set(ranks) - {one.rank, other.rank}:
        witness = sites.program(rank)
        if not disputed & common <= witness.sites:
            continue  # it runs other code, as another stage of a pipeline does
        # The last call that all three made together is a point that is known to be the same in each.
        anchor = int(witness.match[np.isin(witness.match, before)][-1:].max(initial=-1))
        if anchor < 0 and any(p.calls["id"].min() for p in (witness, one.program, other.program)):
            continue
        wanted = frozenset(common & witness.sites | disputed)
        own = _route(witness, anchor, wanted, rank in finished)
        first, second = (_common_length(own, route(side.program, anchor, wanted)) for side in parting)
        if first != second:
            sides[first < second].append(rank)
    return sorted(sides[0]), sorted(sides[1])


def _route(program: Program, anchor: int, wanted: frozenset[int], has_finished: bool) -> Ints:
    """A number for each of the `wanted` calls after the match `anchor`, from its site and its step."""
    first = int((program.match == anchor).argmax()) + 1 if anchor >= 0 else 0
    places = program.site[first:] + program.step[first:] - (program.step[first - 1] if first else 0)
    return _ended(places[np.isin(program.site[first:], list(wanted))], has_finished)


def _ended(route: Ints, has_finished: bool) -> Ints:
    return np.append(route, END) if has_finished else route


def _common_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _shared(one: Program, other: Program) -> tuple[Ints, Ints]:
    """The indices in each of the calls that both made, in the order of the first."""
    matches, ours, theirs = np.intersect1d(one.match, other.match, return_indices=True)
    order = np.argsort(ours[matches >= 0])
    return ours[matches >= 0][order], theirs[matches >= 0][order]


def _calls_a_step(steps: Ints) -> int:
    """The most common number, or 0 if there is only one step."""
    counts = np.unique(steps, return_counts=True)[1]
    return int(np.bincount(counts).argmax()) if len(counts) > 1 else 0


def _joins(program: Program) -> bool:
    """Under Join, ranks take different numbers of steps by design."""
    return bool(program.calls["cause_detail"].eq_missing("join").any())
