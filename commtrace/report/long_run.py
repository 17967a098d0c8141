"""Reports on a run that is read in parts. Each part is analysed as a short run is, and the results add up."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_high
from typing import Any

import polars as pl

from commtrace.analysis import parts
from commtrace.analysis.findings.merging import FindingTotals
from commtrace.analysis.findings.rank_trace import Finding
from commtrace.analysis.graph.exposure import over_parts
from commtrace.analysis.graph.model import Graph, build_graph
from commtrace.analysis.graph.step_time import added_up
from commtrace.analysis.history.history import History
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.analysis.problems.excerpt import Excerpt
from commtrace.analysis.problems.liveness import glance
from commtrace.analysis.select import Numbers, without_margin
from commtrace.analysis.selection import Selection
from commtrace.analysis.slowdowns import Slowdown
from commtrace.analysis.slowdowns.links import UsualTransfers
from commtrace.analysis.slowdowns.merging import merged
from commtrace.analysis.slowdowns.outliers import FEWEST_FOR_A_SPREAD
from commtrace.analysis.totals.ledger import Ledger
from commtrace.report.sections import ReportedRun, Row
from commtrace.tables.part import Part
from commtrace.tables.stored import Progress, StoredRun


def read_run(
    stored: StoredRun, selection: Selection, progress: Progress, charts: bool = False
) -> ReportedRun:
    """Only with `charts` is each rank's split of each step kept."""
    selection = selection.with_whole_blocks()
    period, summarised = selection.period, selection.summarised
    # A rank's waits are explained by the others, and theirs by yet others, so every rank is read.
    within = replace(selection.part, ranks=None)
    pieces = parts.parts_of(stored, within)
    if parts.is_small(stored) or (within.is_whole and len(pieces) == 1):
        whole = join_ranks(stored.read(progress=progress))
        return ReportedRun(selection.narrow(whole), whole, period, summarised=summarised)

    # A running job is judged as it is now, and not as it will be once all has been read.
    ending = join_ranks(stored.read(parts.ending_of(stored, within)))
    liveness, reader, sums = glance(ending), _PartReader(stored, selection, pieces), _Sums(charts)
    for number in range(len(pieces)):
        progress(number, len(pieces) + 1)
        sums.add(reader.read(number))
    progress(len(pieces), len(pieces) + 1)
    excerpt = sums.excerpt.with_ending(ending, is_complete=within.is_whole)
    diagnosis = Diagnosis.of(excerpt, liveness.running, liveness.frozen)
    typical = reader.read(sums.typical_part())

    selected = typical.tables.notes[len(typical.whole.notes) :]
    notes = [*excerpt.notes, *selected, *_about_parts(typical, sums, len(pieces))]
    if not within.is_whole:
        notes.append(
            "Only these calls and the run's last ones were checked for problems; "
            "`commtrace diagnose` checks all."
        )
    tables = replace(typical.tables, steps=pl.concat(sums.steps), notes=tuple(notes))
    whole = replace(typical.whole, ranks=typical.whole.ranks.update(sums.clocks(), on="rank"))
    return LongRun(
        tables,
        whole,
        period,
        summarised=summarised,
        typical=typical,
        sums=sums,
        reader=reader,
        found=diagnosis,
    )


@dataclass(frozen=True)
class _Piece(ReportedRun):
    """A part of whole steps."""

    @cached_property
    def own_split(self) -> pl.DataFrame:
        """Without the margin."""
        return self.step_split.join(self.tables.steps, ["rank", "step"], "semi")

    @cached_property
    def step_lengths(self) -> pl.Series:
        steady = self.own_split.filter(pl.col("step").is_in(self.steady_steps))
        return steady.group_by("step").agg(pl.mean("total_ns"))["total_ns"]

    @property
    def pace(self) -> Any:
        return self.step_lengths.median()


