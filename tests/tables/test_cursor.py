"""A cursor that follows growing journals sees what a whole read of them does, and holds little of it."""

import os
import struct
import tracemalloc
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import without_margin
from commtrace.tables.journal.cursor import Cursor
from commtrace.tables.reader import read
from tests.support.journal_writer import _SUMMARY, T0, UNIX_T0, JournalWriter
from tests.support.live_journal import LiveJournal
from tests.support.random_journals import RandomJob, assert_same_rows, comparable
from tests.support.ranks import ROOT

MS = 10**6
Live = partial(LiveJournal, start_ns=T0, unix_start_ns=UNIX_T0, chunk_size=4096)


def caught_up(cursor):
    """The news of each poll that it takes."""
    news = []
    while not news or cursor.behind:
        cursor.poll()
        news.append(cursor.news())
    return news


def grow(job, rounds):
    job.run(rounds)
    for journal in job.journals:
        journal.flush(job.now)


def assert_window_is_of(window, whole):
    """Its rows are the whole's, and lack none from where its margin ends."""
    own = without_margin(join_ranks(window))
    starts = {rank: start for rank, (start, _) in window.part.times.items()}
    is_late = pl.col("issue_ns") >= pl.col("rank").replace_strict(starts, return_dtype=pl.Int64)
    expected = whole.collectives.filter(is_late)
    assert_frame_equal(comparable(own.collectives.filter(is_late)), comparable(expected), check_exact=True)
    return expected.height


@pytest.mark.parametrize("seed", range(4))
def test_the_news_add_up_to_the_run_and_each_window_is_its_end(tmp_path, seed):
    features = RandomJob(tmp_path / "whole", seed).features - {"far_peers", "hosts", "late_errors"}
    RandomJob(tmp_path / "whole", seed, features).run(150).close()
    whole = join_ranks(read(tmp_path / "whole"))
    # Chunks are reused, on odd seeds, but only after the cursor has been there.
    limit = {"size_limit": 50 * 4096} if seed % 2 else {}
    job = RandomJob(tmp_path / "live", seed, features, writer=Live, **limit)
    cursor, news = Cursor(tmp_path / "live", seconds=0.08, calls=1200), []
    for rounds in [1, 20, 0, 9] * 5:
        grow(job, rounds)
        news += caught_up(cursor)
    calls = pl.concat(comparable(tables.collectives) for tables in news).sort("rank", "id")
    assert_frame_equal(calls, comparable(whole.collectives).select(calls.columns))
    for name in ("redistributions", "replays", "stream_waits", "spans"):
        assert sum(getattr(tables, name).height for tables in news) == getattr(whole, name).height
    assert {step for tables in news for step in tables.steps["step"]} == set(
        whole.steps.filter("complete")["step"]
    )
    assert 200 < assert_window_is_of(cursor.window(), whole) <= 1200
    assert 50 < assert_window_is_of(cursor.window(400), whole) <= 400
    assert cursor.window().ranks["dropped_collectives"].sum() == 0


@pytest.mark.parametrize("name", ["v1", "v2", "cuda-v2"])
def test_a_window_that_holds_a_stored_run_is_the_run(name):
    cursor, whole = Cursor(ROOT / "tests/journals" / name, seconds=3600), read(ROOT / "tests/journals" / name)
    caught_up(cursor)
    assert_same_rows([without_margin(join_ranks(cursor.window()))], join_ranks(whole))
    for table in ("groups", "ranks", "group_creations", "stall_frames", "stall_samples"):
        assert_frame_equal(getattr(cursor.window(), table), getattr(whole, table))


