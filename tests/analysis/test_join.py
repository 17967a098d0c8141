"""Matching and clocks, on generated runs whose truth is known."""

import random
from dataclasses import replace

import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from commtrace.analysis.join.ranks import join_ranks
from commtrace.tables import schema
from tests.support.generated_runs import MS, SECOND, US, Clock, Job

seeded = settings(derandomize=True, max_examples=12, deadline=None, database=None, phases=[Phase.generate])
seeds = st.integers(0, 10**6)
ADDED = ["match_id", "wait_for_peers_ns", "transfer_ns", "late_rank", "algbw_gbps", "busbw_gbps"]


def hosts(seed, count, drift=50e-6):
    chance = random.Random(seed)
    return [
        Clock(chance.randrange(-9 * SECOND, 9 * SECOND), chance.uniform(-drift, drift)) for _ in range(count)
    ]


def mixed_calls(job, chance, count):
    groups = ["world", job.group([0, 1]), job.group([1, 2, 3])]
    for _ in range(count):
        for rank in job.world:
            job.compute(chance.randrange(2 * MS), [rank])
        op = chance.choice(["all_reduce", "all_reduce", "all_gather", "broadcast", "reduce", "send"])
        group = chance.choice(groups)
        if op == "send":
            job.message(*chance.sample(job.world[:3], 2), tag=chance.randrange(2))
        else:
            root = job.groups[group][0] if op in ("broadcast", "reduce") else None
            job.collective(op, group, numel=chance.choice([8, 16]), root=root)


def assert_true_matches(calls):
    matched = calls.drop_nulls("match_id")
    pairs = matched.select("match_id", "_true_match").n_unique()
    assert pairs == matched["match_id"].n_unique() == matched["_true_match"].n_unique()


def clock_errors(joined):
    error = (pl.col("start_ns") - pl.col("_true_start_ns")).abs().max().alias("error")
    return joined.collectives.group_by("rank").agg(error).join(joined.ranks, "rank")


@seeded
@given(seeds, st.booleans(), st.sampled_from([0, 50 * MS]))
def test_every_call_gets_its_true_match(seed, apart, host_lead):
    job = Job(4, seed, hosts(seed, 4) if apart else None, host_lead)
    mixed_calls(job, random.Random(seed), 80)
    calls = join_ranks(job.tables()).collectives
    assert calls["match_id"].null_count() == 0
    assert_true_matches(calls)


@seeded
@given(seeds, st.booleans(), st.booleans())
def test_ranks_that_began_at_different_calls_are_aligned_or_said_not_to_be(seed, apart, counts_known):
    job, chance = Job(4, seed, hosts(seed, 4) if apart else None), random.Random(seed)
    for rank in chance.sample(job.world, 4):
        mixed_calls(job, chance, chance.randrange(8))
        job.begin_tracing(rank)
    mixed_calls(job, chance, 150)
    joined = join_ranks(job.tables(counts_known=counts_known))
    calls = joined.collectives
    assert_true_matches(calls)
    assert calls.filter(~pl.col("op").is_in(["send", "recv"]))["match_id"].null_count() == 0
    assert calls["_match"].has_nulls() == any("cannot be aligned" in note for note in joined.notes)


@seeded
@given(seeds, st.booleans())
def test_dropped_records_shift_no_match(seed, apart):
    job, chance = Job(4, seed, hosts(seed, 4) if apart else None), random.Random(seed)
    mixed_calls(job, chance, 200)
    calls = join_ranks(job.tables(dropped={rank: chance.randrange(60) for rank in job.world})).collectives
    assert_true_matches(calls)
    assert calls["match_id"].null_count() < calls.height / 20


def test_ranks_that_end_at_the_same_call_need_no_count_from_the_backend():
    job = Job(2, clocks=hosts(1, 2, drift=0), jitter=0)
    for _ in range(30):
        job.collective()
    calls = join_ranks(job.tables(counts_known=False)).collectives
    assert calls["match_id"].null_count() == 0
    assert_true_matches(calls)


def test_identical_calls_with_no_hint_on_separate_clocks_cannot_be_aligned():
    job = Job(2, clocks=hosts(1, 2, drift=0), jitter=0)
    for number in range(30):
        if number == 3:
            job.begin_tracing(1)
        job.compute(MS)
        job.collective()
    joined = join_ranks(job.tables(counts_known=False))
    assert joined.collectives.filter(rank=1)["match_id"].is_null().all()
    assert "rank 1 cannot be aligned" in joined.notes[0]


@pytest.mark.parametrize(("host_lead", "received"), [(0, [1, 0]), (MS, [0, 1])])
def test_gloo_pairs_by_tag_and_nccl_by_order(host_lead, received):
    job = Job(2, host_lead=host_lead)
    for rank, op, tag in [(0, "send", 1), (0, "send", 2), (1, "recv", 2), (1, "recv", 1)]:
        job.enter(rank, op, peer=1 - rank, tag=tag)
    ids = join_ranks(job.tables()).collectives["match_id"].to_list()
    assert ids[2:] == [ids[index] for index in received]


