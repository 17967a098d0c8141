"""What `diagnose` concludes, on generated runs."""

import random

import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.problems.diagnosis import diagnose
from tests.analysis.test_join import hosts, mixed_calls
from tests.support.generated_runs import MS, SECOND, Job

CLOSED = "Connection closed by peer"
TIMED_OUT = "Timed out waiting 2000ms for recv operation to complete"


def warm(world_size, **options):
    job = Job(world_size, **options)
    for _ in range(5):
        job.compute(MS)
        job.collective(source="warm.py:1")
    return job


def problems_of(job, after=20 * SECOND, dead=(), ends=None, **options):
    """Looks `after` the last call. Open journals are running, except for the `dead`."""
    ends = dict.fromkeys(job.world, max(job.now) + after) | (ends or {})
    ends |= {rank: job.now[rank] for rank in job.world if job.states[rank] == "raised"}
    return diagnose(join_ranks(job.tables(ends=ends, **options)), set(job.world) - set(dead))


def found(job, **options):
    return [(problem.kind, problem.ranks) for problem in problems_of(job, **options)]


def fail(job, rank, error, after=MS, **columns):
    job.enter(rank, status="failed", error=error, done_ns=job.now[rank] + after, _waiting=False, **columns)
    job.now[rank] += after + MS
    job.states[rank] = "raised"


def hung(absent=2, **options):
    job = warm(4, **options)
    job.states[absent] = "open"
    for rank in set(job.world) - {absent}:
        job.enter(rank, source="train.py:40")
    return job


@pytest.mark.parametrize("dead", [(), range(4)])
@pytest.mark.parametrize("clocks", [None, hosts(0, 4)])
@pytest.mark.parametrize("dropped", [None, {0: 4, 2: 2}])
def test_absent_rank_is_named_whether_the_job_lives_or_was_killed(dead, clocks, dropped):
    (problem,) = problems_of(hung(clocks=clocks), dead=dead, dropped=dropped)
    assert (problem.kind, problem.ranks) == ("never_arrived", [2])
    assert "train.py:40" in problem.message and "warm.py:1" in problem.message


def test_short_wait_is_a_hang_only_once_the_job_is_over():
    assert found(hung(), after=2 * SECOND) == []
    assert found(hung(), after=2 * SECOND, dead=range(4)) == [("never_arrived", [2])]


def test_wait_that_the_job_has_come_through_before_is_given_longer():
    job = warm(2)
    for _ in range(2):
        job.compute(8 * SECOND, [1])
        job.collective(source="save.py:3")
    job.states[1] = "open"
    job.enter(0, source="save.py:3")
    assert found(job, after=7 * SECOND) == []
    assert found(job, after=20 * SECOND) == [("never_arrived", [1])]


def test_rank_whose_heartbeat_stopped_is_dead():
    job = hung()
    assert found(job, dead=[2], ends={2: job.now[2]}) == [("dead", [2])]
    assert found(job, dead=range(4), ends={2: job.now[2]}) == [("dead", [2])]


def test_rank_that_finished_early_is_named():
    job = hung()
    job.states[2] = "closed"
    (problem,) = problems_of(job)
    assert (problem.ranks, "finished without" in problem.message) == ([2], True)


def test_wait_for_ranks_busy_elsewhere_is_not_a_hang_before_stall_after():
    job = warm(3)
    job.enter(0, "barrier")
    job.states[1:] = ["open"] * 2
    for seconds, expected in [(30, []), (40, [("never_arrived", [1, 2])])]:
        job.compute(seconds * SECOND, [1, 2])
        job.collective(group=job.group([1, 2]))
        assert found(job, after=MS) == expected


def test_chain_of_waits_ends_at_its_first_link():
    job = warm(4)
    job.states[3] = "open"
    for rank in range(3):
        job.enter(rank, group=job.group([rank, rank + 1]))
    (problem,) = problems_of(job)
    assert (problem.ranks, "holds up ranks 0-1" in problem.message) == ([3], True)


def test_peers_that_failed_or_were_ended_after_a_death_are_not_blamed():
    job = warm(4)
    died = job.now[3]
    job.states[2:] = ["open"] * 2
    fail(job, 0, CLOSED, after=10 * MS)
    job.enter(1)
    ends = {3: died, 1: died + 90 * MS, 2: died + 90 * MS}
    assert found(job, dead=job.world, ends=ends) == [("dead", [3])]


