"""Folds the ranks of a hang into a few boxes, in rows by their distance from the ranks at fault."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from itertools import pairwise

from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.analysis.problems.problem import Call
from commtrace.analysis.problems.waits import RankStatus
from commtrace.report import terminal
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

MOST_ROWS = 5
MOST_IN_A_ROW = 4

_LONGEST_NAME = 30
_STATES = {
    "dead": "died",
    "frozen": "froze",
    "raised": "raised an exception",
    "closed": "finished",
    "stopped": "no longer traced",
    None: "left no record",
}


@dataclass(eq=False)
class Box:
    ranks: list[int]
    at_fault: bool
    doing: str  # such as "in all_reduce" or "died"
    details: list[str]  # the group and the line
    awaited: list[int]
    targets: list["Box"] = field(default_factory=list)  # those that hold `awaited`, nearest the top first

    @property
    def waiting(self) -> str | None:
        if not self.awaited:
            return None
        if set(self.awaited) <= set(self.ranks):
            return "wait for each other"
        return f"wait{'s' * (len(self.ranks) == 1)} for {short_name(self.awaited)}"


@dataclass(frozen=True)
class Picture:
    rows: list[list[Box]]  # the first holds the ranks at fault, and each later one waits for the one before
    others: list[Box]  # ranks that are not seen to wait for any of those

    @classmethod
    def of(cls, tables: Tables, diagnosis: Diagnosis) -> "Picture | None":
        """None unless there is a problem and some rank is in a call."""
        if not diagnosis.problems or not any(status.wait for status in diagnosis.ranks.values()):
            return None
        folder = _Folder(tables, diagnosis)
        tiers = folder.tiers()
        if len(tiers) > MOST_ROWS:
            tiers[MOST_ROWS - 1 :] = [set().union(*tiers[MOST_ROWS - 1 :])]
        rows = [folder.fold(tier) for tier in tiers]
        others = folder.fold(diagnosis.ranks.keys() - folder.box_of.keys())
        boxes = [box for row in rows for box in row]
        for box in boxes:
            awaited = {folder.box_of.get(rank) for rank in box.awaited}
            box.targets = [target for target in boxes if target in awaited]
        for above, row in pairwise(rows):
            row.sort(key=lambda box: [above.index(t) for t in box.targets if t in above] or [len(above)])
        return cls(rows, others)


def short_name(ranks: Collection[int]) -> str:
    """As `name_ranks`, or else the count and the first few."""
    name = name_ranks(ranks)
    if len(name) <= _LONGEST_NAME:
        return name
    start = f"{len(ranks):,} ranks: {name.removeprefix('ranks ')}"[: _LONGEST_NAME - 3]
    return f"{start.rpartition(', ')[0] or start.partition(':')[0]}, ..."


class _Folder:
    def __init__(self, tables: Tables, diagnosis: Diagnosis) -> None:
        self._statuses = diagnosis.ranks
        self._descriptions = dict(tables.groups.select("group", "description").iter_rows())
        self.faults = {rank: n for n, problem in enumerate(diagnosis.problems) for rank in problem.ranks}
        self.awaited = {
            rank: diagnosis.awaited.get(rank) or self._held_by(status)
            for rank, status in diagnosis.ranks.items()
        }
        self.box_of: dict[int, Box] = {}
        self._causes = {rank: frozenset([problem]) for rank, problem in self.faults.items()}

    def tiers(self) -> list[set[int]]:
        """The ranks at fault, those that wait for them, and so on. Each rank takes on its targets' causes."""
        waiters = defaultdict(list)
        for rank, others in self.awaited.items():
            for other in others:
                waiters[other].append(rank)
        tiers = [set(self.faults)]
        while tier := {rank for other in tiers[-1] for rank in waiters[other]} - self._causes.keys():
            tiers.append(tier)
            self._causes |= {
                rank: frozenset().union(*(self._causes.get(other, ()) for other in self.awaited[rank]))
                for rank in tier
            }
        return tiers

    def fold(self, ranks: Collection[int]) -> list[Box]:
        """By the finest likeness that fits the row. If none does, the smallest sets share the last box."""
        likenesses: list[Callable[[int], Hashable]] = [
            lambda rank: (self._causes.get(rank), self._place(rank)),
            self._place,
            self._doing,
        ]
        for likeness in likenesses:
            alike = defaultdict(list)
            for rank in sorted(ranks):
                alike[likeness(rank)].append(rank)
            if len(sets := list(alike.values())) <= MOST_IN_A_ROW:
                break
        else:
            sets.sort(key=len, reverse=True)
            sets[MOST_IN_A_ROW - 1 :] = [sorted(rank for rest in sets[MOST_IN_A_ROW - 1 :] for rank in rest)]
        boxes = [self._box(members) for members in sets]
        self.box_of |= {rank: box for box in boxes for rank in box.ranks}
        return boxes

    def _held_by(self, status: RankStatus) -> list[int]:
        """In a call that nobody is absent from: the members at fault, or a message's other end."""
        if (wait := status.wait) is None or status.rank in self.faults:
            return []
        if wait.call["op"] in ("send", "recv"):
            return [] if wait.call["peer"] is None else [wait.call["peer"]]
        members = [*wait.absent, *wait.unseen, *(call["rank"] for call in wait.present)]
        return [rank for rank in members if rank in self.faults]

    def _call(self, rank: int) -> Call | None:
        """The one that it is in, or else its last."""
        status = self._statuses.get(rank)
        return None if status is None else status.wait.call if status.wait else status.last_call

    def _doing(self, rank: int) -> str:
        status = self._statuses.get(rank)
        if status is None or status.wait is None:
            return _STATES.get(status.state if status else None, "in no call")
        verb = "in a failed" if status.wait.failed else "stuck in" if status.wait.left_behind else "in"
        if rank in self.faults and status.state in ("dead", "frozen") and not self.awaited[rank]:
            verb = "ended in" if status.state == "dead" else "froze in"
        call = status.wait.call
        return f"{verb} {(call['operator'] if call['op'] == 'custom' else call['op']) or 'a call'}"

    def _kind_of_group(self, call: Call) -> str | None:
        description = self._descriptions.get(call["group"])
        return call["mesh_dim"] or (None if description in ("undefined", "default_pg") else description)

    def _place(self, rank: int) -> Hashable:
        call = self._call(rank)
        return self._doing(rank), (call["source"], self._kind_of_group(call)) if call else None

    def _box(self, ranks: list[int]) -> Box:
        doings = sorted(set(map(self._doing, ranks)))
        calls = [call for call in map(self._call, ranks) if call]
        in_calls = all(rank in self._statuses and self._statuses[rank].wait for rank in ranks)
        details = []
        if in_calls:
            groups = {call["group"] for call in calls}
            name = f"{len(groups):,} groups" if len(groups) > 1 else f"group {groups.pop() or 'unknown'}"
            kinds = set(map(self._kind_of_group, calls))
            details.append(name + (f" ({kind})" if len(kinds) == 1 and (kind := kinds.pop()) else ""))
        if sources := {call["source"] for call in calls} - {None}:
            place = terminal.short_source(min(sources)) if len(sources) == 1 else f"{len(sources):,} lines"
            details.append(f"at {place}" if in_calls else f"last call at {place}")
        return Box(
            ranks,
            at_fault=ranks[0] in self.faults,
            doing=" or ".join(doings) if len(doings) <= 2 else "in various calls or states",
            details=details,
            awaited=sorted(set().union(*(self.awaited.get(rank, ()) for rank in ranks))),
        )
