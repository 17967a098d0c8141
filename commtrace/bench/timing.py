"""Times several calls side by side on all ranks."""

import gc
import time
from collections.abc import Callable, Sequence

from commtrace.bench.ranks import Ranks

_WARM_UP_ROUNDS = 2
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 201


def time_rounds(
    calls: Sequence[Callable[[], object]], ranks: Ranks, rounds: int | None, budget_ns: int, together: bool
) -> list[list[int]]:
    """For each call, the slowest rank's nanoseconds in each round.

    With no `rounds`, there are as many as fit the budget. `together` starts each call after a barrier,
    so that a rank is not charged for the time by which it was early.
    """
    collecting = gc.isenabled()
    # A collection of torch's own objects would land on whichever call happened to be running.
    gc.disable()
    try:
        for number in range(_WARM_UP_ROUNDS):
            start = time.perf_counter_ns()
            _round(calls, number, ranks, together)
        if rounds is None:
            fitting = budget_ns // max(time.perf_counter_ns() - start, 1)
            fewest = -ranks.largest([-fitting])[0]
            rounds = min(max(fewest, _FEWEST_ROUNDS), _MOST_ROUNDS)
        own = [ns for number in range(rounds) for ns in _round(calls, number, ranks, together)]
    finally:
        if collecting:
            gc.enable()
    slowest = ranks.largest(own)
    return [slowest[position :: len(calls)] for position in range(len(calls))]


def _round(calls: Sequence[Callable[[], object]], number: int, ranks: Ranks, together: bool) -> list[int]:
    """Each call once. They take turns to go first, so that neither drift nor order favours one."""
    times = [0] * len(calls)
    for turn in range(len(calls)):
        position = (number + turn) % len(calls)
        if together:
            ranks.barrier()
        else:
            ranks.synchronize()
        start = time.perf_counter_ns()
        calls[position]()
        ranks.synchronize()
        times[position] = time.perf_counter_ns() - start
    return times
