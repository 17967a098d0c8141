"""Draws a comparison of two graphs."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from commtrace.errors import CommtraceError
from commtrace.output import replacing

_FORMATS = ("png", "svg", "pdf")
_MOST_LABELS = 30
_ORDINARY, _DIVERGING = "tab:blue", "tab:red"


def _draw_values(axes: Axes, node: str, sample: np.ndarray) -> None:
    axes.scatter(sample[0], sample[1], s=10, color=_DIVERGING, alpha=0.6, linewidths=0)
    axes.axline((0, 0), slope=1, color="gray", linewidth=1, label="equal")
    axes.set(title=f"Elements of {node}", xlabel="reference", ylabel="candidate")
    axes.legend()


def _draw_errors(axes: Axes, errors: Mapping[str, float | None], node: str | None) -> None:
    names = list(errors)
    heights = np.array([error if error is not None else math.inf for error in errors.values()])
    colors = np.array([_DIVERGING if name == node else _ORDINARY for name in names])
    finite = np.isfinite(heights)
    axes.scatter(np.flatnonzero(finite), heights[finite], color=colors[finite], clip_on=False, zorder=3)
    if not finite.all():
        top = np.ones((~finite).sum())
        axes.scatter(
            np.flatnonzero(~finite),
            top,
            color=colors[~finite],
            marker="^",
            transform=axes.get_xaxis_transform(),
            clip_on=False,
            label="not finite, or another shape",
        )
        axes.legend()
    axes.set_yscale("symlog", linthresh=1e-8)
    axes.set_ylim(0, 10 * heights[finite].max(initial=1e-6))
    ticks = range(0, len(names), math.ceil(len(names) / _MOST_LABELS) or 1)
    axes.set_xticks(ticks, [names[tick] for tick in ticks], rotation=60, horizontalalignment="right")
    axes.set(title=f"First divergence: {node}" if node else "The graphs agree", ylabel="largest error")
    axes.grid(axis="y", alpha=0.3)


def plot_comparison(
    errors: Mapping[str, float | None],
    node: str | None,
    sample: np.ndarray | None,
    path: str | os.PathLike[str],
) -> None:
    image_format = Path(path).suffix.lower().removeprefix(".")
    if image_format not in _FORMATS:
        raise CommtraceError(f"cannot write {path}: unknown format; end the name in .{', .'.join(_FORMATS)}")
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    if node is None or sample is None:
        _draw_errors(figure.subplots(), errors, node)
    else:
        left, right = figure.subplots(1, 2, width_ratios=(2, 3))
        _draw_values(left, node, sample)
        _draw_errors(right, errors, node)
    with replacing(path) as file:
        figure.savefig(file, format=image_format)