@pytest.mark.parametrize("op", ["send", "recv"])
def test_rank_whose_message_to_a_dead_peer_failed_at_once_is_not_blamed(op):
    job = warm(3)
    died, job.states[2] = job.now[2], "open"
    job.compute(10 * MS, [0, 1])
    fail(job, 1, CLOSED, op=op, peer=2, seq=None)
    fail(job, 0, CLOSED, after=10 * MS, group=job.group([0, 1]))
    assert found(job, dead=job.world, ends={2: died}) == [("dead", [2])]


def test_rank_that_entered_a_call_just_after_it_broke_is_not_blamed():
    job = warm(4)
    job.states[2] = "raised"
    job.compute(10 * MS, [0, 1, 3])
    job.enter(0)
    fail(job, 3, CLOSED)
    job.compute(5 * MS, [1])
    fail(job, 1, CLOSED)
    assert found(job, after=50 * MS, dead=job.world) == [("raised", [2])]


def test_ranks_that_the_launcher_ended_after_an_exception_are_not_blamed():
    job = warm(3)
    job.states[1:] = "open", "raised"
    job.enter(0, group=job.group([0, 1]))
    assert found(job, after=100 * MS, dead=job.world) == [("raised", [2])]


def test_exception_is_the_cause_although_the_launcher_took_a_while_to_end_the_waiters():
    job = warm(2)
    job.enter(0)
    job.states[1] = "raised"
    assert found(job, after=700 * MS, dead=job.world) == [("raised", [1])]


def test_exception_with_a_call_in_flight_is_still_the_cause():
    job = warm(2)
    job.enter(0, is_async=True, wait_ns=None, _waiting=False)
    job.states = ["raised", "open"]
    assert found(job, after=100 * MS, dead=job.world) == [("raised", [0])]


def test_death_inside_a_call_is_found():
    job = warm(2)
    job.enter(1)
    job.compute(SECOND, [0])
    fail(job, 0, CLOSED)
    assert found(job, dead=job.world, ends={1: job.now[1]}) == [("dead", [1])]


def test_exception_that_broke_the_peers_is_the_one_reported():
    job = warm(3)
    job.states[1] = "raised"
    for rank in (0, 2):
        fail(job, rank, CLOSED)
    assert found(job) == [("raised", [1])]


@pytest.mark.parametrize("group", ["world", "g0_1"])
def test_rank_that_came_after_its_peers_timed_out_is_the_one_at_fault(group):
    job = warm(2)
    job.group([0, 1])
    fail(job, 0, TIMED_OUT, after=2 * SECOND)
    job.compute(9 * SECOND, [1])
    fail(job, 1, CLOSED, group=group)
    assert found(job) == [("never_arrived", [1])]


def test_job_killed_while_healthy_has_only_dead_ranks():
    job = warm(2)
    job.states = ["open"] * 2
    assert found(job, after=MS, dead=job.world) == [("dead", [0, 1])]


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize(
    ("kind", "usual", "odd"),
    [
        ("operation", {}, {"op": "all_gather"}),
        ("dtype", {}, {"dtype": "float64"}),
        ("size", {}, {"numel": 3}),
        ("root", {"op": "broadcast", "peer": 0}, {"op": "broadcast", "peer": 1}),
        ("reduce_op", {"reduce_op": "sum"}, {"reduce_op": "max"}),
    ],
)
def test_disagreement_blames_the_minority_or_both_of_two(world_size, kind, usual, odd):
    job = warm(world_size)
    for rank in job.world:
        job.enter(rank, source=f"train.py:{10 + (rank == 1)}", **(odd if rank == 1 else usual))
    (problem,) = problems_of(job, dead=[1], ends={1: job.now[1]})
    assert (problem.kind, problem.ranks) == (f"{kind}_mismatch", [1] if world_size == 4 else [0, 1])
    assert "train.py:10" in problem.message and "train.py:11" in problem.message


def test_swapped_calls_are_one_disagreement_on_order():
    job = warm(3)
    for rank in job.world:
        for numel in (8, 16) if rank != 1 else (16, 8):
            job.enter(rank, numel=numel)
    assert found(job) == [("order_mismatch", [1])]


def test_disagreement_is_found_in_a_job_that_finished():
    job = warm(3)
    job.rows[2][1]["dtype"] = "int32"
    assert found(job) == [("dtype_mismatch", [2])]


def test_sparse_all_reduce_may_differ_in_size():
    job = warm(3)
    for rank in job.world:
        job.rows[rank][1].update(in_numel=rank, in_bytes=12 * rank)
    assert found(job) == []


