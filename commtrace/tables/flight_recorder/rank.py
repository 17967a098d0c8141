"""What is kept of one dump: its calls, its groups, and how far it had come in each."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from commtrace.tables.flight_recorder.calls import calls_of, has_finished_calls
from commtrace.tables.flight_recorder.dump import Dump, Entry, read_dump


@dataclass(frozen=True)
class GroupUse:
    """What a rank's entries in one group show."""

    backend: str
    collectives: int  # how many it had issued by its last entry
    has_every_message: bool
    has_only_collectives: bool  # so the backend's counter is a count of them
    size: int | None  # as an all-gather's shape shows it

    @classmethod
    def of(cls, entries: list[Entry]) -> "GroupUse":
        last, messages = entries[-1], {entry.p2p_seq_id for entry in entries} - {0}
        sent = {entry.p2p_seq_id for entry in entries if entry.is_p2p}
        # Before torch 2.16, Gloo has no entries for its messages, but counts them among its operations.
        uncounted = last.backend == "gloo" and last.op_id != last.collective_seq_id
        gathered = (
            entry.output_sizes[0][0]
            for entry in entries
            if entry.profiling_name == "gloo:all_gather"
            and entry.input_sizes
            and entry.output_sizes
            and [shape[1:] for shape in entry.output_sizes if shape] == entry.input_sizes
        )
        return cls(
            last.backend,
            last.collective_seq_id,
            has_every_message=len(sent) == last.p2p_seq_id,
            has_only_collectives=not messages and not uncounted,
            size=next(gathered, None),
        )


class RankDump:
    def __init__(self, path: Path) -> None:
        dump = read_dump(path)
        self.path, self.calls, self.descriptions = path, calls_of(dump), dump.descriptions
        self.written_ns = path.stat().st_mtime_ns
        # Gloo lists its latest group without a name, and from torch 2.15 numbers those members from 0.
        self.members = {name: members for name, members in dump.members.items() if name and members}
        self.highest_rank = max((max(members) for members in dump.members.values() if members), default=0)
        by_group = defaultdict(list)
        for entry in dump.entries:
            by_group[entry.process_group[0]].append(entry)
        self.uses = {name: GroupUse.of(entries) for name, entries in by_group.items()}
        self.counters = {
            name: dump.counters[number].last_enqueued_collective
            for number, name in _group_names(dump).items()
            if number in dump.counters
        }
        self.has_finished_calls = has_finished_calls(dump)
        self.omitted = dump.entries[-1].record_id + 1 - len(dump.entries) if dump.entries else 0
        if not dump.entries:
            self.omitted = int(any(c.last_enqueued_collective >= 0 for c in dump.counters.values()))

    def possible_ranks(self) -> set[int] | None:
        """Those that belong to every group that it lists."""
        if not self.members:
            return None
        smallest, *others = sorted(self.members.values(), key=len)
        return set(smallest).intersection(*others) or {-1}


def _group_names(dump: Dump) -> dict[str, str]:
    """The name for each `pg_id`. Where no entry gives it: both count up as groups are created."""
    given = {str(entry.pg_id): entry.process_group[0] for entry in dump.entries}
    keys = [*dump.counters, *dump.members]
    if len(dump.counters) != len(dump.members) or not all(k.isdecimal() and len(k) < 10 for k in keys):
        return given
    in_order = dict(zip(sorted(dump.counters, key=int), sorted(dump.members, key=int), strict=True))
    return in_order if given.items() <= in_order.items() else given