@dataclass(frozen=True)
class _Slice(_Piece):
    """A part of one step, such as the only one of a job that counts none."""

    @cached_property
    def graph(self) -> Graph:
        """There are no steps by which to leave out the margin, so its points go."""
        graph = build_graph(self.whole)
        points = graph.points.filter(~self.whole.collectives["_margin"].gather(graph.points["call"]))
        step = pl.lit(self.tables.collectives["step"].max(), pl.Int32)
        return replace(graph, points=points.with_columns(step=step))

    @cached_property
    def own_split(self) -> pl.DataFrame:
        return self.step_split.filter(pl.col("rank").is_in(self.tables.ranks["rank"].implode()))

    @property
    def pace(self) -> Any:
        return self.step_lengths.sum() / self.tables.collectives.height


class _PartReader:
    """Reads parts by their number, and holds one at a time."""

    def __init__(self, stored: StoredRun, selection: Selection, pieces: list[Part]) -> None:
        self.stored, self._selection, self._pieces = stored, selection, pieces
        self._held: dict[int, _Piece] = {}
        self._transfers = UsualTransfers()

    def __iter__(self) -> Iterator[_Piece]:
        return map(self.read, range(len(self._pieces)))

    def read(self, number: int) -> _Piece:
        if number not in self._held:
            self._held.clear()
            self._held[number] = self._read(number)
        return self._held[number]

    def _read(self, number: int) -> _Piece:
        part = self._pieces[number]
        wider = parts.with_context(self.stored, part) if len(self._pieces) == 1 else part
        whole = join_ranks(self.stored.read(wider))
        tables = self._selection.narrow(without_margin(whole))
        if number:
            tables = replace(tables, dropped_totals=tables.dropped_totals.clear())
        finished = set(tables.steps.filter("complete")["step"])
        is_slice = part.times is not None and finished <= set(
            whole.collectives.filter("_margin")["step"].unique()
        )
        if is_slice and tables.collectives.height:
            return _Slice(
                tables, replace(whole, steps=whole.steps.clear()), self._selection.period, self._transfers
            )
        return _Piece(tables, whole, self._selection.period, self._transfers)


class _Sums:
    """What is kept of the parts that have been read."""

    def __init__(self, charts: bool) -> None:
        self._charts = charts
        self.ledger: Ledger | None = None
        self.excerpt, self.findings = Excerpt(), FindingTotals()
        self.slowdowns: list[list[Slowdown]] = []
        self.steps: list[pl.DataFrame] = []
        self.splits: list[pl.DataFrame] = []
        self.exposure: list[pl.DataFrame] = []
        self.slices: list[Row] = []  # the `step_time` of each
        self._clocks: list[pl.DataFrame] = []
        self._paces: list[Row] = []

    def add(self, part: _Piece) -> None:
        # First, since its replays need the most memory, and Polars is slow to give back what the rest use.
        self.slowdowns.append(part.slowdowns)
        ledger, length = Ledger.of(part.tables, part.whole), float(part.step_lengths.sum())
        self.ledger = ledger if self.ledger is None else self.ledger + ledger
        self.excerpt.add(part.whole)
        self.findings.add(part.findings, length)
        self.steps.append(part.tables.steps)
        self.exposure.append(part.exposure)
        if self._charts:
            self.splits.append(part.own_split)
        if isinstance(part, _Slice) and part.step_time:
            self.slices.append(part.step_time)
        self._clocks.append(part.whole.ranks.select("rank", "^clock_.*$"))
        calls = part.tables.collectives
        self._paces.append(
            {
                "has_steps": not isinstance(part, _Slice) and length > 0,
                "ranks": calls["rank"].n_unique(),
                "steps": 0 if isinstance(part, _Slice) else len(part.graph.steady_steps),
                "calls": calls.height,
                "length": length,
                "pace": part.pace,
            }
        )

    @property
    def length_ns(self) -> float:
        return float(sum(pace["length"] for pace in self._paces))

    @cached_property
    def cut_up(self) -> Numbers:
        """All the finished steps, if a part usually has too few of them to judge the ranks by."""
        if median_high(pace["steps"] for pace in self._paces) >= FEWEST_FOR_A_SPREAD:
            return Numbers(())
        return Numbers.of(pl.concat(self.steps).filter("complete")["step"])

    def typical_part(self) -> int:
        """The one of middling pace, among those that have steps and the most ranks."""
        paces = pl.DataFrame(self._paces, schema_overrides={"pace": pl.Float64}).with_row_index("number")
        for merit in ("has_steps", "ranks"):
            paces = paces.filter(pl.col(merit) == pl.max(merit))
        is_past_half = 2 * pl.col("calls").cum_sum() >= pl.sum("calls")
        return int(paces.sort("pace", "number").filter(is_past_half)["number"][0])

    def clocks(self) -> pl.DataFrame:
        return (
            pl.concat(self._clocks)
            .group_by("rank")
            .agg(
                pl.col("clock_offset_ns").drop_nulls().first(),
                pl.mean("clock_drift_ppm"),
                pl.max("clock_uncertainty_ns"),
            )
        )


