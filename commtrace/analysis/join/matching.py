"""Give the rows of one logical collective, and a send and its receive, the same number."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from commtrace.analysis.calls import NEVER, Ints, batches, clock_numbers, integers, is_op
from commtrace.analysis.join.alignment import CallSequence, comparable, find_shift
from commtrace.analysis.join.channels import Channels
from commtrace.analysis.join.clocks import on_one_clock
from commtrace.analysis.join.match_ids import match_ids
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_COUNTED = pl.col("group").is_not_null() & pl.col("seq").is_not_null()
_IS_COLLECTIVE = _COUNTED & ~is_op("send", "recv", "custom")
_SHIFT = {"rank": pl.Int32, "group": pl.Categorical, "shift": pl.Int64}
# A key packs a stream of calls, such as a group's, and a position in it, which a shift can make negative.
_POSITIONS = 2**36
_UNKNOWN = -1
# Equal counts are wrong only by a coincidence, so it takes this many calls to overrule them.
_FEWEST_TO_OVERRULE = 4


@dataclass(frozen=True)
class _Member:
    calls: CallSequence
    count: int | None  # the backend's, before the first of them
    clock: int | None
    shift: int = 0


def match(tables: Tables) -> tuple[list[pl.Series], list[str]]:
    """The columns `_match` and `match_id`, and notes.

    `_match` is dense and rises with position in a group, and so holds only within these tables.
    """
    shifts = pl.DataFrame(list(_collective_shifts(tables)), schema=_SHIFT, orient="row")
    unaligned = defaultdict(set)
    for rank, group, _ in shifts.filter(pl.col("shift").is_null()).iter_rows():
        unaligned[group].add(rank)
    keys = np.concatenate([_keys(_collective_places(batch, shifts)) for batch in batches(tables.collectives)])

    channels, moves = Channels.of(tables), {}
    if channels.table["doubtful"].any():
        so_far = replace(tables, collectives=tables.collectives.with_columns(_numbered(keys)[0]))
        moves = channels.shifts(on_one_clock(so_far))
        del so_far
    lost = channels.table.filter(pl.col("channel").is_in([c for c, shift in moves.items() if shift is None]))
    for group, *ranks in lost.select("group", "sender", "receiver").iter_rows():
        unaligned[group].update(ranks)
    first = int(keys.max(initial=0)) // _POSITIONS + 1
    move = pl.Series([moves.get(channel, 0) for channel in range(channels.table.height)], dtype=pl.Int64)
    for calls in channels.positions(tables) if channels.table.height else ():
        position = pl.col("position") + move.gather(calls["channel"]) * (~calls["sends"]).cast(pl.Int64)
        keys[calls["row"].to_numpy()] = _keys(calls.select(position, stream="channel"), first)

    custom = _custom_places(tables.collectives)
    keys[custom["row"].to_numpy()] = _keys(custom, first + channels.table.height)
    notes = [
        f"In group {group}, the calls of {name_ranks(ranks)} cannot be aligned with their peers': "
        "their records begin at different calls, and nothing shows which. They are left unmatched."
        for group, ranks in unaligned.items()
    ]
    matches, distinct = _numbered(keys)
    # A position among a tag's messages counts from wherever the records begin.
    tagged = first + channels.table["tagged"].arg_true().to_numpy().astype(np.int64)
    positions = pl.Series(distinct % _POSITIONS - _POSITIONS // 2)
    positions.scatter(np.flatnonzero(np.isin(distinct // _POSITIONS, tagged)), None)
    return [matches, match_ids(tables.collectives, tables.groups, matches, positions)], notes


def _keys(places: pl.DataFrame, first_stream: int = 0) -> Ints:
    position = integers(places["position"], -_POSITIONS) + _POSITIONS // 2
    keys = (integers(places["stream"], 0) + first_stream) * _POSITIONS + position
    return np.where((position >= 0) & (position < _POSITIONS), keys, _UNKNOWN)


def _numbered(keys: Ints) -> tuple[pl.Series, Ints]:
    """Each key's number, and each number's key."""
    distinct = pl.Series(keys).unique().sort().to_numpy()
    distinct = distinct[distinct != _UNKNOWN]
    numbers = pl.Series("_match", np.searchsorted(distinct, keys), pl.Int64)
    return numbers.scatter(np.flatnonzero(keys == _UNKNOWN), None), distinct


def _collective_places(batch: pl.DataFrame, shifts: pl.DataFrame) -> pl.DataFrame:
    calls = batch.select("rank", "group", position=pl.when(_IS_COLLECTIVE).then("seq"))
    if shifts.height:
        calls = calls.join(shifts.with_columns(moved=True), ["rank", "group"], "left", maintain_order="left")
        calls = calls.with_columns(pl.col("position") + pl.when("moved").then("shift").otherwise(0))
    return calls.select("position", stream=pl.col("group").to_physical())


def _collective_shifts(tables: Tables) -> Iterator[tuple[int, str, int | None]]:
    """What to add to a member's `seq`, in each group that was in use before one of them began tracing.

    The sum is the backend's own count, which is the same whichever members' journals are there.
    """
    fake = tables.groups.filter(pl.col("backend").eq_missing("fake"))["group"]
    starts = tables.group_starts.drop_nulls("group").filter(
        pl.col("backend_seq").ne_missing(0).any().over("group"),
        ~pl.col("group").is_in(fake.implode()),
    )
    sequences, clocks = _sequences(tables, starts["group"].unique()), clock_numbers(tables.ranks)
    # Whoever began first has seen the most of what the others have.
    for (group,), members in starts.sort("backend_seq", "rank").group_by("group", maintain_order=True):
        placed: list[_Member] = []
        for rank, count in members.select("rank", "backend_seq").iter_rows():
            if (calls := sequences.pop((rank, group), None)) is None:
                continue
            member = _Member(calls, count, clocks.get(rank))
            shifts = (_shift(member, peer) for peer in placed)
            shift = next((shift for shift in shifts if shift is not None), None) if placed else count or 0
            yield rank, group, shift
            if shift is not None:
                placed[1:] = [replace(member, shift=shift)]


def _sequences(tables: Tables, groups: pl.Series) -> dict[tuple[int, str], CallSequence]:
    sequences = {}
    for batch in batches(tables.collectives) if len(groups) else ():
        calls = batch.lazy().filter(_IS_COLLECTIVE, pl.col("group").is_in(groups.implode()))
        calls = calls.select("rank", "group", *comparable(tables.groups), position="seq")
        for (rank, group), rows in calls.collect().group_by("rank", "group"):
            sequences[rank, group] = CallSequence.of(rows)
    return sequences


def _shift(member: _Member, peer: _Member) -> int | None:
    hint: int | None
    if member.count is not None and peer.count is not None:
        hint = member.count - peer.count
    else:
        # Ranks that end at the same number, or with one call still to make, began together.
        hint = 0 if abs(member.calls.position[-1] - peer.calls.position[-1]) <= 1 else None
    error = 0 if member.clock == peer.clock else NEVER
    equal_counts = member.count is not None and member.count == peer.count
    found = find_shift(peer.calls, member.calls, hint, error, trusted=equal_counts)
    # Equal counts that no other shift explains are a real disagreement, for `diagnose` to report.
    if hint == 0 and (found is None or (equal_counts and len(member.calls.position) < _FEWEST_TO_OVERRULE)):
        found = 0
    return None if found is None else peer.shift + found


def _custom_places(collectives: pl.DataFrame) -> pl.DataFrame:
    """The user numbers custom collectives. A number that comes again is the next call of that number."""
    return (
        collectives.lazy()
        .with_row_index("row")
        .filter(is_op("custom") & _COUNTED)
        .select(
            "row",
            stream=pl.struct(pl.col("group", "operator").to_physical(), "seq").rank("dense"),
            position=pl.int_range(pl.len()).over("rank", "group", "operator", "seq"),
        )
        .collect()
    )
