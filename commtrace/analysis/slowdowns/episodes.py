"""Sort the excesses of one kind, a matrix of ranks by windows, into separate slowdowns."""

from collections.abc import Iterator

import numpy as np

from commtrace.analysis.calls import Floats
from commtrace.analysis.slowdowns.suspect import LEAST_SHARE


def episodes(amounts: Floats) -> Iterator[Floats]:
    """Ranks that are slow mostly at the same time make one slowdown, since each hides the other's cost.

    A rank that is far slower than another for a small part of that one's time has a cause of its own.
    """
    amounts = _without_trifles(amounts)
    cells = amounts > 0
    rows = np.flatnonzero(cells.any(1))
    while len(rows):
        leader = rows[cells[rows].sum(1).argmax()]
        shared = (cells[rows] & cells[leader]).sum(1)
        is_hidden = amounts[rows].sum(1) <= 2 * (amounts[leader] * cells[rows]).sum(1)
        together = (2 * shared > cells[rows].sum(1)) & (is_hidden | (2 * shared > cells[leader].sum()))
        yield amounts * np.isin(np.arange(len(cells)), rows[together])[:, None]
        rows = rows[~together]


def _without_trifles(amounts: Floats) -> Floats:
    """Beside a long pause, steps in which the rank was barely behind would blur when and how much it lost."""
    small = amounts * (amounts < amounts.max(1, keepdims=True) / 10)
    return amounts - small * (small.sum(1) < LEAST_SHARE * amounts.sum(1))[:, None]
