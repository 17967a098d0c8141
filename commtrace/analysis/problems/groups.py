"""Faults in making process groups: ranks that never join, and ranks that ask for different groups."""

from collections import defaultdict
from typing import Any

import polars as pl

from commtrace.analysis.calls import IS_DONE, NEVER, batches, dependencies
from commtrace.analysis.problems.problem import Call, CallDescriber, Problem, abridged
from commtrace.analysis.problems.sites import IS_COLLECTIVE
from commtrace.analysis.problems.waits import RankStatus
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted, name_ranks

Creation = dict[str, Any]  # a row of `group_creations`, with its `number`

NEW_GROUP_RULE = "Every rank must call new_group for every group, in one order, even if it is no member."


def numbered_creations(tables: Tables) -> dict[tuple[int, int], list[Creation]]:
    """The calls of `new_group` that torch takes for one, by their `init_process_group` and their count.

    torch names a group after the number of groups that its rank has made, and members meet under that name.
    """
    numbered = defaultdict(list)
    for calls in tables.group_creations.partition_by("rank"):
        inits, number = 0, None
        for call in calls.iter_rows(named=True):
            name = call["name"] or ""
            if call["function"] == "init_process_group":
                inits, number = inits + 1, 0
            elif name.isdecimal():
                number = int(name)
            elif call["function"] != "new_group" or call["members_only"] or name:
                number = None  # releases differ on whether these count
            elif number is not None:
                number += 1
            if call["function"] == "new_group" and call["ranks"] != [] and number is not None:
                members = range(tables.world_size or 0) if call["ranks"] is None else sorted(call["ranks"])
                numbered[max(inits, 1), number].append(call | {"number": number, "ranks": tuple(members)})
            if call["status"] == "failed":
                number = None
    return dict(sorted(numbered.items()))


def group_mismatch(
    tables: Tables,
    creations: dict[tuple[int, int], list[Creation]],
    ranks: dict[int, RankStatus],
    describer: CallDescriber,
) -> Problem | None:
    """The first, since every later group is misnamed too."""
    for calls in creations.values():
        if problem := _different_members(calls):
            return problem
    if not tables.ranks["heartbeat_period_ns"].count():
        return None  # only a journal is sure to hold all of a rank's calls, and its groups' true names
    # Journals of the first format have no such calls, and a trace may begin after them.
    recorded = {str(number) for _, number in creations}
    return _namesakes(tables, recorded, describer) or _ended_without_a_member(tables, ranks, describer)


def _different_members(calls: list[Creation]) -> Problem | None:
    callers = defaultdict(list)
    for call in calls:
        callers[call["ranks"]].append(call["rank"])
    # What a rank asks for matters only if it is to be a member.
    made = [members for members, ranks in callers.items() if not set(members).isdisjoint(ranks)]
    lacks_member = any(
        not set(members).isdisjoint(ranks)
        for members in made[:1]
        for asked, ranks in callers.items()
        if asked != members
    )
    if len(made) < 2 and not lacks_member:
        return None
    largest, *rest = sorted(callers.values(), key=len, reverse=True)
    at_fault = [rank for side in [*rest, largest * (len(largest) == len(rest[0]))] for rank in side]
    alike = defaultdict(list)
    for call in calls:
        alike[call["ranks"], call["source"]].append(call["rank"])
    lines = [
        f"{name_ranks(ranks)} called new_group for {name_ranks(members)}{at(source)}."
        for (members, source), ranks in alike.items()
    ]
    summary = (
        f"ranks asked for different members in their call {calls[0]['number']} of new_group. torch pairs "
        "those calls by their count, so the groups hang, or are cross-wired and give wrong results."
    )
    return Problem.of("group_mismatch", at_fault, summary, [*abridged(lines), NEW_GROUP_RULE])


