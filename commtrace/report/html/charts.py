"""The page's charts. Each is None when the run has nothing to show in it."""

import html
import math
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl

from commtrace.analysis.graph.exposure import exposure_by_step
from commtrace.analysis.totals.sums import module_totals
from commtrace.analysis.totals.traffic import traffic_matrix
from commtrace.report import terminal
from commtrace.report.sections import ReportedRun, costliest_first

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999"]
_MOST_BARS = 500
_MOST_MODULES = 20
_LONGEST_LABEL = 48
_BYTES_AXIS = {"tickformat": "~s", "ticksuffix": "B"}


def time_by_step(reported: ReportedRun) -> go.Figure | None:
    if not reported.timed:
        return None
    steps = exposure_by_step(reported.tables).filter(pl.col("step") >= 0)
    if steps.is_empty():
        return None
    first, last = steps.select(first=pl.col("step").min(), last=pl.col("step").max()).row(0)
    width = math.ceil((last - first + 1) / _MOST_BARS)
    bars = (
        steps.group_by(first + (pl.col("step") - first) // width * width)
        .agg(pl.col("^.*_ns$").mean() / 1e9)
        .rename(lambda name: name if name.endswith("_ns") else "step")
        .sort("step")
    )
    parts = {
        "exposed_ns": "exposed",
        "overlapped_ns": "overlapped" if steps["time_exact"].all() else "overlapped, at most",
        "unobserved_ns": "unobserved: may be either",
    }
    hover = "%{y:.3s}s"
    chart = _chart(
        barmode="stack",
        hovermode="x unified",
        xaxis={"title": "step" if width == 1 else f"step (means of {width:,})", **_whole(last - first)},
        yaxis={"tickformat": "~s", "ticksuffix": "s", "rangemode": "tozero"},
    )
    x = bars["step"].to_list()
    for (column, name), colour in zip(parts.items(), ("#D55E00", "#0072B2", "#999999"), strict=True):
        if bars[column].sum():
            chart.add_bar(x=x, y=bars[column].to_list(), name=name, marker_color=colour, hovertemplate=hover)
    if bars["duration_ns"].count():
        y = bars["duration_ns"].to_list()
        chart.add_scatter(x=x, y=y, name="whole step", line_color="#222222", hovertemplate=hover)
    if len(x) > 1:
        # The first step holds the job's warm-up, which would flatten all the rest.
        top = bars.select(
            pl.max_horizontal(pl.col("communication_ns").max(), pl.col("duration_ns").slice(1).max())
        )
        chart.update_yaxes(range=[0, 1.1 * top.item()])
    return chart


def bytes_by_module(reported: ReportedRun) -> go.Figure | None:
    layers: dict[str | None, list[dict[str, Any]]] = {}
    for row in costliest_first(reported, module_totals(reported.subtotals)):
        if row["bytes"]:
            layers.setdefault(row["layer"], []).append(row)
    if not layers:
        return None
    largest = sorted(layers.values(), key=lambda rows: -sum(row["bytes"] for row in rows))
    shown = largest[:_MOST_MODULES]
    names = [
        sorted({name for row in rows for name in row["modules"]}, key=terminal.natural_order)
        for rows in shown
    ]
    labels = [terminal.modules(alike) or "(outside any module)" for alike in names]
    title = f"the largest {len(shown)} of {len(largest):,}" if len(largest) > len(shown) else None
    chart = _chart(
        barmode="stack",
        height=130 + 26 * len(shown),
        xaxis={"title": title, **_BYTES_AXIS},
        # Placed by number, because two labels can be equal once they are shortened.
        yaxis={
            "tickvals": list(range(len(shown))),
            "ticktext": [_literal(_shortened(label)) for label in labels],
            "autorange": "reversed",
            "ticks": "",
        },
    )
    for mesh_dim in dict.fromkeys(row["mesh_dim"] for rows in shown for row in rows):
        bars = {
            y: row["bytes"] for y, rows in enumerate(shown) for row in rows if row["mesh_dim"] == mesh_dim
        }
        chart.add_bar(
            x=list(bars.values()),
            y=list(bars),
            orientation="h",
            name=_literal(_shortened(mesh_dim or "(no mesh)")),
            hovertext=[_literal(f"{labels[y]}: {terminal.size(size)}") for y, size in bars.items()],
            hoverinfo="text+name",
        )
    return chart


def traffic(reported: ReportedRun) -> go.Figure | None:
    matrix = traffic_matrix(reported.tables)
    if not matrix.bytes.any():
        return None
    cells = matrix.bytes.astype(np.float32)
    cells[~np.array(matrix.known)] = np.nan
    blocks = "" if matrix.block == 1 else f" (blocks of {matrix.block:,})"
    axis = {"constrain": "domain", **_whole(len(cells) * matrix.block)}
    side = 420 if len(cells) <= 16 else 760
    chart = _chart(
        height=side,
        width=side + 100,
        plot_bgcolor="#dddddd",
        showlegend=False,
        xaxis={"title": f"to rank{blocks}", **axis},
        yaxis={"title": f"from rank{blocks}", "autorange": "reversed", "scaleanchor": "x", **axis},
    )
    return chart.add_heatmap(
        z=cells,
        dx=matrix.block,
        dy=matrix.block,
        zmin=0,
        colorscale="Blues",
        colorbar=_BYTES_AXIS,
        hoverongaps=False,
        hovertemplate="from %{y} to %{x}: %{z:.3s}B<extra></extra>",
    )


def _chart(**layout: Any) -> go.Figure:
    shared = {
        "template": "simple_white",
        "colorway": _COLOURS,
        "height": 340,
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "font": {"family": "system-ui, sans-serif"},
        "showlegend": True,
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    }
    return go.Figure(layout=shared | layout)


def _whole(span: int) -> dict[str, Any]:
    """Settings for an axis of whole numbers."""
    return {"tickformat": "d", "dtick": 1 if span <= 16 else None}


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else "\N{HORIZONTAL ELLIPSIS}" + label[1 - _LONGEST_LABEL :]


def _literal(text: str) -> str:
    """Plotly reads tags and entities in every label."""
    return html.escape(terminal.printable(text), quote=False)
