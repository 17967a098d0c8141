"""Step time over the whole run, and the times when it rose on all ranks together."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats
from commtrace.analysis.history.delays import runs
from commtrace.analysis.history.stretches import Stretches
from commtrace.analysis.select import Numbers
from commtrace.analysis.slowdowns.outliers import best_stretch, quantile
from commtrace.analysis.slowdowns.suspect import duration

MOST_PERIODS = 240
# A rise is judged over this many periods, of at least this many steps.
_JUDGED_PERIODS, _FEWEST_STEPS = 100, 20
_LEAST_RISE = 1.25
_AT_ITS_BEST = 0.05  # the quantile of the periods that the others are compared with
_MOST_RISES = 5


def step_times(run: Stretches, border: int, origin_ns: int) -> list[dict[str, Any]]:
    """A row for each period, with the means over its steps and ranks. Those before `border` lack calls."""
    periods = run.periods(MOST_PERIODS, border)
    length, held = (np.nanmean(run.means(values, periods), 0) for values in (run.length, run.held))
    times = {
        "start_ns": np.nanmin(run.start_ns[:, periods], 0) - origin_ns,
        "mean_ns": length,
        "held_ns": held,
        "longest_ns": np.fmax.reduceat(np.fmax.reduce(run.longest, 0), periods),
    }
    rows = pl.DataFrame(
        {
            "first_step": run.first[periods],
            "last_step": np.maximum.reduceat(run.last, periods),
            "summaries_only": run.first[periods] < border,
        }
    )
    rounded = (pl.Series(name, time).round().cast(pl.Int64, strict=False) for name, time in times.items())
    return rows.with_columns(rounded).to_dicts()


def shared_rises(run: Stretches, chosen: Numbers) -> list[dict[str, Any]]:
    """The stretches of the run in which all ranks were slower than at its best, costliest first."""
    rises = [
        rise for rise in _rises(run) if (chosen & Numbers(((rise["first_step"], rise["last_step"]),))).count
    ]
    return sorted(rises, key=lambda rise: -rise["lost_ns"])[:_MOST_RISES]


def _rises(run: Stretches) -> Iterator[dict[str, Any]]:
    # One slow rank changes neither most ranks' work, nor the time for which the latest rank is held.
    work, least, held = quantile(run.work, 0.5), quantile(run.least_work, 0.5), quantile(run.held, 0)
    periods = run.periods(max(min(_JUDGED_PERIODS, int(run.width.sum()) // _FEWEST_STEPS), 1))
    if len(periods) < 3:
        return
    parts = [slice(first, end) for first, end in zip(periods, [*periods[1:], len(work)], strict=True)]
    # Checkpoints raise the mean of wide stretches alone, and noise the least work of narrow ones alone.
    mean, floor = (np.array([_median(run, each + held, part) for part in parts]) for each in (work, least))
    stretches = np.diff(periods, append=len(work))
    best_mean, best = (run.quantile(np.repeat(each, stretches), _AT_ITS_BEST) for each in (mean, floor))
    is_quick = np.repeat(floor <= best * np.sqrt(_LEAST_RISE), stretches)
    reached = 0  # a period between two rises can suit both
    for first, end in runs(floor > _LEAST_RISE * best):
        if end - first < 2 or np.mean(mean[first:end]) <= _LEAST_RISE * best_mean:
            continue
        # It begins and ends where a step's time crosses the middle of the two levels.
        level, low = np.median(floor[first:end]), max(parts[max(first - 1, 0)].start, reached)
        near = slice(low, parts[min(end, len(parts) - 1)].stop)
        gains = np.nan_to_num((least + held)[near].clip(best, level) - (best + level) / 2) * run.width[near]
        start, stop, _ = best_stretch(gains)
        part = slice(low + start, low + stop)
        if start < stop and not _is_waiting(run, part, held, is_quick, level - best):
            reached = part.stop
            yield _rise(run, part, is_quick, least, held)


def _is_waiting(run: Stretches, part: slice, held: Floats, is_quick: Flags, rise: float) -> bool:
    """Even the latest rank waits, if another has a pause in the same stretch."""
    occasional = np.nan_to_num(run.work - run.least_work)
    occasional[np.nan_to_num(run.work).argmax(0), np.arange(len(held))] = 0
    growth = _median(run, held, part) - run.quantile(held, 0.5, is_quick)
    return min(growth, _median(run, occasional.max(0), part)) > rise / 2


def _rise(run: Stretches, part: slice, is_quick: Flags, work: Floats, held: Floats) -> dict[str, Any]:
    def growth(values: Floats) -> float:
        return _median(run, values, part) - run.quantile(values, 0.5, is_quick)

    data, collecting = growth(quantile(run.data, 0.5)), growth(quantile(run.gc, 0.5))
    causes = {
        "wait longer for data": data,
        "collect garbage for longer": collecting,
        "work longer": growth(work) - data - collecting,
        "spend longer in their calls": growth(held),
    }
    first, last = int(run.first[part.start]), int(run.last[part.stop - 1])
    cause = max(causes, key=causes.__getitem__)
    rise, usual = growth(work + held), run.quantile(work + held, 0.5, is_quick)
    return {
        "first_step": first,
        "last_step": last,
        "message": f"From about step {first:,} to {last:,}, the ranks all {cause}, "
        f"which adds {duration(rise)} to a step of {duration(usual)}. No one rank is behind that.",
        "lost_ns": round(rise * int(run.width[part].sum())),
    }


def _median(run: Stretches, values: Floats, part: slice) -> float:
    among = np.zeros(len(values), bool)
    among[part] = True
    return run.quantile(values, 0.5, among)