def _namesakes(tables: Tables, recorded: set[str], describer: CallDescriber) -> Problem | None:
    """Groups that torch's count gave one name, on ranks that did not start counting again."""
    name = pl.col("name").cast(pl.String)
    groups = tables.groups.filter(
        name.str.contains(r"^[0-9]+$"), name.is_duplicated(), pl.col("backend") != "fake"
    )
    if "0" in groups["name"].cast(pl.String):
        return None
    for namesakes in groups.filter(~name.is_in(list(recorded))).partition_by("name"):
        rows = tables.collectives.filter(pl.col("group").is_in(namesakes["group"].implode()))
        firsts = rows.unique(["rank", "group"], keep="first", maintain_order=True)
        if firsts["group"].n_unique() < 2 or firsts["rank"].is_duplicated().any():
            continue
        lines = [
            line
            for calls in firsts.partition_by("group")
            for line in describer.sides(
                calls.to_dicts(), f"used {describer.group(calls.row(0, named=True))} for"
            )
        ]
        summary = (
            f"{counted(namesakes.height, 'group')} with different members have the one name "
            f"{namesakes['name'][0]}, so they hang, or are cross-wired and give wrong results."
        )
        return Problem.of("group_mismatch", firsts["rank"], summary, [*abridged(lines), NEW_GROUP_RULE])
    return None


def _ended_without_a_member(
    tables: Tables, ranks: dict[int, RankStatus], describer: CallDescriber
) -> Problem | None:
    """A call cannot end without a member's data, so one that did had somebody else for a peer."""
    match_id = pl.col("_match")
    needs_all = IS_DONE & dependencies(tables.groups)[1] & pl.col("peer").is_null()
    parts = (
        batch.lazy()
        .filter(IS_COLLECTIVE | (pl.col("seq").is_not_null() & match_id.is_null()))
        .group_by("rank", "group")
        .agg(
            reached=match_id.max(),
            is_aligned=match_id.null_count() == 0,
            ended=match_id.filter(needs_all).max(),
            left_ns=pl.col("done_ns").fill_null(NEVER).max(),
        )
        .collect()
        for batch in batches(tables.collectives)
    )
    for (group,), rows in pl.concat(parts).group_by("group", maintain_order=True):
        reached, last = dict(rows.select("rank", "reached").iter_rows()), rows["ended"].max()
        if not isinstance(last, int) or not rows["is_aligned"].all():
            continue
        behind = [r for r in describer.members({"group": group}) if r in ranks and reached.get(r, -1) < last]
        calls = tables.collectives.filter(IS_DONE, _match=last).to_dicts() if behind else []
        # Unless it had left the group's previous call, the member may only be counting from another.
        left = dict(rows.select("rank", "left_ns").iter_rows())
        absent = [
            rank
            for rank in behind
            if all(left.get(rank, 0) < c["issue_ns"] and _was_watched(ranks[rank], c, ranks) for c in calls)
        ]
        if absent:
            summary = (
                f"{describer.action(calls[0])} in {describer.group(calls[0])} ended although "
                f"{name_ranks(absent)} never entered it, so its result cannot be trusted."
            )
            details = [
                *describer.sides(calls, "called"),
                f"The group is probably cross-wired. {NEW_GROUP_RULE}",
            ]
            return Problem.of(
                "group_mismatch", [*absent, *(call["rank"] for call in calls)], summary, details
            )
    return None


def _was_watched(member: RankStatus, call: Call, ranks: dict[int, RankStatus]) -> bool:
    """Whether the member's journal would hold its part of this call."""
    is_whole = member.complete and member.state != "stopped"
    is_aligned = member.aligned and call["rank"] in ranks and ranks[call["rank"]].aligned
    # The records of an open journal may lag behind its heartbeat.
    end_ns = member.end_ns if member.state == "closed" else (member.last_call or {}).get("issue_ns") or 0
    return is_whole and is_aligned and member.start_ns < call["issue_ns"] <= (call["done_ns"] or 0) < end_ns


def at(source: str | None) -> str:
    return f" at {source}" if source else ""
