"""What may slow a job, before a replay has said what it costs."""

from dataclasses import dataclass

import numpy as np

from commtrace.analysis.calls import Floats
from commtrace.analysis.slowdowns.own_work import Place

# A slowdown costs at least this share of the steps that it is about.
LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Suspect:
    """`excess` is a matrix like those of `OwnWork`, without NaN. A slow link has a row for each link."""

    kind: str
    ranks: list[int]
    excess: Floats
    description: str | None  # None: by how much its ranks are behind, in the steps that count
    at_fault: bool = False
    source: str | None = None  # None: the call to which its ranks were latest
    place: Place = "unusual"
    transfer_factor: np.ndarray | float = 1.0  # by call, for a slow link
    is_lower_bound: bool = False

    @property
    def is_diffuse(self) -> bool:
        """Nobody is behind it, so it is measured against the whole run, and not against its own steps."""
        return not self.at_fault and self.kind not in ("one_rank_work", "slow_link")


def duration(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:.3g} ms" if nanoseconds < 999e6 else f"{nanoseconds / 1e9:,.1f} s"