def _about_parts(typical: _Piece, sums: _Sums, count: int) -> Iterator[str]:
    if count == 1 or not typical.timed:
        return
    if isinstance(typical, _Slice):
        source = "the critical path is from one part of middling pace"
    else:
        steps = Numbers.of(pl.Series(typical.steady_steps, dtype=pl.Int64)).abridged()
        source = f"the step's split and the critical path are from steps {steps}, which have a middling pace"
    yield f"The calls were read in {count:,} parts. Totals, slowdowns and findings cover all; {source}."
    if sums.cut_up.count >= FEWEST_FOR_A_SPREAD and typical.whole.step_summaries.is_empty():
        yield "A part holds few steps, and these journals have no summaries, so a slow rank can be missed."


@dataclass(frozen=True, kw_only=True)
class LongRun(ReportedRun):
    """Its `tables` and `whole` have the calls of the `typical` part only."""

    typical: _Piece
    sums: _Sums
    reader: _PartReader
    found: Diagnosis

    def parts(self) -> Iterator[ReportedRun]:
        return iter(self.reader)

    @cached_property
    def graph(self) -> Graph:
        return self.typical.graph

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self.found

    @cached_property
    def steady_steps(self) -> list[int]:
        return self.typical.steady_steps

    @cached_property
    def critical_path(self) -> pl.DataFrame:
        return self.typical.critical_path

    @cached_property
    def first_step_with_calls(self) -> int | None:
        """The first parts may lack the ranks that dropped the most, and a selection may lack them all."""
        first = pl.max_horizontal("first_step", "first_recorded_step").max() + 1
        return self.reader.stored.extents.select(first).item()

    @cached_property
    def history(self) -> History:
        return super().history.judging(self.sums.cut_up)

    @cached_property
    def step_split(self) -> pl.DataFrame:
        splits = pl.concat(self.sums.splits).group_by("rank", "step")
        return splits.agg(pl.min("start_ns"), pl.exclude("start_ns").sum()).sort("rank", "step")

    @cached_property
    def step_time(self) -> Row | None:
        if not isinstance(self.typical, _Slice):
            return self.typical.step_time
        return added_up(self.sums.slices, max(self.tables.steps.filter("complete")["step"].n_unique(), 1))

    @cached_property
    def exposure(self) -> pl.DataFrame:
        return over_parts(self.sums.exposure)

    @cached_property
    def slowdowns(self) -> list[Slowdown]:
        return merged(self.sums.slowdowns, self.sums.length_ns)

    @cached_property
    def findings(self) -> list[Finding]:
        return self.sums.findings.findings()

    @cached_property
    def ledger(self) -> Ledger:
        assert self.sums.ledger is not None
        return self.sums.ledger.with_path_of(self.typical.ledger)