@pytest.mark.parametrize("entered", [(1, 2, 3), (1, 3)])
def test_splits_that_do_not_pair_up_name_the_pair(entered):
    job = warm(4)
    group = job.group([1, 2, 3])
    for rank in entered:
        sent = [10 * rank + to for to in (1, 2, 3)]
        expected = [10 * source + rank + ((source, rank) == (3, 1)) for source in (1, 2, 3)]
        job.enter(rank, "all_to_all", group, in_splits=sent, out_splits=expected)
    (problem,) = problems_of(job)
    assert (problem.kind, problem.ranks) == ("split_mismatch", [1, 3])
    assert "rank 3 sends 31 elements to rank 1, which expects 32" in problem.message


@pytest.mark.parametrize("lost", [(0,), (0, 1)])
def test_splits_that_were_dropped_before_their_call_are_no_mismatch(lost):
    job = warm(2)
    job.collective("all_to_all")
    for rank, (sent, expected) in enumerate([([2, 200], [2, 4]), ([4, 300], [200, 300])]):
        job.rows[rank][-1].update(
            in_numel=sum(sent), out_numel=sum(expected), in_splits=None, out_splits=None
        )
        if rank not in lost:
            job.rows[rank][-1].update(in_splits=sent, out_splits=expected)
    assert found(job) == []


def test_wait_cycle_leaves_out_those_who_only_wait_for_it():
    job = warm(4)
    for rank in range(3):
        job.enter(rank, group=job.group(sorted([rank, (rank + 1) % 3])), source=f"ring.py:{rank + 1}")
    job.enter(3, "barrier")
    (problem,) = problems_of(job)
    assert (problem.kind, problem.ranks) == ("wait_cycle", [0, 1, 2])
    assert all(f"ring.py:{line}" in problem.message for line in (1, 2, 3))


def test_gpu_ranks_that_issued_two_groups_calls_in_opposite_orders_are_a_cycle():
    job = warm(2, host_lead=SECOND)
    groups = ["world", job.group([0, 1])]
    for rank in job.world:
        for group in groups[:: 1 - 2 * rank]:
            job.enter(rank, group=group, _waiting=False)
    assert found(job) == [("wait_cycle", [0, 1])]


def test_send_whose_receiver_went_on_to_a_barrier_has_no_recv():
    job = warm(3)
    job.enter(0, "send", peer=1)
    job.enter(1, "barrier")
    job.enter(2, "barrier")
    assert found(job) == [("unmatched_send", [0, 1])]


def test_tags_that_differ_are_shown():
    job = warm(2)
    job.enter(0, "send", peer=1, tag=1)
    job.enter(1, "recv", peer=0, tag=2)
    (problem,) = problems_of(job)
    assert (problem.kind, problem.ranks) == ("unmatched_send", [0, 1])
    assert "it has tag 1, and rank 1 waits for tag 2" in problem.message
    assert "with tag 1" in problem.message and "with tag 2" in problem.message


@pytest.mark.parametrize(("received", "expected"), [(True, []), (False, [("unmatched_send", [0, 1])])])
def test_send_that_nobody_waited_on_is_a_problem_only_without_a_recv(received, expected):
    job = warm(2)
    job.message(0, 1)
    job.rows[0][-1].update(status="pending", done_ns=None, _abandoned=True)
    del job.rows[1][len(job.rows[1]) - (not received) :]
    assert found(job) == expected


def test_call_that_everyone_entered_is_stuck_and_a_missing_journal_is_the_suspect():
    job = warm(3)
    for rank in job.world:
        job.enter(rank)
    assert found(job, after=SECOND) == []
    assert found(job) == [("stuck", [0, 1, 2])]
    assert found(job, missing=[1]) == [("missing", [1])]


@pytest.mark.parametrize("seed", range(12))
def test_healthy_job_has_no_problems_wherever_its_journals_begin_and_end(seed):
    job, chance = (
        Job(4, seed, hosts(seed, 4) if seed % 2 else None, SECOND * (seed % 3 == 0)),
        random.Random(seed),
    )
    for rank in chance.sample(job.world, 4):
        mixed_calls(job, chance, chance.randrange(6))
        job.begin_tracing(rank)
    mixed_calls(job, chance, 60)
    assert found(job, after=0, dropped={seed % 4: seed}) == []
    for rank in job.world:
        del job.rows[rank][-chance.randrange(1, 9) :]
        job.rows[rank][-1].update(status="pending", done_ns=None, _waiting=True)
        job.states[rank] = "open"
    assert found(job, after=SECOND) == []
