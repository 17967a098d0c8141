"""One rank's process groups, from its trace's `distributedInfo` and its records."""

from typing import Any, NamedTuple

from commtrace.tables.kineto.events import Arguments, Kind, Trace
from commtrace.tables.kineto.names import op_of
from commtrace.tables.kineto.values import count_of, counts_of, item_of

MAX_RANKS = 1 << 20
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


class GroupKey(NamedTuple):
    name: str
    members: tuple[int, ...] | None


class Groups:
    def __init__(self, distributed: dict[str, Any]) -> None:
        self.world_size = count_of(distributed.get("world_size"), MAX_RANKS) or None
        self.rows: dict[GroupKey, dict[str, Any]] = {}  # of the groups table, without the label
        self._backend = _text(distributed.get("backend"))
        self._by_name: dict[str, GroupKey] = {}
        configured = distributed.get("pg_config")
        for entry in configured if isinstance(configured, list) else ():
            if (
                isinstance(entry, dict)
                and (name := _text(entry.get("pg_name", entry.get("pg_id")))) is not None
            ):
                size = count_of(entry.get("pg_size"), MAX_RANKS)
                ranks = entry.get("ranks")
                members = counts_of(list(ranks) if isinstance(ranks, dict) else ranks, MAX_RANKS)
                backends = {
                    part.rpartition(":")[2] for part in (_text(entry.get("backend_config")) or "").split(",")
                }
                backend = backends.pop() if len(backends) == 1 else entry["backend_config"]
                self._add(name, _text(entry.get("pg_desc")), backend or self._backend, size, members)
        self._configured = list(self.rows)

    def of(self, record: Arguments) -> tuple[GroupKey | None, tuple[int, ...] | None, int | None]:
        """A call's group, its members and its size, as far as each is known."""
        name, size = _text(record.group_name), count_of(record.group_size, MAX_RANKS) or None
        members = _members(record)
        if name is not None:
            key = self._by_name.get(name)
            if key is None or (members and key.members != tuple(members)):
                key = self._add(name, _text(record.group_description), self._backend, size, members)
            return key, key.members, self.rows[key]["size"]

        # A call that names no group ran on one of those that the trace lists.
        candidates = [key for key in self._configured if size in (None, self.rows[key]["size"])]
        if len({key.members for key in candidates}) == 1:
            key = candidates[0]
            return key if len(candidates) == 1 else None, key.members, self.rows[key]["size"]
        return None, tuple(members) if members else None, size

    def _add(
        self,
        name: str,
        description: str | None,
        backend: str | None,
        size: int | None,
        members: list[int] | None,
    ) -> GroupKey:
        if not members and size is not None and size == self.world_size:
            members = list(range(size))
        key = self._by_name[name] = GroupKey(name, tuple(members) if members else None)
        size = len(members) if members else size
        row = {"name": name, "description": description, "backend": backend, "size": size}
        self.rows.setdefault(key, {**row, "ranks": members or None})
        return key


def distributed_info(trace: Trace) -> dict[str, Any]:
    """A profiler that starts before the first group writes none, but the records can make up for it."""
    found: dict[str, Any] = {}
    for span in () if "rank" in trace.distributed else trace.spans[Kind.RECORD]:
        record = span.arguments
        if record.group_description == "default_pg":
            found["world_size"] = record.group_size
        # For the other operations, `Rank` is the root or the other end.
        is_own = "rank" not in found and op_of(str(record.collective)) in _SYMMETRIC
        if is_own and (rank := item_of(_members(record), count_of(record.rank))) is not None:
            found["rank"] = rank
    return found | trace.distributed


def _members(record: Arguments) -> list[int] | None:
    return counts_of(record.group_ranks, MAX_RANKS) or _strided(
        record, count_of(record.group_size, MAX_RANKS)
    )


def _strided(record: Arguments, size: int | None) -> list[int] | None:
    start, stride = count_of(record.group_start), count_of(record.group_stride)
    if start is None or not stride or not size or start + stride * (size - 1) >= MAX_RANKS:
        return None
    return list(range(start, start + stride * size, stride))


def _text(value: Any) -> str | None:
    return str(value) if type(value) in (str, int) and value != "" else None
