"""FSDP reduces only the parameters that have a gradient, so ranks that use different ones disagree."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import polars as pl

from commtrace.analysis.problems.problem import Call, CallDescriber, Problem, abridged
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_MOST_PARAMETERS = 8
_MOST_CHANGES = 8


def missing_gradients(calls: list[Call], tables: Tables) -> list[str]:
    """Why the members of a call differ, if it is a module's gradient reduction."""
    kinds = {(call["cause"], call["cause_detail"], call["module"]) for call in calls}
    if kinds != {("fsdp", "gradient reduction", calls[0]["module"])}:
        return []
    lacking = _lacking(calls, tables)
    lines = []
    for names, ranks in lacking.items():
        more = f" and {len(names) - _MOST_PARAMETERS:,} more" * (len(names) > _MOST_PARAMETERS)
        lines.append(
            f"On {name_ranks(ranks)}, these had no gradient: {', '.join(names[:_MOST_PARAMETERS])}{more}."
        )
    fewest = min(call["in_numel"] or 0 for call in calls)
    short = [call["rank"] for call in calls if (call["in_numel"] or 0) == fewest]
    if not lacking and len(short) == len(calls):
        return []
    who = name_ranks([rank for ranks in lacking.values() for rank in ranks] or short)
    cause = (
        f"Likely cause: {who} did not use some parameters of {calls[0]['module'] or 'the root module'} "
        "in this step, as when an expert gets no tokens. FSDP reduces only those that have a gradient, so "
        "give them one on every rank, even if it is zero."
    )
    return [*abridged(lines), cause]


def mixed_gradients(
    tables: Tables, describer: CallDescriber, mismatched: Collection[int]
) -> Iterator[Problem]:
    """The first reduction of one size on all members, in which they left out different parameters."""
    for is_there in changed_reductions(tables):
        rows = tables.collectives.filter(is_there).drop_nulls("_match")
        for members in rows.partition_by("_match"):
            calls = members.to_dicts()
            if calls[0]["_match"] not in mismatched and (lacking := _lacking(calls, tables)):
                summary = (
                    f"the gradients of different parameters were added up in {describer.group(calls[0])}."
                )
                details = [*describer.sides(calls, "called"), *missing_gradients(calls, tables)]
                ranks = [rank for alike in lacking.values() for rank in alike]
                yield Problem.of("call_site_mismatch", ranks, summary, details)
                return


def changed_reductions(tables: Tables) -> Iterator[pl.Expr]:
    """The calls of each of the first modules and steps in which ranks came to lack different gradients."""
    changes = tables.missing_gradients.filter(pl.col("parameters").n_unique().over("module", "step") > 1)
    is_reduction = (pl.col("cause") == "fsdp") & (pl.col("op") == "reduce_scatter")
    for module, step in (
        changes.select("module", "step").unique(maintain_order=True).head(_MOST_CHANGES).rows()
    ):
        yield is_reduction & pl.col("module").eq_missing(module) & pl.col("step").eq_missing(step)


def _lacking(calls: list[Call], tables: Tables) -> dict[tuple[str, ...], list[int]]:
    """The ranks that lack each set of gradients, leaving out those that all of them lack."""
    issued = {call["rank"]: call["issue_ns"] for call in calls}
    lacking: dict[int, set[str]] = {rank: set() for rank in issued}
    rows = tables.missing_gradients.filter(pl.col("module").eq_missing(calls[0]["module"]))
    for rank, time_ns, names in rows.select("rank", "time_ns", "parameters").iter_rows():
        if rank in issued and time_ns <= issued[rank]:
            lacking[rank] = set(names)
    everywhere, alike = set.intersection(*lacking.values()), defaultdict(list)
    for rank, names in lacking.items():
        if names != everywhere:
            alike[tuple(sorted(names - everywhere))].append(rank)
    return alike
