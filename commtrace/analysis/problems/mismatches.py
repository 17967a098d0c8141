"""Find calls on which the members disagree, whether the job then hung, crashed or went on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from commtrace.analysis.calls import (
    ALWAYS,
    IS_DONE,
    IS_POINT_TO_POINT,
    NEVER,
    SHARED_NUMEL,
    Ints,
    batches,
    by_rank,
    integers,
    is_op,
    match_count,
)
from commtrace.analysis.problems.gradients import missing_gradients
from commtrace.analysis.problems.problem import Call, CallDescriber, Problem, abridged
from commtrace.tables.schema import Tables

_COMPARED = pl.col("_match").is_not_null() & ~is_op("custom")
# What members must agree on, most basic first: the kind of problem, its words, and the value.
_TERMS = {
    "operation_mismatch": (
        "the operation, or the order of their calls",
        pl.when(~IS_POINT_TO_POINT).then("op"),
    ),
    "dtype_mismatch": ("the dtype", pl.when(~is_op("barrier")).then("dtype")),
    "size_mismatch": ("the size", SHARED_NUMEL),
    "root_mismatch": ("the root", pl.when(is_op("broadcast", "reduce", "gather", "scatter")).then("peer")),
    "reduce_op_mismatch": ("the reduce op", pl.col("reduce_op")),
}
_VALUES = {kind: value.to_physical().cast(pl.Int64) for kind, (_, value) in _TERMS.items()}
_SPLITS = ("in_splits", "out_splits")
_MOST_PROBLEMS = 32
_NEARBY_CALLS = 8


def find_mismatches(tables: Tables, describer: CallDescriber) -> tuple[list[Problem], set[int]]:
    """The first disagreement in each group, and the id of every match that has one."""
    ids = mismatched(tables, describer)
    if not len(ids):
        return [], set()
    calls = tables.collectives.lazy()
    # After one call is out of step the rest are too, but one that ended well does not explain a hang.
    firsts = (
        calls.filter(pl.col("_match").is_in(pl.Series(ids).implode()))
        .group_by("_match")
        .agg(pl.first("group"), done=IS_DONE.all(), issued=pl.min("issue_ns"))
        .sort("issued", "_match")
        .unique(["group", "done"], keep="first", maintain_order=True)
        .head(_MOST_PROBLEMS)
        .collect()
    )
    rows = calls.filter(pl.col("_match").is_in(firsts["_match"].implode())).with_columns(**_VALUES).collect()
    problems: dict[tuple[str, str], Problem] = {}
    for match_id, group in firsts.select("_match", "group").iter_rows():
        members = rows.filter(_match=match_id).to_dicts()
        if problem := _disagreement(members, tables, describer) or _split_problem(members, describer):
            problems.setdefault((group, str(problem.ranks)), problem)
    return list(problems.values()), set(ids.tolist())


def mismatched(tables: Tables, describer: CallDescriber) -> Ints:
    """The matches whose members disagree, on their arguments or on their splits."""
    return np.union1d(disagreeing(tables.collectives), _unpaired_splits(tables, describer))


def disagreeing(calls: pl.DataFrame) -> Ints:
    """The matches among `calls` whose members differ in their operation or its arguments."""
    count = match_count(calls)
    lowest, highest = np.full((len(_VALUES), count), NEVER), np.full((len(_VALUES), count), ALWAYS)
    for batch in batches(calls):
        values = batch.lazy().filter(_COMPARED).select("_match", **_VALUES).collect()
        ids = values["_match"].to_numpy()
        for kind, low, high in zip(_VALUES, lowest, highest, strict=True):
            np.minimum.at(low, ids, integers(values[kind], NEVER))
            np.maximum.at(high, ids, integers(values[kind], ALWAYS))
    return np.flatnonzero((lowest < highest).any(axis=0))


def _disagreement(members: list[Call], tables: Tables, describer: CallDescriber) -> Problem | None:
    for kind, (subject, _) in _TERMS.items():
        votes = Counter(call[kind] for call in members if call[kind] is not None).most_common()
        if len(votes) < 2:
            continue
        # Without a majority, nothing says which side is wrong.
        majority = votes[0][0] if votes[0][1] > votes[1][1] else None
        odd = [call for call in members if call[kind] not in (majority, None)]
        other = next(call for call in members if call[kind] not in (odd[0][kind], None))
        who = "a send and its recv in" if other["op"] in ("send", "recv") else "the members of"
        sides = describer.sides([*odd, *(call for call in members if call[kind] == majority)], "called")
        if _is_reordered(odd[0], other, tables):
            kind, subject = "order_mismatch", "the order of their calls"
        summary = f"{who} {describer.group(other)} disagree on {subject}."
        details = [*sides, *missing_gradients(members, tables)]
        return replace(
            Problem.of(kind, (call["rank"] for call in odd), summary, details), calls=(odd[0], other)
        )
    return None


def _is_reordered(one: Call, other: Call, tables: Tables) -> bool:
    """Whether each of two ranks went on to make the call that the other made here."""
    calls = by_rank(tables.collectives)

    def follows(call: Call, wanted: Call) -> bool:
        later = calls[call["rank"]].filter(pl.col("id") > call["id"], group=call["group"]).head(_NEARBY_CALLS)
        return tuple(wanted[kind] for kind in _VALUES) in later.select(**_VALUES).rows()

    return follows(one, other) and follows(other, one)


def _unpaired_splits(tables: Tables, describer: CallDescriber) -> Ints:
    """All-to-alls in which what some rank sends is not what its peer expects.

    Comparing every pair would take the square of the group's size in memory. Instead, the count for each
    pair is weighted at random, and added by its sender and subtracted by its receiver.
    """
    count = match_count(tables.collectives)
    balance, absent, unfinished = np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count, bool)
    for place, size, calls in _all_to_alls(tables, describer):
        sending, receiving = np.random.default_rng(0).integers(1, NEVER, (2, size))
        ids = calls["_match"].to_numpy()
        sent, expected = (calls[name].list.to_array(size).to_numpy() for name in _SPLITS)
        balance[ids] += sent @ receiving * sending[place] - expected @ sending * receiving[place]
        absent[ids] = np.where(absent[ids] == 0, size + 1, absent[ids]) - 1
        unfinished[ids] |= ~calls["done"].to_numpy()
    suspects = (balance != 0) & (absent == 1)
    # With a member missing, the sum says nothing. Those few that matter are compared pair by pair.
    for match_id in np.flatnonzero(unfinished & (absent > 1))[:_MOST_PROBLEMS]:
        members = tables.collectives.filter(_match=int(match_id)).to_dicts()
        suspects[match_id] = _split_problem(members, describer) is not None
    return np.flatnonzero(suspects)


def _all_to_alls(tables: Tables, describer: CallDescriber) -> Iterator[tuple[int, int, pl.DataFrame]]:
    """Each member's place in its group, the group's size, and its all-to-alls there.

    Missing splits are unknown, not even: a dump has none, and a journal can drop them before their call.
    """
    for batch in batches(tables.collectives):
        calls = batch.lazy().filter(_COMPARED, is_op("all_to_all")).drop_nulls(_SPLITS)
        calls = calls.select("rank", "group", "_match", *_SPLITS, done=IS_DONE)
        for (rank, group), rows in calls.collect().group_by("rank", "group"):
            if rank in (members := describer.members({"group": group})):
                are_whole = (pl.col(name).list.len() == len(members) for name in _SPLITS)
                yield members.index(rank), len(members), rows.filter(*are_whole)


def _split_problem(members: list[Call], describer: CallDescriber) -> Problem | None:
    ranks = describer.members(members[0])
    members = [call for call in members if call["op"] == "all_to_all" and call["rank"] in ranks]
    members = [call for call in members if all(len(call[name] or ()) == len(ranks) for name in _SPLITS)]
    if not members:
        return None
    places = [ranks.index(call["rank"]) for call in members]
    sent, expected = (np.array([call[name] for call in members])[:, places] for name in _SPLITS)
    pairs = np.argwhere(sent != expected.T).tolist()
    if not pairs:
        return None
    # A rank whose splits are wrong throughout is in every pair.
    common = set.intersection(*map(set, pairs))
    at_fault = sorted(common if len(pairs) > 1 and common else {index for pair in pairs for index in pair})
    lines = [
        f"rank {members[a]['rank']} sends {sent[a, b]:,} elements to rank {members[b]['rank']}, "
        f"which expects {expected[b, a]:,}."
        for a, b in pairs
    ]
    summary = f"the splits of an all_to_all in {describer.group(members[0])} do not pair up: {lines[0]}"
    sides = describer.sides((members[index] for index in sorted({*at_fault, *pairs[0]})), "called")
    return Problem.of(
        "split_mismatch", (members[i]["rank"] for i in at_fault), summary, abridged(lines[1:]) + sides
    )
