"""Times variants of one call side by side.

Many short, interleaved rounds of thread CPU time make differences of a microsecond repeatable on a busy
machine. A few long rounds do not: drift then outweighs the difference.
"""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

ROUNDS = 61
_ROUND_NS = 2_000_000
# Starting or stopping any of the tools empties the caches, and makes the interpreter specialise calls anew.
_WARM_UP_CALLS = 60
_CALLS_A_ROUND = range(20, 501)

Variant = Callable[[], AbstractContextManager[object]]


def nanoseconds_a_call(call: Callable[[], object], repeats: int) -> float:
    # The first pass warms up, from the same line.
    for count in (min(_WARM_UP_CALLS, repeats - 1), repeats):
        start = time.thread_time_ns()
        for _ in range(count):
            call()
    return (time.thread_time_ns() - start) / repeats


def sample_microseconds(
    call: Callable[[], object], variants: Mapping[str, Variant], rounds: int, repeats: int | None = None
) -> dict[str, list[float]]:
    """What `call` takes in each round, inside each variant's context. Entering and leaving is not timed."""
    if repeats is None:
        fitting = int(_ROUND_NS / max(nanoseconds_a_call(call, _CALLS_A_ROUND[0]), 1))
        repeats = min(max(fitting, _CALLS_A_ROUND[0]), _CALLS_A_ROUND[-1])
    names = list(variants)
    samples: dict[str, list[float]] = {name: [] for name in names}
    # A full collection of torch's own objects would land on whichever variant happened to be running.
    gc.collect()
    gc.freeze()
    try:
        for number in range(rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                with variants[name]():
                    samples[name].append(nanoseconds_a_call(call, repeats) / 1000)
    finally:
        gc.unfreeze()
    return samples


def median_microseconds(
    call: Callable[[], object],
    variants: Mapping[str, Variant],
    rounds: int = ROUNDS,
    repeats: int | None = None,
) -> dict[str, float]:
    samples = sample_microseconds(call, variants, rounds, repeats)
    return {name: statistics.median(times) for name, times in samples.items()}
