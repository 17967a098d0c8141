"""Working or stuck, failures that no peer caused, and dropped handles."""

import pytest

from tests.analysis.test_diagnosis import fail, hung, warm
from tests.problems.support import diagnosed, is_silent, kinds
from tests.support.generated_runs import EPOCH, MS, SECOND

ABSENT = [("never_arrived", [2])]


def samples(seconds, cpu=0.0, rate=0, until=None, ranks=(2,), thread=7):
    """Cumulative counters, which stop growing at `until`."""
    return [
        {"rank": rank, "time_ns": EPOCH + time * SECOND, "thread": thread, "read_bytes": 0}
        | {
            "cpu_ns": int(cpu * SECOND * min(time, until or time)),
            "written_bytes": rate * min(time, until or time),
        }
        for rank in ranks
        for time in range(1, seconds + 1)
    ]


def stacks(*functions, ranks=(2,)):
    frame = {"thread": 7, "depth": 0, "source": "data.py:18", "is_user": True}
    return [
        frame | {"rank": rank, "time_ns": EPOCH + time * SECOND, "function": function}
        for rank in ranks
        for time, function in enumerate(functions, 2)
    ]


@pytest.mark.parametrize(
    ("seconds", "used", "functions", "expected"),
    [
        (7, {}, ["next_batch"], ABSENT),
        (7, {"cpu": 0.01, "rate": 200}, ["poll", "log"], ABSENT),
        (7, {"rate": 10**6}, ["dump"], []),
        (300, {"rate": 10**6}, ["dump"], []),
        (700, {"rate": 10**6}, ["dump"], ABSENT),
        (30, {"rate": 10**6, "until": 20}, ["dump"], ABSENT),
        (30, {"cpu": 1}, ["spin", "spin"], []),
        (70, {"cpu": 1}, ["spin", "spin"], ABSENT),
        (30, {}, ["save_checkpoint"], []),
        (70, {}, ["save_checkpoint"], ABSENT),
        *((30, {}, [name], []) for name in ("evaluate", "run_eval", "validate", "validation_loop")),
        *((30, {}, [name], ABSENT) for name in ("retrieval", "validate_batch")),
        (70, {}, ["evaluate"], ABSENT),
    ],
)
def test_awaited_rank_gets_the_time_that_its_work_earns(seconds, used, functions, expected):
    rows = {"stall_samples": samples(seconds, **used), "stall_frames": stacks(*functions)}
    diagnosis = diagnosed(hung(), seconds * SECOND, **rows)
    assert (kinds(diagnosis.problems), diagnosis.suspicions) == (expected, [])
    assert ["data.py:18" in line and "ranks 0-1, 3" in line for line in diagnosis.working] == [True] * (
        not expected
    )


def test_long_computation_whose_stack_changes_is_a_suspicion():
    rows = {"stall_samples": samples(70, cpu=1), "stall_frames": stacks("attention", "mlp")}
    diagnosis = diagnosed(hung(), 70 * SECOND, **rows)
    assert (diagnosis.problems, kinds(diagnosis.suspicions)) == ([], ABSENT)


@pytest.mark.parametrize(
    ("process", "expected"), [({"cpu": 0.1}, ABSENT), ({"cpu": 1}, []), ({"rate": 10**6}, [])]
)
def test_other_threads_work_counts_but_not_the_backends_polling(process, expected):
    rows = samples(7) + samples(7, thread=None, **process)
    assert kinds(diagnosed(hung(), 7 * SECOND, stall_samples=rows).problems) == expected


def test_one_long_wait_at_the_line_before_earns_twice_its_length_even_beyond_stall_after():
    job = warm(2)
    job.compute(100 * SECOND, [1])
    job.collective(source="save.py:3")
    job.states[1] = "open"
    job.enter(0, source="save.py:3")
    assert is_silent(diagnosed(job, 150 * SECOND))
    assert kinds(diagnosed(job, 210 * SECOND).problems) == [("never_arrived", [1])]


def stalled():
    job = warm(2)
    job.states = ["open"] * 2
    return job, {"stall_frames": stacks("next_batch", ranks=job.world)}


def test_job_in_which_every_rank_stalls_is_a_suspicion_and_then_a_problem_alive_or_killed():
    (job, rows), expected = stalled(), [("all_stalled", [0, 1])]
    assert is_silent(diagnosed(job, 3 * SECOND, **rows))
    early = diagnosed(job, 10 * SECOND, **rows)
    assert (early.problems, kinds(early.suspicions)) == ([], expected)
    for dead in ([], job.world):
        problems = diagnosed(job, 61 * SECOND, dead, **rows).problems
        assert (
            kinds(problems) == expected and "data.py:18 in next_batch" in problems[0].message.split("\n")[0]
        )


def test_job_in_which_every_rank_writes_or_has_paused_as_long_before_is_not_stalled():
    job, rows = stalled()
    assert is_silent(diagnosed(job, 90 * SECOND, stall_samples=samples(90, rate=10**6, ranks=[0, 1]), **rows))
    job.compute(80 * SECOND)
    job.collective(source="warm.py:1")
    assert is_silent(diagnosed(job, 90 * SECOND))


@pytest.mark.parametrize(("came", "expected"), [(True, [0, 1]), (False, [1])])
def test_call_that_the_backend_refuses_blames_nobody_for_coming_later(came, expected):
    job = warm(2)
    job.compute(100 * MS, [0])
    job.states[0] = "open"
    for rank in job.world[not came :]:
        fail(job, rank, "Cannot use ReduceOp.PREMUL_SUM with Gloo")
    assert kinds(diagnosed(job, 0, dead=job.world).problems) == [("failed", expected)]


@pytest.mark.parametrize(("state", "expected"), [("closed", [("never_waited", [1])]), ("raised", [])])
def test_dropped_handle_is_a_suspicion_unless_an_exception_dropped_it(state, expected):
    job = warm(2)
    job.rows[1][-1].update(is_async=True, wait_ns=None, _abandoned=True)
    job.states[1] = state
    assert kinds(diagnosed(job).suspicions) == expected


LOADER = "/v/torch/utils/data/dataloader.py:9"
LAUNCHER = ("/lib/multiprocessing/process.py:108", "run")


@pytest.mark.parametrize(
    ("inside", "awaited"),
    [
        ([("/lib/multiprocessing/queues.py:9", "get"), (LOADER, "_try_get_data")], "data loader's workers"),
        ([("/lib/queue.py:9", "get"), (LOADER, "_try_get_data")], "data loader's workers"),
        ([("/lib/subprocess.py:9", "wait")], "child process"),
        ([("/lib/concurrent/futures/_base.py:9", "result")], "worker"),
        ([("/lib/ssl.py:9", "read")], "server"),
        ([(LOADER, "_next_data")], None),
        ([], None),
    ],
)
def test_rank_that_waits_for_work_outside_its_process_gets_stall_after(inside, awaited):
    (own,) = stacks("next_batch")
    path = [*inside, (own["source"], own["function"]), LAUNCHER]
    frames = [
        own | {"depth": depth, "source": source, "function": function, "is_user": depth == len(inside)}
        for depth, (source, function) in enumerate(path)
    ]
    frames.append(own | {"thread": 8, "source": "/lib/multiprocessing/queues.py:9", "is_user": False})
    early, late = (
        diagnosed(hung(), seconds * SECOND, stall_samples=samples(seconds), stall_frames=frames)
        for seconds in (30, 70)
    )
    assert kinds(early.problems + early.suspicions) == ([] if awaited else ABSENT)
    assert kinds(late.problems) == ABSENT and (awaited or "is idle") in late.problems[0].message
