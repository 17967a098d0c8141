"""Cuts a run into parts, so that an analysis needs no more memory for a longer run."""

import math
import os
from contextlib import suppress
from dataclasses import replace

import polars as pl

from commtrace.analysis.slowdowns.outliers import FEWEST_FOR_A_SPREAD
from commtrace.tables.part import LAST_NUMBER, Part
from commtrace.tables.stored import WHOLE, StoredRun

PART_CALLS = 350_000
# Of journal. Redistributions, spans and splits take memory too, and a job can have many for each call.
PART_BYTES = 50_000_000
# Enough to judge a few steps by their neighbours, or a hang by the calls before it.
CONTEXT_CALLS = 100_000

# Each part also costs time for each rank, however few calls that has in it, so a wide job gets larger ones.
_WIDE_RANKS, _RANKS_A_SHARE, _MOST_SHARES = 64, 32, 32
# A selection of few steps is cut for memory and not for time, unless its parts times its ranks are many.
_SHORT_STEPS, _MOST_READS = 16, 5000
_ONE_STEP = 1.25  # the index counts a step's calls only roughly
# A hang is traced back through the last steps, unless those have very many calls on each rank.
_ENDING_STEPS, _MOST_ENDING_SHARE_A_RANK = 3, 1 / 50


def parts_of(stored: StoredRun, within: Part = WHOLE) -> list[Part]:
    """Parts of about the same size, oldest first."""
    if is_small(stored):
        return [within]
    affordable = stored.calls_in(WHOLE) * PART_BYTES // max(_bytes(stored), 1)
    shares = min(1 + max(stored.extents.height - _WIDE_RANKS, 0) / _RANKS_A_SHARE, _MOST_SHARES)
    plain, total = min(PART_CALLS, affordable + 1), stored.calls_in(within)
    a_step, reads = _calls_a_step(stored), total / plain * stored.extents.height
    is_short = not within.is_whole and total <= _SHORT_STEPS * a_step and reads <= _MOST_READS
    # Ranks are best compared over several steps, so long steps make a part up to twice as large.
    usual, steps = (plain, _ONE_STEP) if is_short else (plain * shares, FEWEST_FOR_A_SPREAD)
    size = math.ceil(min(max(usual, steps * a_step), 2 * usual))
    # Parts end with steps. Without some slack, what each leaves over would make a last one that is tiny.
    return stored.parts(math.ceil(1.05 * total / math.ceil(total / size)) if total > size else size, within)


def ending_of(stored: StoredRun, within: Part = WHOLE) -> Part:
    """Each rank's last calls, and its unfinished ones. A selection only needs to see how the run ended."""
    if not within.is_whole:
        return stored.ending(CONTEXT_CALLS // 4)
    most = stored.extents.height * CONTEXT_CALLS * _MOST_ENDING_SHARE_A_RANK
    return stored.ending(int(max(CONTEXT_CALLS, min(_ENDING_STEPS * _calls_a_step(stored), most))))


def is_small(stored: StoredRun) -> bool:
    """Whether reading all of the run costs no more than reading some steps and its ending."""
    return not stored.reads_parts or stored.calls_in(WHOLE) <= 2 * CONTEXT_CALLS


def with_context(stored: StoredRun, part: Part) -> Part:
    """With the steps on either side, if it has few."""
    spare = CONTEXT_CALLS - stored.calls_in(part)
    if part.steps is None or part.times is not None or spare <= 0:
        return part
    reach = int(spare / _calls_a_step(stored) / 2 / len(part.steps))
    ranges = ((max(first - reach, 0), min(last + reach, LAST_NUMBER)) for first, last in part.steps)
    return replace(part, steps=tuple(ranges))


def in_one_piece(stored: StoredRun, part: Part) -> Part:
    """What to read if `part` is needed all at once: with the ranks and steps around it, where cheap."""
    if is_small(stored):
        return WHOLE
    on_all_ranks = replace(part, ranks=None)
    return with_context(stored, on_all_ranks) if stored.calls_in(on_all_ranks) <= PART_CALLS else part


def _bytes(stored: StoredRun) -> int:
    total = 0
    for path in stored.outline.ranks["path"].drop_nulls():
        with suppress(OSError):
            total += os.path.getsize(path)
    return total


def _calls_a_step(stored: StoredRun) -> float:
    """Over all ranks."""
    steps = pl.col("last_step") - pl.col("first_step") + 1
    return max(float(stored.extents.select((pl.col("calls") / steps).sum()).item()), 1)
