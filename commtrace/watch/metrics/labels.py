"""Turn users' text into label values, and keep the number of those values bounded."""

from collections.abc import Mapping

from commtrace.tables.text import clean

Labels = tuple[str, ...]

OTHER = "(other)"
LONGEST_VALUE = 200
MOST_KINDS = 48
MOST_SITES = 40
COSTLIEST = 10
# Sites of about equal cost change places all the time, and would otherwise use up all the room.
_LEAD = 1.25


def value(text: str | None) -> str:
    """A long one keeps its two ends, as a path's file and line come last. prometheus_client escapes it."""
    text = clean(text or "")
    half = (LONGEST_VALUE - 3) // 2
    return text if len(text) <= LONGEST_VALUE else f"{text[:half]}...{text[-half:]}"


class Kinds:
    """The first combinations of operation, mesh dimension and cause. Later ones keep only their operation."""

    def __init__(self) -> None:
        self._known: set[Labels] = set()

    def labels(self, op: str | None, mesh_dim: str | None, cause: str | None) -> Labels:
        labels = value(op), value(mesh_dim), value(cause)
        if len(self._known) < MOST_KINDS:
            self._known.add(labels)
        return labels if labels in self._known else (labels[0], OTHER, OTHER)


class Sites:
    """The call sites that have a series. One that has been among the costliest keeps it."""

    def __init__(self) -> None:
        self.chosen: set[Labels] = set()

    def admit(self, costs: Mapping[Labels, int]) -> None:
        for site in sorted(costs, key=costs.__getitem__, reverse=True)[:COSTLIEST]:
            rivals = sum(_LEAD * costs.get(other, 0) >= costs[site] for other in self.chosen)
            if rivals < COSTLIEST and len(self.chosen) < MOST_SITES:
                self.chosen.add(site)
