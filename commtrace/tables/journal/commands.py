"""Sorts out the journals that `commtrace run` and `commtrace exec` leave, so that each rank has one.

The root is the process that `run` began with. It is traced from its import of torch, when nobody knows yet
whether it will be a rank or only start them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from commtrace.tables.journal.header import Header


def ranks_among(headers: list[Header]) -> list[Header]:
    """Without launchers, and without a job's own `trace()` of calls that the command recorded as well."""
    whole = defaultdict(list)
    for header in headers:
        if header.command:
            whole[header.clock, header.host, header.pid].append(header)

    def is_doubled(header: Header) -> bool:
        others = whole[header.clock, header.host, header.pid]
        return not header.command and any(header.overlaps(other) for other in others)

    launchers = set(launchers_among(headers))
    # A root names its job from the environment, where one that starts its own peers has not put it yet.
    renamed = {
        root: replace(root, job=peer.job, launcher=peer.launcher)
        for root, children in _families(headers)
        if (peer := _first_peer(root, children))
    }
    kept = (header for header in headers if header not in launchers and not is_doubled(header))
    return [renamed.get(header, header) for header in kept]


def launchers_among(headers: Iterable[Header]) -> list[Header]:
    """The roots that only started the ranks."""
    return [
        root for root, children in _families(headers) if not root.calls and not _first_peer(root, children)
    ]


def _families(headers: Iterable[Header]) -> Iterator[tuple[Header, list[Header]]]:
    """Each root that has children, with them, oldest first."""
    roots = []
    children: dict[str | None, list[Header]] = defaultdict(list)
    for header in sorted(headers, key=lambda header: header.start_ns + header.to_unix_ns):
        if header.is_root:
            roots.append(header)
        elif header.command:
            children[header.command].append(header)
    return ((root, children[root.command]) for root in roots if root.command in children)


def _first_peer(root: Header, children: list[Header]) -> Header | None:
    """A child in a job that has room for the root."""
    alike = [child for child in children if root.rank >= 0 and child.world_size == root.world_size]
    taken = {child.job for child in alike if child.rank == root.rank}
    return next((child for child in alike if child.job not in taken), None)
