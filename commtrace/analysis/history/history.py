"""The part of a run that only its summaries can show, as far as a report is about it."""

from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT
from commtrace.analysis.dropped import LAST_STEP, dropped_by_summary
from commtrace.analysis.graph.model import Graph
from commtrace.analysis.history.stretches import Stretches
from commtrace.analysis.select import Numbers, summarised_steps, summarises
from commtrace.analysis.slowdowns.stages import stages_of_ranks
from commtrace.tables.schema import Tables

# Steps that have their calls are judged by the summaries of so many on either side, and need no others.
STEPS_AROUND = 32
_NO_STEPS = Numbers(())


@dataclass(frozen=True)
class History:
    selected: Tables
    whole: Tables
    graph: Graph  # of some or all of the calls that were kept
    first_step_with_calls: int | None
    steps: Numbers | None = None  # a selected summary can reach beyond them
    cut_up: Numbers = _NO_STEPS  # those whose calls were read too few steps at a time to judge the ranks

    def judging(self, cut_up: Numbers) -> "History":
        """A block that reaches beyond those steps cannot say where its delay was, so it is left out."""
        if (beside := cut_up.widened(1) - cut_up).ranges:
            cut_up -= summarised_steps(self.whole.step_summaries.filter(summarises(beside)))
        return replace(self, cut_up=cut_up)

    @cached_property
    def border(self) -> int:
        """The steps before this one have summaries only, because some rank has dropped calls of theirs."""
        if self.whole.dropped_totals.is_empty():
            return 0
        last = dropped_by_summary(self.whole).filter("is_reached").select(LAST_STEP.max()).item()
        if last is None:
            return 0
        # The calls can begin within a block. And their first step is not a steady one, even if it is whole.
        first = self.first_step_with_calls
        return int(first if first is not None and first <= last + 2 else last + 1)

    @cached_property
    def chosen(self) -> Numbers:
        """The selected steps that are finished and have summaries."""
        finished = summarised_steps(self.selected.step_summaries.filter(pl.col("steps") > 0))
        return finished if self.steps is None else finished & self.steps

    @cached_property
    def early(self) -> Numbers:
        """Those of them that have summaries only."""
        return self.chosen & Numbers(((0, self.border - 1),)) if self.border else Numbers(())

    @cached_property
    def judged(self) -> Numbers:
        """The steps whose losses count. Those of a period can be cut up and not chosen."""
        return self.chosen | self.cut_up

    @cached_property
    def run(self) -> Stretches:
        """All ranks, in the steps by which the chosen ones are judged."""
        summaries = self.whole.step_summaries
        if self.cut_up.ranges and not self.early.ranges:
            summaries = summaries.filter(summarises(self.cut_up.widened(STEPS_AROUND)))
        return Stretches(summaries, self._stages())

    @cached_property
    def shown(self) -> Stretches:
        """The selected ones."""
        summaries = self.selected.step_summaries
        return self.run if summaries.height == self.whole.step_summaries.height else Stretches(summaries, {})

    def _stages(self) -> dict[int, int]:
        messages = self.whole.dropped_totals.filter(IS_POINT_TO_POINT).group_by("rank").agg(pl.min("stage"))
        if not messages["stage"].has_nulls():
            return dict(messages.iter_rows()) or stages_of_ranks(self.graph)
        if set(messages["rank"]) <= set(stages := stages_of_ranks(self.graph)):
            return stages
        # Without calls that show the stages, each rank is compared with what is usual for itself.
        return {rank: rank for rank in self.whole.ranks["rank"]}
