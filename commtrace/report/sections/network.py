"""What a network adds to a report, and a step's communication on it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from rich.console import RenderableType
from rich.text import Text

from commtrace.analysis.findings.merging import FindingTotals
from commtrace.analysis.findings.rank_trace import Finding
from commtrace.analysis.network.call_times import CallTimes, call_times
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.shortfall import shortfall
from commtrace.analysis.slowdowns.merging import merged
from commtrace.report import terminal
from commtrace.report.sections import (
    SHOWN_ROWS,
    Report,
    ReportedRun,
    Row,
    described,
    listed,
    operation,
    rest_of,
)
from commtrace.tables.text import counted


def with_network(report: Report, reported: ReportedRun, network: Network) -> Report:
    """A real run gains the groups that are slower than `network`. A fake world's findings gain times."""
    notes, by_part, findings, compared = list(report["notes"]), [], FindingTotals(), 0
    for part in reported.parts():
        times = call_times(part.whole, network)
        notes += (note for note in times.notes if note not in notes)
        if reported.timed:
            groups, slow = shortfall(part.graph, times, network.name, part.steady_steps)
            compared = max(compared, groups)
            by_part.append(slow)
        else:
            findings.add(_timed_findings(part, times), 0)
    if not reported.timed:
        notes.append(f"The findings' times are predicted on {network.name}, as if computation hid none.")
        return report | {"notes": notes, "findings": [finding.as_row() for finding in findings.findings()]}
    found = merged(by_part)
    if not compared:
        notes.append(f"No group has enough large, timed calls to be compared with {network.name}.")
    elif not found:
        notes.append(f"Of {counted(compared, 'group')} with large calls, none falls short of {network.name}.")
    # A link that is also slower than its like in this run is listed once, with the larger loss.
    rows = [*report["slowdowns"], *(slowdown.as_row() for slowdown in found)]
    rows.sort(key=lambda row: -row["lost_ns"])
    slowdowns = [
        row for at, row in enumerate(rows) if not any(_is_same_link(each, row) for each in rows[:at])
    ]
    return report | {"notes": notes, "slowdowns": slowdowns}


def _is_same_link(first: Row, second: Row) -> bool:
    is_alike = all(first[key] == second[key] for key in ("kind", "ranks", "step_ranges"))
    return is_alike and first["kind"] == "slow_link"


def _timed_findings(reported: ReportedRun, times: CallTimes) -> Iterator[Finding]:
    calls = reported.whole.collectives.select("rank", "id", time=pl.Series(times.time_ns, nan_to_null=True))
    for finding in reported.findings:
        shares = pl.DataFrame({"id": finding.ids, "share": finding.time_shares})
        own = calls.filter(rank=finding.rank).join(shares, "id").drop_nulls()
        saved = round(np.dot(own["time"].to_numpy(), own["share"].to_numpy())) if own.height else None
        yield replace(finding, time_saved_ns=saved, step_share=None)


def render_breakdown(network: Report) -> Iterator[RenderableType]:
    yield terminal.heading(f"Communication on {network['name']}", "for one rank, a step")
    for key, (title, label) in _SPLITS.items():
        if rows := network[key]:
            yield terminal.table(
                title,
                ["calls", "bytes", "time", "basis"],
                ([label(row), *_figures(row)] for row in rows[:SHOWN_ROWS]),
            )
            yield from rest_of(rows)
            yield ""


def _figures(row: Row) -> list[str]:
    return [
        terminal.count(row["calls"]),
        terminal.size(row["bytes"]),
        terminal.duration(row["transfer_ns"]),
        row["basis"] or "-",
    ]


def _line(row: Row) -> Text:
    return described(
        listed(operation(row), row["cause"]), row["source"] and terminal.short_source(row["source"])
    )


_SPLITS = {
    "by_mesh_dim": ("mesh dimension", lambda row: row["mesh_dim"] or "(none)"),
    "by_redistribution": ("redistribution", lambda row: f"{row['src']} -> {row['dst']} on {row['mesh']}"),
    "by_module": ("module", lambda row: "(none)" if row["module"] is None else row["module"] or "(root)"),
    "by_source": ("operation, cause and line", _line),
}
