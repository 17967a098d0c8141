"""What Prometheus compares across hosts. None of it needs a peer's journal, or a common clock."""

import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT
from commtrace.analysis.problems.waits import patience_ns
from commtrace.watch.snapshot import RankSnapshot

STATES = ("running", "waiting", "stalled", "frozen", "dead", "closed", "raised", "stopped")
UNKNOWN_STAGE = "unknown"


def state_of(rank: RankSnapshot) -> str:
    """A live rank that has stood still for too long is `waiting` inside a call, or `stalled` outside."""
    if rank.state != "running" or rank.idle_ns < (rank.allowance_ns or patience_ns(None)):
        return rank.state
    return "waiting" if rank.in_call else "stalled"


def work_ratio(rank: RankSnapshot) -> float | None:
    step = rank.step_time
    return step.compute_ns / step.total_ns if step and step.total_ns > 0 else None


class Stages:
    """Each rank's pipeline stage, by its own calls. Only the ranks of one stage should work alike."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._message_steps: dict[int, int] = {}  # the last step with a send or a receive

    def add_calls(self, calls: pl.DataFrame) -> None:
        messages = calls.select("rank", "op", "stage", pl.col("step").fill_null(0)).filter(IS_POINT_TO_POINT)
        for rank, stage, step in messages.group_by("rank").agg(pl.min("stage"), pl.max("step")).iter_rows():
            self._message_steps[rank] = max(step, self._message_steps.get(rank, 0))
            if stage is not None:
                self._numbers[rank] = min(stage, self._numbers.get(rank, stage))

    def label(self, rank: RankSnapshot) -> str:
        """Messages in every step may be a pipeline written by hand, whose order only all journals show."""
        if rank.rank in self._numbers:
            return str(self._numbers[rank.rank])
        last = self._message_steps.get(rank.rank)
        return UNKNOWN_STAGE if last is not None and last >= (rank.step or 0) - 1 else ""