class Rank:
    """Makes a call every millisecond, and a step of every ten."""

    def __init__(self, folder, rank=0, world_size=1, **options):
        self.journal, self.calls = Live(folder, rank, world_size, **options), 0
        self.group = self.journal.group("0", range(world_size), backend_seq=0)
        self.site = self.journal.site("all_reduce", group=self.group, is_async=True)

    def call(self, count, **fields):
        numbers = self.calls + np.arange(count)
        times = self.journal.start_ns + MS * (1 + numbers)
        self.journal.collectives(
            **{"site": self.site, "wait_ns": times, **fields}, issue_ns=times, step=numbers // 10
        )
        for last, end in zip(numbers[numbers % 10 == 9], times[numbers % 10 == 9], strict=True):
            self.journal.step(last // 10, end - 10 * MS + 1, end + 1)
        self.calls += count
        self.journal.flush(int(times[-1]))

    def overwrite(self, offset, data):
        with self.journal.path.open("r+b") as file:
            file.seek(offset)
            file.write(data)


def test_old_unfinished_calls_and_stacks_stay_and_are_news_again_when_they_change(tmp_path):
    rank, cursor = Rank(tmp_path), Cursor(tmp_path, seconds=0.1)
    rank.call(1, status="pending")
    rank.call(1, wait_ns=0)
    rare = rank.journal.site("barrier", group=rank.journal.group("rare", [0]))
    rank.call(1, site=rare)
    rank.journal.stacks(T0 + 5, [(1, "a.py", 2, "f")] * 900)
    cursor.poll()
    first_record = 2 * 4096 + 32
    rank.overwrite(first_record + 104 + 24, struct.pack("<q", T0 + 7))
    cursor.poll()
    assert cursor.news().collectives.select("id", "wait_ns").rows() == [(1, UNIX_T0 + 7)]

    for _ in range(10):
        rank.call(500)
        cursor.poll()
    window = cursor.window()
    assert window.collectives["id"].to_list() == [0, 2, *range(4902, 5003)]
    assert window.collectives["_margin"][:2].to_list() == [False, True]
    assert window.stall_frames.height == 900
    assert window.ranks.select("dropped_collectives", "_calls_before", "_last_step").row(0) == (0, 4900, 499)

    rank.overwrite(first_record + 16, struct.pack("<q", T0 + 9 * MS))
    rank.overwrite(first_record + 96, b"\1")
    cursor.poll()
    assert cursor.news().collectives.select("id", "status", "done_ns").rows() == [
        (0, "done", UNIX_T0 + 9 * MS)
    ]
    cursor.poll()
    assert cursor.news().collectives.is_empty()


def test_it_waits_for_the_folder_and_its_ranks_and_follows_a_restart(tmp_path):
    folder = tmp_path / "later"
    cursor = Cursor(folder)
    cursor.poll()
    assert (cursor.run, cursor.window(), cursor.news(), cursor.headers) == (0, None, None, {})
    folder.mkdir()
    (folder / "rank0-empty.ctj").touch()
    ranks = []
    for number in (1, 0):
        ranks.append(Rank(folder, number, 2, launcher="agent"))
        ranks[-1].call(5)
        cursor.poll()
    assert (cursor.run, list(cursor.headers)) == (1, [0, 1])
    ranks[0].journal.path.rename(folder / "renamed.ctj")
    ranks[0].call(2)

    later = {"start_ns": T0 + 9000 * MS, "unix_start_ns": UNIX_T0 + 9000 * MS}
    Rank(folder, 0, 2, launcher="agent", attempt=1, pid=7, **later).call(3)
    cursor.poll()
    assert (cursor.run, list(cursor.headers), cursor.window().collectives.height) == (2, [0], 3)
    assert cursor.replaced.collectives["rank"].to_list() == [0] * 5 + [1] * 7
    cursor.headers[0].path.unlink()
    cursor.poll()
    assert (cursor.run, cursor.replaced, cursor.window().collectives.height) == (2, None, 3)


def test_what_the_writer_drops_before_a_poll_is_counted_and_ends_the_window(tmp_path):
    rank, cursor = Rank(tmp_path, size_limit=12 * 4096), Cursor(tmp_path)
    rank.call(1, status="pending")
    rank.call(99)
    cursor.poll()
    for _ in range(20):
        rank.call(100)
    caught_up(cursor)
    window, kept = cursor.window(), read(tmp_path).collectives
    assert without_margin(window).collectives["status"].unique().to_list() == ["done"]
    assert window.collectives["id"].to_list() == kept["id"].to_list()
    assert window.ranks.select("dropped_collectives", "lost_collectives").row(0) == (kept["id"][0] - 100, 0)


def test_a_cursor_that_comes_late_gives_the_totals_of_what_was_dropped_once(tmp_path):
    with JournalWriter(tmp_path, 0, 1, chunk_size=4096) as journal:
        site = journal.site("all_reduce", group=journal.group("0", [0]))
        journal.dropped_calls(700, site=site)
        journal.collectives(site=site, issue_ns=T0 + 1 + np.arange(2000))
    news = caught_up(Cursor(tmp_path, calls=300))
    assert len(news) > 4
    assert [tables.dropped_totals["calls"].sum() for tables in news] == [700] + [0] * (len(news) - 1)
    assert [key for tables in news for key in tables.collectives["id"]] == list(range(700, 2700))


@pytest.mark.parametrize("size", [0, 700, 4096, 3 * 4096 + 50])
def test_a_truncated_journal_keeps_its_window_and_the_other_ranks_go_on(tmp_path, size):
    ranks, cursor = [Rank(tmp_path, rank, 2) for rank in range(2)], Cursor(tmp_path)
    for rank in ranks:
        rank.call(100)
    cursor.poll()
    os.truncate(ranks[1].journal.path, size)
    ranks[0].call(10)
    caught_up(cursor)
    window = cursor.window()
    assert window.collectives["rank"].to_list() == [0] * 110 + [1] * 100
    assert "(rank 1) is truncated" in window.notes[0]


def test_neither_the_memory_nor_the_bytes_of_a_poll_grow_with_the_run(tmp_path, monkeypatch):
    rank, cursor, pread, sizes = Rank(tmp_path), Cursor(tmp_path, seconds=1), os.pread, []

    def follow(polls):
        for _ in range(polls):
            rank.call(200)
            rank.journal.attach(rank.calls - 1, error="x" * 5000)
            sizes.append(0)
            cursor.poll()
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/tests/*")])
        return sum(trace.size for trace in own.traces)

    def counting(descriptor, size, offset):
        sizes[-1] += size
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", counting)
    tracemalloc.start()
    try:
        early, late = follow(15), follow(90)
    finally:
        tracemalloc.stop()
    assert late - early < 0.1 * 90 * 200 * 104
    assert max(sizes[5:]) < 5 * 200 * 104


def test_the_last_summaries_are_those_of_a_whole_read_and_only_new_bytes_are_read(tmp_path, monkeypatch):
    journal, cursor, chance = Live(tmp_path, 0, 1), Cursor(tmp_path), np.random.default_rng(0)
    journal.collective(site=journal.site("all_reduce", group=journal.group("0", [0])), issue_ns=T0 + 1)
    pread, sizes = os.pread, []
    # Rows are added, some near the end and some old ones are stored again, and a generation begins.
    for count, first_row in [
        (900, None),
        (3, None),
        (0, None),
        (400, 890),
        (1, 7),
        (2, None),
        (5, 0),
        (1, None),
    ]:
        journal.summaries(length_ns=chance.integers(MS, 9 * MS, count), steps=chance.integers(1, 4, count))
        if first_row is not None:
            journal._summaries[first_row * len(_SUMMARY) + 1] += MS
        journal.store_summaries(T0 + 10**12, first_row)
        cursor.poll()
        with monkeypatch.context() as patch:
            sizes.clear()
            patch.setattr(os, "pread", lambda *words: sizes.append(words[1]) or pread(*words))
            last = cursor.summaries().with_columns(pl.col("start_ns", "end_ns") + (UNIX_T0 - T0))
        assert_frame_equal(last, read(tmp_path).step_summaries.tail(256))
    assert sum(sizes) < 2 * journal.chunk_size
