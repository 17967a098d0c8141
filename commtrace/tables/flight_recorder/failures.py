"""Finds the calls that failed. A dump has no errors, and Gloo's may show one that timed out as finished."""

import polars as pl

from commtrace.tables.flight_recorder.groups import Group
from commtrace.tables.flight_recorder.rank import RankDump

NEEDS_EVERY_MEMBER = pl.col("op").is_in(["all_reduce", "all_gather", "reduce_scatter", "barrier"])
_ON_GLOO = pl.col("device") == "cpu"
_PROMPTLY_MS = 60_000

_NOT_ENTERED = "a member had not entered it, so it timed out or lost its connection."
_AT_TIMEOUT = "it probably timed out, since the dump was written just after its time was up."
_RETIRED = "NCCL's watchdog retired it unfinished, as when it has timed out."


def with_failures(
    calls: pl.DataFrame,
    dumps: dict[int, RankDump],
    groups: list[Group],
    counts: dict[str, dict[int, tuple[int, bool]]],
) -> pl.DataFrame:
    """Sets `error`, and corrects `status` and `done_ns`. `counts` are each group's `issued_counts`."""
    group, never_entered = pl.col("group").cast(pl.String), calls_beyond_a_member(counts)

    # Hosts' clocks can disagree, so times count only for a rank's last call, as one that timed out is.
    is_last = _ON_GLOO & (pl.col("id") == pl.col("id").max().over("rank")) & (pl.col("timeout_ms") > 0)
    came_late = is_last & (_ms_past_timeout(pl.col("issue_ns").max().over("group", "seq")) > 0)
    written = {rank: dump.written_ns for rank, dump in dumps.items()}
    delay = _ms_past_timeout(pl.col("rank").replace_strict(written, return_dtype=pl.Int64))
    lacks_a_dump = group.is_in([each.label for each in groups if not dumps.keys() >= set(each.members)])

    looks_done = (pl.col("status") == "done") & ~pl.col("op").is_in(["send", "recv"])
    # From torch 2.16, Gloo gives a call an end only if it has succeeded.
    looks_done &= ~_ON_GLOO.fill_null(False) | pl.col("done_ns").is_null()
    error = (
        pl.when(pl.col("status") == "failed")
        .then(pl.lit(_RETIRED))
        .when(looks_done & (NEEDS_EVERY_MEMBER | _ON_GLOO) & (never_entered | came_late))
        .then(pl.lit(_NOT_ENTERED))
        .when(looks_done & is_last & lacks_a_dump & delay.is_between(0, _PROMPTLY_MS))
        .then(pl.lit(_AT_TIMEOUT))
    )
    deadline = pl.col("issue_ns") + pl.col("timeout_ms") * 10**6
    status = pl.when(error.is_not_null()).then(pl.lit("failed")).otherwise(pl.col("status").cast(pl.String))
    return calls.with_columns(
        error=error.cast(pl.Categorical),
        status=status.cast(pl.Categorical),
        done_ns=pl.when(looks_done & came_late).then(deadline).otherwise("done_ns"),
    )


def calls_beyond_a_member(counts: dict[str, dict[int, tuple[int, bool]]]) -> pl.Expr:
    """Whether some member's dump is known to end before the call."""
    exact = {label: [count for count, is_exact in of.values() if is_exact] for label, of in counts.items()}
    fewest = {label: min(known) for label, known in exact.items() if known}
    group = pl.col("group").cast(pl.String)
    return pl.col("seq") >= group.replace_strict(fewest, default=None, return_dtype=pl.Int64)


def _ms_past_timeout(time_ns: pl.Expr) -> pl.Expr:
    return (time_ns - pl.col("issue_ns")) // 10**6 - pl.col("timeout_ms")
