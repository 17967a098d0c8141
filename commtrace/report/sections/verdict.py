"""The report in one sentence."""

from collections.abc import Sequence

from commtrace.report import terminal
from commtrace.report.sections import Report, Row
from commtrace.tables.text import counted, name_ranks

# Less of a step than this is not worth a clause.
_NOTABLE_SHARE = 0.05
_MOST_KINDS = 3
_HELD = {"exposed_transfer_ns": "exposed communication", "waiting_ns": "waiting for other ranks"}
_PHRASES = {"slow_rank": "a slow rank", "slow_link": "a slow link", "one_rank_work": "work on one rank"}


def verdict(report: Report) -> str:
    if report["problems"]:
        return _problem(report["problems"])
    if not report["all_ranks"]["calls"]:
        return "No collective was recorded."
    if (report["step_time"] or {}).get("total_ns"):
        sentence = _step(report["step_time"], _period(report)) + _slowdown(report["slowdowns"])
    else:
        sentence = _volume(report)
    if report["suspicions"]:
        sentence += f"; something looks wrong ({_kind(report['suspicions'][0])})"
    return sentence + "."


def _kind(row: Row) -> str:
    return _PHRASES.get(row["kind"], row["kind"].replace("_", " "))


def _problem(problems: Sequence[Row]) -> str:
    how_many = "a problem" if len(problems) == 1 else f"{len(problems):,} problems"
    kinds = list(dict.fromkeys(map(_kind, problems)))
    named = ", ".join(kinds[:_MOST_KINDS]) + " and more" * (len(kinds) > _MOST_KINDS)
    ranks = {rank for row in problems for rank in row["ranks"]}
    return f"The job has {how_many} ({named})" + (f", with {name_ranks(ranks)} at fault." if ranks else ".")


def _period(report: Report) -> str:
    return "step" if report["steps"] else "whose calls were kept" if report["history"] else "run"


def _step(step: Row, period: str) -> str:
    total = step["total_ns"]
    whole = f"the {terminal.duration(total)} {period}"
    larger, smaller = sorted(_HELD, key=lambda part: -step[part])
    where = _mostly(step["by_mesh_dim"], larger, "mesh_dim", "on")
    sentence = f"{terminal.percent(step[larger] / total)} of {whole} is {_HELD[larger]}{where}"
    doubt = step.get("unobserved_ns", 0) + step.get("undivided_ns", 0) * (larger == "exposed_transfer_ns")
    if doubt >= _NOTABLE_SHARE * total:
        sentence = f"Up to {sentence}"
    if step[smaller] >= _NOTABLE_SHARE * total:
        sentence += f", and {terminal.percent(step[smaller] / total)} is {_HELD[smaller]}"
    return sentence


def _slowdown(slowdowns: Sequence[Row]) -> str:
    if not slowdowns:
        return ""
    worst = next((row for row in slowdowns if row["kind"] != "one_rank_work"), slowdowns[0])
    aside = "" if worst is slowdowns[0] else "planned work aside, "
    who = f" ({name_ranks(worst['ranks'])})" if worst["ranks"] else ""
    return f"; {aside}the worst slowdown is {_kind(worst)}{who}"


def _volume(report: Report) -> str:
    total, ranks = report["all_ranks"], max(report["ranks"], 1)
    calls, size = (
        counted(max(1, round(total["calls"] / ranks)), "call"),
        terminal.size(total["bytes"] / ranks),
    )
    where = _mostly(_over_all_ranks(report["by_mesh_dim"]), "bytes", "mesh_dim", "on")
    where = where or _mostly(_over_all_ranks(report["by_op"]), "bytes", "op", "in")
    return f"A rank makes {calls} and moves {size} in this run{where}"


def _over_all_ranks(rows: Sequence[Row]) -> list[Row]:
    return [row | {"bytes": (row["bytes"] or 0) * row["ranks"]} for row in rows]


def _mostly(rows: Sequence[Row], figure: str, key: str, preposition: str) -> str:
    """Names the row with the most of the figure."""
    most = max(rows, key=lambda row: row[figure], default=None)
    if most is None or most[key] is None or not most[figure]:
        return ""
    share = most[figure] / sum(row[figure] for row in rows)
    how_much = "all" if share == 1 else "mostly" if share > 0.5 else "the largest part"
    return f", {how_much} {preposition} {most[key]}"
