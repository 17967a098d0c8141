"""Where a GPU's compute stream was when it let each call go. Times are in arbitrary units."""

import polars as pl

from commtrace.analysis.graph import streams

COMPUTE = 0


def issues(calls, waits):
    """Each call is (step, stream, asked, start, done), and each wait (call, asked, reached)."""
    calls = pl.DataFrame(calls, ["step", "stream", "asked", "start", "done"], orient="row")
    calls = calls.with_columns(
        id=pl.int_range(pl.len()), communicator="stream", blocking=False, is_fsdp=False
    )
    waits = pl.DataFrame(waits, ["collective_id", "issue_ns", "reached_ns"], orient="row")
    waits = waits.with_columns(stream=pl.lit(COMPUTE, pl.Int64))
    return streams.place(calls.sort("start"), waits, None)[0].tolist()


def test_a_prefetch_that_runs_ahead_does_not_move_the_call_before_it():
    all_reduce, prefetch = (0, 1, 10, 200, 280), (0, 2, 12, 30, 60)
    assert issues([all_reduce, prefetch], [(0, 11, 200), (1, 13, 280)]) == [30, 200]


def test_a_pause_of_the_host_in_one_step_does_not_move_a_queued_call():
    # The stream reaches three calls at 100, 200 and 300, but each takes 150. The host stalls in step 1.
    calls, waits = [], []
    for step, asked in enumerate([(10, 20, 30), (10, 70, 80)]):
        base = 1000 * step
        calls += [
            (step, 1, base + at, base + 100 + 150 * i, base + 250 + 150 * i) for i, at in enumerate(asked)
        ]
        waits.append((3 * step + 2, base + asked[-1] + 10, base + 400))
    assert issues(calls, waits) == [100, 200, 300, 1100, 1200, 1300]
