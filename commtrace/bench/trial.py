"""Runs each case once, traced, to learn whether it works, whether it is right, and what it issues."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from commtrace import api
from commtrace.bench import tensors
from commtrace.bench.cases import Case
from commtrace.bench.ranks import Ranks
from commtrace.errors import CommtraceError

# A row of `collectives`, with its group's `name` and `size`.
Call = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    case: Case
    correct: bool  # on every rank
    calls: list[Call]  # this rank's


def refused_pairs(cases: Sequence[Case], ranks: Ranks) -> dict[Case, str]:
    """The cases whose pair the installed torch refuses on any rank, with its reason.

    Meta tensors never communicate, so a pair that one rank refuses cannot strand the others.
    """

    def pair_of(case: Case) -> tuple[Any, ...]:
        return case.mesh_shape, case.src, case.dst

    def redistribute(case: Case) -> None:
        mesh = ranks.mesh(case.mesh_shape)
        tensors.make_input(case, mesh, torch.device("meta")).redistribute(mesh, tensors.placements(case.dst))

    examples = {pair_of(case): case for case in cases}
    for case in examples.values():
        ranks.mesh(case.mesh_shape)  # A failure to make one is not a refusal.
    own = {pair: _attempt(redistribute, case)[1] for pair, case in examples.items()}
    reasons = {pair: reason for found in ranks.gather(own)[::-1] for pair, reason in found.items() if reason}
    return {case: reasons[pair_of(case)] for case in cases if pair_of(case) in reasons}


def try_cases(
    cases: Sequence[Case], ranks: Ranks, advance: Callable[[int, int], None]
) -> tuple[list[Trial], dict[Case, str]]:
    """The cases that ran, and those that raised, with the reason. Both are the same on every rank."""
    if not cases:
        return [], {}
    outcomes = []
    with api.trace(stall_after=0) as tracer:
        for case in cases:
            outcomes.append(_try(case, ranks))
            api.step()
            advance(len(outcomes), len(cases))
        # Shows that the trace lasted to the end. Lost calls would pass for cases that issue none.
        ranks.barrier()
    calls = calls_by_step(tracer.run)
    if not {0, len(cases)} <= calls.keys():
        raise CommtraceError("the trace of the cases is incomplete; set TMPDIR to a folder with free space")
    trials, failures = [], {}
    for step, (case, outcome) in enumerate(zip(cases, outcomes, strict=True)):
        if isinstance(outcome, str):
            failures[case] = outcome
        else:
            own = [call for call in calls.get(step, []) if call["redistribution_id"] is not None]
            trials.append(Trial(case, outcome, own))
    return trials, failures


def calls_by_step(run: api.Run) -> dict[int, list[Call]]:
    groups = run.groups.select("group", "name", "size")
    calls: dict[int, list[Call]] = {}
    for call in run.collectives.join(groups, on="group", how="left").sort("id").iter_rows(named=True):
        calls.setdefault(call["step"], []).append(call)
    return calls


def _try(case: Case, ranks: Ranks) -> bool | str:
    """Whether the result is right, or why there is none."""
    mesh = ranks.mesh(case.mesh_shape)
    source, failure = _attempt(tensors.make_input, case, mesh, ranks.device)
    if failure := ranks.first_failure(str(case), failure):
        return failure
    result, failure = _attempt(source.redistribute, mesh, tensors.placements(case.dst))
    ranks.synchronize()
    if failure := ranks.first_failure(str(case), failure):
        return failure
    checks = tensors.has_right_form, tensors.has_right_values
    return not any(ranks.largest([not check(case, result, mesh)])[0] for check in checks)


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str | None]:
    """torch refuses with errors of many types, assertions among them."""
    try:
        return function(*arguments), None
    except Exception as error:
        return None, (str(error).strip() or type(error).__name__).splitlines()[0]
