"""Which files are dumps, and whose. Only a file's name gives its rank."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.tables.flight_recorder.dump import kind_of
from commtrace.tables.kineto.groups import MAX_RANKS

_NUMBER = re.compile(r"[0-9]+")
_AFTER_RANK = re.compile(r"rank[-_ ]?([0-9]+)", re.IGNORECASE)


def find_dumps(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The dumps, and the empty files that are named like them.

    A file that is named like a dump is taken for one, so that damage is refused and not passed over.
    """
    kinds = {file: kind_of(file) for file in files if os.access(file, os.R_OK)}
    found = [file for file, kind in kinds.items() if kind == "dump"]
    found = found or [file for file, kind in kinds.items() if kind == "pickle"]
    patterns = {_NUMBER.sub("0", file.name) for file in found}
    alike = [file for file in files if _NUMBER.sub("0", file.name) in patterns]
    return [f for f in alike if kinds.get(f) != "empty"], [f for f in alike if kinds.get(f) == "empty"]


def ranks_of(possible: Mapping[Path, Collection[int] | None]) -> list[int] | None:
    """Each file's rank, or None for a lone file that does not show it.

    `possible` has the ranks that belong to every group which the dump lists, or None if it lists none.
    """
    files = list(possible)
    repeated = None
    for ranks in _readings([file.name for file in files], checkable=any(possible.values())):
        allowed = (possible[file] or range(MAX_RANKS) for file in files)
        if all(rank in among for rank, among in zip(ranks, allowed, strict=True)):
            if len(set(ranks)) == len(ranks):
                return ranks
            repeated = repeated or ranks
    if len(files) == 1:
        (among,) = possible.values()
        return list(among) if among and len(among) == 1 else None
    folder = files[0].parent
    if repeated:
        rank = next(rank for rank in repeated if repeated.count(rank) > 1)
        one, other, *_ = (file.name for file, its in zip(files, repeated, strict=True) if its == rank)
        raise CommtraceError(
            f"{folder} holds two dumps of rank {rank}, {one} and {other}; keep one file for each rank"
        )
    raise CommtraceError(
        f"the names of the dumps in {folder} do not give ranks that belong to their groups; "
        "keep one job's dumps there, and end each name with its rank, as in trace_3"
    )


def _readings(names: list[str], checkable: bool) -> Iterator[list[int]]:
    """The ways to read a rank out of every name, likeliest first."""
    numbers = [_NUMBER.findall(name) for name in names]
    places = [[found[-back] for found in numbers] for back in range(1, min(map(len, numbers)) + 1)]
    if all(marked := [_AFTER_RANK.findall(name) for name in names]):
        yield [int(found[-1]) for found in marked]
    for digits in places:
        # torch appends the rank to the prefix, which may itself end in digits.
        shortest = min(digits, key=len)
        shared = max(n for n in range(len(shortest)) if all(text[:n] == shortest[:n] for text in digits))
        whole, *cut = ([int(text[start:]) for text in digits] for start in range(shared + 1))
        from_zero = len(names) > 1 and cut and sorted(cut[-1]) == list(range(len(names)))
        yield from [*cut[-1:], whole] if from_zero and not checkable else [whole, *cut]
