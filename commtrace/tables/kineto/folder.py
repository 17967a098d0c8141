"""Reads the traces of one run, a file for each rank."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.group_labels import group_labels
from commtrace.tables.kineto.document import NotATraceError
from commtrace.tables.kineto.events import Trace
from commtrace.tables.kineto.groups import MAX_RANKS, GroupKey, distributed_info
from commtrace.tables.kineto.rank import RankTables
from commtrace.tables.kineto.values import count_of
from commtrace.tables.text import clean, counted, name_absent_ranks, name_ranks

SUFFIXES = (".json", ".gz")

_RANK_IN_NAME = re.compile(r"(?<![a-z])(?:rank|worker)[-_ ]?(\d{1,6})(?!\d)", re.IGNORECASE)

_Trace = TypeVar("_Trace", bound=Trace)
_Result = TypeVar("_Result")


def read_traces(
    path: Path, files: list[Path], columns: Collection[str], progress: Callable[[int, int], None]
) -> schema.Tables:
    """`files` are the candidates in the folder `path`, or `path` alone."""
    by_rank, notes = read_each_rank(path, files, Trace, RankTables, progress)
    ranks = list(by_rank.values())
    world_sizes = {rank.groups.world_size: rank.row["path"] for rank in ranks if rank.groups.world_size}
    if len(world_sizes) > 1:
        found = " and ".join(f"{Path(file).name} has {size}" for size, file in list(world_sizes.items())[:2])
        raise CommtraceError(
            f"{path} mixes runs with different world sizes: {found}; keep each in its own folder"
        )
    world_size = next(iter(world_sizes), None)
    if files != [path] and (absent := name_absent_ranks(by_rank, world_size or 0)):
        notes.append(f"The run had {world_size:,} ranks, but there is no trace of {absent}.")

    groups = {key: row for rank in ranks for key, row in rank.groups.rows.items()}
    labels = group_labels({key: (key.name, key.members or ()) for key in groups})
    collectives = pl.concat(_labelled(rank, labels) for rank in ranks)
    starts = [
        {"rank": rank.rank, "group": labels[key], "backend_seq": rank.first_seqs.get(key)}
        for rank in ranks
        for key in rank.group_keys
    ]
    return schema.Tables(
        world_size=world_size,
        collectives=collectives.select(columns),
        redistributions=pl.concat(rank.redistributions for rank in ranks),
        groups=schema.from_rows(
            schema.GROUPS, ({"group": labels[key], **row} for key, row in groups.items())
        ),
        steps=pl.concat(rank.steps for rank in ranks),
        ranks=schema.from_rows(schema.RANKS, _with_clocks([rank.row for rank in ranks])),
        group_starts=schema.from_rows(schema.GROUP_STARTS, starts),
        kernels=pl.concat(rank.kernels for rank in ranks),
        notes=tuple(map(clean, [*notes, *_about_gaps(ranks, collectives)])),
    )


def read_each_rank(
    path: Path,
    files: list[Path],
    scan: Callable[[Path], _Trace],
    digest: Callable[[_Trace, int], _Result],
    progress: Callable[[int, int], None],
) -> tuple[dict[int, _Result], list[str]]:
    """What `digest` makes of each trace, in rank order, and notes. Only one trace is held at a time."""
    results: dict[int, _Result] = {}
    sources: dict[int, Path] = {}
    named: list[int] = []
    anonymous: list[Path] = []
    for done, file in enumerate(sorted(files, key=_in_natural_order)):
        progress(done, len(files))
        try:
            with _refusing_deep_nesting(file):
                trace = scan(file)
                rank = count_of(distributed_info(trace).get("rank"), MAX_RANKS)
        except NotATraceError:
            if file == path:
                raise
            continue
        if rank is None and (in_name := _RANK_IN_NAME.search(file.name)):
            rank = int(in_name[1])
            named.append(rank)
        elif rank is None:
            rank = len(anonymous)
            anonymous.append(file)
        if 0 < len(anonymous) <= len(sources):
            raise CommtraceError(
                f"{anonymous[0]} does not say which rank it is, though other traces there do; "
                "put rank<N> in its name, or move it away"
            )
        if rank in sources:
            raise CommtraceError(
                f"{path} holds two traces of rank {rank}, {sources[rank].name} and {file.name}; "
                "keep one file for each rank, or pass one file"
            )
        with _refusing_deep_nesting(file):
            sources[rank], results[rank] = file, digest(trace, rank)
        del trace
    if not results:
        raise CommtraceError(f"{path} holds no commtrace journals and no torch.profiler traces")
    progress(len(files), len(files))

    notes = []
    if named:
        notes.append(
            f"For {name_ranks(named)}, the trace gives no rank, so it was taken from the file's name."
        )
    if len(anonymous) == 1:
        notes.append("The trace does not say which rank it is, and is shown as rank 0.")
    elif anonymous:
        notes.append(
            "The traces do not say which ranks they are, and are numbered in the order of their names."
        )
    return dict(sorted(results.items())), notes


@contextmanager
def _refusing_deep_nesting(file: Path) -> Iterator[None]:
    """A value that is just shallow enough to decode can still be too deep for what uses it."""
    try:
        yield
    except RecursionError:
        raise CommtraceError(f"{file} is not a valid trace: it is nested too deeply") from None


def _in_natural_order(file: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", file.name))]


def _labelled(rank: RankTables, labels: dict[GroupKey, str]) -> pl.DataFrame:
    names = pl.Series(
        "group", [labels[key] for key in rank.group_keys] or [None], schema.COLLECTIVES["group"]
    )
    return rank.collectives.with_columns(names.gather(rank.collectives["group"]))


def _with_clocks(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Ranks are known to read one clock only if their traces name one host."""
    clocks: dict[Any, int] = {}
    for row in rows:
        yield {**row, "clock": clocks.setdefault(row["host"] or row["rank"], len(clocks))}


def _about_gaps(ranks: list[RankTables], collectives: pl.DataFrame) -> Iterator[str]:
    if count := collectives["group"].null_count():
        yield f"The trace names no group for {counted(count, 'call')}, so ranks cannot be compared on those."
    if count := collectives.filter(pl.col("in_bytes").is_null(), pl.col("out_bytes").is_null()).height:
        yield f"The trace gives no size for {counted(count, 'call')}; profile with record_shapes=True."
    if count := collectives["done_ns"].null_count():
        yield f"The trace holds no kernel or other end for {counted(count, 'call')}."
    if count := sum(rank.kernels_without_call for rank in ranks):
        yield f"The trace holds no call or launch for {counted(count, 'communication kernel')}."
    if kernels := sum((rank.library_kernels for rank in ranks), Counter[str]()):
        ((commonest, _),) = kernels.most_common(1)
        name = re.split(r"[(<]", commonest.removeprefix("void ").replace("(anonymous namespace)::", ""))[0]
        yield (
            f"Some communication has no rows: the trace holds no call for "
            f"{counted(kernels.total(), 'kernel')} of other libraries, such as {name}."
        )
