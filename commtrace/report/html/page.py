"""Fills the templates from the JSON report: a page with charts, or its summary for a notebook."""

import json
import os
from typing import Any

import jinja2

from commtrace.analysis.select import Numbers
from commtrace.output import replacing
from commtrace.report import terminal
from commtrace.report.html import markup, tables
from commtrace.report.sections import Report, ReportedRun
from commtrace.report.sections.findings import savings
from commtrace.report.sections.history import extent
from commtrace.report.sections.overview import headline
from commtrace.report.sections.verdict import verdict
from commtrace.report.wait_picture import svg
from commtrace.tables.text import counted, name_ranks


def name_steps(ranges: list[list[int]]) -> str:
    steps = Numbers.covering(ranges)
    return f"step{'s' * (steps.count > 1)} {steps.abridged()}"


_FILTERS = (
    *(
        terminal.printable,
        terminal.count,
        terminal.duration,
        terminal.percent,
        markup.breakable,
        markup.prose,
    ),
    *(counted, extent, name_ranks, name_steps, savings, tables.step_tables, tables.path_tables),
)


def _fill(template: str, report: Report, reported: ReportedRun, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update({function.__name__: function for function in _FILTERS})
    return templates.get_template(template).render(
        headline=headline(report),
        verdict=verdict(report),
        report=report,
        timed=reported.timed,
        tables=tables.cost_tables(report),
        **values,
    )


def summary(report: Report, reported: ReportedRun) -> str:
    return _fill("notebook.html", report, reported, sortable=False)


def write_page(report: Report, reported: ReportedRun, name: str, path: str | os.PathLike[str]) -> None:
    # Plotly is slow to import, and a summary has no charts.
    from plotly.offline import get_plotlyjs

    from commtrace.report.html import charts
    from commtrace.report.html.history_charts import history_charts
    from commtrace.report.html.step_charts import step_charts

    with replacing(path, reported.whole.ranks["path"].drop_nulls()) as file:
        drawn = {
            **history_charts(report, reported),
            **step_charts(reported),
            "modules": charts.bytes_by_module(reported),
            "traffic": charts.traffic(reported),
        }
        page = _fill(
            "page.html",
            report,
            reported,
            name=name,
            sortable=True,
            wait_picture=report["problems"] and svg.draw(reported.whole, reported.diagnosis),
            charts={key: json.loads(chart.to_json()) for key, chart in drawn.items() if chart is not None},
            plotly=get_plotlyjs(),
        )
        file.write(page.encode())
