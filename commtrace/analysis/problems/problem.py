"""What `diagnose` finds, and the words in which it describes calls and ranks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from commtrace.tables.schema import Tables
from commtrace.tables.text import counted, name_ranks

Call = dict[str, Any]  # a row of `collectives`

_MOST_SIDES = 6
_MOST_FRAMES = 4
_CONSEQUENCE_LINES = 3
_LONGEST_ERROR = 240
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


@dataclass(frozen=True)
class Problem:
    kind: str
    ranks: list[int]  # those at fault
    message: str  # a sentence, then a line for each side
    calls: tuple[Call, ...] = field(default=(), compare=False, repr=False)  # two that disagree, if any do

    def as_row(self) -> dict[str, Any]:
        return {"kind": self.kind, "ranks": self.ranks, "message": self.message}

    def leading_to(self, symptom: "Problem") -> "Problem":
        """With the symptom told as its consequence."""
        told = "\n".join(symptom.message.split("\n")[:_CONSEQUENCE_LINES])
        consequence = told[0].lower() + told[1:]
        return replace(self, message=f"{self.message}\nAs a consequence, {consequence}")

    @classmethod
    def of(cls, kind: str, ranks: Iterable[int], summary: str, details: Iterable[str]) -> "Problem":
        return cls(
            kind, sorted(set(ranks)), "\n".join(line[0].upper() + line[1:] for line in (summary, *details))
        )


def seconds(nanoseconds: int) -> str:
    return f"{max(nanoseconds, 0) / 1e9:,.1f} s"


def one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "..."


class CallDescriber:
    """Describes a run's calls, with their lines and causes."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._frames = tables.stall_frames.partition_by("rank", as_dict=True)
        self._groups = {row["group"]: row for row in tables.groups.iter_rows(named=True)}

    def members(self, call: Call) -> list[int]:
        return list(self._groups.get(call["group"], {}).get("ranks") or ())

    def group(self, call: Call) -> str:
        if call["group"] is None:
            return "an unknown group"
        about = [call["mesh_dim"], name_ranks(self.members(call)) if self.members(call) else None]
        return f"group {call['group']}" + (f" ({', '.join(filter(None, about))})" if any(about) else "")

    def action(self, call: Call) -> str:
        """Such as `all_reduce` or `send to rank 1 with tag 7`."""
        op, peer = call["op"] or "call", call["peer"]
        if op in ("send", "recv"):
            other = "any rank" if peer is None else f"rank {peer}"
            return f"{op} {'to' if op == 'send' else 'from'} {other}" + (
                f" with tag {call['tag']}" if call["tag"] else ""
            )
        if op == "custom":
            return call["operator"] or op
        return op + (f" with root {peer}" if op in _ROOTED and peer is not None else "")

    def call(self, call: Call) -> str:
        """What it was, where it came from and why."""
        text = self.action(call)
        numel = call["in_numel"] or call["out_numel"]
        if call["op"] != "barrier" and numel is not None:
            payload = [f"{numel:,} {call['dtype'] or 'elements'}", call["reduce_op"]]
            text += f" ({', '.join(filter(None, payload))})"
        if call["source"]:
            text += f" at {call['source']}"
        context: list[Any] = [
            call["module"] and f"module {call['module']}",
            call["phase"] != "other" and call["phase"],
            call["step"] is not None and f"step {call['step']}",
            self._cause(call),
        ]
        return ", ".join(filter(None, [text, *context]))

    def replay(self, call: Call) -> str | None:
        """The replay that holds the call, if one does."""
        rows = self._tables.replays.filter(pl.col("id").eq_missing(call["replay_id"]), rank=call["rank"])
        for row in rows.iter_rows(named=True):
            where = f" at {row['source']}" if row["source"] else ""
            return (
                f"a CUDA graph of {counted(row['calls'], 'call')}, which rank {row['rank']} replayed{where}"
            )
        return None

    def sides(self, calls: Iterable[Call], verb: str) -> list[str]:
        """A line for each set of ranks that made the same call."""
        alike = defaultdict(list)
        for call in calls:
            alike[self.call(call)].append(call["rank"])
        lines = [f"{name_ranks(ranks)} {verb} {text}." for text, ranks in alike.items()]
        return abridged(lines)

    def stacks(self, rank: int, since_ns: int) -> list[str]:
        """Where each thread was in the user's code, if the rank saved its stacks after `since_ns`."""
        lines = []
        for thread in self._threads(rank, since_ns):
            shown = ([frame for frame in thread if frame["is_user"]] or thread)[:_MOST_FRAMES]
            path = ", called from ".join(f"{frame['source']} in {frame['function']}" for frame in shown)
            if thread[0] is not shown[0]:
                path += f"; inside {thread[0]['function']} at {thread[0]['source']}"
            lines.append(f"thread {thread[0]['thread']} of rank {rank} was at {path}.")
        return abridged(lines)

    def last_end_ns(self, rank: int) -> int:
        """When the last of its calls ended well."""
        ends = pl.col("done_ns").filter(pl.col("rank") == rank, pl.col("status") == "done")
        return self._tables.collectives.select(ends.max()).item() or 0

    def place(self, rank: int, since_ns: int) -> str | None:
        """The innermost line of the user's on the oldest thread that has one, and its function."""
        frames = (frame for thread in self._threads(rank, since_ns) for frame in thread if frame["is_user"])
        return next((f"{frame['source']} in {frame['function']}" for frame in frames), None)

    def _threads(self, rank: int, since_ns: int) -> list[list[dict[str, Any]]]:
        """The last stacks, innermost frame first. Threads in the user's code push the others out."""
        if (frames := self._frames.get((rank,))) is None:
            return []
        time, threads = pl.col("time_ns"), defaultdict(list)
        for frame in frames.filter(time == time.max(), time >= since_ns).sort("thread", "depth").to_dicts():
            threads[frame["thread"]].append(frame)
        own = [thread for thread in threads.values() if any(frame["is_user"] for frame in thread)]
        return own or list(threads.values())

    def _cause(self, call: Call) -> str | None:
        cause = " ".join(filter(None, [call["cause"], call["cause_detail"]]))
        if call["redistribution_id"] is not None:
            rows = self._tables.redistributions.filter(rank=call["rank"], id=call["redistribution_id"])
            for row in rows.head(1).iter_rows(named=True):
                cause = f"{row['kind']} redistribution {row['src']} -> {row['dst']}"
                cause += f" for {row['aten_op']}" if row["aten_op"] else ""
        return f"cause: {cause}" if cause else None


def abridged(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_SIDES
    return lines if rest <= 1 else [*lines[:_MOST_SIDES], f"({counted(rest, 'more line')} like these.)"]
