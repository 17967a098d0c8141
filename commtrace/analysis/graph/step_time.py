"""Where a typical step's time goes. Every figure is a mean over the chosen ranks and steps."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, Ints, batches, by_rank, integers
from commtrace.analysis.graph.holds import new_time
from commtrace.analysis.graph.model import Graph, step_split
from commtrace.analysis.select import Period
from commtrace.analysis.totals.sums import without_numbers

PARTS = ("compute_ns", "exposed_transfer_ns", "waiting_ns")
_KEYS = ("phase", "mesh_dim", "module", "source")
_TIMES = (*PARTS, "unobserved_ns", "undivided_ns")
# Innermost first: a collection can interrupt any of the rest.
_PHASE_OF_SPAN = {
    "gc": "garbage collection",
    "data": "data loading",
    "optimizer": "optimizer",
    "backward": "backward",
    "forward": "forward",
}
# A mean over more points than this would be no better.
_MOST_POINTS = 1_000_000


def typical_steps(graph: Graph, steps: Collection[int]) -> list[int]:
    """The middle half of `steps` by length, so that a mean over them ignores rare long ones."""
    split = step_split(graph).filter(pl.col("step").is_in(list(steps)))
    return sorted(middle_half(split.group_by("step").agg(pl.mean("total_ns")), "total_ns")["step"])


def middle_half(steps: pl.DataFrame, column: str) -> pl.DataFrame:
    quarter = min((steps.height + 3) // 4, max(steps.height - 1, 0) // 2)
    return steps.sort(column, "step")[quarter : steps.height - quarter]


def step_time(
    graph: Graph, steps: Collection[int], ranks: Collection[int], period: Period | None = None
) -> dict[str, Any] | None:
    """`total_ns` and its `PARTS`, and those again by each of `_KEYS` and by stage, as JSON values.

    `period` narrows a run that has no steps to choose from.
    """
    sizes = graph.step_sizes.filter(pl.col("step").is_in(list(steps))).sort("step")
    counted = sizes["step"].gather_every(int(sizes["points"].sum()) // _MOST_POINTS + 1)
    chosen = pl.col("step").is_in(counted.implode()) & pl.col("rank").is_in(list(ranks))
    split = step_split(graph).filter(chosen)
    if split.is_empty():
        return None
    if period is not None and not graph.tables.steps["complete"].any():
        chosen &= period.holds(pl.col("at_ns"))
    points = _described(graph, pl.concat(batch.filter(chosen) for batch in batches(graph.points)))
    if points.is_empty():
        return None
    rows = pl.concat([_holds(points), _work(graph, points)], how="diagonal_relaxed")
    rows = rows.with_columns(without_numbers(rows["module"]), pl.col(_TIMES) / split.height)
    totals = rows.select(_sums(*_TIMES)).row(0, named=True)
    return {
        "total_ns": sum(totals[part] for part in PARTS),
        **totals,
        "steps": counted.len(),
        **{f"by_{key}": _by(rows, key) for key in _KEYS},
        "by_stage": _stages(graph, points, counted.len()),
    }


def added_up(pieces: Sequence[dict[str, Any]], steps: int) -> dict[str, Any] | None:
    """The mean of so many `steps`, from the `step_time` of each of the pieces into which they were cut."""
    if not pieces:
        return None

    def mean(name: str) -> pl.Expr:
        return pl.when(pl.col(name).count() > 0).then((pl.sum(name) / steps).round().cast(pl.Int64))

    def rows(name: str, schema: dict[str, Any]) -> pl.DataFrame:
        return pl.DataFrame([row for piece in pieces for row in piece[name]], schema)

    totals = {name: round(sum(piece[name] for piece in pieces) / steps) for name in _TIMES}
    splits = {
        f"by_{key}": _costliest_first(
            rows(f"by_{key}", {key: pl.String, **dict.fromkeys(PARTS, pl.Int64)})
            .group_by(key)
            .agg(map(mean, PARTS)),
            key,
        )
        for key in _KEYS
    }
    stages = rows("by_stage", {"stage": pl.Int32, "ranks": pl.List(pl.Int32), "bubble_ns": pl.Int64})
    stages = stages.group_by("stage").agg(pl.col("ranks").explode().unique().sort(), mean("bubble_ns"))
    total = sum(totals[part] for part in PARTS)
    return {
        "total_ns": total,
        **totals,
        "steps": steps,
        **splits,
        "by_stage": stages.sort("stage").to_dicts(),
    }


def _sums(*names: str) -> pl.Expr:
    return pl.col(names).sum().round().cast(pl.Int64)


def _described(graph: Graph, points: pl.DataFrame) -> pl.DataFrame:
    names = (*_KEYS, "group", "op", "stage", "cause_detail", "device_ns", "transfer_ns")
    return points.hstack(graph.tables.collectives.select(pl.col(names).gather(points["call"])))


def _holds(points: pl.DataFrame) -> pl.DataFrame:
    held, exposed = pl.col("held_ns"), pl.col("held_ns") - pl.col("waiting_ns")
    return (
        points.filter(held > 0)
        .group_by(_KEYS)
        .agg(
            pl.sum("waiting_ns"),
            exposed_transfer_ns=exposed.sum(),
            undivided_ns=exposed.filter(pl.col("waits") & pl.col("transfer_ns").is_null()).sum(),
            unobserved_ns=held.filter(~pl.col("observed")).sum(),
        )
    )


def _work(graph: Graph, points: pl.DataFrame) -> pl.DataFrame:
    """Work belongs to the span that covers it, or else to what the calls on both sides of it share."""

    def shared(key: str) -> pl.Expr:
        return pl.when(pl.col(key) == pl.col(key).shift(), pl.col("rank").diff() == 0).then(key).alias(key)

    work = points.select("rank", "at_ns", "work_ns", "device_ns", shared("phase"), shared("module"))
    spans, parts = by_rank(graph.tables.spans), []
    for rank, own in by_rank(work).items():
        # Spans are the host's, and say nothing of when a device did the work.
        if rank not in spans or own["device_ns"].count():
            parts.append(own.select("phase", "module", compute_ns="work_ns"))
            continue
        for phase, time in _in_phases(
            spans[rank], own["at_ns"].to_numpy(), own["work_ns"].to_numpy()
        ).items():
            part = own.select("module", phase=pl.lit(phase, pl.Categorical), compute_ns=time)
            parts.append(part.select("phase", "module", "compute_ns").filter(pl.col("compute_ns") > 0))
    return pl.concat(parts).group_by("phase", "module").sum()


def _in_phases(spans: pl.DataFrame, ends: Ints, work: Ints) -> dict[str, Ints]:
    """Splits the work that stops at each of `ends`."""
    begin, end = integers(spans["start_ns"], 0), integers(spans["end_ns"], 0)
    taken, so_far, phases = np.zeros(spans.height, bool), np.zeros(len(ends), np.int64), {}
    for kind, phase in _PHASE_OF_SPAN.items():
        if (of_kind := spans["kind"].eq_missing(kind).to_numpy() & (end > begin)).any():
            taken |= of_kind
            covered = _covered(begin[taken], end[taken], ends) - _covered(
                begin[taken], end[taken], ends - work
            )
            phases[phase], so_far = covered - so_far, covered
    return phases | {"other": work - so_far}


def _covered(begins: Ints, ends: Ints, times: Ints) -> Ints:
    """How much of all the time before each of `times` the intervals cover. They are in order of beginning."""
    total, reach = np.cumsum(new_time(begins, ends)), np.maximum.accumulate(ends)
    last = np.searchsorted(begins, times, "right") - 1
    return np.where(last < 0, 0, total[last] - np.maximum(reach[last] - times, 0))


def _by(rows: pl.DataFrame, key: str) -> list[dict[str, Any]]:
    """Computation has a phase and a module, but no mesh dimension, and no one line."""
    has_work = key in ("phase", "module")
    totals = (
        (rows if has_work else rows.filter(pl.col("compute_ns").is_null())).group_by(key).agg(_sums(*PARTS))
    )
    totals = totals.with_columns(pl.col(key).cast(pl.String), compute_ns=pl.when(has_work).then("compute_ns"))
    return _costliest_first(totals, key)


def _costliest_first(totals: pl.DataFrame, key: str) -> list[dict[str, Any]]:
    held = pl.col("exposed_transfer_ns") + pl.col("waiting_ns")
    return totals.sort(held, "compute_ns", key, descending=[True, True, False], nulls_last=True).to_dicts()


def _stages(graph: Graph, points: pl.DataFrame, steps: int) -> list[dict[str, Any]]:
    """A stage's bubble is its wait for other stages. A rank that runs several is listed under the first."""
    between_stages = pl.col("stage").is_not_null() | (
        IS_POINT_TO_POINT & pl.col("cause_detail").cast(pl.String).str.contains("pipeline").fill_null(False)
    )
    messages = points.filter(IS_POINT_TO_POINT).filter(between_stages)
    if messages.is_empty():
        return []
    # Where a framework does not number its stages, they are in the order of their ranks.
    place = pl.col("rank").rank("dense").over("group").cast(pl.Int32) - 1
    stages = messages.with_columns(pl.coalesce("stage", place)).group_by("rank").agg(pl.min("stage"))
    members = graph.tables.groups.select("group", rank="ranks").explode("rank").join(stages, "rank")
    across = members.filter(pl.col("stage").n_unique().over("group") > 1)["group"]
    bubbles = (
        points.filter(pl.col("group").is_in(pl.concat([across, messages["group"]]).unique().implode()))
        .group_by("rank")
        .agg(bubble_ns=pl.sum("waiting_ns") / steps)
    )
    return (
        stages.join(bubbles, "rank", "left")
        .group_by("stage")
        .agg(ranks=pl.col("rank").sort(), bubble_ns=pl.mean("bubble_ns").round().cast(pl.Int64))
        .sort("stage")
        .to_dicts()
    )
