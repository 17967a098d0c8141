"""A call's `match_id` is the same however much of its run is read."""

import random
from dataclasses import replace

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from commtrace.analysis.join.ranks import join_ranks
from tests.analysis.test_join import assert_true_matches, mixed_calls, seeded, seeds
from tests.support.generated_runs import MS, Job


def ids_of(tables):
    calls = join_ranks(tables).collectives
    assert_true_matches(calls)
    known = calls.drop_nulls("match_id").select("rank", "id", "match_id")
    return {(rank, number): match_id for rank, number, match_id in known.iter_rows()}


@seeded
@given(seeds, st.sampled_from([0, 50 * MS]))
def test_ids_stay_as_journals_grow_and_drop_their_oldest_calls(seed, host_lead):
    job, chance = Job(4, seed, host_lead=host_lead), random.Random(seed)
    mixed_calls(job, chance, 10)
    early = ids_of(job.tables())
    job.collective(group=job.group([0, 3]))
    for number in range(3):
        job.collective("custom", operator="ring", seq=number)
    mixed_calls(job, chance, 120)
    whole = ids_of(job.tables())
    cut = ids_of(job.tables(dropped={rank: chance.randrange(10) for rank in job.world}))
    assert len(whole) == sum(map(len, job.rows))
    assert len(cut) > len(whole) / 2
    assert early.items() < whole.items()
    assert cut.items() <= whole.items()
    assert all(0 <= match_id < 2**53 for match_id in whole.values())


def test_ids_stay_when_a_rank_that_began_earlier_appears():
    job = Job(3)
    for call in range(40):
        if call < 3:
            job.begin_tracing(call)
        job.compute(MS)
        job.collective(numel=8 + call)
    whole = ids_of(job.tables())
    for missing in ([0], [0, 1]):
        assert ids_of(job.tables(missing=missing)).items() < whole.items()


def test_ids_stay_when_a_later_group_takes_the_same_name():
    job = Job(2)
    job.groups = {"0": job.world}
    job.collective(group="0")
    before = ids_of(job.tables())
    job = Job(2)
    job.groups = {"0#1": job.world, "0#2": job.world}
    for label in job.groups:
        job.collective(group=label)
    tables = job.tables()
    after = ids_of(replace(tables, groups=tables.groups.with_columns(name=pl.lit("0", pl.Categorical))))
    assert before.items() < after.items()
    assert len(set(after.values())) == 2


def test_a_waiting_recv_has_the_id_that_its_send_will_have():
    waiting, served = Job(2), Job(2)
    for job in (waiting, served):
        job.message(0, 1)
    waiting.enter(1, "recv", peer=0)
    served.message(0, 1)
    assert ids_of(waiting.tables())[1, 1] == ids_of(served.tables())[0, 1]


def test_among_several_tags_a_recv_has_no_id_until_its_send_is_there():
    job = Job(2)
    job.message(0, 1, tag=1)
    job.enter(1, "recv", peer=0, tag=2)
    assert ids_of(job.tables()).keys() == {(0, 0), (1, 0)}
