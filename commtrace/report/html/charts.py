"""The charts of bytes. Each is None when the run has nothing to show in it."""

import html
from typing import Any

import numpy as np
import plotly.graph_objects as go

from commtrace.analysis.totals.sums import module_totals
from commtrace.report import terminal
from commtrace.report.sections import ReportedRun, costliest_first

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999"]
_MOST_MODULES = 20
_LONGEST_LABEL = 48
_BYTES_AXIS = {"tickformat": "~s", "ticksuffix": "B"}


def bytes_by_module(reported: ReportedRun) -> go.Figure | None:
    layers: dict[str | None, list[dict[str, Any]]] = {}
    for row in costliest_first(reported, module_totals(reported.ledger.calls)):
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
    chart = new_chart(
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
    matrix = reported.ledger.traffic
    if not matrix.bytes.any():
        return None
    cells = matrix.bytes.astype(np.float32)
    cells[~np.array(matrix.known)] = np.nan
    blocks = "" if matrix.block == 1 else f" (blocks of {matrix.block:,})"
    axis = {"constrain": "domain", **_whole(len(cells) * matrix.block)}
    side = 420 if len(cells) <= 16 else 760
    chart = new_chart(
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


def new_chart(**layout: Any) -> go.Figure:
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
