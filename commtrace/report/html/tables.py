"""The page's tables, from the JSON report."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from commtrace.report import terminal
from commtrace.report.sections import Report, Row, figure, figure_headings, listed, operation
from commtrace.report.sections.redistributions import forced_by, tensor
from commtrace.report.sections.totals import group_label
from commtrace.tables.text import name_ranks

# Beyond this, a browser takes seconds to lay a table out or to sort it.
_MOST_ROWS = 1000
_TOP_ROWS = 10

_PARTS = {"compute_ns": "computation", "exposed_transfer_ns": "exposed", "waiting_ns": "waiting"}


class Cell(NamedTuple):
    text: str
    number: float | None = None  # what a figure sorts by
    title: str | None = None  # the whole of a text that was shortened
    remark: str | None = None  # a line below the text
    code: str | None = None  # and another


class Table(NamedTuple):
    labels: list[str]
    figures: list[str]
    rows: list[list[Cell]]
    left_out: int


_Label = Callable[[Row], str | Cell | None]


def cost_tables(report: Report) -> dict[str, Table]:
    place: dict[str, _Label] = {
        "module": lambda row: Cell(terminal.modules(row["modules"]) or "", remark=row["phase"]),
        "source": _source,
    }
    return {
        "groups": _costs(report, "by_group", operation=lambda row: row["op"], group=group_label),
        "causes": _costs(report, "by_cause", cause=lambda row: row["cause"]),
        "redistributions": _costs(
            report,
            "redistributions",
            placements=lambda row: Cell(_placements(row), remark=listed(row["mesh"], tensor(row))),
            kind=lambda row: Cell(row["kind"] or "", remark=forced_by(row)),
            **place,
        ),
        "call_sites": _costs(
            report,
            "call_sites",
            operation=operation,
            cause=lambda row: Cell(row["cause"] or "", remark=row["cause_detail"]),
            **place,
        ),
    }


def step_tables(step: Row) -> list[Table]:
    """A typical step, split in each way that says something."""
    names: dict[str, dict[str, _Label]] = {
        "phase": {"phase": lambda row: row["phase"] or "(unknown)"},
        "mesh_dim": {"mesh dimension": lambda row: row["mesh_dim"] or "(no mesh)"},
        "module": {"module": lambda row: _module(row) or "(no one module)"},
        "source": {"line": lambda row: _source(row) if row["source"] else "(no line)"},
    }
    splits = []
    for key, labels in names.items():
        rows = step[f"by_{key}"]
        if any(row[key] is not None for row in rows):
            parts = {part: name for part, name in _PARTS.items() if rows[0][part] is not None}
            splits.append(_times(rows, labels, parts))
    stages: dict[str, _Label] = {
        "stage": lambda row: str(row["stage"]),
        "on": lambda row: name_ranks(row["ranks"]),
    }
    if step["by_stage"]:
        splits.append(_times(step["by_stage"], stages, {"bubble_ns": "bubble"}, _MOST_ROWS))
    return splits


def path_tables(path: Row) -> list[Table]:
    """The calls and redistributions on the critical path, with their shares of it."""
    total = path["compute_ns"] + path["transfer_ns"]
    place: dict[str, _Label] = {"phase": lambda row: row["phase"], "module": _module, "source": _source}
    firsts: dict[str, dict[str, _Label]] = {
        "call_sites": {"call": operation, "cause": lambda row: row["cause"]},
        "redistributions": {"redistribution": _placements},
    }
    tables = []
    for key, labels in firsts.items():
        if path[key]:
            table = _times(path[key], labels | place, {"time_ns": "a step"})
            table.figures.append("share")
            for cells, row in zip(table.rows, path[key], strict=False):
                cells.append(Cell(terminal.percent(row["time_ns"] / total), row["time_ns"]))
            tables.append(table)
    return tables


def _costs(report: Report, key: str, **labels: _Label) -> Table:
    rows = report[key][:_MOST_ROWS]
    headings = ({"count": "count"} if key == "redistributions" else {}) | figure_headings(report, rows)
    cells = [_labelled(row, labels) + [Cell(figure(row, k), row[k]) for k in headings] for row in rows]
    return Table(list(labels), list(headings.values()), cells, len(report[key]) - len(rows))


def _times(
    rows: Sequence[Row], labels: dict[str, _Label], times: dict[str, str], most: int = _TOP_ROWS
) -> Table:
    cells = [
        _labelled(row, labels) + [Cell(terminal.duration(row[key]), row[key]) for key in times]
        for row in rows[:most]
    ]
    return Table(list(labels), list(times.values()), cells, len(rows) - len(cells))


def _labelled(row: Row, labels: dict[str, _Label]) -> list[Cell]:
    values = (label(row) for label in labels.values())
    return [value if isinstance(value, Cell) else Cell(value or "") for value in values]


def _placements(row: Row) -> str:
    return f"{row['src'] or '?'} \N{RIGHTWARDS ARROW} {row['dst'] or '?'}"


def _module(row: Row) -> str | None:
    return None if row["module"] is None else terminal.modules([row["module"]])


def _source(row: Row) -> Cell:
    source, caller = row["source"] or "", row.get("caller")
    remark = caller and f"from {terminal.short_source(caller)}"
    return Cell(terminal.short_source(source), title=source, remark=remark, code=row.get("code"))
