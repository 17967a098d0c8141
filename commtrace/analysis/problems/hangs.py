"""Follow the waits from rank to rank, to those that wait for nobody or for each other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from commtrace.analysis.problems.explanations import HangExplainer
from commtrace.analysis.problems.failures import is_broken, is_refused
from commtrace.analysis.problems.problem import Call, CallDescriber, Problem
from commtrace.analysis.problems.waits import RankStatus, Wait

_GONE = ("dead", "frozen", "raised")
_SMALL_BYTES = 16 * 2**20  # no working network needs seconds for this


class Hangs:
    """`explained` are the matches whose members disagree: a wait in one of them needs no other cause."""

    def __init__(
        self, ranks: dict[int, RankStatus], describer: CallDescriber, explained: Collection[int]
    ) -> None:
        self._ranks = ranks
        self._over = not any(status.state == "running" for status in ranks.values())
        waits = {rank: status.wait for rank, status in ranks.items() if status.wait}
        self._excused = {rank for rank, wait in waits.items() if wait.call["_match"] in explained}
        self._waits = {rank: wait for rank, wait in waits.items() if rank not in self._excused}
        self._forget_aftermath()
        awaited = {rank: self._whom(ranks[rank], wait) for rank, wait in self._waits.items()}
        self.awaited = {rank: others for rank, others in awaited.items() if others}
        self._explainer = HangExplainer(ranks, self._waits, describer)

    def problems(self) -> list[Problem]:
        problems = [*self._absences(), *map(self._cycle, _knots(self.awaited))]
        problems += self._losses(problems)
        problems += self._unrecorded()
        return problems if problems or self._excused else self._standstill()

    def _forget_aftermath(self) -> None:
        """A call made after peers had given up on its rank did not keep them waiting."""
        given_up = defaultdict(list)
        for rank, wait in self._waits.items():
            if wait.failed and wait.call["done_ns"] and self._ranks[rank].aligned:
                for other in wait.absent:
                    given_up[other].append(wait.call["done_ns"])
        for rank in given_up.keys() & self._waits.keys():
            if self._ranks[rank].aligned and (self._waits[rank].call["issue_ns"] or 0) > min(given_up[rank]):
                del self._waits[rank]

    def _whom(self, waiter: RankStatus, wait: Wait) -> list[int]:
        """The ranks for want of which this one has waited too long."""
        if wait.left_behind:
            return []
        others = [self._ranks[rank] for rank in wait.absent]
        entered = {call["rank"] for call in wait.present} - {waiter.rank, *wait.absent}
        inside = [self._ranks[rank] for rank in entered if rank in self._ranks]
        # A rank that is ended before its own part breaks has lost the same peer as the other members.
        broken = next(filter(is_broken, [wait.call] if wait.failed else wait.present), None)
        if broken or (not others and waiter.state == "running"):
            # A member can also die inside the call. A broken connection says that somebody is gone.
            died = [s for s in inside if s.state in _GONE and not (s.wait and s.wait.failed)]
            if gone := _first_to_end([s for s in others if s.state != "running"] + died, broken):
                return [status.rank for status in gone]
        if wait.call["device"] != "cpu":
            # A GPU runs its calls in order, so a member that has issued this one may be held in an earlier.
            held = [s for s in inside if s.wait and (s.wait.left_behind or not others)]
            others += [other for other in held if other.wait and _precedes(other.wait, wait)]
        if wait.failed or self._over:
            return [other.rank for other in others]
        overdue = [other.rank for other in others if other.state in _GONE or _is_overdue(waiter, other)]
        from_any = wait.call["op"] == "recv" and wait.call["peer"] is None
        return [] if from_any and len(overdue) < len(others) else overdue

    def _absences(self) -> Iterator[Problem]:
        """Ranks that are awaited and wait for nobody. Those that hold up one call share a problem."""
        waiters = defaultdict(list)
        for rank, others in self.awaited.items():
            for other in others:
                waiters[other].append(rank)
        waiters = defaultdict(list, {rank: waiters[rank] for rank in sorted(waiters) if self._is_root(rank)})
        longest = {rank: self._longest_waiter(waiters[rank]) for rank in waiters}
        fates = {rank: self._fate(self._ranks[rank], longest[rank]) for rank in waiters}
        noticed = {rank for rank in waiters if any(self._waits[waiter].broken for waiter in waiters[rank])}
        # A launcher ends every rank once one has failed. Those deaths are not causes.
        dead = [self._ranks[rank] for rank in waiters if fates[rank] == "dead"]
        causes = [self._ranks[rank] for rank in noticed] + self._raised()
        first = {status.rank for status in _first_to_end(dead + causes)}
        certain = any(status.rank in first for status in causes)
        alike = defaultdict(list)
        for rank, fate in fates.items():
            if fate != "dead" or rank in noticed or (rank in first and not certain):
                alike[fate, longest[rank]].append(rank)
        for (fate, waiter), ranks in alike.items():
            held = sorted({waiter for rank in ranks for waiter in waiters[rank]})
            yield self._explainer.absence(fate, ranks, waiter, held, self._behind([*ranks, *held]))

    def _longest_waiter(self, waiters: list[int]) -> int:
        """A replay's calls are all issued at once, so among those it is the one that got least far."""
        longest = max(waiters, key=self._explainer.waited_ns)
        replaying = [rank for rank in waiters if self._waits[rank].call["replay_id"] is not None]
        return (
            min(replaying, key=lambda rank: self._waits[rank].call["id"]) if longest in replaying else longest
        )

    def _is_root(self, rank: int) -> bool:
        if rank in self.awaited or rank in self._excused:
            return False
        wait = self._waits.get(rank)
        if wait and wait.left_behind:
            return True
        if wait and self._ranks[rank].state == "dumped":
            # A Gloo call that peers have finished waits for nobody, whether or not it was retired yet.
            return wait.call["device"] == "cpu" and bool(wait.finished) and not wait.unseen
        # A live rank in a call of its own is not the cause, even if that call is not overdue yet.
        return self._ranks[rank].state != "running" or rank not in self._waits or self._waits[rank].failed

    def _raised(self) -> list[RankStatus]:
        """The ranks that ended with an exception of their own, not with a call's."""
        return [status for status in self._ranks.values() if status.state == "raised" and not status.wait]

    def _fate(self, status: RankStatus, waiter: int) -> str:
        """The rank's state, or `absent` if it was alive throughout the wait, whatever ended it later."""
        wait, other = self._waits[waiter], self._ranks[waiter]
        is_absent = status.rank in wait.absent
        came_later = is_absent and any(call["rank"] == status.rank for call in wait.present)
        if status.wait and status.wait.left_behind and status.state not in _GONE:
            return "stuck"
        if status.state in ("running", "dumped") or came_later:
            return "absent"
        if status.state in ("closed", "frozen") or not is_absent or wait.broken:
            return status.state
        if status.state == "raised" and not wait.failed and other.idle_ns < other.patience_ns:
            return status.state  # too soon for the exception to be how somebody ended a hang
        outlived = status.end_ns >= (wait.call["done_ns"] or other.end_ns) - 2 * status.period_ns
        lasted = self._explainer.waited_ns(waiter) > status.period_ns
        return "absent" if outlived and lasted and (wait.failed or other.state != "running") else status.state

    def _behind(self, ranks: Iterable[int]) -> set[int]:
        """Those that wait for these ranks, directly or not."""
        known = set(ranks)
        held = set(known)
        while more := {
            r for r, others in self.awaited.items() if r not in held and not held.isdisjoint(others)
        }:
            held |= more
        return held - known

    def _cycle(self, ranks: list[int]) -> Problem:
        by_call = defaultdict(list)
        for rank in ranks:
            match_id = self._waits[rank].call["_match"]
            by_call[-1 - rank if match_id is None else match_id].append(rank)
        *smaller, largest = sorted(by_call.values(), key=len)
        # Where most of the ranks are in one call, the rest are out of step with them.
        at_fault = [rank for side in smaller for rank in side] if 2 * len(largest) > len(ranks) else ranks
        sides = [(side, set(self.awaited[side[0]]).intersection(ranks)) for side in by_call.values()]
        return self._explainer.cycle(at_fault or ranks, sides, self._behind(ranks))

    def _losses(self, problems: list[Problem]) -> list[Problem]:
        """Ranks that ended badly while nobody was seen to wait for them."""
        if self._excused or any(is_refused(wait.call) for wait in self._waits.values()):
            return []
        blamed = {rank for problem in problems for rank in problem.ranks}
        if not problems and (raised := self._raised()):
            by_message = defaultdict(list)
            for status in raised:
                by_message[status.message].append(status.rank)
            return [self._explainer.loss(ranks) for ranks in by_message.values()]
        if problems and (self._over or any(self._ranks[rank].state in _GONE for rank in blamed)):
            return []
        lost = [status for status in self._ranks.values() if status.state in ("dead", "frozen")]
        together = len(lost) == len(self._ranks) and len(_first_to_end(lost)) == len(lost)
        if not lost or (together and self._standstill()):
            return []
        return [self._explainer.loss([status.rank for status in _first_to_end(lost)])]

    def _unrecorded(self) -> list[Problem]:
        """Dumps of a collective that waits for none of the ranks that left one. A dead rank leaves none."""
        by_unseen = defaultdict(list)
        for rank, wait in self._waits.items():
            is_open = wait.unseen and rank not in self.awaited and not wait.left_behind
            if is_open and self._ranks[rank].state == "dumped" and wait.call["op"] not in ("send", "recv"):
                by_unseen[tuple(wait.unseen)].append(rank)
        return [self._explainer.standstill(ranks) for ranks in by_unseen.values()]

    def _standstill(self) -> list[Problem]:
        """A call that failed or never ends, though no journal shows a member to be absent."""
        by_match = defaultdict(list)
        for rank, wait in self._waits.items():
            status, call = self._ranks[rank], wait.call
            small = max(call["in_bytes"] or 0, call["out_bytes"] or 0) <= _SMALL_BYTES
            # Gloo's reduce-scatter looks unfinished until it is waited on.
            held = call["_waiting"] or call["op"] != "reduce_scatter" or call["device"] != "cpu"
            overdue = status.idle_ns >= (status.wait_limit_ns if small else status.stall_limit_ns)
            if status.state == "dumped":
                # Gloo retires a call a moment after it has ended, and a dump can fall in between.
                overdue = rank not in self.awaited and not (wait.finished and call["device"] == "cpu")
            hung = held and overdue and status.state != "closed"
            if not wait.absent and (wait.failed or hung or status.state == "raised"):
                by_match[call["_match"]].append(rank)
        if not by_match:
            return []
        earliest = min(by_match.values(), key=lambda ranks: self._waits[ranks[0]].call["issue_ns"] or 0)
        return [self._explainer.standstill(earliest)]


