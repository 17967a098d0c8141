"""A typical step, split into computation, exposed transfer and waiting for other ranks."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from commtrace.analysis.graph.step_time import PARTS
from commtrace.report import terminal
from commtrace.report.sections import SHOWN_ROWS, Report, ReportedRun, Row, rest_of
from commtrace.tables.text import counted, name_ranks

_HEADINGS = dict(zip(PARTS, ("computing", "exposed", "waiting"), strict=True))
_SPLITS = {"phase": "phase", "mesh_dim": "mesh dimension", "module": "module", "source": "line"}
_UNNAMED = {"phase": "(unknown)", "mesh_dim": "(no mesh)", "module": "(no one module)", "source": "(no line)"}
# Less of a step than this does not get a line of the first screen.
_NOTABLE_SHARE = 0.01
_BRIEF_DIMENSIONS = 3


def summarise(reported: ReportedRun) -> Report:
    return {"step_time": reported.step_time}


def brief(report: Report) -> Iterator[RenderableType]:
    if not (step := report["step_time"]) or not step["total_ns"]:
        return
    yield from _totals(report, step)
    notable = [row for row in step["by_mesh_dim"] if _held(row) >= _NOTABLE_SHARE * step["total_ns"]]
    if any(row["mesh_dim"] for row in notable):
        shown = (
            f"{_name(row, 'mesh_dim')} {_amount(_held(row), step)}" for row in notable[:_BRIEF_DIMENSIONS]
        )
        yield terminal.plain(f"Held, by mesh dimension: {', '.join(shown)}")
    if stages := sorted(step["by_stage"], key=lambda row: row["bubble_ns"] or 0):
        least, most = (
            f"{_amount(row['bubble_ns'] or 0, step)} on stage {row['stage']}"
            for row in (stages[0], stages[-1])
        )
        yield terminal.plain(f"Pipeline bubble: {least}" + (f", up to {most}" if len(stages) > 1 else ""))
    yield from _doubts(step)


def render(report: Report) -> Iterator[RenderableType]:
    if not (step := report["step_time"]) or not step["total_ns"]:
        return
    yield from _totals(report, step)
    yield from _doubts(step)
    for key, label in _SPLITS.items():
        if any(row[key] is not None for row in step[f"by_{key}"]):
            yield from _split(step[f"by_{key}"], key, label)
    if step["by_stage"]:
        rows = (
            [f"{row['stage']}, on {name_ranks(row['ranks'])}", _amount(row["bubble_ns"] or 0, step)]
            for row in step["by_stage"]
        )
        yield ""
        yield terminal.table("pipeline stage", ["bubble"], rows)


def _totals(report: Report, step: Row) -> Iterator[RenderableType]:
    scope = f"a mean over the ranks and {counted(step['steps'], 'typical step')}"
    if report["history"]:
        scope += " that have calls" if step["steps"] > 1 else " that has calls"
    whole = "the time whose calls were kept" if report["history"] else "the whole run"
    remark = scope if report["steps"] else f"no step was counted, so this is {whole}"
    yield terminal.heading(f"Step time: {terminal.duration(step['total_ns'])}", remark)
    meanings = "computation", "exposed transfer", "waiting for others"
    yield terminal.plain(
        ", ".join(
            f"{meaning} {_amount(step[part], step)}" for part, meaning in zip(PARTS, meanings, strict=True)
        )
    )


def _doubts(step: Row) -> Iterator[RenderableType]:
    if step["unobserved_ns"] >= _NOTABLE_SHARE * step["total_ns"]:
        amount = _amount(step["unobserved_ns"], step)
        yield terminal.plain(
            f"Waits of {amount} left no record and are inferred; some may be computation.", "dim"
        )
    if step["undivided_ns"] >= _NOTABLE_SHARE * step["total_ns"]:
        amount = _amount(step["undivided_ns"], step)
        yield terminal.plain(
            f"Of the transfer, {amount} may be waiting: not every member's entry is known.", "dim"
        )


def _split(rows: Sequence[Row], key: str, label: str) -> Iterator[RenderableType]:
    parts = [part for part in PARTS if rows[0][part] is not None]
    cells = (
        [_name(row, key), *(terminal.duration(row[part]) for part in parts)] for row in rows[:SHOWN_ROWS]
    )
    yield ""
    yield terminal.table(label, [_HEADINGS[part] for part in parts], cells)
    yield from rest_of(rows)


def _name(row: Row, key: str) -> str:
    if row[key] is None:
        return _UNNAMED[key]
    return terminal.short_source(row[key]) if key == "source" else row[key] or "the root module"


def _held(row: Row) -> int:
    return int(row["exposed_transfer_ns"] + row["waiting_ns"])


def _amount(time: int, step: Row) -> str:
    return f"{terminal.duration(time)} ({terminal.percent(time / step['total_ns'])})"
