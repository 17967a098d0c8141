"""The charts of the whole run, where some of its steps have summaries only."""

import numpy as np
import plotly.graph_objects as go

from commtrace.analysis.history.pace import MOST_PERIODS
from commtrace.analysis.history.stretches import Stretches
from commtrace.report.html.charts import new_chart
from commtrace.report.html.step_charts import MOST_ROWS, SECONDS, heat_colours
from commtrace.report.sections import Report, ReportedRun, Row

_STEPS = {"title": "step", "tickformat": ",d"}
# Both charts have the same margins, so that their steps line up.
_MARGIN = {"l": 70, "r": 115, "t": 30, "b": 45, "autoexpand": False}


def history_charts(report: Report, reported: ReportedRun) -> dict[str, go.Figure]:
    """The `history` of step time and the `history_map` of ranks, or neither."""
    if not (history := report["history"]) or not history.get("mean_step_ns"):
        return {}
    periods, border = history["periods"], reported.history.border
    charts = {"history": _step_time(periods), "history_map": _own_work(reported.history.shown, border)}
    first, end = periods[0]["first_step"], periods[-1]["last_step"] + 1
    for chart in charts.values():
        chart.update_layout(margin=_MARGIN, xaxis={**_STEPS, "range": [first, end]})
        chart.add_vline(x=min(border, end), line={"color": "#222222", "width": 2, "dash": "dot"}, opacity=1)
        chart.add_annotation(
            text="\N{LEFTWARDS ARROW} summaries only",
            **{"x": min(border, end), "xanchor": "right", "y": 1, "yref": "paper", "yanchor": "top"},
            showarrow=False,
            bgcolor="white",
        )
    return charts


def _step_time(periods: list[Row]) -> go.Figure:
    first, last = (np.array([row[key] for row in periods]) for key in ("first_step", "last_step"))
    mean, held, longest = (
        np.array([row[key] for row in periods]) / 1e9 for key in ("mean_ns", "held_ns", "longest_ns")
    )
    chart = new_chart(height=300, barmode="stack", yaxis={**SECONDS, "range": [0, 1.3 * mean.max()]})
    shared = {
        "x": ((first + last + 1) / 2).tolist(),
        "customdata": np.column_stack([first, last, mean, longest]).tolist(),
        "hovertemplate": "steps %{customdata[0]:,} to %{customdata[1]:,}: %{y:.3s}s of a mean step of "
        "%{customdata[2]:.3s}s<br>the longest took %{customdata[3]:.3s}s",
        "width": (last - first + 1).tolist(),
    }
    opacity = [0.6 if row["summaries_only"] else 1 for row in periods]
    for name, times, colour in (("own work", mean - held, "#0072B2"), ("held by calls", held, "#D55E00")):
        chart.add_bar(
            y=times.tolist(),
            name=name,
            marker={"color": colour, "line_width": 0, "opacity": opacity},
            **shared,
        )
    return chart


def _own_work(run: Stretches, border: int) -> go.Figure:
    periods = run.periods(MOST_PERIODS, border)
    work = run.means(run.work, periods) / 1e9
    typical = float(np.nanmedian(work))
    # The largest of each block of ranks keeps one slow rank in sight.
    size = -(-len(run.ranks) // MOST_ROWS)
    blocks = [slice(first, first + size) for first in range(0, len(run.ranks), size)]
    slowest = np.array([block.start + np.nan_to_num(work[block]).argmax(0) for block in blocks])
    names = ["-".join(dict.fromkeys(map(str, run.ranks[block][[0, -1]]))) for block in blocks]
    chart = new_chart(
        height=90 + min(max(24 * len(blocks), 120), 3 * MOST_ROWS),
        plot_bgcolor="#dddddd",
        showlegend=False,
        yaxis={
            "title": "rank" if size == 1 else f"rank (the largest of {size:,})",
            "type": "category",
            "autorange": "reversed",
        },
    )
    return chart.add_heatmap(
        x=[*run.first[periods].tolist(), int(run.last[-1]) + 1],
        y=names,
        z=np.take_along_axis(work, slowest, 0).astype(np.float32),
        customdata=run.ranks[slowest].astype(np.int32),
        hoverongaps=False,
        hovertemplate="rank %{customdata}, around step %{x:,.0f}: %{z:.3s}s<extra></extra>",
        **heat_colours(typical, run.usual_length / 1e9),
    )
