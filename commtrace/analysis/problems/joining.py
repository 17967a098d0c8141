"""Ranks that wait in `init_process_group` or `new_group` for members that never come."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import NEVER
from commtrace.analysis.problems.explanations import about_ranks
from commtrace.analysis.problems.failures import is_timeout
from commtrace.analysis.problems.groups import NEW_GROUP_RULE, Creation, at
from commtrace.analysis.problems.problem import CallDescriber, Problem, abridged, one_line, seconds
from commtrace.analysis.problems.waits import RankStatus
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted, name_absent_ranks, name_ranks

_INIT = "init_process_group"
_STORE_ERRORS = ("DistStoreError", "DistNetworkError")
_MOST_RANKS = 2**20


class Joining:
    """`numbered` are the calls of `new_group` that belong together."""

    def __init__(
        self,
        tables: Tables,
        numbered: dict[tuple[int, int], list[Creation]],
        ranks: dict[int, RankStatus],
        describer: CallDescriber,
    ) -> None:
        self._tables, self._numbered, self._ranks, self._describer = tables, numbered, ranks, describer

    def find(self) -> tuple[Problem, bool] | None:
        """What holds them up, and whether that is certain. Ranks that only start late look the same."""
        inits = self._tables.group_creations.filter(function=_INIT).unique("rank", keep="last").sort("rank")
        calls = inits.to_dicts() or list(self._inferred_inits())
        if waiting := self._waiting(calls):
            return self._in_init(calls, waiting)
        if problem := self._in_first_call(calls):
            return problem, True
        for calls in self._numbered.values():
            if (waiting := self._waiting(calls)) and (found := self._in_new_group(calls, waiting)):
                return found
        return None

    def _waiting(self, calls: list[Creation]) -> list[Creation]:
        """Those that have lasted, or in which their rank timed out for good."""

        def is_held(call: Creation, status: RankStatus) -> bool:
            if call["status"] == "failed":
                was_last = status.state != "running" and status.active_ns <= (call["end_ns"] or NEVER)
                return was_last and is_timeout(call["error"])
            return call["status"] == "pending" and status.idle_ns >= status.patience_ns

        return [c for c in calls if c["rank"] in self._ranks and is_held(c, self._ranks[c["rank"]])]

    def _in_init(self, calls: list[Creation], waiting: list[Creation]) -> tuple[Problem, bool] | None:
        told = defaultdict(list)
        for call in calls:
            told[call["world_size"] or self._tables.world_size or 0].append(call)
        if len(told) > 1:
            largest, *rest = sorted(told.values(), key=len, reverse=True)
            odd = [
                call["rank"] for side in [*rest, largest * (len(largest) == len(rest[0]))] for call in side
            ]
            lines = [
                f"{name_ranks(call['rank'] for call in side)} gave {size}{at(side[0]['source'])}."
                for size, side in told.items()
            ]
            summary = f"the ranks gave {_INIT} different world sizes."
            return Problem.of("group_mismatch", odd, summary, abridged(lines)), True
        (size,) = told
        absent = sorted(set(range(min(size, _MOST_RANKS))) - {call["rank"] for call in calls})
        if not absent or self._has_own_fault(absent):
            return None
        started = [self._ranks[rank] for rank in absent if rank in self._ranks]
        details = [*self._about(waiting), *about_ranks(started, self._describer)]
        is_short = _is_launched_short(calls)
        unstarted = name_absent_ranks(self._ranks, size)
        if is_short:
            details.append(f"The launcher started only {counted(len(calls), 'rank')}, by its WORLD_SIZE.")
        elif unstarted:
            details.append(
                f"There is no journal of {unstarted}. Either the world size is more than was launched, "
                "a host did not start, or its journals are in another folder."
            )
        did = "never called it" if started else f"{'was' if len(absent) == 1 else 'were'} never started"
        summary = f"the call of {_INIT} was told of {size:,} ranks, and {name_ranks(absent)} {did}."
        is_certain = is_short or self._is_overdue(waiting, started, patient=True)
        return Problem.of("never_joined", absent, summary, details), is_certain

    def _in_first_call(self, inits: list[Creation]) -> Problem | None:
        """NCCL may connect only at a group's first call, so that is where its ranks miss the rest."""
        waits = [
            s.wait for s in self._ranks.values() if s.wait and (s.wait.failed or s.idle_ns >= s.patience_ns)
        ]
        absent = {rank for wait in waits for rank in wait.unseen if rank not in self._ranks}
        if not absent or not _is_launched_short(inits):
            return None
        summary = (
            f"the call of {_INIT}{at(inits[0]['source'])} was told of {inits[0]['world_size']:,} ranks, but "
            f"the launcher never started {name_ranks(absent)}."
        )
        return Problem.of(
            "never_joined", absent, summary, self._describer.sides((w.call for w in waits), "waited in")
        )

    def _in_new_group(self, calls: list[Creation], waiting: list[Creation]) -> tuple[Problem, bool] | None:
        members = waiting[0]["ranks"]
        came = {call["rank"] for call in calls}
        absent = [self._ranks[r] for r in members if r not in came and r in self._ranks]
        absent = [status for status in absent if status.state != "stopped"]
        if not absent or self._has_own_fault([status.rank for status in absent]):
            return None
        # Those that wait in a call may only be held up by the rest.
        absent = [status for status in absent if status.wait is None] or absent
        late = [status.rank for status in absent]
        summary = f"{name_ranks(late)} never called new_group for {name_ranks(members)}."
        details = [*self._about(waiting), *about_ranks(absent, self._describer), NEW_GROUP_RULE]
        return Problem.of("never_joined", late, summary, details), self._is_overdue(waiting, absent)

    def _has_own_fault(self, absent: list[int]) -> bool:
        """An exception or a death is the better explanation."""
        is_running = any(status.state == "running" for status in self._ranks.values())
        gone = ("raised", "dead", "frozen") if is_running else ("raised",)
        return any(
            self._ranks[r].state in gone and not self._ranks[r].wait for r in absent if r in self._ranks
        )

    def _is_overdue(self, waiting: list[Creation], absent: list[RankStatus], patient: bool = False) -> bool:
        waiters = [self._ranks[call["rank"]] for call in waiting]
        if any(status.state != "running" for status in waiters):
            return True
        if any(status.state == "running" and status.idle_ns < status.allowance_ns for status in absent):
            return False
        is_busy = any(status.state == "running" and status.idle_ns < status.patience_ns for status in absent)
        return not (patient or is_busy) or any(status.idle_ns >= status.stall_limit_ns for status in waiters)

    def _about(self, waiting: list[Creation]) -> Iterator[str]:
        by_source = defaultdict(list)
        for call in waiting:
            by_source[call["source"]].append(call)
        lines = []
        for source, calls in by_source.items():
            longest = max((c["end_ns"] or self._ranks[c["rank"]].end_ns) - c["start_ns"] for c in calls)
            who = name_ranks(call["rank"] for call in calls)
            lines.append(f"{who} waited up to {seconds(longest)} in {calls[0]['function']}{at(source)}.")
        yield from abridged(lines)
        for call in [call for call in waiting if call["error"]][:1]:
            yield f"On rank {call['rank']} it failed: {one_line(call['error'])}"

    def _inferred_inits(self) -> Iterator[Creation]:
        """Journals of the first format show the call only in a stack, or by the store's error."""
        if not self._tables.collectives.is_empty():
            return
        frames = self._tables.stall_frames
        inside = frames.filter(
            (pl.col("function") == _INIT).any().over("rank", "time_ns", "thread"), "is_user"
        )
        sources = dict(inside.sort("depth", descending=True).select("rank", "source").iter_rows())
        for rank, status in self._ranks.items():
            has_failed = status.state == "raised" and any(e in (status.message or "") for e in _STORE_ERRORS)
            if has_failed or rank in sources:
                yield {
                    "rank": rank,
                    "function": _INIT,
                    "status": "failed" if has_failed else "pending",
                    "error": status.message,
                    "world_size": None,
                    "launched_size": None,
                    "source": sources.get(rank),
                    "start_ns": status.start_ns,
                    "end_ns": None,
                }


def _is_launched_short(inits: list[Creation]) -> bool:
    """Every rank of the launcher's WORLD_SIZE came, and they were told of more."""
    return bool(inits) and all(
        call["rank"] < len(inits) == call["launched_size"] and len(inits) < (call["world_size"] or 0)
        for call in inits
    )
