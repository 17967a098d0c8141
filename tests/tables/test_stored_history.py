"""Step summaries, dropped totals and packed splits, as read from journals with a known truth."""

import random

import numpy as np
import polars as pl
import pytest

from commtrace.tables import schema
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter


def write_history(folder, **options):
    with JournalWriter(folder, 0, 1, chunk_size=4096, **options) as journal:
        site = journal.site("all_gather", group=journal.group("0", [0]))
        context, layout = journal.context(module="mlp", stack=["train.py:7"]), journal.layout("[S(0)]", "[R]")
        journal.dropped_calls(5, site=site, context=context, bytes=500, time_ns=50, blocked_ns=40)
        journal.dropped_calls(2, site=site, context=context, layout=layout, bytes=64, inexact=2)
        journal.dropped_redistributions(3, layout=layout, context=context, span_ns=90)
        # It has outlived its redistribution.
        journal.collective(
            site=site, context=context, layout=layout, redistribution_id=2, issue_ns=T0 + 900, in_numel=8
        )
        journal.summaries(length_ns=[100, 300], steps=[1, 3], longest_step=[0, 2], calls=[1, 6], held_ns=30)
        journal.summaries(length_ns=np.full(600, 1), steps=0, complete_until_ns=T0 + 999)
    return journal.path


def test_summaries_follow_each_other_from_the_start(tmp_path):
    write_history(tmp_path)
    rows = read(tmp_path).step_summaries
    assert rows.schema == schema.STEP_SUMMARIES
    times = pl.col("start_ns", "end_ns") - UNIX_T0
    assert rows[:3].select("first_step", "steps", times, "longest_step", "least_work_ns", "calls").rows() == [
        (0, 1, 0, 100, 0, 70, 1),
        (1, 3, 100, 400, 3, 90, 6),
        (4, 0, 400, 401, None, None, 0),
    ]
    assert rows["complete"].to_list() == [True] * 601 + [False]


def test_dropped_calls_are_given_by_site_and_again_by_redistribution(tmp_path):
    write_history(tmp_path)
    totals = read(tmp_path).dropped_totals
    assert totals.schema == schema.DROPPED_TOTALS
    assert set(totals.select("module", "source").rows()) == {("mlp", "train.py:7")}
    calls = totals.filter(~pl.col("is_redistribution"))
    assert calls.select("op", "group", "calls", "bytes", "time_ns", "time_exact").rows() == [
        ("all_gather", "0", 5, 500, 50, True),
        ("all_gather", "0", 2, 64, None, False),
    ]
    changes = totals.filter("is_redistribution").group_by("src", "dst")
    assert changes.agg(pl.sum("redistributions", "span_ns", "calls", "bytes")).rows() == [
        ("[S(0)]", "[R]", 3, 90, 3, 96)
    ]


def test_a_journal_that_dropped_calls_without_history_has_no_totals(tmp_path):
    with JournalWriter(tmp_path, 0, 1, chunk_size=4096) as journal:
        site = journal.site("barrier", group=journal.group("0", [0]))
        journal.collectives(site=site, issue_ns=T0 + np.arange(100))
        journal.drop_oldest(1)
    tables = read(tmp_path)
    assert tables.ranks["dropped_collectives"][0] == 39
    assert tables.dropped_totals.is_empty() and tables.step_summaries.is_empty()


def test_replays_that_the_tables_leave_out_count_as_dropped(tmp_path):
    with JournalWriter(tmp_path, 0, 1, size_limit=10_000) as journal:
        site, layout = journal.site("all_reduce", group=journal.group("0", [0])), journal.layout("[P]", "[R]")
        calls = [{"site": site, "in_numel": 2, "redistribution": 0}, {"site": site, "in_numel": 3}]
        graph = journal.graph(calls, [{"layout": layout}])
        for time in range(T0 + 100, T0 + 10_100, 100):
            journal.collective(site=site, issue_ns=time - 1, in_numel=1)
            journal.replay(graph, issue_ns=time, start_ns=time, done_ns=time + 10, seqs=[0])
    tables = read(tmp_path)
    calls, changes = (tables.dropped_totals.filter(is_redistribution=sort) for sort in (False, True))
    assert calls["calls"].sum() == tables.ranks["dropped_collectives"][0] == 300 - len(tables.collectives) > 0
    assert calls["bytes"].sum() + tables.collectives["in_bytes"].sum() == 100 * 24
    assert calls["time_ns"].sum() == 10 * (100 - len(tables.replays))
    assert changes["redistributions"].sum() == changes["calls"].sum() == 100 - len(tables.redistributions)


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_history_never_stops_the_reading(tmp_path, seed):
    path, chance = write_history(tmp_path), random.Random(seed)
    whole = path.read_bytes()
    first = next(offset for offset in range(4096, len(whole), 4096) if whole[offset] == 10)
    for _ in range(40):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 5])):
            place, length = first + chance.randrange(4, 160), chance.choice([1, 9])
            data[place : place + length] = bytes([chance.choice([0, 1, 127, 128, 255])] * length)
        path.write_bytes(data)
        tables = read(tmp_path)
        assert len(tables.collectives) == 1
        assert (tables.step_summaries["start_ns"] <= tables.step_summaries["end_ns"]).all()


def test_splits_read_back_as_they_were(tmp_path):
    chance = random.Random(0)
    uneven = [[chance.randrange(300) * 7168 for _ in range(1024)] for _ in range(8)]
    lists = [None, [], [0], [5] * 1024, [2**63 - 1, 0], [-3, 4], [1, 2, 3], *uneven]
    pairs = [(first, second) for first in lists for second in lists]
    with JournalWriter(tmp_path, 0, 1, chunk_size=4096) as journal:
        site = journal.site("all_to_all", group=journal.group("0", [0]))
        for first, second in pairs:
            journal.collective(site=site, issue_ns=T0 + 1, in_splits=first, out_splits=second)
    assert read(tmp_path).collectives.select("in_splits", "out_splits").rows() == pairs
