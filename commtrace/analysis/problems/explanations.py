"""Tell of a hang or a death in plain words, with each side's call and where the absent ranks were."""

from collections import defaultdict
from collections.abc import Iterator

from commtrace.analysis.problems.failures import is_refused
from commtrace.analysis.problems.problem import Call, CallDescriber, Problem, abridged, one_line, seconds
from commtrace.analysis.problems.waits import RankStatus, Wait
from commtrace.tables.text import name_ranks

_MOST_RANKS_DESCRIBED = 4
_ENDINGS = {"dead": "died", "frozen": "froze", "raised": "ended with an exception"}
# By the waiting call: the kind of problem, and what the other side never did, in two forms.
_OMISSIONS = {
    "send": ("unmatched_send", "posted a recv for", "posting a recv for"),
    "recv": ("unmatched_recv", "sent anything for", "sending anything for"),
    None: ("never_arrived", "arrived at", "entering"),
}


class HangExplainer:
    """Makes a `Problem`, with its message, for each way in which ranks can be stuck."""

    def __init__(
        self, ranks: dict[int, RankStatus], waits: dict[int, Wait], describer: CallDescriber
    ) -> None:
        self._ranks, self._waits, self._describer = ranks, waits, describer

    def waited_ns(self, rank: int) -> int:
        call = self._waits[rank].call
        return int((call["done_ns"] or self._ranks[rank].end_ns) - (call["issue_ns"] or 0))

    def absence(
        self, fate: str, ranks: list[int], first: int, waiters: list[int], behind: set[int]
    ) -> Problem:
        """`fate` is `absent` or `stuck` for live ranks, or else their state. `first` waited longest."""
        if fate == "stuck":
            return self._stopped_devices(ranks, first, waiters, behind)
        call, who = self._waits[first].call, name_ranks(ranks)
        kind, did, doing = _OMISSIONS.get(call["op"], _OMISSIONS[None])
        whose = "" if kind == "never_arrived" else f"rank {first}'s "
        where = f"{whose}{self._describer.action(call)} in {self._describer.group(call)}"
        at_fault = ranks
        if fate == "absent":
            summary = f"{who} never {did} {where}."
        elif fate == "closed":
            summary = f"{who} finished without {doing} {where}."
            # Either the send is one too many, or a recv is missing.
            at_fault = [*ranks, first] if call["op"] == "send" else ranks
        else:
            kind = "raised" if fate == "raised" else "dead"
            when = f"before {doing}" if ranks[0] in self._waits[first].absent else "during"
            summary = f"{who} {_ENDINGS[fate]} {when} {where}."
        details = [*self._about_waits(waiters, first), *self._about_ranks(ranks), *_held_up(behind)]
        return Problem.of(kind, at_fault, summary, details)

    def _stopped_devices(self, ranks: list[int], first: int, waiters: list[int], behind: set[int]) -> Problem:
        summary = f"on {name_ranks(ranks)}, a call that peers have finished never ended. Suspect the device."
        details = []
        for rank in ranks:
            wait = self._waits[rank]
            call = f"{self._describer.call(wait.call)} in {self._describer.group(wait.call)}"
            details.append(f"rank {rank} is still in {call}, which {name_ranks(wait.finished)} finished.")
        details = [*abridged(details), *self._about_waits(waiters, first), *_held_up(behind)]
        return Problem.of("stuck", ranks, summary, details)

    def cycle(
        self, at_fault: list[int], sides: list[tuple[list[int], set[int]]], behind: set[int]
    ) -> Problem:
        """Each side is the ranks in one call, and those that they wait for."""
        lines, messages = [], []
        for ranks, awaited in sides:
            calls = [self._waits[rank].call for rank in ranks]
            verb = f"waited for {name_ranks(awaited)} in {self._describer.group(calls[0])}, in"
            lines += self._describer.sides(calls, verb)
            messages += [call for call in calls if call["op"] in _OMISSIONS and call["op"]]
        everyone = name_ranks(rank for ranks, _ in sides for rank in ranks)
        kind, summary = "wait_cycle", f"{everyone} wait for each other in a cycle, so none can go on."
        if len(messages) == 1:
            (call,) = messages
            kind, lacking = _OMISSIONS[call["op"]][0], "recv" if call["op"] == "send" else "send"
            summary = f"rank {call['rank']}'s {self._describer.action(call)} has no {lacking}: {summary}"
        elif crossed := _crossed_tags(messages):
            send, recv = crossed
            kind = "unmatched_send"
            summary = (
                f"rank {send['rank']}'s send to rank {send['peer']} has no recv: "
                f"it has tag {send['tag']}, and rank {recv['rank']} waits for tag {recv['tag']}."
            )
        return Problem.of(kind, at_fault, summary, [*abridged(lines), *_held_up(behind)])

    def loss(self, ranks: list[int]) -> Problem:
        state = self._ranks[ranks[0]].state
        summary = f"{name_ranks(ranks)} {_ENDINGS[state]}."
        if state == "dead" and len(ranks) == len(self._ranks) > 1:
            summary += " They ended together and none was missed in a call, so the job was probably killed."
        return Problem.of("raised" if state == "raised" else "dead", ranks, summary, self._about_ranks(ranks))

    def standstill(self, ranks: list[int]) -> Problem:
        wait = self._waits[ranks[0]]
        what = f"the {self._describer.action(wait.call)} in {self._describer.group(wait.call)}"
        what += " failed" if wait.failed else " has not ended"
        if is_refused(wait.call):
            calls = [self._waits[rank].call for rank in ranks]
            summary = f"{what} on {name_ranks(ranks)}: {one_line(wait.call['error'])}"
            return Problem.of("failed", ranks, summary, self._describer.sides(calls, "called"))
        if wait.left_behind:
            return self._stopped_devices(ranks, ranks[0], [], set())
        if wait.unseen:
            record = "dump" if self._ranks[ranks[0]].state == "dumped" else "journal"
            summary = f"{what}, and no {record} shows whether {name_ranks(wait.unseen)} entered it."
            return Problem.of("missing", wait.unseen, summary, self._about_waits(ranks, ranks[0]))
        summary = f"{what}, although all its members entered it and agree. Suspect the network or a device."
        return Problem.of(
            "failed" if wait.failed else "stuck", ranks, summary, self._about_waits(ranks, ranks[0])
        )

    def _about_waits(self, ranks: list[int], named: int) -> Iterator[str]:
        """The summary has told of the call of rank `named`."""
        calls, longest = (
            [self._waits[rank].call for rank in ranks],
            max(map(self.waited_ns, ranks), default=0),
        )
        length = f"{'up to ' * (len(ranks) > 1)}{seconds(longest)} " * (self._ranks[named].state != "dumped")
        yield from self._describer.sides(calls, f"waited {length}in")
        wait = self._waits[named]
        if replay := self._describer.replay(wait.call):
            idle = set(wait.absent) - {call["rank"] for call in wait.present}
            fault = f"; {name_ranks(idle)} never launched a replay with that call" if idle else ""
            yield f"The {self._describer.action(wait.call)} is in {replay}{fault}."
        for call in [call for call in calls if call["error"]][:1]:
            yield f"On rank {call['rank']} it failed: {one_line(call['error'])}"

    def _about_ranks(self, ranks: list[int]) -> Iterator[str]:
        return about_ranks([self._ranks[rank] for rank in ranks], self._describer)


