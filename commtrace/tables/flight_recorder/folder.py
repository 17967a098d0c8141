"""Reads the dumps of one run, a file for each rank."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.flight_recorder.failures import with_failures
from commtrace.tables.flight_recorder.groups import Group, groups_of, issued_counts
from commtrace.tables.flight_recorder.motion import was_under_way
from commtrace.tables.flight_recorder.names import ranks_of
from commtrace.tables.flight_recorder.rank import RankDump
from commtrace.tables.text import clean, counted, name_absent_ranks, name_ranks

_IS_MESSAGE = pl.col("op").is_in(["send", "recv"])


def read_dumps(
    path: Path,
    files: list[Path],
    empty: list[Path],
    columns: Collection[str],
    progress: Callable[[int, int], None],
) -> schema.Tables:
    """`files` are the dumps in the folder `path`, or `path` alone. The `empty` ones were never written."""
    found = []
    for done, file in enumerate(files):
        progress(done, len(files))
        found.append(RankDump(file))
    progress(len(files), len(files))
    possible = {dump.path: dump.possible_ranks() for dump in found}
    numbers = ranks_of(possible)
    guess = max(min(possible[files[0]] or [0]), 0)
    dumps = dict(sorted(zip(numbers or [guess], found, strict=True)))
    groups, world_size = groups_of(dumps)
    if len(sizes := {len(group.listed) for group in groups if group.is_default and group.listed}) > 1:
        raise CommtraceError(
            f"{path} mixes dumps of {min(sizes)} ranks and of {max(sizes)}; keep each run in its own folder"
        )

    counts = {group.label: issued_counts(group, dumps) for group in groups}
    calls = _all_calls(dumps, groups)
    if is_busy := was_under_way(calls, dumps, counts):
        status = pl.when(pl.col("status") != "pending").then("status")
        calls = _with_message_numbers(calls.with_columns(status), groups)
    else:
        calls = with_failures(_with_message_numbers(calls, groups), dumps, groups, counts)
    notes = [] if numbers else [f"The dump's name does not give its rank, so it is shown as rank {guess}."]
    if absent := name_absent_ranks(dumps, world_size or 0):
        notes.append(f"There is no dump of {absent}.")
    if empty:
        notes.append(f"Skipped {counted(len(empty), 'empty file')}, such as {empty[0].name}.")
    return schema.Tables(
        world_size=world_size,
        collectives=calls.select(
            name if name in calls.columns else pl.lit(None, schema.COLLECTIVES[name]).alias(name)
            for name in columns
        ),
        groups=schema.from_rows(schema.GROUPS, map(_group_row, groups)),
        ranks=schema.from_rows(schema.RANKS, (_rank_row(rank, dump) for rank, dump in dumps.items())),
        group_ends=pl.DataFrame(
            [(rank, label, count) for label, of in counts.items() for rank, (count, _) in sorted(of.items())],
            schema.GROUP_ENDS,
            orient="row",
        ),
        notes=tuple(map(clean, [*notes, *_about_gaps(dumps, groups, calls, is_busy)])),
    )


def _group_row(group: Group) -> dict[str, object]:
    row = {"group": group.label, "name": group.name, "description": group.description}
    return row | {"backend": group.backend, "size": len(group.members), "ranks": list(group.members)}


def _rank_row(rank: int, dump: RankDump) -> dict[str, object]:
    return {
        "rank": rank,
        "clock": rank,  # a dump does not name its host
        "state": "dumped",
        "start_ns": dump.calls["issue_ns"].min(),
        "end_ns": dump.calls.select(pl.max_horizontal("issue_ns", "done_ns").max()).item(),
        "dropped_collectives": dump.omitted,
        "path": clean(str(dump.path)),
    }


def _all_calls(dumps: dict[int, RankDump], groups: list[Group]) -> pl.DataFrame:
    uses = [
        (rank, group.name, group.label, _mesh_dim(group.description))
        for group in groups
        for rank in group.uses
    ]
    types = {"rank": pl.Int32, "group_name": pl.String, "group": pl.Categorical, "mesh_dim": pl.Categorical}
    calls = pl.concat(dump.calls.with_columns(rank=pl.lit(rank, pl.Int32)) for rank, dump in dumps.items())
    calls = calls.join(pl.DataFrame(uses, types, orient="row"), ["rank", "group_name"], maintain_order="left")
    return calls.with_columns(
        start_ns=pl.when(pl.col("device") == "cpu").then("issue_ns"),
        done_exact=pl.when(pl.col("status") != "pending").then(False),
    )


def _mesh_dim(description: str | None) -> str | None:
    return description.removeprefix("mesh_") if description and description.startswith("mesh_") else None


def _with_message_numbers(calls: pl.DataFrame, groups: list[Group]) -> pl.DataFrame:
    """A dump counts a rank's messages to all peers together, so a pair's count needs every one of them.

    Where either end lacks some, the finished ones stay unmatched, and the unfinished pair up in order.
    """
    lacking = [
        f"{rank} {group.label}"
        for group in groups
        for rank, use in group.uses.items()
        if not use.has_every_message
    ]
    messages = calls.with_row_index("row").filter(_IS_MESSAGE, pl.col("peer").is_not_null())
    cut = pl.any_horizontal(pl.format("{} {}", end, "group").is_in(lacking) for end in ("rank", "peer"))
    messages = messages.filter(~cut | pl.col("status").is_in(["pending", "failed"]))
    numbers = messages.select(pl.int_range(pl.len()).over("rank", "group", "op", "peer")).to_series()
    return calls.with_columns(calls["seq"].rechunk().scatter(messages["row"], numbers))


def _about_gaps(
    dumps: dict[int, RankDump], groups: list[Group], calls: pl.DataFrame, is_busy: bool
) -> Iterator[str]:
    yield "These are Flight Recorder's dumps, which have no steps, causes or exact times. " + (
        "Every rank was still making calls when they were written. If the job hangs, take them again."
        if is_busy
        else "A call that is unfinished in them is taken to hang."
    )
    cut = defaultdict(list)
    for rank, dump in dumps.items():
        if dump.omitted:
            cut["the latest calls" if dump.has_finished_calls else "unfinished calls"].append(rank)
    for kept, ranks in cut.items():
        yield f"For {name_ranks(ranks)}, the dump holds only {kept}."
    if any(group.backend == "gloo" for group in groups) and not calls.filter(device="cpu")["done_ns"].count():
        yield (
            "Before torch 2.16, Gloo's dumps have no sends or receives, show a failed call as finished, and "
            "list no members. So they may hide a fault on a rank that left no dump, or that has no call in a "
            "subgroup."
        )
    if calls.is_empty() and not any(dump.omitted for dump in dumps.values()):
        yield "The dumps hold no calls: the recorder was off, or they are another backend's."
    if not is_busy and (count := calls["status"].null_count()):
        yield f"The dumps do not show whether {counted(count, 'message')} ended."
