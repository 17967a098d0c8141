"""Guess why ranks made different calls, in the terms of the user's code."""

from collections.abc import Sequence

import numpy as np

from commtrace.analysis.problems.partings import END, Parting, Position
from commtrace.analysis.problems.problem import Call
from commtrace.analysis.problems.sites import own_frames
from commtrace.tables.text import counted, name_ranks

_UNEVEN = "Give every rank the same number of batches, and decide together when to stop."


def why_they_part(parting: Parting, sides: Sequence[Sequence[int]]) -> str:
    """`sides` are the ranks that did as each of the two did."""
    if parting[0].site == parting[1].site:
        return _left_out_a_repeat(parting, sides)
    (usual, stayed), (odd, strayed) = sorted(
        zip(parting, sides, strict=True), key=lambda side: _usualness(*side), reverse=True
    )
    assert usual.call is not None
    they, others, wanted = name_ranks(strayed), name_ranks(stayed), _named(usual.call, odd.call)
    lap = _last_lap(usual)
    ours, theirs = _coming(usual), _coming(odd)
    is_swapped = ours[:2] == theirs[1::-1] and ours[2] == theirs[2]
    if is_swapped and (lap is None or odd.site in lap):
        return f"{they} made two calls in the other order, as when a set or a dict is ordered differently."
    if lap is None:
        return _in_first_round(usual, odd, stayed, strayed)
    if odd.site in lap:
        return _skipped(usual.call, they, odd.call)
    rounds = int((odd.program.site[: odd.index] == usual.site).sum())
    bound = "" if odd.program.is_unbroken(odd.index) else "at least "
    uneven = (
        f"uneven data. After {bound}{counted(rounds, 'round')} with {wanted}, {they} left the loop and "
        f"{others} went round again. {_UNEVEN}"
    )
    if odd.call is None or odd.site in usual.program.sites or len(strayed) > len(stayed):
        return uneven
    if ours[1] == theirs[1] not in (usual.site, END):
        return f"a branch that {they} and {others} take differently, on the rank or on their data."
    extra = (
        f"only {they} made {_named(odd.call, usual.call)}, as in a branch that logs or evaluates on one rank"
    )
    went_on = usual.index + 1 < len(usual.program.site) and _follows(odd, usual.site)
    return f"{extra}." if went_on or not _begins_a_step(odd) else f"{extra}; or else {uneven}"


def _usualness(position: Position, ranks: Sequence[int]) -> tuple[int, ...]:
    """The usual side does what has most often followed its previous call, or else what most ranks do."""
    earlier, call = position.program.site[: position.index], position.call
    habit = int(((earlier[:-1] == earlier[-1:]) & (earlier[1:] == position.site)).sum())
    return habit, call is not None, bool(call and _reduces_gradients(call)), len(ranks)


def _in_first_round(usual: Position, odd: Position, stayed: Sequence[int], strayed: Sequence[int]) -> str:
    """No habit shows yet, but what the ranks did next may."""
    they, others = name_ranks(strayed), name_ranks(stayed)
    assert usual.call is not None
    if odd.call is None:
        return (
            f"only {others} made {_named(usual.call)}. Every member of a group must make each of its calls."
        )
    for one, other, makers, rest in ((usual, odd, others, they), (odd, usual, they, others)):
        if one.call and _follows(one, other.site):
            if one.site in other.program.sites or (one is usual and len(stayed) > len(strayed)):
                return _skipped(one.call, rest, other.call)
            alternative = f", or else {rest} skipped it" * (len(stayed) == len(strayed))
            return f"only {makers} made {_named(one.call, other.call)}{alternative}."
    if _reduces_gradients(usual.call):
        return _skipped(usual.call, they)
    return f"a branch on the rank or on its data, by which {they} skipped, added or replaced a call."


def _reduces_gradients(call: Call) -> bool:
    return call["cause"] in ("ddp", "fsdp") and call["phase"] == "backward"


def _left_out_a_repeat(parting: Parting, sides: Sequence[Sequence[int]]) -> str:
    """The calls are from one line, and one rank has begun another step."""
    (_, behind), (position, ahead) = sorted(
        zip(parting, sides, strict=True), key=lambda side: _steps_since_last(side[0])
    )
    assert position.call is not None
    if len(behind) < len(ahead):
        return f"{name_ranks(behind)} made {_named(position.call)} once more in a step than the others."
    return _skipped(position.call, name_ranks(ahead))


def _skipped(call: Call, they: str, instead: Call | None = None) -> str:
    if call["cause"] == "ddp" and _reduces_gradients(call):
        return (
            f"{they} skipped backward, or had parameters without a gradient, so DDP did not reduce a bucket "
            "there. If parameters may go unused, set find_unused_parameters=True."
        )
    if call["cause"] == "fsdp":
        module = f"module {call['module']}" if call["module"] else "the root module"
        what = "skipped backward, or had no gradient for" if call["phase"] == "backward" else "did not run"
        return f"{they} {what} {module}. Under FSDP, every rank must run the same modules."
    return f"{they} skipped {_named(call, instead)}, as after a condition on the data or a caught exception."


def _named(call: Call, other: Call | None = None) -> str:
    """Where a helper function makes both calls, its caller's line is what tells them apart."""
    source = call["source"]
    if other and other["source"] == source:
        source = next(iter(own_frames([call, other])[0]), source)
    return f"the {call['op'] or 'call'}" + (f" at {source}" if source else "")


def _last_lap(position: Position) -> set[int] | None:
    """The sites of most steps, or else those since it last made this call. None if it never has."""
    program, index = position.program, position.index
    earlier, steps = program.site[:index], program.step[:index]
    times = np.flatnonzero(earlier == position.site)
    if not len(times):
        return None
    ended = steps < program.step[index]
    if not ended.any():
        return set(earlier[times[-1] :].tolist())
    sites, counts = np.unique(np.unique(np.stack([earlier, steps])[:, ended], axis=1)[0], return_counts=True)
    return set(sites[2 * counts > len(np.unique(steps[ended]))].tolist())


def _coming(position: Position) -> list[int]:
    """The sites of this call and of the next two."""
    return [Position(position.program, position.index + ahead).site for ahead in range(3)]


def _follows(position: Position, site: int) -> bool:
    return site != END and _coming(position)[1] == site


def _steps_since_last(position: Position) -> int:
    """Since the previous call from the same site."""
    program = position.program
    steps = program.step[: position.index + 1][program.site[: position.index + 1] == position.site]
    return int(steps[-1] - (steps[-2] if len(steps) > 1 else 0))


def _begins_a_step(position: Position) -> bool:
    """Or may do so, since no steps were counted."""
    steps = position.program.step[: position.index + 1]
    return bool(len(steps) < 2 or steps[-1] == 0 or steps[-1] != steps[-2])
