"""The groups of a run, from all of its dumps."""

from dataclasses import dataclass, field

from commtrace.tables.flight_recorder.rank import GroupUse, RankDump
from commtrace.tables.group_labels import group_labels
from commtrace.tables.kineto.groups import MAX_RANKS

_DEFAULT = "default_pg"


@dataclass
class Group:
    name: str
    description: str | None
    listed: tuple[int, ...]  # the members, if a dump lists them
    label: str = ""
    members: tuple[int, ...] = ()
    holders: list[int] = field(default_factory=list)  # the ranks whose dumps name it
    uses: dict[int, GroupUse] = field(default_factory=dict)

    @property
    def backend(self) -> str | None:
        return next((use.backend for use in self.uses.values() if use.backend), None)

    @property
    def is_default(self) -> bool:
        return self.description == _DEFAULT


def groups_of(dumps: dict[int, RankDump]) -> tuple[list[Group], int | None]:
    """The groups, and the world size if anything shows it."""
    groups: dict[tuple[str, tuple[int, ...]], Group] = {}
    for rank, dump in dumps.items():
        for name, description in dump.descriptions.items():
            if name or name in dump.uses:
                listed = dump.members.get(name, ())
                given = None if description in ("", "undefined") else description
                group = groups.setdefault((name, listed), Group(name, given, listed))
                group.holders.append(rank)
                if name in dump.uses:
                    group.uses[rank] = dump.uses[name]

    sizes = [len(group.listed) for group in groups.values() if group.is_default and group.listed]
    sizes += [use.size for g in groups.values() if g.is_default for use in g.uses.values() if use.size]
    highest = max([*dumps, *(dump.highest_rank for dump in dumps.values())])
    least = max([highest + 1, *(size for size in sizes if size <= MAX_RANKS)])
    for key, label in group_labels({key: key for key in groups}).items():
        group = groups[key]
        group.label = label
        group.members = group.listed or tuple(range(least) if group.is_default else group.holders)
    is_known = sizes or any(dump.members for dump in dumps.values())
    return list(groups.values()), least if is_known or len(dumps) > 1 else None


def issued_counts(group: Group, dumps: dict[int, RankDump]) -> dict[int, tuple[int, bool]]:
    """How many collectives each member had issued, and whether that is exact and not just the least."""
    counts_collectives = group.uses and all(use.has_only_collectives for use in group.uses.values())
    # The backends that have a recorder of their own count from 1, and the rest from 0.
    first = 0 if group.backend in ("nccl", "gloo") else 1
    counts = {}
    for rank in dumps.keys() & set(group.members) if group.uses else ():
        dump, use = dumps[rank], group.uses.get(rank)
        if use:
            counts[rank] = use.collectives, dump.has_finished_calls
        elif not dump.omitted and (dump.has_finished_calls or not dump.uses):
            counts[rank] = 0, True
        elif counts_collectives and (counter := dump.counters.get(group.name, -1)) >= 0:
            counts[rank] = counter + first, group.backend != "gloo"
    return counts
