"""The benchmark's results as a picture. Matplotlib draws it, because Plotly needs a browser to write one."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from commtrace.bench.table import PLOT_FORMATS, format_among, mesh_name, setting, tensor_name
from commtrace.output import replacing
from commtrace.report.sections import Report, Row

_MOST_CURVES = 20
_WIDTH_INCHES = 16
_STRIP_INCHES = 4.4

# Each panel's column, title and unit, and the factor from the column's unit to that one.
_PANELS = (
    ("time_ns", "time", "s", 1e-9),
    ("overhead_ns", "overhead over the raw collectives", "s", 1e-9),
    ("busbw_gbps", "bus bandwidth", "B/s", 1e9),
)


def write_plot(report: Report, path: str | os.PathLike[str]) -> None:
    figure = draw(report)
    with replacing(path) as file:
        figure.savefig(file, format=format_among(PLOT_FORMATS, path)[1:], dpi=110)


def draw(report: Report) -> Figure:
    strips = list(_strips(report["cases"]))
    figure = Figure(figsize=(_WIDTH_INCHES, 0.4 + _STRIP_INCHES * len(strips)), layout="constrained")
    wrong = sum(not row["correct"] for row in report["cases"])
    warning = f"; WRONG results: {wrong:,}" if wrong else ""
    figure.suptitle(f"DTensor redistributions: {setting(report)}{warning}", fontweight="bold")
    for strip, (title, drawer, rows) in zip(
        figure.subfigures(len(strips), squeeze=False).flat, strips, strict=True
    ):
        strip.suptitle(title)
        drawer(strip, rows)
    return figure


def _strips(cases: Sequence[Row]) -> Iterator[tuple[str, Any, list[Row]]]:
    """For each mesh and dtype: curves over the sizes, or if those would be dots or a tangle, grids."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in cases:
        groups.setdefault((mesh_name(row["mesh_shape"]), row["dtype"]), []).append(row)
    for (mesh, dtype), rows in groups.items():
        kinds = [kind for even in (True, False) if (kind := [row for row in rows if row["even"] == even])]
        has_sweep = any(len({row["tensor_bytes"] for row in kind}) > 1 for kind in kinds)
        if has_sweep and len(set(map(_pair, rows))) <= _MOST_CURVES:
            yield f"{mesh}, {dtype}", _draw_curves, rows
            continue
        for kind in kinds:
            largest = max(kind, key=lambda row: row["tensor_bytes"])
            shown = [row for row in kind if row["shape"] == largest["shape"]]
            yield f"{mesh}, {tensor_name(largest)}", _draw_grids, shown


def _draw_curves(strip: SubFigure, rows: list[Row]) -> None:
    # The palette alternates dark and pale. Pairs that communicate get the dark half.
    palette = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    pairs = dict.fromkeys(_pair(row) for row in sorted(rows, key=lambda row: not row["collectives"]))
    colours = dict(zip(pairs, palette, strict=False))
    rows = sorted(rows, key=lambda row: row["tensor_bytes"])
    for axes, (column, title, unit, factor) in zip(strip.subplots(1, len(_PANELS)), _PANELS, strict=True):
        known = [row for row in rows if row[column] is not None]
        if not _begin(axes, title, known):
            continue
        for pair, even in itertools.product(pairs, (True, False)):
            if curve := [row for row in known if _pair(row) == pair and row["even"] == even]:
                x, y = [row["tensor_bytes"] for row in curve], [row[column] * factor for row in curve]
                axes.plot(x, y, color=colours[pair], **_style(even))
        axes.set(xscale="log", xlabel="full tensor")
        # Noise can make an overhead negative, which a logarithmic axis would hide.
        if all(row[column] > 0 for row in known):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=12))
        for axis, symbol in ((axes.xaxis, "B"), (axes.yaxis, unit)):
            axis.set_major_formatter(EngFormatter(symbol))
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
    keys = [Line2D([], [], color=colour, label=pair) for pair, colour in colours.items()]
    for even in sorted({row["even"] for row in rows}, reverse=True):
        keys.append(Line2D([], [], color="black", label="even" if even else "uneven", **_style(even)))
    strip.legend(handles=keys, loc="outside right center", frameon=False, fontsize="small")


def _draw_grids(strip: SubFigure, rows: list[Row]) -> None:
    sources, targets = (sorted({row[side] for row in rows}, key=_layout_order) for side in ("src", "dst"))
    for axes, (column, title, unit, factor) in zip(strip.subplots(1, len(_PANELS)), _PANELS, strict=True):
        known = [row for row in rows if row[column] is not None]
        if not _begin(axes, title, known):
            continue
        cells = np.full((len(sources), len(targets)), np.nan)
        for row in known:
            cells[sources.index(row["src"]), targets.index(row["dst"])] = row[column] * factor
        image = axes.imshow(cells, cmap="viridis", aspect="auto", vmin=min(0, np.nanmin(cells)))
        strip.colorbar(image, ax=axes, format=EngFormatter(unit))
        axes.set(xlabel="to", ylabel="from", facecolor="#eeeeee")
        size = min(9, 130 / max(cells.shape))
        axes.set_xticks(range(len(targets)), targets, fontsize=size, rotation=90 * (len(targets) > 4))
        axes.set_yticks(range(len(sources)), sources, fontsize=size)


def _begin(axes: Axes, title: str, known: list[Row]) -> bool:
    """Whether the panel has anything to show."""
    axes.set_title(title, fontsize="medium")
    if not known:
        axes.text(0.5, 0.5, "nothing to show", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    return bool(known)


def _style(even: bool) -> dict[str, Any]:
    return {"linestyle": "-" if even else "--", "marker": "o" if even else "x", "markersize": 4}


def _pair(row: Row) -> str:
    return f"{row['src']} -> {row['dst']}"


def _layout_order(layout: str) -> str:
    """R, then the shards, then P, as in the table."""
    return layout.replace("P", "Z")
