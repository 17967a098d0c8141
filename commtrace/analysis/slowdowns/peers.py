"""Compare each rank with its peers, in matrices of ranks by windows."""

from collections.abc import Iterable, Mapping

import numpy as np

from commtrace.analysis.calls import Floats
from commtrace.analysis.slowdowns.outliers import median_of_others, quantile

_FEWEST_PEERS = 3


class Peers:
    def __init__(self, ranks: Iterable[int], stages: Mapping[int, int]) -> None:
        numbers = np.array([stages.get(rank, 0) for rank in ranks])
        self.stages = {int(stage): np.flatnonzero(numbers == stage) for stage in np.unique(numbers)}

    def expected(self, work: Floats) -> Floats:
        """What each rank's peers did. A small stage is judged by how every stage differs from its usual."""
        usual = np.zeros((len(work), 1))
        for rows in self.stages.values():
            usual[rows] = self.low_quartile(quantile(work[rows], 0.5))
        if len(self.stages) == len(work):
            usual -= self._single_delays(work, usual)
        shared = median_of_others(work - usual)
        expected = usual + (shared.clip(0) if len(self.stages) > 1 else shared)
        for rows in self.stages.values():
            if len(rows) >= _FEWEST_PEERS:
                expected[rows] = median_of_others(work[rows])
        return expected

    def _single_delays(self, work: Floats, usual: Floats) -> Floats:
        """The part of each one-rank stage's usual work that is known to be a delay."""
        return np.zeros_like(usual)

    def low_quartile(self, values: Floats) -> float:
        """Of one value for each window."""
        return float(quantile(values, 0.25))

    def of_stage(self, values: Floats, share: float) -> Floats:
        """For each cell, that quantile of its stage's values in its window."""
        result = np.empty_like(values)
        for rows in self.stages.values():
            result[rows] = quantile(values[rows], share)
        return result

    def beyond_peers(self, work: Floats, time: Floats) -> Floats:
        """The part of `time` that the quickest peer did not spend, as far as it made the rank's work longer.

        A host can pause while its device still has work queued, and then loses nothing.
        """
        shared = self.of_stage(time, 0)
        without = np.fmax(self.of_stage(work - time, 0.5) + shared, self.of_stage(work, 0))
        for rows in self.stages.values():
            if len(rows) == 1:
                shared[rows], without[rows] = (
                    self.low_quartile(time[rows[0]]),
                    self.low_quartile(work[rows[0]]),
                )
        return np.nan_to_num(np.minimum(time - shared, work - without)).clip(0)
