"""Puts torch.profiler's operators and kernels on a run's timeline, below each rank's own tracks."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from commtrace.analysis.totals.sums import rows_of_rank
from commtrace.errors import CommtraceError
from commtrace.export.timeline.model import Track
from commtrace.tables.kineto.slices import read_slices
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_SAMPLED_CALLS = 64
_MOST_CANDIDATES = 4096
# Both tools read one wall clock, but at different moments, and it is adjusted in between.
_MAX_SHIFT_NS = 10**9
# How closely the gaps between calls must agree for them to be the same calls.
_AGREEMENT_NS = 100_000


class Overlay(NamedTuple):
    tracks: Sequence[Track] = ()
    notes: Sequence[str] = ()
    files: Sequence[str] = ()


def read_overlay(
    path: str | os.PathLike[str], tables: Tables, whole: Tables, progress: Callable[[int, int], None]
) -> Overlay:
    """For the traces at `path`. `tables` is the part of the run `whole` to show."""
    profiles, notes = read_slices(path, progress)
    files = [str(file) for file, _ in profiles.values()]
    ranks = set(tables.ranks["rank"])
    common = sorted(profiles.keys() & ranks)
    if not common:
        raise CommtraceError(
            f"{path} has profiles of {name_ranks(profiles)}, but the timeline shows {name_ranks(ranks)}"
        )
    tracks: list[Track] = []
    foreign = []
    for rank in common:
        slices = _on_the_runs_clock(profiles.pop(rank)[1], whole, rank)
        if slices is None:
            foreign.append(rank)
            continue
        steps = tables.steps.filter(rank=rank)
        if not steps.equals(whole.steps.filter(rank=rank)):
            slices = slices.filter(_during(steps))
        tracks += _tracks(rank, slices)
    if foreign == common:
        raise CommtraceError(f"{path} was not profiled while this run was traced; --run picks another run")
    if foreign:
        notes.append(f"The profile of {name_ranks(foreign)} is of another run, and was left out.")
    if absent := ranks - set(common):
        notes.append(f"There is no profile of {name_ranks(absent)}.")
    return Overlay(tracks, notes, files)


def _on_the_runs_clock(slices: pl.DataFrame, run: Tables, rank: int) -> pl.DataFrame | None:
    """The slices, moved as their rank was and then lined up on its calls. None if of another run."""
    life = run.ranks.filter(rank=rank).row(0, named=True)
    times = pl.col("start_ns", "end_ns")
    slices = slices.with_columns(times - (life.get("clock_offset_ns") or 0))
    issues = rows_of_rank(run.collectives, rank)["issue_ns"].drop_nulls().sort().to_numpy()
    end = issues.max(initial=life["end_ns"] or 0)  # a killed rank's last calls follow its last heartbeat
    traced = slices.filter(pl.col("end_ns") >= life["start_ns"], pl.col("start_ns") <= end)
    if traced.is_empty():
        return None
    operators = traced.filter(pl.col("name").cast(pl.String).str.starts_with("c10d::")).sort("start_ns")
    sample = operators.gather_every(operators.height // _SAMPLED_CALLS + 1).select(times).to_numpy()
    return slices.with_columns(times + _shift(sample[:, 0], sample[:, 1], issues))


def _shift(starts: np.ndarray, ends: np.ndarray, issues: np.ndarray) -> int:
    """The least shift that puts the tracer's calls inside the profiler's spans of their operators."""
    if not len(starts) or not len(issues):
        return 0
    # Any nearby call may be the middle operator's. The right one gives all the others a call too.
    shifts = issues - starts[len(starts) // 2]
    shifts = shifts[np.argsort(np.abs(shifts))[:_MOST_CANDIDATES]]
    moved = starts + shifts[:, None]
    after = np.searchsorted(issues, moved).clip(max=len(issues) - 1)
    before = (after - 1).clip(min=0)
    nearest = issues[np.where(moved - issues[before] < issues[after] - moved, before, after)]
    errors = np.quantile(np.abs(nearest - moved), 0.75, axis=1)
    best = np.argmin(errors + np.abs(shifts) / 1000)
    if errors[best] > _AGREEMENT_NS or abs(shifts[best]) > _MAX_SHIFT_NS:
        return 0
    least, most = np.quantile(nearest[best] - ends, 0.75), np.quantile(nearest[best] - starts, 0.25)
    return round(min(max(0, least), most)) if least > 0 or most < 0 else 0


def _during(steps: pl.DataFrame) -> pl.Expr:
    spans = steps.select("start_ns", "end_ns").iter_rows()
    return pl.any_horizontal(
        False, *((pl.col("end_ns") > start) & (pl.col("start_ns") < end) for start, end in spans)
    )


def _tracks(rank: int, slices: pl.DataFrame) -> Iterator[Track]:
    """Threads come first, in the order in which they began, and then the devices' streams."""
    rows = slices.sort("on_device", "start_ns").partition_by("on_device", "pid", "tid", as_dict=True)
    for (on_device, pid, tid), row in rows.items():
        name = f"profiler: device {pid}, stream {tid}" if on_device else f"profiler: thread {tid}"
        # Under Kineto's own categories, the export would be read back as one more profile.
        category = "profiler " + pl.col("category").cast(pl.String)
        yield Track(rank, name, row.select("name", "start_ns", "end_ns", category=category))
