"""Waiting, transfer, bandwidth, exposure and traffic, on generated runs."""

from dataclasses import replace

import polars as pl
import pytest

from commtrace.analysis.graph.exposure import TIMES, exposure_by_step
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.totals.traffic import traffic_matrix
from tests.support.generated_runs import MS, SECOND, US, Clock, Job


def calls_of(job, **options):
    return join_ranks(job.tables(**options)).collectives


@pytest.mark.parametrize("host_lead", [0, SECOND])
def test_call_splits_into_waiting_and_transfer_from_its_start(host_lead):
    job = Job(3, host_lead=host_lead, jitter=0)
    job.compute(7 * MS, [1])
    job.compute(2 * MS, [2])
    job.collective(transfer=MS)
    calls = calls_of(job)
    assert calls["wait_for_peers_ns"].to_list() == [7 * MS, 0, 5 * MS]
    assert calls["transfer_ns"].to_list() == [MS] * 3
    assert calls["late_rank"].to_list() == [1] * 3


@pytest.mark.parametrize(
    ("op", "algbw", "busbw"),
    [("all_reduce", 1, 1.5), ("broadcast", 1, 1), ("reduce", 1, 1), ("barrier", None, None)]
    + [(op, 4, 3) for op in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")],
)
def test_bandwidth_follows_nccl_tests(op, algbw, busbw):
    job = Job(4, jitter=0)
    job.collective(op, numel=250_000, transfer=MS, root=0)
    assert calls_of(job).select("algbw_gbps", "busbw_gbps").rows() == [(algbw, busbw)] * 4


def test_message_has_bandwidth_without_its_wait():
    job = Job(2, jitter=0)
    job.compute(SECOND, [0])
    job.message(0, 1, numel=500_000, transfer=MS)
    assert calls_of(job).select("late_rank", "algbw_gbps", "busbw_gbps").rows() == [(0, 2, 2)] * 2


def test_upper_bound_gives_no_bandwidth():
    job = Job(2)
    job.collective()
    job.rows[1][0]["done_exact"] = False
    assert calls_of(job)["algbw_gbps"].is_null().to_list() == [False, True]


def test_member_that_left_a_broadcast_early_is_not_charged_for_a_later_one():
    job = Job(3, jitter=0)
    job.compute(5 * MS, [0])
    job.compute(90 * MS, [2])
    job.collective("broadcast", root=0, transfer=MS)
    assert calls_of(job).select("wait_for_peers_ns", "transfer_ns").rows() == [(0, MS), (5 * MS, MS), (0, MS)]
    assert calls_of(job)["late_rank"][1] == 0


def test_lateness_within_the_clocks_uncertainty_is_null():
    job = Job(2, clocks=[Clock(), Clock(3 * SECOND)], jitter=0)
    for delay in (10 * US, 5 * MS):
        job.compute(delay, [1])
        job.collective()
    calls = calls_of(job).filter(rank=0)
    assert calls.select("late_rank", "wait_for_peers_ns").rows() == [(None, None), (1, 5 * MS)]


def test_missing_member_or_fake_backend_leaves_the_split_unknown():
    job = Job(3)
    job.collective()
    tables = job.tables()
    fake = replace(tables, groups=tables.groups.with_columns(backend=pl.lit("fake", pl.Categorical)))
    for calls in (calls_of(job, missing=[2]), join_ranks(fake).collectives):
        assert calls["match_id"].n_unique() == 1
        assert calls.select(pl.col("wait_for_peers_ns", "transfer_ns", "late_rank").count()).row(0) == (
            0,
            0,
            0,
        )


def exposure_of(job):
    return exposure_by_step(join_ranks(job.tables())).filter(rank=0).select(TIMES).rows()


def test_blocking_calls_are_exposed_and_work_behind_a_call_overlaps_it():
    job = Job(2, jitter=0)
    job.collective(transfer=3 * MS)
    job.step()
    job.overlapped(2, spacing=4 * MS, transfer=10 * MS)
    job.step()
    assert exposure_of(job) == [(3 * MS, 3 * MS, 0, 0), (14 * MS, 6 * MS, 8 * MS, 0)]


def test_ddp_is_exposed_from_its_last_bucket():
    job = Job(2, jitter=0)
    job.overlapped(3, spacing=4 * MS, transfer=3 * MS, waits=False, cause="ddp")
    for rows in job.rows:
        for number, row in enumerate(rows):
            row["bucket"] = number
    assert exposure_of(job) == [(9 * MS, 3 * MS, 6 * MS, 0)]


def test_asynchronous_device_calls_are_neither_exposed_nor_overlapped():
    job = Job(2, host_lead=SECOND, jitter=0)
    job.collective(transfer=3 * MS)
    job.overlapped(1, spacing=MS, transfer=10 * MS)
    assert exposure_of(job) == [(13 * MS, 3 * MS, 0, 10 * MS)]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("all_reduce", [[0, 16, 16], [16, 0, 16], [16, 16, 0]]),
        ("all_gather", [[0, 24, 24], [24, 0, 24], [24, 24, 0]]),
        ("reduce_scatter", [[0, 24, 24], [24, 0, 24], [24, 24, 0]]),
        ("broadcast", [[0, 0, 0], [24, 0, 24], [0, 0, 0]]),
        ("scatter", [[0, 0, 0], [24, 0, 24], [0, 0, 0]]),
        ("gather", [[0, 24, 0], [0, 0, 0], [0, 24, 0]]),
    ],
)
def test_traffic_is_what_each_rank_had_for_each_other(op, expected):
    job = Job(3)
    job.collective(op, numel=6, root=1)
    assert traffic_matrix(job.tables()).bytes.tolist() == expected


def test_traffic_follows_splits_and_messages_to_global_ranks():
    job = Job(4)
    job.collective("all_to_all", job.group([1, 3]), in_numel=5, in_splits=[2, 3])
    job.message(0, 2, numel=10)
    assert traffic_matrix(job.tables()).bytes.tolist() == [
        [0, 0, 40, 0],
        [0, 0, 0, 12],
        [0] * 4,
        [0, 8, 0, 0],
    ]
    blocks = traffic_matrix(job.tables(missing=[2, 3]), most_rows=2)
    assert (blocks.block, blocks.bytes.tolist(), blocks.known) == (2, [[0, 52], [0, 0]], [True, False])