def about_ranks(ranks: list[RankStatus], describer: CallDescriber) -> Iterator[str]:
    """How each one is, and where. The first of those that are alike stands for the rest."""
    alike = defaultdict(list)
    for status in ranks:
        call = status.last_call or {}
        place = describer.place(status.rank, status.active_ns)
        alike[status.state, status.message, place, call.get("source"), call.get("step")].append(status)
    for status, *rest in list(alike.values())[:_MOST_RANKS_DESCRIBED]:
        yield from _about_rank(status, describer)
        if rest:
            yield f"The same goes for {name_ranks(other.rank for other in rest)}."


def _about_rank(status: RankStatus, describer: CallDescriber) -> Iterator[str]:
    rank, call, idle = status.rank, status.last_call, seconds(status.idle_ns)
    who = f"rank {rank}" + (f" on {status.host}" if status.host else "")
    doing = status.activity.describe()
    if status.state == "running":
        yield f"{who} is alive, and has made no call for {idle}." + (f" It {doing}." if doing else "")
    elif status.state == "raised":
        yield f"{who} raised {one_line(status.message or 'an exception')}"
    elif status.state in ("dead", "frozen"):
        exists = ", but its process is still there" if status.state == "frozen" else ""
        working = status.activity.moves_data or status.activity.computes
        until_then = f" Until then it was{doing.removeprefix('is')}." if doing and working else ""
        yield f"The heartbeat of {who} stopped after {idle} without a call{exists}.{until_then}"
    # A rank that came too late has moved on since it saved its stacks.
    stacks = describer.stacks(rank, describer.last_end_ns(rank) if status.wait else status.active_ns)
    yield from stacks
    if call is None:
        yield f"rank {rank} made no call." if status.complete else f"rank {rank} has no unfinished call."
    else:
        failure = f" It failed: {one_line(call['error'])}" if call["error"] else ""
        yield f"The last call of rank {rank} was {describer.call(call)}.{failure}"
    if not stacks and status.state == "running" and status.idle_ns < status.stall_after_ns:
        yield f"Its stacks will be saved after {seconds(status.stall_after_ns)} (--stall-after)."


def _crossed_tags(messages: list[Call]) -> tuple[Call, Call] | None:
    """A send, and the recv that would take it if their tags were the same."""
    receives = {(call["group"], call["rank"]): call for call in messages if call["op"] == "recv"}
    for send in (call for call in messages if call["op"] == "send"):
        recv = receives.get((send["group"], send["peer"]))
        if recv and recv["peer"] in (send["rank"], None) and recv["tag"] != send["tag"]:
            return send, recv
    return None


def _held_up(ranks: set[int]) -> list[str]:
    return [f"This holds up {name_ranks(ranks)} in turn."] if ranks else []
