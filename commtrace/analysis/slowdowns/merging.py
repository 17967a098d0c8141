"""Puts together the slowdowns that were found in each part of a long run."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from commtrace.analysis.slowdowns import Slowdown, stragglers_of
from commtrace.analysis.slowdowns.suspect import LEAST_SHARE
from commtrace.tables.text import name_ranks

_COST = re.compile(r"\d+% of (?P<scope>[a-z ]+)\.$")
_SOME_STEPS = {"that step", "those steps"}
_WITHOUT_STEPS = {"the run", "the time whose calls were kept"}


def merged(parts: Sequence[Sequence[Slowdown]], length_ns: float = 0) -> list[Slowdown]:
    """One slowdown for each cause and culprit, worst first. `length_ns` is that of all the parts' steps."""
    if len(parts) == 1:
        return list(parts[0])
    alike: dict[Hashable, list[Slowdown]] = defaultdict(list)
    for part in parts:
        for slowdown in part:
            # One rank can do all the collecting in a part, and another in the next.
            is_anybodys = slowdown.is_diffuse or slowdown.kind == "garbage_collection"
            alike[slowdown.kind, None if is_anybodys else tuple(slowdown.ranks)].append(slowdown)
    found = (_as_one(pieces, len(parts), length_ns) for pieces in alike.values())
    notable = (each for each in found if each.step_share >= LEAST_SHARE or not each.is_diffuse)
    return sorted(notable, key=lambda slowdown: -slowdown.lost_ns)


def _as_one(pieces: list[Slowdown], parts: int, length_ns: float) -> Slowdown:
    worst = max(pieces, key=lambda piece: (len(piece.ranks), piece.lost_ns))
    ranks = sorted({rank for piece in pieces for rank in piece.ranks})
    steps = sorted({step for piece in pieces for step in piece.steps})
    lost = sum(piece.lost_ns for piece in pieces)
    is_diffuse = all(piece.is_diffuse for piece in pieces) or ranks != min(piece.ranks for piece in pieces)
    scopes = {cost["scope"] for piece in pieces if (cost := _COST.search(piece.message))}
    if is_diffuse or scopes & _WITHOUT_STEPS:
        scope, length = min(scopes - _SOME_STEPS - {"every step"}, default="the run"), length_ns
    else:
        is_throughout = len(scopes) == 1 and len(pieces) >= parts and "that step" not in scopes
        scope = min(scopes) if is_throughout else "that step" if len(steps) == 1 else "those steps"
        length = sum(piece.lost_ns / piece.step_share for piece in pieces if piece.step_share)
    share = min(lost / max(length, 1), 1)
    message = _COST.sub(f"{share:.0%} of {scope}.", worst.message)
    if ranks != worst.ranks and worst.ranks:
        message = message.replace(name_ranks(worst.ranks), name_ranks(ranks), 1)
    worst_first = sorted(pieces, key=lambda piece: -piece.lost_ns)
    stragglers = [] if is_diffuse else [row | {"step_ranges": None} for row in stragglers_of(worst_first)]
    figures = {"lost_ns": lost, "step_share": share, "stragglers": stragglers, "is_diffuse": is_diffuse}
    return replace(worst, ranks=ranks, steps=steps, message=message, **figures)  # type: ignore[arg-type]
