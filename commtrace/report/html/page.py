"""Fills the templates from the JSON report: a page with charts, or its summary for a notebook."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jinja2
import polars as pl

from commtrace.analysis.select import Numbers
from commtrace.output import replacing
from commtrace.report import terminal
from commtrace.report.sections import Report, ReportedRun, Row, figure, figure_headings, listed
from commtrace.report.sections.overview import headline
from commtrace.report.sections.redistributions import forced_by, tensor
from commtrace.report.sections.totals import group_label

# Beyond this, a browser takes seconds to lay a table out or to sort it.
_MOST_ROWS = 1000


class _Cell(NamedTuple):
    text: str
    number: float | None = None  # what a figure sorts by
    title: str | None = None  # the whole of a text that was shortened


class _Table(NamedTuple):
    labels: list[str]
    figures: list[str]
    rows: list[list[_Cell]]
    left_out: int


def _fill(template: str, report: Report, reported: ReportedRun, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        printable=terminal.printable, count=terminal.count, size=terminal.size, duration=terminal.duration
    )
    return templates.get_template(template).render(
        headline=headline(report), report=report, timed=reported.timed, tables=_tables(report), **values
    )


def summary(report: Report, reported: ReportedRun) -> str:
    return _fill("notebook.html", report, reported, sortable=False)


def write_page(report: Report, reported: ReportedRun, name: str, path: str | os.PathLike[str]) -> None:
    # Plotly is slow to import, and a summary has no charts.
    from plotly.offline import get_plotlyjs

    from commtrace.report.html import charts

    with replacing(path, reported.whole.ranks["path"].drop_nulls()) as file:
        drawn = {
            "steps": charts.time_by_step(reported),
            "modules": charts.bytes_by_module(reported),
            "traffic": charts.traffic(reported),
        }
        page = _fill(
            "page.html",
            report,
            reported,
            name=name,
            sortable=True,
            charts={key: json.loads(chart.to_json()) for key, chart in drawn.items() if chart is not None},
            plotly=get_plotlyjs(),
        )
        file.write(page.encode())


def _tables(report: Report) -> dict[str, _Table]:
    place: dict[str, Callable[[Row], Any]] = {
        "phase": lambda row: row["phase"],
        "module": lambda row: terminal.modules(row["modules"]),
        "source": _source,
    }
    return {
        "stragglers": _stragglers(report.get("stragglers", [])),
        "groups": _costs(report, "by_group", operation=lambda row: row["op"], group=group_label),
        "causes": _costs(report, "by_cause", cause=lambda row: row["cause"]),
        "redistributions": _costs(
            report,
            "redistributions",
            placements=lambda row: f"{row['src'] or '?'} \N{RIGHTWARDS ARROW} {row['dst'] or '?'}",
            mesh=lambda row: row["mesh"],
            tensor=tensor,
            kind=lambda row: listed(row["kind"], forced_by(row)),
            **place,
        ),
        "call_sites": _costs(
            report,
            "call_sites",
            operation=lambda row: row["op"],
            mesh=lambda row: row["mesh_dim"],
            cause=lambda row: listed(row["cause"], row["cause_detail"]),
            **place,
            caller=lambda row: row["caller"] and terminal.short_source(row["caller"]),
            code=lambda row: row["code"],
        ),
    }


def _costs(report: Report, key: str, **labels: Callable[[Row], Any]) -> _Table:
    rows = report[key][:_MOST_ROWS]
    headings = ({"count": "count"} if key == "redistributions" else {}) | figure_headings(report, rows)
    cells = [
        [_text(label(row)) for label in labels.values()] + [_Cell(figure(row, k), row[k]) for k in headings]
        for row in rows
    ]
    return _Table(list(labels), list(headings.values()), cells, len(report[key]) - len(rows))


def _stragglers(stragglers: Sequence[Row]) -> _Table:
    cells = [
        [
            _text(f"rank {row['rank']}"),
            _text(row.get("host")),
            _text(Numbers.of(pl.Series(row.get("steps", []), dtype=pl.Int64)).abridged()),
            _text(listed(row.get("op"), row.get("phase"), row.get("module"))),
            _source(row),
            _Cell(terminal.duration(row["lost_ns"]), row["lost_ns"]),
        ]
        for row in stragglers[:_MOST_ROWS]
    ]
    labels = ["rank", "host", "steps", "late for", "source"]
    return _Table(labels, ["time lost"], cells, len(stragglers) - len(cells))


def _source(row: Row) -> _Cell:
    source = row.get("source") or ""
    return _Cell(terminal.short_source(source), title=source)


def _text(value: str | _Cell | None) -> _Cell:
    return value if isinstance(value, _Cell) else _Cell(value or "")
