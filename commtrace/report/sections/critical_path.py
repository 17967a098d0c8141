"""The calls and redistributions that a typical step's length depends on."""

import re
from collections.abc import Iterator, Sequence

import polars as pl
from rich.console import RenderableType

from commtrace.report import terminal
from commtrace.report.sections import (
    BRIEF_ROWS,
    SHOWN_ROWS,
    Report,
    ReportedRun,
    Row,
    listed,
    operation,
    rest_of,
)

_REMARK = "the transfers that the step's length depends on"


def summarise(reported: ReportedRun) -> Report:
    path = reported.critical_path
    if path.is_empty():
        return {"critical_path": None}
    is_work = pl.col("call").is_null()
    times = {"compute_ns": is_work, "transfer_ns": ~is_work}
    totals = path.select(
        pl.col("time_ns").filter(rule).sum().round().cast(pl.Int64).alias(key) for key, rule in times.items()
    )
    return {
        "critical_path": {
            **totals.row(0, named=True),
            "call_sites": _on_path(reported.call_sites, "op", "mesh_dim", "cause", "phase"),
            "redistributions": _on_path(reported.redistributions, "src", "dst", "phase"),
        }
    }


def _on_path(rows: Sequence[Row], *keys: str) -> list[Row]:
    return [
        {key: row[key] for key in (*keys, "source")}
        | {"module": _layer(row["modules"]), "time_ns": row["critical_path_ns"]}
        for row in rows
        if row["critical_path_ns"]
    ]


def _layer(modules: Sequence[str]) -> str | None:
    """A row's modules differ only in their numbers."""
    return re.sub(r"\b\d+\b", "*", modules[0]) if len(modules) > 1 else next(iter(modules), None)


def brief(report: Report) -> Iterator[RenderableType]:
    yield from _call_sites(report, BRIEF_ROWS)


def render(report: Report) -> Iterator[RenderableType]:
    yield from _call_sites(report, SHOWN_ROWS)
    if (path := report["critical_path"]) and (rows := path["redistributions"]):
        yield ""
        yield from _table(
            "redistribution",
            [(f"{row['src'] or '?'} -> {row['dst'] or '?'}", row) for row in rows],
            path,
            SHOWN_ROWS,
        )


def _call_sites(report: Report, shown: int) -> Iterator[RenderableType]:
    if (path := report["critical_path"]) and (rows := path["call_sites"]):
        yield terminal.heading("Critical path", _REMARK)
        yield from _table("call", [(operation(row), row) for row in rows], path, shown)


def _table(label: str, rows: Sequence[tuple[str, Row]], path: Row, shown: int) -> Iterator[RenderableType]:
    total = path["compute_ns"] + path["transfer_ns"]
    cells = (
        [
            listed(
                name,
                row["phase"] != "other" and row["phase"],
                row["module"],
                row["source"] and row["source"].rpartition("/")[2],
            ),
            terminal.duration(row["time_ns"]),
            terminal.percent(row["time_ns"] / total),
        ]
        for name, row in rows[:shown]
    )
    yield terminal.table(label, ["a step", "share"], cells)
    yield from rest_of([row for _, row in rows], shown)
