"""Adds up the findings of a long run's parts."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from commtrace.analysis.findings.rank_trace import Finding, in_order


class FindingTotals:
    """A finding's figures are its sums over the parts, and its share is that of all their steps."""

    def __init__(self) -> None:
        self._findings: dict[Hashable, Finding] = {}
        self._length_ns = 0.0

    def add(self, findings: Iterable[Finding], length_ns: float) -> None:
        """`length_ns` is that of the part's steps."""
        self._length_ns += length_ns
        for finding in findings:
            gain = finding.step_share and finding.step_share * length_ns
            new = replace(finding, ids=finding.ids.clear(), time_shares=finding.time_shares.clear())
            new = replace(new, step_share=gain)
            self._findings[finding.key] = _sum(old, new) if (old := self._findings.get(new.key)) else new

    def findings(self) -> list[Finding]:
        return in_order(
            replace(each, step_share=each.step_share and round(each.step_share / self._length_ns, 4))
            for each in self._findings.values()
        )


def _sum(old: Finding, new: Finding) -> Finding:
    sums = {}
    for name in ("calls", "calls_saved", "bytes_saved", "time_saved_ns", "step_share"):
        known = [value for each in (old, new) if (value := getattr(each, name)) is not None]
        sums[name] = sum(known) if known else None
    # A doubt in one part holds for all, since they share the fix.
    return replace(new if old.certain and not new.certain else old, **sums)  # type: ignore[arg-type]
