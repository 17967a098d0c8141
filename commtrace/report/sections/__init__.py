"""The sections of the report, and what they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl
from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.findings import find_findings
from commtrace.analysis.findings.rank_trace import Finding
from commtrace.analysis.graph.critical_path import typical_path
from commtrace.analysis.graph.exposure import exposure_by_step, over_ranks
from commtrace.analysis.graph.model import Graph, build_graph, step_split
from commtrace.analysis.graph.step_time import step_time as split_typical_step
from commtrace.analysis.graph.step_time import typical_steps
from commtrace.analysis.history.history import History
from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.analysis.problems.liveness import glance
from commtrace.analysis.select import Numbers, Period
from commtrace.analysis.slowdowns import Slowdown, find_slowdowns
from commtrace.analysis.slowdowns.links import UsualTransfers
from commtrace.analysis.totals import sums
from commtrace.analysis.totals.ledger import Ledger
from commtrace.report import terminal
from commtrace.tables.schema import Tables, public

Report = dict[str, Any]
Row = dict[str, Any]

SHOWN_ROWS = 10
BRIEF_ROWS = 4

_HEADINGS = {
    "ranks": "ranks",
    "calls": "calls",
    "bytes": "bytes",
    "critical_path_ns": "critical",
    "time_ns": "time",
    "blocked_ns": "blocked",
    "wait_for_peers_ns": "waiting",
    "inside_ns": "inside",
    "outside_ns": "outside",
}


@dataclass(frozen=True)
class ReportedRun:
    """The run that a report is about, with and without the user's selection."""

    tables: Tables  # joined, and then narrowed by --ranks, --steps, --from and --to
    whole: Tables  # joined only, for answers that lie on the ranks left out
    period: Period | None = None
    usual_transfers: UsualTransfers | None = None  # in the parts before this one
    summarised: Numbers | None = None  # the steps for which the summaries of `tables` speak; None for all

    def parts(self) -> Iterator["ReportedRun"]:
        """Each is read only when its turn comes. A short run is one part."""
        yield self

    @cached_property
    def timed(self) -> bool:
        """False on the fake backend, whose calls take no time. The report then drops every `_ns` key."""
        return set(self.whole.groups["backend"]) != {"fake"}

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.whole)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """No selection hides a problem: it concerns the whole job."""
        liveness = glance(self.whole)
        return Diagnosis.of(self.whole, liveness.running, liveness.frozen)

    @cached_property
    def steady_steps(self) -> list[int]:
        """The steady ones among the selected steps, or else all of those."""
        selected = {*self.tables.steps["step"], *self.tables.collectives["step"].unique().drop_nulls()}
        steady = self.graph.steady_steps
        return steady if self.tables is self.whole else sorted(selected.intersection(steady) or selected)

    @cached_property
    def typical_steps(self) -> list[int]:
        return typical_steps(self.graph, self.steady_steps)

    @cached_property
    def first_step_with_calls(self) -> int | None:
        """The first steady step that the calls show. Only summaries tell of those before it."""
        return min(self.graph.steady_steps, default=None)

    @cached_property
    def history(self) -> History:
        return History(self.tables, self.whole, self.graph, self.first_step_with_calls, self.summarised)

    @cached_property
    def step_split(self) -> pl.DataFrame:
        return step_split(self.graph)

    @cached_property
    def step_time(self) -> Row | None:
        ranks = self.tables.collectives["rank"].unique().to_list()
        return split_typical_step(self.graph, self.typical_steps, ranks, self.period)

    @cached_property
    def exposure(self) -> pl.DataFrame:
        return over_ranks(exposure_by_step(self.tables))

    @cached_property
    def slowdowns(self) -> list[Slowdown]:
        """--ranks hides no culprit: those who waited are explained by those left out."""
        tables, steps = self.tables, None
        if tables is not self.whole:
            steps = {*tables.steps["step"].unique(), *tables.collectives["step"].unique()} - {None}
        return find_slowdowns(self.graph, steps, self.period, self.usual_transfers) if self.timed else []

    @cached_property
    def findings(self) -> list[Finding]:
        return find_findings(self.tables, self.graph)

    @cached_property
    def critical_path(self) -> pl.DataFrame:
        return typical_path(
            self.graph, self.typical_steps, self.tables.collectives["rank"].unique().to_list()
        )

    @cached_property
    def _critical_calls(self) -> pl.DataFrame:
        path = self.critical_path.drop_nulls("call")
        return self.whole.collectives.select("rank", "id")[path["call"]].with_columns(
            _critical=path["time_ns"]
        )

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.of(self.tables, self.whole, self._critical_calls)

    @cached_property
    def call_sites(self) -> list[Row]:
        return costliest_first(self, sums.call_sites(self.ledger.calls))

    @cached_property
    def redistributions(self) -> list[Row]:
        return costliest_first(self, sums.redistribution_totals(self.ledger.redistributions))


def costliest_first(reported: ReportedRun, totals: pl.DataFrame) -> list[Row]:
    """The rows as JSON values, by their time on the critical path, their time, and their bytes."""
    totals = public(totals)
    times = [name for name in ("critical_path_ns", "time_ns") if reported.timed and name in totals.columns]
    costs = [*times, "bytes", "calls"]
    ties = [name for name, kind in totals.schema.items() if not kind.is_nested() and name not in costs]
    descending = [True] * len(costs) + [False] * len(ties)
    rows = totals.sort(costs + ties, descending=descending, nulls_last=True).to_dicts()
    for row in rows:
        row.update({key: int(row[key]) for key in ("count", "calls") if row.get(key, 0.5) % 1 == 0})
        row.get("modules", []).sort(key=terminal.natural_order)
    return rows


def cost_table(report: Report, label: str, rows: Sequence[tuple[str | Text, Row | None]]) -> RenderableType:
    """Each label beside its row's figures."""
    headings = figure_headings(report, [row for _, row in rows if row is not None])
    cells = ([text, *(figure(row, key) for key in headings if row is not None)] for text, row in rows)
    return terminal.table(label, list(headings.values()), cells)


def figure_headings(report: Report, rows: Sequence[Row]) -> dict[str, str]:
    """The figures of these rows that say something, by key."""
    headings = {key: text for key, text in _HEADINGS.items() if any(row.get(key) is not None for row in rows)}
    if all(row["ranks"] == report["ranks"] for row in rows):
        headings.pop("ranks", None)
    return headings


def figure(row: Row, key: str) -> str:
    if key.endswith("_ns"):
        return terminal.duration(row[key], row["time_exact"] or key not in ("time_ns", "inside_ns"))
    return terminal.size(row[key]) if key == "bytes" else terminal.count(row[key])


def described(first: str, *details: str | None) -> Text:
    """A row's label: what it is, and below that, on as few lines as hold them, where it comes from."""
    lines: list[str] = []
    for detail in map(terminal.printable, filter(None, details)):
        fits = lines and cell_len(f"{lines[-1]}  {detail}") <= terminal.DETAIL_WIDTH
        lines.append(f"{lines.pop()}  {detail}" if fits else detail)
    return Text("\n").join([terminal.plain(first), *(terminal.plain(line, "dim") for line in lines)])


def operation(row: Row) -> str:
    return (row["op"] or "unknown") + (f" on {row['mesh_dim']}" if row["mesh_dim"] else "")


def listed(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def rest_of(rows: Sequence[Row], shown: int = SHOWN_ROWS) -> Iterator[Text]:
    if len(rows) > shown:
        where = "--all" if shown < SHOWN_ROWS else "--json"
        yield terminal.plain(f"... and {len(rows) - shown:,} more, in {where}", "dim")
