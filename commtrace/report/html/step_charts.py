"""The charts of time by step. Their scales come from the steady steps, which warm-up would flatten."""

import math
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
import polars as pl

from commtrace.report import terminal
from commtrace.report.html.charts import new_chart
from commtrace.report.sections import ReportedRun

# So that a cell is at least three pixels each way.
MOST_ROWS, _MOST_COLUMNS = 128, 250

_PARTS = {
    "compute_ns": ("computation", "#0072B2"),
    "exposed_transfer_ns": ("exposed transfer", "#D55E00"),
    "waiting_ns": ("waiting for others", "#F0C442"),
}
_TIMES = {**{part: name for part, (name, _) in _PARTS.items()}, "total_ns": "whole step"}
SECONDS = {"tickformat": "~s", "ticksuffix": "s"}
# The colours run from this far below a typical cell to this far above, in steps. A scale that was fitted to
# the cells would make a healthy job's noise look like a fault.
_BELOW, _ABOVE = 0.1, 0.3
# A bar is cut off at this many typical steps.
_TALLEST = 3
# With more bars than this, there is no room to write the time of one that is cut off.
_MOST_LABELLED = 32


class _Axis(NamedTuple):
    """Ranks or steps, in blocks of `width` consecutive ones."""

    title: str
    labels: list[str]
    width: int
    block: pl.Expr

    @classmethod
    def of(cls, numbers: pl.Series, most: int) -> "_Axis":
        present = numbers.unique().sort()
        width = math.ceil(len(present) / most)
        blocks = (present[first : first + width] for first in range(0, len(present), width))
        labels = [f"{block[0]}-{block[-1]}" if len(block) > 1 else str(block[0]) for block in blocks]
        return cls(numbers.name, labels, width, pl.lit(present).search_sorted(pl.col(numbers.name)) // width)

    def layout(self, merging: str) -> dict[str, object]:
        title = self.title if self.width == 1 else f"{self.title} ({merging} {self.width:,})"
        return {"title": title, "type": "category", "nticks": 17 if self.width == 1 else 10, "tickangle": 0}


def step_charts(reported: ReportedRun) -> dict[str, go.Figure]:
    """The `heat_map` and the bars of `steps`, or neither if no step has times."""
    if not reported.timed:
        return {}
    split = _shown(reported)
    if split.is_empty():
        return {}
    steps = _Axis.of(split["step"], _MOST_COLUMNS)
    steady = split.filter(pl.col("step").is_in(reported.steady_steps))
    steady = steady if steady.height else split
    typical = steady.select(pl.col(*_TIMES).median() / 1e9).row(0, named=True)
    lengths = steady.group_by("step").agg(pl.mean("total_ns") / 1e9)["total_ns"]
    tallest = max([typical["total_ns"], *lengths.filter(lengths <= _TALLEST * typical["total_ns"])])
    return {"heat_map": _heat_map(split, steps, typical), "steps": _bars(split, steps, 1.15 * tallest)}


def _shown(reported: ReportedRun) -> pl.DataFrame:
    """The selected ranks' finished steps. A run that has none is one step."""
    split, tables = reported.step_split.filter(pl.col("step") >= reported.history.border), reported.tables
    finished = tables.steps.filter("complete")
    if finished.is_empty():
        finished = tables.collectives.select("rank", pl.col("step").fill_null(0)).unique()
    if finished.height == split.height:
        return split
    return split.join(finished.select("rank", "step"), ["rank", "step"], "semi")


def _heat_map(split: pl.DataFrame, steps: _Axis, typical: dict[str, float]) -> go.Figure:
    ranks = _Axis.of(split["rank"], MOST_ROWS)
    # A mean over steps calms the noise, and the largest over ranks keeps one slow rank in sight.
    cells = (
        split.lazy()
        .group_by("rank", x=steps.block)
        .agg(pl.col(*_TIMES).mean() / 1e9)
        .group_by("x", y=ranks.block)
        .agg(
            *(pl.max(time) for time in _TIMES),
            *(pl.col("rank").get(pl.col(time).arg_max()).alias(f"{time}_rank") for time in _TIMES),
        )
        .collect()
    )

    def grid(column: str) -> np.ndarray:
        values = np.full((len(ranks.labels), len(steps.labels)), np.nan, np.float32)
        values[cells["y"].to_numpy(), cells["x"].to_numpy()] = cells[column].to_numpy()
        return values

    buttons = [
        {"label": name, "method": "restyle", "args": [{"visible": [each == time for each in _TIMES]}]}
        for time, name in _TIMES.items()
    ]
    menu = {"type": "buttons", "direction": "right", "x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom"}
    chart = new_chart(
        height=110 + min(max(24 * len(ranks.labels), 120), 3 * MOST_ROWS),
        margin={"l": 10, "r": 10, "t": 45, "b": 10},
        plot_bgcolor="#dddddd",
        showlegend=False,
        updatemenus=[{**menu, "buttons": buttons, "pad": {"b": 6}}],
        xaxis=steps.layout("means of"),
        yaxis={**ranks.layout("the largest of"), "autorange": "reversed"},
    )
    gap = int(max(len(ranks.labels), len(steps.labels)) <= 64)
    for time, name in _TIMES.items():
        chart.add_heatmap(
            name=name,
            visible=time == "compute_ns",
            x=steps.labels,
            y=ranks.labels,
            z=grid(time),
            customdata=grid(f"{time}_rank"),
            **heat_colours(typical[time], typical["total_ns"]),
            xgap=gap,
            ygap=gap,
            hoverongaps=False,
            hovertemplate="rank %{customdata}, step %{x}: %{z:.3s}s<extra></extra>",
        )
    return chart


def heat_colours(typical: float, step: float) -> dict[str, object]:
    """The scale for cells that are usually `typical` seconds, of a `step`."""
    lowest = max(0, typical - _BELOW * step)
    return {
        "zmin": lowest,
        "zmax": lowest + (_BELOW + _ABOVE) * step,
        "colorscale": ["#FFFFFF", "#FFF3C4", "#FDAE4B", "#E03B1F", "#7A0019"],
        "colorbar": {**SECONDS, "thickness": 14},
    }


def _bars(split: pl.DataFrame, steps: _Axis, top: float) -> go.Figure:
    each = split.lazy().group_by("step").agg(pl.col(*_TIMES).mean() / 1e9)
    bars = (
        each.group_by(x=steps.block)
        .agg(pl.col(*_TIMES).mean(), longest=pl.max("total_ns"))
        .sort("x")
        .collect()
    )
    chart = new_chart(
        height=280,
        barmode="stack",
        bargap=0.15 if bars.height <= 64 else 0,
        hovermode="x unified",
        xaxis=steps.layout("means of"),
        yaxis={**SECONDS, "range": [0, top]},
    )
    shared = {"x": steps.labels, "hovertemplate": "%{y:.3s}s"}
    for part, (name, colour) in _PARTS.items():
        chart.add_bar(y=bars[part].to_list(), name=name, marker={"color": colour, "line_width": 0}, **shared)
    if bars.height <= _MOST_LABELLED:
        for x, seconds in bars.filter(pl.col("total_ns") > top).select("x", "total_ns").iter_rows():
            text = "\N{UPWARDS ARROW} " + terminal.duration(seconds * 1e9)
            chart.add_annotation(x=x, y=top, text=text, yanchor="top", showarrow=False, bgcolor="white")
    if steps.width > 1:
        chart.add_scatter(y=bars["longest"].to_list(), name="longest step", line_color="#222222", **shared)
    return chart