def test_receive_from_any_source_pairs_in_the_order_it_was_posted():
    job = Job(2)
    job.message(0, 1)
    job.message(0, 1)
    job.rows[1][0]["seq"], job.rows[1][1]["seq"] = 1, 0
    assert_true_matches(join_ranks(job.tables()).collectives)


def test_custom_calls_match_by_name_and_number_outside_the_groups_count():
    job = Job(2)
    job.collective(seq=0)
    for name, seq in [("ring", 0), ("tree", 0), ("ring", 0), ("ring", 7)]:
        job.collective("custom", operator=name, seq=seq)
    calls = join_ranks(job.tables()).collectives
    assert calls["match_id"].null_count() == 0
    assert_true_matches(calls)


@seeded
@given(seeds, st.sampled_from([0, 300 * MS]), st.sampled_from([0, SECOND]), st.integers(0, 3))
def test_clocks_seconds_apart_agree_within_their_uncertainty(seed, delay, host_lead, late):
    job = Job(4, seed, hosts(seed, 4), host_lead)
    for _ in range(60):
        job.compute(SECOND)
        job.compute(delay, [late])
        job.collective()
    joined = join_ranks(job.tables())
    for row in clock_errors(joined).iter_rows(named=True):
        assert row["error"] <= row["clock_uncertainty_ns"] < MS
        true_drift = (job.clocks[row["rank"]].drift - job.clocks[0].drift) * 1e6
        assert (row["clock_drift_ppm"] or 0) == pytest.approx(true_drift, abs=2)
    assert joined.collectives["late_rank"].unique().to_list() == [late if delay else None]


@seeded
@given(seeds)
def test_hosts_that_share_only_messages_with_a_neighbour_are_aligned(seed):
    job, chance = Job(4, seed, hosts(seed, 4), host_lead=MS), random.Random(seed)
    for _ in range(40):
        for sender, receiver in [(0, 3), (3, 2), (2, 1), (1, 2), (2, 3), (3, 0)]:
            job.compute(chance.randrange(50 * MS), [sender])
            job.message(sender, receiver)
    for row in clock_errors(join_ranks(job.tables())).iter_rows(named=True):
        assert row["error"] <= row["clock_uncertainty_ns"]
        assert row["error"] < MS


def test_clock_whose_rate_changes_is_followed():
    class Slewed(Clock):
        def read(self, time):
            return super().read(time) + round(40e-6 * abs(time - 500 * SECOND))

    job = Job(2, clocks=[Clock(), Slewed(3 * SECOND)])
    for _ in range(1200):
        job.compute(SECOND)
        job.collective()
    assert clock_errors(join_ranks(job.tables()))["error"].max() < 500 * US


def test_every_table_moves_to_the_common_clock():
    def run(clocks):
        job = Job(2, clocks=clocks, jitter=0)
        job.collective()
        job.step()
        tables, moment = job.tables(), job.clocks[1].read(5)
        row = {"rank": 1, "start_ns": moment, "end_ns": moment, "time_ns": moment}
        redistributions = schema.from_rows(schema.REDISTRIBUTIONS, [row])
        frames = schema.from_rows(schema.STALL_FRAMES, [row])
        return join_ranks(replace(tables, redistributions=redistributions, stall_frames=frames))

    together, apart = run(None), run([Clock(), Clock(3 * SECOND)])
    assert apart.ranks["clock_offset_ns"].to_list() == [0, 3 * SECOND]
    times = pl.col("^(issue|start|done|wait|end|time)_ns$")
    for name in ("collectives", "redistributions", "steps", "ranks", "stall_frames"):
        assert getattr(apart, name).select(times).equals(getattr(together, name).select(times))


def test_clock_that_nothing_ties_to_the_others_is_left_alone_and_named():
    job = Job(2, clocks=[Clock(), Clock(3 * SECOND)])
    job.collective("broadcast", root=0)
    tables = job.tables()
    joined = join_ranks(tables)
    assert joined.ranks["clock_offset_ns"].to_list() == [0, None]
    assert joined.collectives["start_ns"].equals(tables.collectives["start_ns"])
    assert joined.collectives["wait_for_peers_ns"].is_null().all()
    assert "clock of rank 1" in joined.notes[0]


@pytest.mark.parametrize(
    "rows", [[], [{"rank": 34, "id": 0, "op": "all_reduce", "start_ns": 1, "done_ns": 2}]]
)
def test_bare_tables_gain_null_columns(rows):
    calls = join_ranks(schema.Tables(None, schema.from_rows(schema.COLLECTIVES, rows))).collectives
    assert calls.select(ADDED).null_count().row(0) == (len(rows),) * len(ADDED)