def _is_overdue(waiter: RankStatus, other: RankStatus) -> bool:
    if other.state == "running" and waiter.aligned and other.aligned and other.end_ns <= waiter.active_ns:
        return False  # its journal was read before the wait began
    busy = other.state == "running" and other.idle_ns < other.patience_ns
    if other.state == "running" and other.wait is None and other.idle_ns < other.allowance_ns and not busy:
        return False
    return waiter.idle_ns >= max(waiter.stall_limit_ns * busy, waiter.wait_limit_ns)


def _precedes(earlier: Wait, wait: Wait) -> bool:
    """Whether the rank of `earlier` issued it before its own part of `wait`, and not just in its turn."""
    own = next(call for call in wait.present if call["rank"] == earlier.call["rank"])
    in_turn = earlier.call["group"] == own["group"] and earlier.call["op"] not in ("send", "recv")
    return bool(earlier.call["id"] < own["id"] and (earlier.left_behind or not in_turn))


def _first_to_end(ranks: list[RankStatus], broken: Call | None = None) -> list[RankStatus]:
    """Those that may have been first, as far as heartbeats tell. The first was gone when that call broke."""
    if not ranks or not all(status.aligned for status in ranks):
        return ranks
    # A closed journal has its exact end. An open one lived up to a period beyond its last heartbeat.
    latest = min(s.end_ns + s.period_ns * (s.state in ("dead", "frozen")) for s in ranks)
    if broken and broken["done_ns"]:
        latest = min(latest, broken["done_ns"])
    return [status for status in ranks if status.end_ns <= latest]


def _knots(edges: dict[int, list[int]]) -> Iterator[list[int]]:
    """The sets of two or more ranks that can all reach each other."""
    backward = defaultdict(list)
    for rank, others in edges.items():
        for other in others:
            backward[other].append(rank)
    left = {rank for rank in edges if rank in backward}

    def reached(start: int, links: dict[int, list[int]]) -> set[int]:
        seen, frontier = {start}, {start}
        while frontier:
            frontier = {other for rank in frontier for other in links.get(rank, ()) if other in left} - seen
            seen |= frontier
        return seen

    while left:
        start = min(left)
        knot = reached(start, edges) & reached(start, backward)
        left -= knot
        if len(knot) > 1:
            yield sorted(knot)
