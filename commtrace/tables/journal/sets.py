"""Sets of integers as arrays in order. NumPy's own functions hash or sort them anew, which is far slower."""

import numpy as np


def distinct(numbers: np.ndarray) -> np.ndarray:
    ordered = np.sort(numbers)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])] if len(ordered) else ordered


def are_among(numbers: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(numbers), bool)
    return np.asarray(ordered.take(ordered.searchsorted(numbers), mode="clip") == numbers)


def positions_of(numbers: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Of those that are there."""
    return ordered.searchsorted(numbers[are_among(numbers, ordered)])
