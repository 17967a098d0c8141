"""An asynchronous call that is waited on at once, so that it overlaps with nothing."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import CALL_START
from commtrace.analysis.findings.rank_trace import IS_DIRECT, IS_FREE, Doubt, Finding, RankTrace, split

_LONGEST_UNTIL_WAIT_NS = 1_000_000
_LONGEST_OWN_WORK_NS = 50_000
# A busy host stretches some pauses, and shortens none.
_LEAST_SHARE = 0.25

_DOUBT = Doubt(
    "Is there other work to do meanwhile?",
    "the work that follows neither reads nor changes the call's tensors",
)

_CODE = pl.col("_code").cast(pl.String)
_ISSUE, _WAIT = pl.col("issue_ns"), pl.col("wait_ns")

# Functional collectives are always asynchronous, and torch waits on them. Only the line tells them apart.
_CHOSE_ASYNC = _CODE.str.contains(
    r"async_op\s*=|\bi(send|recv)\(|\b(dist|distributed|c10d)\.(all_\w+|reduce\w*|broadcast|gather|scatter)\("
)
_WAITS_ON_SAME_LINE = _CODE.str.contains(r"(async_op\s*=\s*True|\bi(send|recv)\().*\)\.wait\(")

# The time from the issue to the end of the wait, less that in which the call held the thread.
_OWN_WORK = pl.max_horizontal("done_ns", _WAIT) - _ISSUE - pl.col("blocked_ns")
# On a GPU, the host takes no longer to queue any amount of work between the two.
IS_QUICK = (
    (pl.col("is_async") & (pl.col("device") == "cpu"))
    .and_(_WAIT - _ISSUE < _LONGEST_UNTIL_WAIT_NS, _OWN_WORK < _LONGEST_OWN_WORK_NS)
    .fill_null(False)
    .alias("is_quick")
)
# No more of a call can be hidden than there is work between it and the next.
_HIDDEN = ((CALL_START.shift(-1) - pl.col("done_ns")) / pl.col("cost_ns")).fill_nan(0).fill_null(0).clip(0, 1)


def find(trace: RankTrace) -> Iterator[Finding]:
    # Calls that are in flight together overlap with each other, even if the last is waited on at once.
    follows_one = _WAIT.fill_null(0).cum_max().shift() > _ISSUE
    precedes_one = _ISSUE.shift(-1) < _WAIT
    calls = (
        trace.calls.with_columns(
            is_alone=~(follows_one.fill_null(False) | precedes_one.fill_null(False)), hidden=_HIDDEN
        )
        .filter(IS_FREE, IS_DIRECT, "is_async", ~pl.col("is_setup"))
        .filter(_CHOSE_ASYNC)
        .filter(_WAITS_ON_SAME_LINE | (IS_QUICK.mean().over("stack") >= _LEAST_SHARE))
        .filter(pl.col("is_alone").all().over("stack"))
    )
    for alike in split(calls, "source", "op"):
        op = alike["op"][0] or "call"
        yield trace.finding(
            "waited_at_once",
            alike,
            f"An asynchronous {op} is waited on at once, so it overlaps with nothing.",
            "Move `wait()` below that work. If there is none, a blocking call says so more plainly.",
            doubt=_DOUBT,
            time_share=pl.col("hidden"),
            variant=op,
        )
