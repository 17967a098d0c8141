"""Ranks that stand still outside any call: tell of those that are working, and of a job that is not."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import by_rank
from commtrace.analysis.problems.explanations import about_ranks
from commtrace.analysis.problems.problem import CallDescriber, Problem, abridged, seconds
from commtrace.analysis.problems.waits import RankStatus
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks


def all_stalled(
    tables: Tables, ranks: dict[int, RankStatus], describer: CallDescriber
) -> tuple[Problem, bool] | None:
    """Every rank that has not finished stands still outside a call. Also whether it has lasted too long."""
    left = [status for status in ranks.values() if status.state not in ("closed", "stopped")]
    if not left or not all(map(_stands_still, left)) or len({s.state == "running" for s in left}) > 1:
        return None
    if any(status.idle_ns < status.allowance_ns for status in left):
        return None
    idle, is_running = min(status.idle_ns for status in left), left[0].state == "running"
    is_overdue = all(status.idle_ns >= status.stall_limit_ns for status in left)
    if not (is_overdue or is_running) or idle < 2 * _longest_pause(tables, left[0]):
        return None
    stalled = [status.rank for status in left]
    who = f"every rank ({name_ranks(stalled)})" if len(left) == len(ranks) > 1 else name_ranks(stalled)
    places = {describer.place(status.rank, status.active_ns) for status in left}
    where = f", at {place}" if len(places) == 1 and (place := places.pop()) else ""
    summary = (
        f"{who} {'has stood' if is_running else 'stood'} still for {seconds(idle)} outside any call{where}."
    )
    details = list(about_ranks(left, describer))
    if not is_overdue:
        details.append(
            f"This is a problem once it has lasted {seconds(left[0].stall_limit_ns)} (--stall-after)."
        )
    elif len(left) > 1:
        details.append("No rank waits for another, so suspect what they share, such as a file server.")
    return Problem.of("all_stalled", stalled, summary, details), is_overdue


def _stands_still(status: RankStatus) -> bool:
    was_interrupted = (status.message or "").startswith("KeyboardInterrupt")
    is_stalled = status.state in ("running", "dead") or (status.state == "raised" and was_interrupted)
    return is_stalled and status.wait is None and status.idle_ns >= status.patience_ns


def _longest_pause(tables: Tables, status: RankStatus) -> int:
    """The longest that the rank has been away after a call from the line of its last."""
    if status.last_call is None:
        return 0
    pause = pl.col("issue_ns").shift(-1) - pl.coalesce("done_ns", "issue_ns")
    same_line = pl.col("source").eq_missing(status.last_call["source"]) & (pl.col("id").diff(-1) == -1)
    return by_rank(tables.collectives)[status.rank].select(pause.filter(same_line).max()).item() or 0


def still_working(tables: Tables, ranks: dict[int, RankStatus], describer: CallDescriber) -> list[str]:
    """For a job without problems, a sentence on each long silence that was let pass."""
    waiters = defaultdict(list)
    for status in ranks.values():
        if status.state == "running" and status.wait and status.idle_ns >= status.patience_ns:
            for rank in status.wait.absent:
                waiters[rank].append(status)
    alike = defaultdict(list)
    for status in ranks.values():
        if status.state == "running" and status.wait is None and status.idle_ns >= status.patience_ns:
            alike[describer.place(status.rank, status.active_ns), status.is_working].append(status)
    lines = []
    for (place, _), (status, *rest) in alike.items():
        waiting = {waiter.rank: waiter for other in (status, *rest) for waiter in waiters[other.rank]}
        waits = [waiter.usual_wait_ns for waiter in waiting.values()]
        reason = "the job has paused this long here before"
        if status.idle_ns < status.allowance_ns:
            reason = status.activity.excuse()
        elif 2 * max(waits or [_longest_pause(tables, status)]) < status.idle_ns:
            continue
        line = f"Rank {status.rank} has made no call for {seconds(status.idle_ns)}"
        line += f"{f', at {place}' if place else ''}, but seems to be working: {reason}."
        line += f" The same goes for {name_ranks(other.rank for other in rest)}." if rest else ""
        lines.append(line + (f" This holds up {name_ranks(waiting)}." if waiting else ""))
    return abridged(lines)


def long_computations(ranks: dict[int, RankStatus], describer: CallDescriber) -> Iterator[Problem]:
    """Awaited ranks that have computed for longer than `--stall-after`, as a loop without an end would."""
    awaited = {rank for status in ranks.values() if status.wait for rank in status.wait.absent}
    busy = [
        status
        for rank, status in ranks.items()
        if rank in awaited and status.state == "running" and status.wait is None
        if status.stall_limit_ns <= status.idle_ns < status.allowance_ns and not status.activity.moves_data
    ]
    if busy:
        late = [status.rank for status in busy]
        summary = f"others have long waited for {name_ranks(late)}, whose code is still running."
        yield Problem.of("never_arrived", late, summary, about_ranks(busy, describer))
