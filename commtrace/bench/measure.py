"""Runs the benchmark: one traced pass that checks every case, then an untraced one that times them."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import polars as pl
import torch

from commtrace.bench import tensors
from commtrace.bench.cases import Case
from commtrace.bench.ranks import Ranks
from commtrace.bench.replay import make_replay
from commtrace.bench.results import RESULTS, result_row
from commtrace.bench.timing import time_rounds
from commtrace.bench.trial import Trial, refused_pairs, try_cases
from commtrace.tables.schema import from_rows

# What the cases share, unless the number of rounds is given.
_BUDGET_NS = 10 * 10**9


def measure(
    cases: Sequence[Case],
    ranks: Ranks,
    rounds: int | None = None,
    progress: Callable[[str, int, int], None] = lambda activity, done, total: None,
) -> tuple[pl.DataFrame, list[str]]:
    """A row for each case that ran, and a sentence for whatever was left out. Every rank must call it."""
    with _without_torch_advice():
        refused = refused_pairs(cases, ranks)
        legal = [case for case in cases if case not in refused]
        trials, failed = try_cases(legal, ranks, partial(progress, "Checking"))
        rows: list[dict[str, Any]] = []
        deadline = time.perf_counter_ns() + _BUDGET_NS
        for trial in trials:
            share = (deadline - time.perf_counter_ns()) // (len(trials) - len(rows))
            rows.append(_time(trial, ranks, rounds, share))
            progress("Timing", len(rows), len(trials))
    table = from_rows(RESULTS, rows)
    notes = [*_refusal_notes(refused), *_failure_notes(failed)]
    if unknown := table["raw_ns"].null_count():
        notes.append(f"The collectives of {_counted(unknown, 'case')} cannot be replayed for a raw time.")
    return table, notes


def _time(trial: Trial, ranks: Ranks, rounds: int | None, budget_ns: int) -> dict[str, Any]:
    case, mesh = trial.case, ranks.mesh(trial.case.mesh_shape)
    source = tensors.make_input(case, mesh, ranks.device)
    timed: list[Callable[[], object]] = [partial(source.redistribute, mesh, tensors.placements(case.dst))]
    replay = make_replay(trial.calls, mesh.get_all_groups(), ranks.device)
    most_calls, unreplayable = ranks.largest([len(trial.calls), replay is None])
    if most_calls and not unreplayable and replay is not None:
        timed.append(replay)
    times, *raw_times = time_rounds(timed, ranks, rounds, budget_ns, together=most_calls > 0)
    # Rank 0 holds the first shard along every dimension, which is the largest, and so moves the most.
    return result_row(case, trial.correct, trial.calls, times, raw_times[0] if raw_times else ())


def _refusal_notes(refused: Mapping[Case, str]) -> Iterator[str]:
    if refused:
        case, reason = next(iter(refused.items()))
        pairs = _counted(len({case.pair for case in refused}), "pair")
        yield f"Left out {pairs} that torch {torch.__version__} refuses, first {case.pair}: {reason}"


def _failure_notes(failed: Mapping[Case, str]) -> Iterator[str]:
    by_reason: dict[str, list[Case]] = {}
    for case, reason in failed.items():
        by_reason.setdefault(reason, []).append(case)
    for reason, cases in by_reason.items():
        yield f"Left out {_counted(len(cases), 'case')} that raised, first {cases[0]}: {reason}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def _without_torch_advice() -> Iterator[None]:
    """On every rank, torch logs which pairs take extra or other collectives. The table shows that."""
    logger = logging.getLogger("torch.distributed.tensor")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
